"""Responses that an upstream has stored. Only the holder of a sealed id's key can reach one."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from kvfence.gateway import stamp
from kvfence.gateway.backend import Backend
from kvfence.gateway.failures import FAILED, unanswered
from kvfence.gateway.http import FETCH_SCOPE, HttpOutcome, HttpRequest, UpstreamError
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.stamp.ids import unseal
from kvfence.gateway.stamp.rewriter import rewrite_stored, used_tokens
from kvfence.wire.messages import Route

STORED_PATH = re.compile(r"/v1/responses/(?P<id>[^/]+)(?P<cancel>/cancel)?")

_SECONDS = 30
_REMEMBERED = 2**14  # sizes, for each upstream and worker


async def serve_stored(
    request: HttpRequest,
    path: re.Match[str],
    backends: list[Backend],
    owner: tuple[str, ...],
    entry: dict[str, Any],
) -> None:
    """Retrieve, cancel or delete a response, on the upstream that made it."""
    if request.method not in (("POST",) if path["cancel"] else ("GET", "DELETE")):
        raise Refusal(405, "method_not_allowed", "This route does not take that method.")
    for backend in backends:
        with suppress(Refusal):
            name, _ = unseal(path["id"], owner, backend.name)
            break
    else:
        raise _not_found()
    entry["upstream"] = backend.name
    FETCH_SCOPE.set(owner)
    body = b"" if path["cancel"] else None
    target = _path(name) + (path["cancel"] or "")
    try:
        status, _, reply = await backend.pool.fetch(request.method, target, body, timeout=_SECONDS)
    except UpstreamError as error:
        raise unanswered(error.outcome) from None
    if status in (401, 403):
        raise unanswered(HttpOutcome.DENIED)
    if status >= 500:
        raise Refusal(status, "upstream_error", FAILED)
    if status == 404:
        raise _not_found()
    if status == 405:
        raise Refusal(405, "method_not_allowed", "This model's server does not take that method.")
    if status == 200:
        marked = backend.upstream.isolation == "marker"
        reply = rewrite_stored(reply, name, path["id"], owner, backend.name, marked=marked)
    request.respond(status, reply)
    entry["decision"], entry["status"] = "forwarded", status


def remember_size(backend: Backend, sealed: str, tokens: int) -> None:
    sizes = backend.response_sizes
    sizes[sealed] = tokens
    if len(sizes) > _REMEMBERED:
        sizes.popitem(last=False)


async def with_history(backend: Backend, bound: stamp.Bound, sealed: str) -> stamp.Bound:
    """A follow-up, with its conversation's true size where that can be had.

    A stream shows its id before its usage, so that id holds no size or a generous one. The worker
    that relayed the stream remembers the true size, and any other asks the upstream.
    """
    tokens, stated = backend.response_sizes.get(sealed), bound.history_tokens
    limit = backend.admission.limit_of(bound.fields.get("model")) or 0
    if tokens is None and (stated is None or 2 * stated > limit):
        name = bound.fields["previous_response_id"]
        with suppress(UpstreamError, msgspec.DecodeError, ValueError, RecursionError):
            status, _, reply = await backend.pool.fetch("GET", _path(name), timeout=_SECONDS)
            members = msgspec.json.decode(reply, type=dict[str, msgspec.Raw])
            if status == 200 and msgspec.json.decode(members.get("id", b"")) == name:
                tokens = used_tokens(members)
    return replace(bound, history_tokens=tokens) if tokens else bound


def _path(name: str) -> str:
    return f"{Route.RESPONSES.path}/{quote(name, safe='')}"


def _not_found() -> Refusal:
    return Refusal(404, "response_not_found", "The response was not found.")
