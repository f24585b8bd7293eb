"""The choice of an upstream for a request, and the relay of its reply."""

import time
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from kvfence.gateway import intake, stamp, stored
from kvfence.gateway.backend import Backend
from kvfence.gateway.config import Config
from kvfence.gateway.failures import Refusals, unanswered
from kvfence.gateway.fleet import Fleet
from kvfence.gateway.http import FETCH_SCOPE, HttpOutcome, HttpRequest
from kvfence.gateway.http.relay import Relayed, Rewriter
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
    # Two steps, so that every copy of the prompt is freed before a stream of minutes.
    relaying = await _choose(request, route, snapshot, principal, entry)
    conclude(await relaying, snapshot, principal, quotas, entry)


def conclude(
    relayed: Relayed,
    snapshot: Snapshot,
    principal: Principal,
    quotas: Quotas,
    entry: dict[str, Any],
) -> None:
    """Note how a relay ended, or refuse the request if the caller is still unanswered."""
    if relayed.left:
        per_minute = snapshot.config.settings.limits.aborts_per_minute
        quotas.count_abort(principal.tenant, per_minute, time.monotonic())
    elif relayed.status is None or relayed.outcome is HttpOutcome.DENIED:
        raise unanswered(relayed.outcome)
    done = relayed.outcome is HttpOutcome.DONE
    entry["decision"] = "forwarded" if done else f"forwarded_{relayed.outcome}"
    entry["status"] = relayed.status


async def _choose(
    request: HttpRequest,
    route: Route,
    snapshot: Snapshot,
    principal: Principal,
    entry: dict[str, Any],
) -> Awaitable[Relayed]:
    """The relay to the first upstream that may take the request and can be reached.

    Nothing has been written until it is awaited, so failing over here sends nothing twice.
    """
    tenants, settings = snapshot.tenants, snapshot.config.settings
    handling = tenants.handling(principal, request.headers)
    entry["class"] = handling.name
    body = await request.read()
    entry["bytes"] = len(body)
    salt, owner = tenants.salt(principal, handling, time.time()), tenants.owner(principal)
    extra_fields = snapshot.fleet.extra_fields
    refusals, parsed = Refusals(), None
    longest_unavailable = 0  # the limit of an upstream that has the model, and may be back
    closed: dict[Backend, str] = {}  # observe mode tries these last, though their route is closed
    for backend in chain(snapshot.fleet.candidates(principal.tenant, handling.dedicated), closed):
        upstream, admission = backend.upstream, backend.admission
        if route not in upstream.routes:
            if not refusals.worst:
                refusals.add(Refusal(404, "route_absent", "The gateway does not serve this route."))
            continue
        parsed = parsed or await intake.parse(
            request, route, body, settings, extra_fields, principal.tenant
        )
        try:
            model = model_of(backend, parsed, principal)
            marker = upstream.isolation == "marker"
            ids = bool(parsed.scoped) and backend.takes_media_ids(model)
            binding = stamp.Binding(salt, owner, principal.loras, marker, backend.name, ids)
            own = parsed
            if extra_fields:
                own = stamp.without_extras(parsed, set(extra_fields) - set(upstream.extra_fields))
            bound = stamp.bind(own, binding)
            if backend not in closed:
                backend.require_open(model, route, bound.shape)
        except Refusal as refusal:
            if settings.observe and refusal.code in intake.OBSERVED:
                closed[backend] = refusal.code
                continue
            refusals.add(refusal, models_known=bool(admission.models))
            if refusal.status >= 500 and admission.models:
                longest_unavailable = max(
                    longest_unavailable, admission.limit_of(parsed.model) or 0
                )
            continue
        entry["upstream"] = backend.name
        if model in admission.models:  # any other name is the caller's own text
            entry["model"] = model
        # Callers who share a cache need not share replies.
        scope = bound.salt or salt, principal.user, principal.group
        waited, tokens, excused = bound.objects > 0, None, None
        rewriter: Rewriter | None = None
        try:
            if bound.media_urls:
                waited = True
                await backend.media_hosts.check(bound.media_urls, principal.tenant)
            if bound.history_tokens != 0:
                FETCH_SCOPE.set(scope)
                bound = await stored.with_history(
                    backend, bound, own.fields["previous_response_id"]
                )
            if not await admission.fits(bound):
                waited = True
                FETCH_SCOPE.set(scope)
                tokens, excused = await intake.admit(request, admission, bound, settings, entry)
            if route is Route.RESPONSES:
                waited = True
                FETCH_SCOPE.set(scope)
                size = await _conversation_tokens(request, principal.tenant, backend, bound, tokens)
                rewriter = sealer = bound.rewriter(size)
                if sealer and bound.fields.get("store") is not False:
                    sealer.on_size = partial(stored.remember_size, backend)
            if not backend.pool.has_idle(scope):
                waited = True
                if not await backend.pool.connect(scope):
                    raise unanswered(HttpOutcome.UNREACHABLE)
            if waited and not settings.observe:  # an outage may have closed the route meanwhile
                backend.require_open(model, route, bound.shape)
        except Refusal as refusal:
            limit = admission.limit_of(parsed.model) or 0
            if refusal.status >= 500:
                longest_unavailable = max(longest_unavailable, limit)
            elif refusal.code != "context_length_exceeded" or longest_unavailable <= limit:
                raise
            refusals.add(refusal)
            continue
        intake.report(request, own, entry, closed.get(backend), excused)
        safe = None
        if not backend.cancels_safely:
            # Only a streamed token shows that a transfer is over, and only its own sequence's.
            one_stream = parsed.stream and parsed.sequences == 1
            safe = stamp.has_token(route) if one_stream else lambda _: False
        body = bound.body
        if settings.usage:
            body, rewriter = metered(route, body, rewriter, entry)
        return backend.pool.relay(
            request,
            route.path,
            stamp.upstream_headers(bound, request.headers, backend.upstream.salt_header),
            body,
            idle_seconds=settings.limits.upstream_idle_seconds,
            scope=scope,
            rewrite=rewriter,
            safe_to_cancel=safe,
        )
    raise refusals.take(handling.name)


def model_of(backend: Backend, parsed: stamp.Parsed, principal: Principal) -> str:
    model = backend.base_of(parsed.model, principal.loras)
    admission = backend.admission
    allowed = principal.may_use(parsed.model, model)
    if (why := admission.not_ready) and ((allowed and model) or not admission.models):
        detail = f"{backend.name}: {why}"
        if admission.misconfigured:
            raise Refusal(403, "model_unavailable", "This model is not available.", detail=detail)
        message = "This model is not available at the moment. Retry shortly."
        raise Refusal(503, "upstream_not_ready", message, detail=detail)
    if not (model and allowed):
        raise Refusal(404, "model_not_found", "That model does not exist.", "model")
    return model


async def _conversation_tokens(
    request: HttpRequest, tenant: str, backend: Backend, bound: stamp.Bound, counted: int | None
) -> int:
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
            counted = await intake.count(request, admission, bound, tenant)
    return (counted or await admission.size_of(bound)) + reply
