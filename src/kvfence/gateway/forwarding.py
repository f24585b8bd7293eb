"""The choice of an upstream for a request, and the relay of its reply."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from kvfence.gateway import stamp
from kvfence.gateway.backend import Backend
from kvfence.gateway.config import Config
from kvfence.gateway.fleet import Fleet
from kvfence.gateway.http import HttpOutcome, HttpRequest
from kvfence.gateway.http.relay import Rewriter
from kvfence.gateway.quotas import Quotas
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.tenants import Principal, Tenants
from kvfence.gateway.usage import metered
from kvfence.wire.messages import Route


@dataclass(frozen=True)
class Snapshot:
    """All that one configuration gives. A request keeps the one that it began with."""

    config: Config
    tenants: Tenants
    fleet: Fleet


async def forward(
    request: HttpRequest,
    route: Route,
    snapshot: Snapshot,
    principal: Principal,
    quotas: Quotas,
    entry: dict[str, Any],
) -> None:
    limits = snapshot.config.settings.limits
    backend, bound, one_stream = await _bind(request, route, snapshot, principal, entry)
    tokens = None
    if not backend.admission.fits_by_size(bound):
        tokens = entry["input_tokens"] = await backend.admission.admit(bound)
    rewriter: Rewriter | None = None
    if route is Route.RESPONSES:
        rewriter = bound.rewriter(await _conversation_tokens(backend, bound, tokens))
    safe = None
    if not backend.cancels_safely:
        # Only a streamed token shows that a transfer is over, and only its own sequence's.
        safe = stamp.has_token(route) if one_stream else lambda _: False
    body, headers = bound.body, stamp.upstream_headers(bound, request.headers)
    del bound  # a stream can last minutes, and a parsed body is larger than its bytes
    if snapshot.config.settings.usage:
        body, rewriter = metered(route, body, rewriter, entry)
    relayed = await backend.pool.relay(
        request,
        route.path,
        headers,
        body,
        idle_seconds=limits.upstream_idle_seconds,
        rewrite=rewriter,
        safe_to_cancel=safe,
    )
    if relayed.left:
        quotas.count_abort(principal.tenant, limits.aborts_per_minute, time.monotonic())
    elif relayed.outcome is HttpOutcome.DENIED:
        raise Refusal(502, "upstream_denied", "The upstream refused the gateway's own key.")
    elif relayed.status is None:
        status = 504 if relayed.outcome is HttpOutcome.TIMEOUT else 502
        raise Refusal(status, f"upstream_{relayed.outcome}", "The upstream did not answer.")
    done = relayed.outcome is HttpOutcome.DONE
    entry["decision"] = "forwarded" if done else f"forwarded_{relayed.outcome}"
    entry["status"] = relayed.status


async def _bind(
    request: HttpRequest,
    route: Route,
    snapshot: Snapshot,
    principal: Principal,
    entry: dict[str, Any],
) -> tuple[Backend, stamp.Bound, bool]:
    """Stamp the request for the first upstream that may take it. Say if it streams one sequence."""
    tenants, depth = snapshot.tenants, snapshot.config.settings.limits.depth
    handling = tenants.handling(principal, request.headers)
    entry["class"] = handling.name
    body = await request.read()
    entry["bytes"] = len(body)
    salt, owner = tenants.salt(principal, handling, time.time()), tenants.owner(principal)
    candidates = snapshot.fleet.candidates(principal.tenant, handling.dedicated)
    extra_fields = snapshot.fleet.extra_fields
    worst: tuple[int, str, str, str | None] | None = None
    parsed = None
    for backend in candidates:
        upstream = backend.upstream
        if route not in upstream.routes:
            worst = worst or (404, "route_absent", "The gateway does not serve this route.", None)
            continue
        parsed = parsed or stamp.parse(route, body, depth=depth, extra_fields=extra_fields)
        try:
            if why := backend.admission.not_ready:
                raise Refusal(503, "upstream_not_ready", f"The upstream is not ready: {why}")
            model = backend.base_of(parsed.model, principal.loras)
            if not (model and principal.may_use(parsed.model, model)):
                raise Refusal(404, "model_not_found", "That model does not exist.", "model")
            marker = upstream.isolation == "marker"
            binding = stamp.Binding(salt, owner, principal.loras, marker, backend.name)
            own = parsed
            if any(n in parsed.fields for n in extra_fields if n not in upstream.extra_fields):
                own = stamp.parse(route, body, depth=depth, extra_fields=upstream.extra_fields)
            bound = stamp.bind(own, binding)
            backend.require_open(model, route, bound.shape)
        except Refusal as refusal:
            # An upstream that has the model says more than those that have not. The exception is
            # not kept, as its traceback would hold the body until the next garbage collection.
            if worst is None or worst[0] == 404:
                worst = refusal.status, refusal.code, refusal.message, refusal.param
        else:
            entry["upstream"] = backend.name
            if model in backend.admission.models:  # any other name is the caller's own text
                entry["model"] = model
            return backend, bound, parsed.stream and parsed.sequences == 1
    message = f"No upstream takes your requests of the class {handling.name}."
    raise Refusal(*worst or (403, "no_upstream_for_class", message, None))


async def _conversation_tokens(backend: Backend, bound: stamp.Bound, counted: int | None) -> int:
    """The most that a stored response can hold, or 0 if that is unknown.

    A stream gives its id before its usage. Size alone would overstate each turn by thousands.
    """
    fields, admission = bound.fields, backend.admission
    reply = fields.get("max_output_tokens")
    if type(reply) is not int or reply < 1:
        return 0
    stored_stream = fields.get("stream") and fields.get("store") is not False
    if counted is None and stored_stream and not admission.single_node:
        with suppress(Refusal):
            counted = await admission.admit(bound)
    return (counted or admission.upper_bound(bound)) + reply
