"""A salt that is sent, and silently lost on its way to the cache."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TypedDict

from packaging.version import Version

from kvfence.catalog import engines as catalog
from kvfence.catalog.explanations import Explanation
from kvfence.check.facts import Node, Program
from kvfence.check.inventory import Deployment, Inventory
from kvfence.check.rules.helpers.caches import any_cache, tiers
from kvfence.check.rules.helpers.gateways import crediting_gateways
from kvfence.check.rules.helpers.guard import enforces, requires_salt, takes_salt_header
from kvfence.check.rules.helpers.routers import behaviour, title
from kvfence.check.rules.helpers.settings import as_typed, has, known_version, label, version
from kvfence.check.rules.rule import Fail, Inconclusive, Pass, Result, Rule
from kvfence.findings import Severity

_TEST = "Test it with two accounts: `kvfence audit URL --salted --probe prefix-sharing`."
_HEADER = "that your proxy sends the salt as x-request-id-kvfence, and removes a caller's own"
_OUTRANKED = "a caller's x-tenant-id header or nvext.cache_salt outranks cache_salt"
_FOR_DYNAMO = (
    'Let only `kvfence gateway` reach it, with salt_header = "x-tenant-id". If your own proxy '
    "overwrites that header with the salt, waive this."
)
_NO_FIELD = {
    Program.SGLANG: "embeddings and /api/generate, which take no salt: keep tenants from them",
    Program.VLLM: "audio, realtime and /cohere/v2/chat, which take no salt: keep tenants from them",
}


class LostSaltEvidence(TypedDict):
    routes: list[str]


def check(inventory: Inventory) -> Iterator[Result]:
    return crediting_gateways(inventory, partial(_judge, salted=inventory.salted))


def _judge(deployment: Deployment, fronted: bool, *, salted: bool) -> Iterator[Result]:
    caching = [n for n in deployment.engines if n.program and any_cache(n).value is not False]
    if not caching:
        return
    # Either of these refuses a route on which the salt does not arrive.
    proved = not any("skips_proof" in gateway.flags for gateway in deployment.gateways)
    enforced = (fronted and proved) or all(map(requires_salt, caching))
    relied_on = enforced or salted or bool(deployment.gateways)
    sender = () if fronted else (_HEADER,)
    for node in caching:
        faults = [*_tiers(node, relied_on), *(_engine(node, enforced) if relied_on else ())]
        yield from faults
        if relied_on and not faults:
            summary = "The engine and its cache tiers keep the salt."
            untested = () if enforced else (_NO_FIELD[node.program or Program.SGLANG],)
            by_header = sender if takes_salt_header(node) else ()
            yield Pass(node, summary, untested=(*untested, *by_header))
    for router in deployment.routers:
        if router.program is Program.DYNAMO and not (fronted and proved):
            sent = all("salts_tenant_header" in each.flags for each in deployment.gateways)
            yield from _dynamo(router, caching, relied_on, by_header=fronted and sent)
        elif _forwards_header(router) and all(map(takes_salt_header, caching)):
            summary = f"The guard takes the salt from a header, which {title(router)} forwards."
            yield Pass(router, summary, untested=sender)
        else:
            yield from _router(router, relied_on, enforced)


def _dynamo(
    router: Node, caching: list[Node], relied_on: bool, *, by_header: bool
) -> Iterator[Result]:
    """Its front end, where no gateway proves the salt. It was measured only before vLLM."""
    known, name = behaviour(router), title(router)
    other_processor = "dyn_chat_processor" in router.flags or "DYN_CHAT_PROCESSOR" in router.env
    measured = not other_processor and all(node.program is Program.VLLM for node in caching)
    seen_whole = router.all_flags and router.all_env
    if not (known and known.drops and measured) or (by_header and not seen_whole):
        summary = f"It is not known whether {name} keeps the salt with these workers and flags."
        remedy = f"{_TEST} If its version is unknown, give --engine-version dynamo=RELEASE."
        yield from [Inconclusive(router, summary, remedy)] if relied_on else ()
    elif by_header:
        yield Pass(router, f"The gateway sends the salt as x-tenant-id, which {name} puts first.")
    elif all(map(requires_salt, caching)):
        summary = f"The guard refuses a request that loses its salt, but on {name} {_OUTRANKED}."
        yield Inconclusive(router, summary, _FOR_DYNAMO)
    else:
        yield Fail(
            router,
            f"On {', '.join(known.drops)}, {name} drops cache_salt with no error. On every "
            f"route, {_OUTRANKED}.",
            _FOR_DYNAMO,
            [router.version.at if router.version else None],
            None if relied_on else Severity.MEDIUM,
            evidence=LostSaltEvidence(routes=list(known.drops)),
        )


def _forwards_header(router: Node) -> bool:
    known = behaviour(router)
    return known is not None and str(version(router)) in known.salt_header


def _tiers(node: Node, relied_on: bool) -> Iterator[Result]:
    release = version(node)
    for tier, on in tiers(node):
        if _keeps_salt(tier, release) or (tier.guard and enforces(node, "tier_salt")):
            continue
        if on.unknown:
            if relied_on:
                yield on.inconclusive(node)
        elif tier.salt != "dropped":
            if relied_on:
                summary = f"It is not known whether {tier.title} keeps the salt."
                yield Inconclusive(node, summary, _TEST, [on.at])
        elif tier.fixed and release is None:
            untested = (f"{tier.title}, which ignores the salt before {tier.fixed}",)
            yield replace(known_version(node).inconclusive(node), untested=untested)
        else:
            summary = (
                f"On {label(node)}, {tier.title} ignores the salt, so tenants share what it stores."
            )
            remedy = f"Upgrade to {tier.fixed} or later, or remove" if tier.fixed else "Remove"
            remedy += f" {tier.title} ({as_typed(tier.flag)})."
            if tier.guard:
                remedy += " Or run the guard with its tier_salt check, which salts the keys."
            yield Fail(node, summary, remedy, [on.at])


def _keeps_salt(tier: catalog.Tier, release: Version | None) -> bool:
    if first := tier.fixed or tier.since:
        return release is not None and release >= Version(first)
    return tier.salt == "kept"


def _engine(node: Node, enforced: bool) -> Iterator[Result]:
    release = known_version(node)
    feature = f"{node.program}-salt"
    if version(node) is None:
        if not enforced:
            yield release.inconclusive(node)
    elif not has(node, feature):
        remedy = f"Upgrade to {catalog.since(feature)} or later."
        yield Fail(node, f"{label(node)} has no cache_salt.", remedy, [release.at])
    elif node.program is Program.SGLANG and not enforced and not takes_salt_header(node):
        routes = [] if has(node, "separate-salt") else ["/generate"]
        if has(node, "messages-route") and not has(node, "messages-salt"):
            routes.append("/v1/messages")
        if routes:
            named = " and ".join(routes)
            yield Fail(
                node,
                f"{label(node)} ignores cache_salt on {named}, so tenants share the cache there.",
                f"Upgrade to {catalog.since('messages-salt')} or later, or use `kvfence gateway`, "
                f"or block {named} at your proxy and waive this.",
                [release.at],
                Severity.MEDIUM,
                evidence=LostSaltEvidence(routes=routes),
            )


def _router(router: Node, relied_on: bool, enforced: bool) -> Iterator[Result]:
    known, name = behaviour(router), title(router)
    drops = known.drops if known else None
    if enforced:
        yield Pass(
            router,
            "A route on which the router loses the salt is refused, by the gateway or the guard.",
        )
    elif drops:
        yield Fail(
            router,
            f"On {', '.join(drops)}, {name} drops cache_salt with no error.",
            "Use `kvfence gateway`, which proves the salt route by route, with the guard's "
            "salt_header check to open these; or use smg 1.13.0 with SGLang; or block those "
            "routes and waive this.",
            [router.version.at if router.version else None],
            None if relied_on else Severity.MEDIUM,
            evidence=LostSaltEvidence(routes=list(drops)),
        )
    elif relied_on and drops is None:
        yield Inconclusive(router, f"It is not known whether {name} keeps the salt.", _TEST)
    elif relied_on:
        yield Pass(router, f"The salt was seen to survive {name}.")


RULE = Rule(
    "salt-dropped",
    Severity.HIGH,
    check,
    Explanation(
        title="A route, router or cache tier loses the tenant's salt",
        text="""
        A salt can be lost with no error, and tenants then share the cache. sglang-router 0.3.2
        drops it on chat, responses and `/generate`. SGLang ignores it on `/v1/messages` before
        1.0.1, in HiCache storage before 0.5.20, in LMCache before 0.5.21 and in FlexKV. On vLLM,
        LMCacheConnectorV1, HF3FSKVConnector and ExampleConnector drop it.

        Dynamo 1.6.1 with vLLM workers drops it on responses and messages, and lets a caller's
        `x-tenant-id` or `nvext.cache_salt` outrank it. A gateway clears that by its tests, or by
        `salt_header = "x-tenant-id"`; a guard alone does not. Without a gateway's tests, other
        releases, other workers and `--dyn-chat-processor` are inconclusive.

        A gateway tests that the salt works on each route, and a guard can refuse a request without
        one. With its `salt_header` check on every node that caches, the guard takes the salt from a
        header instead, which passes sglang-router 0.3.2 and works on `/v1/messages`. None of these
        can see into a cache tier. The guard's `tier_salt` check does: where it is seen in force, it
        clears HiCache storage, decode offload and ExampleConnector. Where salts are relied on, a
        tier whose handling of them was never traced is inconclusive.
        """,
        remedy="Upgrade or remove the part that the finding names, and confirm with `kvfence "
        "audit --salted`.",
        controls=("AIS-14", "I&S-06"),
        threats=("forged-scope",),
        order=160,
    ),
    skipped="No cache relies on salts, and no router or tier is known to drop them.",
)
