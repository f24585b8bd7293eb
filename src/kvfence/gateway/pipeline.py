"""A request's way through the gateway: who sent it, where it may go, and whether it fits."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import msgspec

from kvfence.gateway import stamp
from kvfence.gateway.access_log import AccessLog
from kvfence.gateway.backend import Backend
from kvfence.gateway.config import Config
from kvfence.gateway.fleet import Fleet
from kvfence.gateway.http import ClientLeft, HttpOutcome, HttpRequest
from kvfence.gateway.metrics import Counts
from kvfence.gateway.quotas import Quotas
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.tenants import Principal, Tenants
from kvfence.wire.messages import Route

_ROUTES = {route.path: route for route in Route}
_MODELS = "/v1/models"
_HEALTH = ("/healthz", "/readyz")
_RETRY = (("retry-after", "2"),)


@dataclass(frozen=True)
class Snapshot:
    """All that one configuration gives. A request keeps the one that it began with."""

    config: Config
    tenants: Tenants
    fleet: Fleet


class Pipeline:
    def __init__(self, snapshot: Snapshot, log: AccessLog, counts: Counts) -> None:
        self.snapshot = snapshot
        self.quotas = Quotas()
        self._log = log
        self._counts = counts

    @property
    def not_ready(self) -> list[str]:
        """Why no traffic can be taken; empty if some can."""
        snapshot = self.snapshot
        reasons = [f"{b.name}: {why}" for b in snapshot.fleet.backends if (why := b.not_ready)]
        if len(reasons) < len(snapshot.fleet.backends):
            reasons = []
        tenants = snapshot.tenants
        return reasons if tenants.ready else [*reasons, f"no JWKS yet: {tenants.problem}"]

    async def handle(self, request: HttpRequest) -> None:
        route = _ROUTES.get(request.path)
        if route is None and request.path in _HEALTH and request.method in ("GET", "HEAD"):
            self._health(request)
            return
        started = time.monotonic()
        entry: dict[str, Any] = {"event": "request", "route": route, "decision": "internal_error"}
        try:
            await self._decide(request, route, entry)
        except Refusal as refusal:
            entry["decision"], entry["status"] = refusal.code, refusal.status
            retry = _RETRY if refusal.status in (429, 503) else ()
            request.respond(refusal.status, refusal.body(route), retry)
        except ClientLeft:
            entry["decision"] = "client_left"
        except asyncio.CancelledError:
            entry["decision"] = "cut_at_shutdown"
            raise
        finally:
            seconds = time.monotonic() - started
            entry["seconds"] = round(seconds, 4)
            self._counts.request(route, entry["decision"], seconds)
            self._log.write(entry)

    def _health(self, request: HttpRequest) -> None:
        # This needs no key, so the reasons, which name upstreams, go to the metrics port and log.
        ready = request.path == "/healthz" or not self.not_ready
        request.respond(
            200 if ready else 503, b"ok\n" if ready else b"not ready\n", (), "text/plain"
        )

    async def _decide(
        self, request: HttpRequest, route: Route | None, entry: dict[str, Any]
    ) -> None:
        snapshot = self.snapshot
        listing = request.path == _MODELS or request.path.startswith(f"{_MODELS}/")
        if route is None and not listing:
            raise Refusal(404, "route_unknown", "The gateway does not serve this route.")
        principal = snapshot.tenants.authenticate(request.headers, request.peer)
        entry["tenant"] = principal.tenant
        if request.method != ("POST" if route else "GET"):
            raise Refusal(405, "method_not_allowed", "This route does not take that method.")
        if route is None:
            _list_models(request, snapshot, principal)
            entry["decision"], entry["status"] = "listed", 200
            return
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise Refusal(415, "body_encoded", "Send the body with no Content-Encoding.")
        limits = snapshot.config.settings.limits
        # A body of no stated length may be of the largest.
        size = (
            limits.body_bytes if request.length is None else min(request.length, limits.body_bytes)
        )
        self.quotas.enter(principal.tenant, size, principal.concurrency, limits, time.monotonic())
        try:
            await self._forward(request, route, snapshot, principal, entry)
        finally:
            self.quotas.leave(principal.tenant, size)

    async def _forward(
        self,
        request: HttpRequest,
        route: Route,
        snapshot: Snapshot,
        principal: Principal,
        entry: dict[str, Any],
    ) -> None:
        limits = snapshot.config.settings.limits
        backend, bound, one_stream = await _bind(request, route, snapshot, principal, entry)
        tokens = None
        if not backend.admission.fits_by_size(bound):
            tokens = entry["input_tokens"] = await backend.admission.admit(bound)
        rewriter = None
        if route is Route.RESPONSES:
            rewriter = bound.rewriter(await _conversation_tokens(backend, bound, tokens))
        safe = None
        if not backend.cancels_safely:
            # Only a streamed token shows that a transfer is over, and only its own sequence's.
            safe = stamp.has_token(route) if one_stream else lambda _: False
        body, headers = bound.body, stamp.upstream_headers(bound, request.headers)
        del bound  # a stream can last minutes, and a parsed body is larger than its bytes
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
            self.quotas.count_abort(principal.tenant, limits.aborts_per_minute, time.monotonic())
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
    worst: tuple[int, str, str, str | None] | None = None
    for backend in candidates:
        upstream = backend.upstream
        try:
            if route not in upstream.routes:
                raise Refusal(404, "route_absent", "The gateway does not serve this route.")
            parsed = stamp.parse(route, body, depth=depth, extra_fields=upstream.extra_fields)
            if why := backend.admission.not_ready:
                raise Refusal(503, "upstream_not_ready", f"The upstream is not ready: {why}")
            if not (model := backend.base_of(parsed.model, principal.loras)):
                raise Refusal(404, "model_not_found", "That model does not exist.", "model")
            marker = upstream.isolation == "marker"
            binding = stamp.Binding(salt, owner, principal.loras, marker, backend.name)
            bound = stamp.bind(parsed, binding)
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


def _list_models(request: HttpRequest, snapshot: Snapshot, principal: Principal) -> None:
    dedicated = snapshot.tenants.handling(principal, request.headers).dedicated
    models = snapshot.fleet.models(principal, dedicated)
    document: object = {"object": "list", "data": list(models.values())}
    if name := unquote(request.path.removeprefix(_MODELS)[1:]):
        if name not in models:
            raise Refusal(404, "model_not_found", "That model does not exist.", "model")
        document = models[name]
    request.respond(200, msgspec.json.encode(document))
