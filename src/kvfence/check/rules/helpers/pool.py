"""How long a prompt a node can hold."""

import sys
from dataclasses import dataclass

from kvfence.catalog import limits
from kvfence.check.facts import Fact, Node, Position, Program, Role, Unresolved
from kvfence.check.rules.helpers.nodes import role
from kvfence.check.rules.helpers.settings import number, setting, version

# Speculative and diffusion decoding take a few more tokens off that limit.
_RESERVING = ("speculative_algorithm", "dllm_algorithm")
LARGEST_PAGE = 256  # allowed for where the size is unknown, as its default goes by back end


@dataclass(frozen=True)
class PoolBounds:
    """Bounds on the tokens of one request that fit. They are equal when the size is known."""

    least: int = 0
    most: int | None = None
    at: Position | None = None

    @property
    def tokens(self) -> int | None:
        return self.least if self.least == self.most else None


def context_length(node: Node) -> Fact[int] | None:
    return node.context_length or _count(
        node, "max_model_len" if node.program is Program.VLLM else "context_length"
    )


def effective_pool(node: Node) -> PoolBounds:
    """From max_req_input_len where the pool sets that, else the reported pool, else the flag."""
    reported, limit, context = _reported(node), node.max_input_tokens, context_length(node)
    if not limit:
        return reported
    held = limits.sglang_capacity(limit.value)
    if context and held >= context.value:  # the context sets the limit, so the pool is no smaller
        least = max(held, reported.least)
        return PoolBounds(
            least, reported.most and max(least, reported.most), reported.at or limit.at
        )
    reserves = any((fact := node.flags.get(name)) and fact.value for name in _RESERVING)
    if context and reserves and context.value - held <= limits.SGLANG_LARGEST_RESERVE:
        return reported
    if context or reported.tokens == held:
        return PoolBounds(held, held, reported.at if reported.tokens == held else limit.at)
    return PoolBounds(held, reported.most and max(held, reported.most), limit.at)


def longest_prompt(node: Node, capacity: int) -> int:
    """The longest that the node accepts, where `capacity` is min(pool, context)."""
    engine = "vllm" if node.program is Program.VLLM else "sglang"
    return limits.longest_prompt(engine, capacity, version(node))


def longest_sent(node: Node, capacity: int, limit: Fact[int] | None) -> int:
    """The longest that the node accepts, and that a gateway with this `limit` lets through."""
    accepted = longest_prompt(node, capacity)
    return min(accepted, limit.value) if limit else accepted


def room_in_pages(node: Node, pool: int, *, unknown_page: int = 1) -> int:
    """The longest prompt that a node can schedule. One that prefills keeps a page spare."""
    simulated = setting(node, "disaggregation_mode").value == "both"  # it keeps none
    if node.program is not Program.SGLANG or role(node) is Role.DECODE or simulated:
        return pool
    page = _count(node, "page_size")
    return limits.room_on_sglang_prefill(pool, page.value if page else unknown_page)


def has_spare_page(node: Node, sent: int) -> bool | None:
    """Whether a prompt of `sent` tokens leaves that page. None if the input cannot tell."""
    pool = effective_pool(node)
    if room_in_pages(node, pool.least, unknown_page=LARGEST_PAGE) >= sent:
        return True
    return False if pool.most and room_in_pages(node, pool.most) < sent else None


def _reported(node: Node) -> PoolBounds:
    running = node.pool_tokens
    size = running or _count(node, "max_total_tokens")
    if not size:
        return PoolBounds()
    if node.program is Program.VLLM:
        return PoolBounds(size.value, size.value, size.at)
    release = version(node) if running else None  # in every release, the flag is for one rank
    ranks = fact.value if (fact := _count(node, "dcp_size")) else 1
    unresolved = (flag := node.flags.get("dcp_size")) and isinstance(flag.value, Unresolved)
    least = limits.whole_pool(size.value, ranks if release else 1, release) if running else 0
    most = limits.whole_pool(size.value, sys.maxsize if unresolved else ranks, release)
    return PoolBounds(least, most if most < sys.maxsize else None, size.at)


def _count(node: Node, flag: str) -> Fact[int] | None:
    found = number(node, flag)
    if found.unknown or found.value < 1 or not found.at:
        return None
    return Fact(found.value, found.at)
