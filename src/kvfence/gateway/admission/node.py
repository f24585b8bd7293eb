"""What one server says of itself: which engine it is, and the longest prompt that it holds."""

import re
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import msgspec
from packaging.version import Version

from kvfence.catalog import engines, limits
from kvfence.gateway.http import HttpPool, UpstreamError
from kvfence.wire.dialects import count, dig

Json = dict[str, Any]

_SECONDS = 5
_RANK = re.compile(r"@\d+$")  # a router lists a data-parallel worker once for each rank


class NoAnswerError(Exception):
    """A server gave no answer, or one that settles nothing."""


class DownError(NoAnswerError):
    """A server gave no answer at all, or a proxy said that nothing is behind it."""


class NodeRole(StrEnum):
    SINGLE = "single"
    PREFILL = "prefill"
    DECODE = "decode"
    BOTH = "both"  # the simulator, which is a whole disaggregated deployment
    EITHER = "disaggregated"  # vLLM does not say which half it is


@dataclass(frozen=True)
class NodeInfo:
    engine: str
    role: NodeRole
    limit: int
    models: dict[str, Json]
    version: Version | None = None
    total: int | None = None  # prompt and reply together, where its pool bounds that


async def _body(pool: HttpPool, path: str) -> bytes | None:
    try:
        reply = await pool.fetch("GET", path, timeout=_SECONDS)
    except UpstreamError:
        raise DownError(f"no answer to GET {path}") from None
    if reply.status in (404, 405, 501):
        return None
    if reply.status != 200:
        kind = DownError if reply.status in (502, 503, 504) else NoAnswerError
        raise kind(f"HTTP {reply.status} for GET {path}")
    return reply.body


async def _get(pool: HttpPool, path: str) -> Json | None:
    """The object at `path`, or None if the server has no such route."""
    body = await _body(pool, path)
    try:
        document = None if body is None else msgspec.json.decode(body)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None


async def read_models(pool: HttpPool) -> dict[str, Json] | None:
    entries = (await _get(pool, "/v1/models") or {}).get("data")
    if not isinstance(entries, list):
        return None
    return {e["id"]: e for e in entries if isinstance(e, dict) and isinstance(e.get("id"), str)}


async def read_workers(pool: HttpPool) -> dict[str, bool | None] | None:
    """The URLs that a router lists, and whether it finds each healthy. None with no such list."""
    document = await _get(pool, "/workers")
    if document is None:
        return None
    workers = document.get("workers")
    health: dict[str, bool | None] = {}
    for worker in workers if isinstance(workers, list) else []:
        url = _RANK.sub("", str(worker.get("url") if isinstance(worker, dict) else worker))
        healthy = dig(worker, "is_healthy")
        health[url] = health.get(url) or (healthy if isinstance(healthy, bool) else None)
    return health


async def read_node(pool: HttpPool, models: dict[str, Json]) -> NodeInfo | None:
    """None for anything that is not itself an engine."""
    owners = [entry.get("owned_by") for entry in models.values()]
    if "vllm" in owners:
        return await _vllm(pool, models)
    info = await _get(pool, "/server_info")
    # smg passes the older route on to one worker, but lists the models as its own.
    if info is None and "sglang" in owners:
        info = await _get(pool, "/get_server_info")
    if info is not None:
        return _sglang(info, models)
    if context := count(dig(await _get(pool, "/props"), "default_generation_settings", "n_ctx")):
        return NodeInfo(
            "llamacpp", NodeRole.SINGLE, limits.longest_prompt("llamacpp", context), models
        )
    return None


async def _vllm(pool: HttpPool, models: dict[str, Json]) -> NodeInfo | None:
    lengths = (count(entry.get("max_model_len")) for entry in models.values())
    context = min(filter(None, lengths), default=None)
    # A router passes /v1/models on. An engine also has its version and its own cache's metrics.
    if context is None or "version" not in (about := await _get(pool, "/version") or {}):
        return None
    metrics = await _body(pool, "/metrics") or b""
    if b"vllm:" not in metrics:
        return None
    role = NodeRole.EITHER if b"vllm:nixl_" in metrics else NodeRole.SINGLE
    return NodeInfo("vllm", role, limits.longest_prompt("vllm", context), models, _version(about))


def _sglang(info: Json, models: dict[str, Json]) -> NodeInfo | None:
    reported, mode = count(info.get("max_req_input_len")), info.get("disaggregation_mode")
    if not reported or mode not in ("null", NodeRole.PREFILL, NodeRole.DECODE, NodeRole.BOTH):
        return None
    role = NodeRole.SINGLE if mode == "null" else NodeRole(mode)
    capacity, version = limits.sglang_capacity(reported), _version(info)
    dcp_size, page = count(info.get("dcp_size")) or 1, count(info.get("page_size"))
    if pool := count(info.get("max_total_num_tokens")):
        ranks = states if isinstance(states := info.get("internal_states"), list) else []
        pools = (count(dig(rank, "memory_usage", "token_capacity")) for rank in ranks)
        first, pool = pool, min([pool, *filter(None, pools)])
        capacity = limits.smallest_rank_capacity(capacity, first, pool, dcp_size)
    limit = limits.longest_prompt("sglang", capacity, version)
    if role is NodeRole.DECODE:
        if not pool:
            return None
        reserved = count(info.get("num_reserved_decode_tokens"))
        limit = min(limit, limits.room_on_sglang_decode(pool, reserved, page))
    elif pool and page and role is not NodeRole.BOTH:
        whole = limits.whole_pool(pool, dcp_size, version)
        limit = min(limit, limits.room_on_sglang_prefill(whole, page))
    return NodeInfo(
        "sglang", role, limit, models, version, limits.total_on_sglang(capacity, version)
    )


def _version(reply: Json) -> Version | None:
    return engines.release(str(reply.get("version")))
