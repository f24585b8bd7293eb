"""LiteLLM finds a cached reply by the request alone, whoever sent it."""

from collections.abc import Iterator

from kvfence.catalog.explanations import Explanation
from kvfence.check.facts import Fact, LiteLLMConfig
from kvfence.check.inventory import Inventory
from kvfence.check.rules.helpers.litellm import ADD_CALLBACK, RUNS_IT, doubted, subject
from kvfence.check.rules.rule import Fail, Inconclusive, Pass, Result, Rule
from kvfence.findings import Severity

_FIX = f"{ADD_CALLBACK} Or set `cache: false`."


def check(inventory: Inventory) -> Iterator[Result]:
    for config in inventory.litellm:
        if config.caches:
            yield doubted(config) or _judge(config, config.caches)


def _judge(config: LiteLLMConfig, cache: Fact[bool | None]) -> Result:
    node = subject(config)
    if config.semantic:
        summary = (
            "LiteLLM's cache is semantic, or of a type that is not spelt out. kvfence cannot keep "
            "a semantic cache to one tenant, and its callbacks refuse every request beside one."
        )
        remedy = "Set cache_params.type to an exact cache, such as redis or local."
        return Inconclusive(node, summary, remedy, [config.semantic.at])
    if config.callbacks:
        summary = "The kvfence callback gives each tenant its own cached replies."
        return Pass(node, summary, untested=(RUNS_IT,))
    if cache.value is None:
        summary = "LiteLLM has no kvfence callback, and whether it caches replies is not spelt out."
        return Inconclusive(node, summary, _FIX, [cache.at])
    summary = (
        "LiteLLM caches replies, and has no kvfence callback. A team that repeats another's "
        "request gets that team's reply, and so learns what it asked."
    )
    return Fail(node, summary, _FIX, [cache.at])


RULE = Rule(
    "litellm-cache",
    Severity.HIGH,
    check,
    Explanation(
        title="LiteLLM's cache of replies is shared by all teams",
        text="""
        With `cache: true`, LiteLLM keys a reply by the request, and not by the caller's key or
        team. No salt or gateway behind it helps, since a hit never reaches them. The rule passes
        if a kvfence callback is in force, which gives each tenant a namespace. A semantic cache is
        inconclusive: LiteLLM scopes that by key, but the callbacks refuse to serve beside it.
        """,
        remedy="Add a kvfence callback to LiteLLM's `callbacks`, or set `cache: false`.",
        controls=("AIS-14",),
        threats=("shared-reply-cache",),
        optional=True,
        order=166,
    ),
    skipped="",
)
