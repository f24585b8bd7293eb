"""The longest prompt that an engine serves, from the figures that it reports."""

from typing import cast

from packaging.version import Version

from kvfence.catalog.engines import default, engines

SGLANG_MARGIN = 6  # max_req_input_len is this far under min(pool, context)
SGLANG_LARGEST_RESERVE = 512  # the most that speculative or diffusion decoding adds to that margin


def longest_on_sglang(max_req_input_len: int, version: Version | None) -> int:
    """Older releases refuse that very length, and an unknown release is taken to."""
    inclusive = version is not None and engines().feature["inclusive-input-limit"].covers(version)
    return max(0, max_req_input_len - (0 if inclusive else 1))


def total_on_sglang(max_req_input_len: int, version: Version | None) -> int | None:
    """The most for prompt and reply together, on releases that bound it by the node's own pool."""
    bounded = version is not None and engines().feature["reply-counts-against-pool"].covers(version)
    return max_req_input_len + SGLANG_MARGIN if bounded else None


def room_on_sglang_decode(pool: int, reserved: int | None, page_size: int | None) -> int:
    """Decode waits for ever for a prompt whose pages leave no room for its reserved tokens."""
    if reserved is None:
        reserved = cast(int, default("sglang", "num_reserved_decode_tokens", None))
    room = pool - reserved
    return max(0, room - room % (page_size or 1))


def longest_on_vllm(max_model_len: int) -> int:
    """vLLM does not start with a pool below its context, and wants room for one token of reply."""
    return max_model_len - 1
