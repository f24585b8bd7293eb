"""A prefix cache that all tenants share."""

from collections.abc import Iterator
from functools import partial

from kvfence.catalog.explanations import Explanation
from kvfence.check.facts import Node, Program
from kvfence.check.inventory import Deployment, Inventory
from kvfence.check.rules.helpers.caches import any_cache
from kvfence.check.rules.helpers.gateways import crediting_gateways
from kvfence.check.rules.helpers.guard import requires_salt
from kvfence.check.rules.helpers.nodes import NO_ENGINE
from kvfence.check.rules.helpers.settings import Setting
from kvfence.check.rules.rule import Fail, Pass, Result, Rule
from kvfence.findings import Severity


def check(inventory: Inventory) -> Iterator[Result]:
    return crediting_gateways(inventory, partial(_judge, salted=inventory.salted))


def _judge(deployment: Deployment, fronted: bool, *, salted: bool) -> Iterator[Result]:
    for node in deployment.engines:
        if node.program is None:
            continue
        cache = any_cache(node)
        if cache.value is False:
            yield Pass(node, "The prefix cache and every cache tier are off.")
        elif fronted:
            yield Pass(node, "A gateway gives each tenant a salt.")
        elif requires_salt(node):
            summary = "The guard refuses a request that has no salt."
            untested = ("that callers cannot choose their salts, which the guard cannot tell",)
            yield Pass(node, summary, untested=untested)
        elif salted:
            yield Pass(node, "By your word (--salted), each tenant has a salt.")
        elif cache.unknown:
            yield cache.inconclusive(node)
        else:
            yield _failure(node, cache, bypassed=bool(deployment.gateways))


def _failure(node: Node, cache: Setting, *, bypassed: bool) -> Result:
    summary = (
        "The prefix cache or a tier is on, and nothing binds it to tenants. One can tell from "
        "token counts or latency what another has sent."
    )
    off = "--no-enable-prefix-caching" if node.program is Program.VLLM else "--disable-radix-cache"
    remedy = (
        "Put `kvfence gateway` in front, or pass --salted if your own proxy gives every request "
        f"its tenant's cache_salt, or switch the cache off with {off} and remove any tier."
    )
    if bypassed:
        remedy = "Publish only the gateway: a published engine or router is a way round it."
    return Fail(node, summary, remedy, [cache.at])


RULE = Rule(
    "unscoped-prefix-cache",
    Severity.MEDIUM,
    check,
    Explanation(
        title="A prefix cache is on, and nothing binds it to tenants",
        text="""
        Tenants that share cached prefixes can tell from token counts or latency what another has
        sent. The rule passes if every cache and tier is off, or if each tenant has a `cache_salt`.
        It accepts three signs of that: a gateway that cannot be bypassed, a guard that requires
        salts, or your own word (`--salted`). A gateway is inconclusive if callers may go round it:
        by a port that a script opens beyond loopback, a public path that the inputs do not
        resolve, or a LiteLLM model whose address is the gateway's upstream.

        What the catalogue does not know may be a tier, and is inconclusive: a KV connector that is
        not known to only transfer, one loaded from a module path, a flag whose name suggests a
        cache, offload or store, and the variables of LMCache, KVBM or FlexKV.
        """,
        remedy="Give each tenant a salt that callers cannot choose, or switch the cache off.",
        controls=("AIS-14", "DSP-07", "I&S-06"),
        threats=("shared-prefix-cache",),
        order=150,
    ),
    skipped=NO_ENGINE,
)
