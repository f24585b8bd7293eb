"""Which caches a node keeps across requests, and what ties them to tenants."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from kvfence.catalog import engines as catalog
from kvfence.check.facts import Fact, Node, Program, Role, Unresolved
from kvfence.check.rules.helpers.nodes import role
from kvfence.check.rules.helpers.settings import Setting, as_typed, setting, switch

# In JSON or a repr, at any depth.
_CONNECTOR = re.compile(r"""kv_connector['"]?\s*[=:]\s*(?:['"]([^'"]*)|None|null)""")
# Any but those of vLLM and LMCache themselves.
_MODULE = re.compile(
    r"""kv_connector_module_path['"]?\s*[=:]\s*(?!\s|None|null|''|""|"""
    r"""['"](?:vllm\.distributed\.kv_transfer|lmcache\.integration\.vllm)\.)"""
)
_OFF = ("", "0", "0.0", "false", "none", "null", "off", "[]", "{}")
# Kubernetes sets these for every Service in the namespace.
_SERVICE_LINK = re.compile(r"_SERVICE_(HOST|PORT)|_PORT(_\d+_|$)")


def tiers(node: Node) -> Iterator[tuple[catalog.Tier, Setting]]:
    """Those that are on, or, with an unknown setting, may be."""
    known = list(_catalogued(node))
    yield from known
    on = [tier for tier, found in known if found.value]
    for name, fact in _signs(node, on):
        typed = as_typed(name[:80])
        why = f"{typed} may add a cache tier that the catalogue does not know."
        remedy = (
            f"Remove {typed}, or test it with two accounts: `kvfence audit URL --probe "
            "prefix-sharing`."
        )
        tier = catalog.Tier(str(node.program), "an unknown tier", name, source="")
        yield tier, Setting(None, fact.at, why, remedy)


def _signs(node: Node, on: list[catalog.Tier]) -> Iterator[tuple[str, Fact[Any]]]:
    """The flags and variables that suggest a tier other than those known to be `on`."""
    signs = catalog.engines().tier_signs
    listed = [tier for tier in catalog.engines().tier if tier.program == node.program]
    for name, fact in node.flags.items():
        if patterns := [tier.names for tier in listed if tier.flag == name]:
            if all(patterns) and _has_unknown_connector(name, fact.value, patterns):
                yield name, fact
        elif _suggests_tier(name) and str(fact.value).lower() not in _OFF:
            yield name, fact
    named = " ".join(f"{tier.title} {node.flags[tier.flag].value}" for tier in on).lower()
    for product, pattern in signs.variables.items():
        for name, fact in node.env.items() if product not in named else ():
            ours = re.fullmatch(pattern, name) and not _SERVICE_LINK.search(name)
            if ours and str(fact.value).lower() not in _OFF:
                yield name, fact
                break


@lru_cache(maxsize=4096)
def _suggests_tier(flag: str) -> bool:
    signs = catalog.engines().tier_signs
    return bool(re.search(signs.flag, flag)) and not re.fullmatch(
        "|".join(signs.harmless_flags), flag
    )


def _has_unknown_connector(flag: str, value: object, tier_patterns: list[str]) -> bool:
    if not value or isinstance(value, Unresolved):
        return False
    text = str(value)
    if flag == "kv_transfer_config":
        names = _CONNECTOR.findall(text)
        if len(names) > 1:
            names = [name for name in names if name != "MultiConnector"]
        # A module may give any class a known name, and a part left open may be a connector.
        if not names or "Unresolved(" in text or _MODULE.search(text):
            return True
    else:
        names = re.findall(r"\w+", text)
    transfer_only = catalog.engines().tier_signs.transfer_only
    return not all(
        re.fullmatch(transfer_only, name) or _lists(name, tier_patterns) for name in names if name
    )


def _lists(text: str, patterns: list[str]) -> bool:
    return any(re.search(pattern, text) for pattern in patterns)


def _catalogued(node: Node) -> Iterator[tuple[catalog.Tier, Setting]]:
    for tier in catalog.engines().tier:
        fact = node.flags.get(tier.flag)
        if tier.program != node.program:
            continue
        if (fact and isinstance(fact.value, Unresolved)) or not (fact or node.all_flags):
            yield tier, setting(node, tier.flag)
        elif fact and fact.value and re.search(tier.names, str(fact.value)):
            yield tier, Setting(True, fact.at)


def any_cache(node: Node) -> Setting:
    """Whether the prefix cache or a tier is on."""
    found = [_prefix_cache(node), *(on for _, on in tiers(node))]
    on = next((each for each in found if each.value), None)
    return on or next((each for each in found if each.unknown), found[0])


def _prefix_cache(node: Node) -> Setting:
    if node.program is Program.VLLM:
        return switch(node, "enable_prefix_caching")
    if role(node) is Role.DECODE:  # where it is forced off unless asked for
        return switch(node, "disaggregation_decode_enable_radix_cache")
    off = switch(node, "disable_radix_cache")
    return off if off.unknown else replace(off, value=not off.value)
