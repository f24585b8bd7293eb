"""The longest prompt that an engine serves, from the figures that it reports.

A node's capacity is the smaller of its KV pool and its context, in tokens.
"""

from typing import cast

from packaging.version import Version

from kvfence.catalog.engines import default, engines

_SGLANG_MARGIN = 6  # max_req_input_len is this far under the capacity
SGLANG_LARGEST_RESERVE = 512  # the most that speculative or diffusion decoding adds to that margin


def sglang_capacity(max_req_input_len: int) -> int:
    return max_req_input_len + _SGLANG_MARGIN


def smallest_rank_capacity(capacity: int, pool: int, smallest_pool: int, dcp_size: int) -> int:
    """A lower bound: SGLang gives only its first data-parallel rank's `capacity` and `pool`."""
    by_difference = capacity - (pool - smallest_pool) * dcp_size
    return min(capacity, max(by_difference, smallest_pool - SGLANG_LARGEST_RESERVE))


def longest_prompt(engine: str, capacity: int, version: Version | None = None) -> int:
    if engine != "sglang":
        return capacity - 1  # room for one token of reply
    # Older releases refuse max_req_input_len itself, and an unknown release is taken to.
    return max(0, capacity - _SGLANG_MARGIN - (not _has("inclusive-input-limit", version)))


def total_on_sglang(capacity: int, version: Version | None) -> int | None:
    """The most for prompt and reply together, on releases that bound it by the node's own pool."""
    return capacity if _has("reply-counts-against-pool", version) else None


def room_on_sglang_decode(pool: int, reserved: int | None, page_size: int | None) -> int:
    """The longest prompt whose pages leave room for the reserve. A longer one waits for ever."""
    if reserved is None:
        reserved = cast(int, default("sglang", "num_reserved_decode_tokens", None))
    room = pool - reserved
    return max(0, room - room % (page_size or 1))


def room_on_sglang_prefill(pool: int, page_size: int) -> int:
    """The longest prompt that prefill can schedule: whole pages, with one and 3 tokens to spare.

    From 1.0.1 it refuses a longer one. Before, that waits at the head of the queue for ever.
    """
    return max(0, (pool - page_size - 3) // page_size * page_size)


def whole_pool(pool: int, dcp_size: int, version: Version | None) -> int:
    """SGLang's pool is reported for one context-parallel rank, until a release multiplies it."""
    return pool if _has("pool-counts-dcp", version) else pool * dcp_size


def _has(feature: str, version: Version | None) -> bool:
    return version is not None and engines().feature[feature].covers(version)
