"""Which caches a node keeps across requests, and what ties them to tenants."""

import re
from collections.abc import Iterator
from dataclasses import replace

from kvfence.catalog import engines as catalog
from kvfence.check.facts import Node, Program, Role, Unresolved
from kvfence.check.rules.helpers.nodes import role
from kvfence.check.rules.helpers.settings import Setting, setting, switch


def tiers(node: Node) -> Iterator[tuple[catalog.Tier, Setting]]:
    """Those that are on, or, with an unknown setting, may be."""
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
