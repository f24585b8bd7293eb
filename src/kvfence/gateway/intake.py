"""A body's parsing and the check of its length, done so that no tenant holds up another."""

import asyncio
from collections.abc import Awaitable, Collection
from typing import Any, TypeVar

from kvfence.gateway import stamp
from kvfence.gateway.admission import Admitter
from kvfence.gateway.http import ClientLeft, HttpRequest
from kvfence.gateway.http.heads import header_line
from kvfence.gateway.parser_process import ParserProcess
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.settings import ConfigFile
from kvfence.gateway.stamp.dense import is_dense
from kvfence.wire.messages import Route

DROPPED_HEADER = "x-kvfence-dropped"
# What observe mode serves all the same.
OBSERVED = frozenset(
    {"context_length_exceeded", "length_unknown", "route_closed", "route_unproven"}
)

_T = TypeVar("_T")
_LARGE = 2**19
# Two, so that an agent's tool schemas never wait for megabytes of another tenant's.
_PARSERS = (ParserProcess(), ParserProcess())


async def parse(
    request: HttpRequest,
    route: Route,
    body: bytes,
    settings: ConfigFile,
    extra_fields: Collection[str],
    tenant: str,
    table: str = "",
) -> stamp.Parsed:
    options: dict[str, Any] = {
        "table": table,
        "depth": settings.limits.depth,
        "extra_fields": extra_fields,
        "drop_unknown": settings.unknown_fields == "drop",
        "observe": settings.observe,
    }
    if not is_dense(body):
        return stamp.parse(route, body, keep_texts=True, **options)
    parser = _PARSERS[len(body) > _LARGE]
    return await _unless_left(request, parser.parse(tenant, route, body, **options))


def close() -> None:
    for parser in _PARSERS:
        parser.close()


def report(
    request: HttpRequest, parsed: stamp.Parsed, entry: dict[str, Any], *excused: str | None
) -> None:
    """Tell the caller and the log what was dropped, and the log what observe mode let through."""
    found = parsed.findings
    if found.dropped:
        entry["dropped"] = found.dropped
        request.id_lines += header_line(DROPPED_HEADER, ", ".join(found.dropped))
    if found.observe:
        noted = [{"code": code, "field": name} for code, name in found.would_refuse]
        if noted := noted + [{"code": code} for code in excused if code]:
            entry["would_refuse"] = noted


async def admit(
    request: HttpRequest,
    admission: Admitter,
    bound: stamp.Bound,
    settings: ConfigFile,
    entry: dict[str, Any],
) -> tuple[int | None, str | None]:
    """The prompt's tokens, or else the code of a refusal that observe mode sets aside."""
    try:
        entry["input_tokens"] = await count(request, admission, bound, entry["tenant"])
    except Refusal as refusal:
        if settings.observe and refusal.code in OBSERVED:
            return None, refusal.code
        raise
    return entry["input_tokens"], None


async def count(request: HttpRequest, admission: Admitter, bound: stamp.Bound, tenant: str) -> int:
    return await _unless_left(request, admission.admit(bound, tenant))


class _Canceller:
    """Stands where a reply's producer will, to hear of the client's leaving."""

    def __init__(self, task: asyncio.Future[Any]) -> None:
        self._task = task

    def set_paused(self, paused: bool) -> None:
        """Nothing is being sent yet."""

    def client_left(self) -> None:
        self._task.cancel()


async def _unless_left(request: HttpRequest, work: Awaitable[_T]) -> _T:
    task = asyncio.ensure_future(work)
    request.producer = _Canceller(task)
    if request.left:
        task.cancel()
    try:
        return await task
    except asyncio.CancelledError:
        if request.left:
            raise ClientLeft from None
        raise
    finally:
        request.producer = None
        del task  # its exception's traceback leads back here, and would keep the body
