"""A request's way through the gateway: who sent it, where it may go, and whether it fits."""

import asyncio
import math
import time
from functools import partial
from typing import Any
from urllib.parse import unquote

import msgspec

from kvfence.gateway.access_log import AccessLog, field_name
from kvfence.gateway.auxiliary import AUXILIARY_ROUTES, forward_auxiliary
from kvfence.gateway.forwarding import Snapshot, forward
from kvfence.gateway.http import ClientLeft, HttpRequest
from kvfence.gateway.metrics import Counts
from kvfence.gateway.quotas import Quotas
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.stored import STORED_PATH, serve_stored
from kvfence.gateway.tenants import Principal
from kvfence.gateway.tracing import request_ids, trace_id
from kvfence.wire.messages import Route

_ROUTES = {route.path: route for route in Route}
_MODELS = "/v1/models"
_HEALTH = ("/healthz", "/readyz")


class Pipeline:
    def __init__(self, snapshot: Snapshot, log: AccessLog, counts: Counts) -> None:
        self.snapshot = snapshot
        self.quotas = Quotas()
        self._log = log
        self._counts = counts
        self._ids = request_ids()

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
        name = entry["request_id"] = next(self._ids)
        # OpenAI's SDKs read the first, and Anthropic's the second.
        request.id_lines = f"x-request-id: {name}\r\nrequest-id: {name}\r\n".encode()
        if "traceparent" in request.headers:
            entry["trace_id"] = trace_id(request.headers)
        try:
            await self._decide(request, route, entry)
        except Refusal as refusal:
            other = AUXILIARY_ROUTES.get(request.path)
            _refuse(request, other.like if other else route, refusal, entry)
        except ClientLeft:
            entry["decision"] = "client_left"
        except asyncio.CancelledError:
            entry["decision"] = "cut_at_shutdown"
            raise
        finally:
            seconds = time.monotonic() - started
            entry["seconds"] = int(seconds * 10_000 + 0.5) / 10_000  # `round` goes through text
            self._counts.request(entry["route"], entry["decision"], seconds)
            settings = self.snapshot.config.settings
            if settings.usage and "tenant" in entry and (route or "usage" in entry):
                self._counts.usage.add(entry, settings.usage_tenants)
            if "dropped" in entry or "would_refuse" in entry:
                self._counts.fields(route or "other", entry)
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
        listing = auxiliary = stored = None
        if route is None:
            if auxiliary := AUXILIARY_ROUTES.get(request.path):
                entry["route"] = auxiliary.name
            elif stored := STORED_PATH.fullmatch(request.path):
                entry["route"] = "stored_response"
            elif not (listing := f"{request.path}/".startswith(f"{_MODELS}/")):
                raise Refusal(404, "route_unknown", "The gateway does not serve this route.")
        principal = snapshot.tenants.authenticate(request.headers, request.peer)
        entry["tenant"] = principal.tenant
        request.identify(principal.tenant)
        if request.method != ("GET" if listing else "POST") and not stored:
            raise Refusal(405, "method_not_allowed", "This route does not take that method.")
        if listing:
            _list_models(request, snapshot, principal)
            entry["decision"], entry["status"] = "listed", 200
            return
        limits = snapshot.config.settings.limits
        size = request.counted
        self.quotas.enter(principal.tenant, size, principal.concurrency, limits, time.monotonic())
        if request.length is None or "content-encoding" in request.headers:
            request.on_growth = partial(self.quotas.grow, principal.tenant, limits)
        try:
            if rate := principal.requests_per_minute:
                self.quotas.count_request(principal.tenant, rate, time.monotonic())
            if route:
                await forward(request, route, snapshot, principal, self.quotas, entry)
            elif auxiliary:
                await forward_auxiliary(request, auxiliary, snapshot, principal, self.quotas, entry)
            elif stored:
                owner = snapshot.tenants.owner(principal)
                await serve_stored(request, stored, snapshot.fleet.backends, owner, entry)
        finally:
            request.on_growth = None
            self.quotas.leave(principal.tenant, request.counted)


def _refuse(
    request: HttpRequest, route: Route | None, refusal: Refusal, entry: dict[str, Any]
) -> None:
    entry["decision"], entry["status"] = refusal.code, refusal.status
    if refusal.param:
        entry["field"] = field_name(refusal.param)
    if refusal.detail:
        entry["detail"] = refusal.detail
    headers = []
    if refusal.status in (429, 503):
        headers = [("retry-after", str(math.ceil(refusal.retry_seconds)))]
    request.respond(refusal.status, refusal.body(route), headers)


def _list_models(request: HttpRequest, snapshot: Snapshot, principal: Principal) -> None:
    dedicated = snapshot.tenants.handling(principal, request.headers).dedicated
    models = snapshot.fleet.models(principal, dedicated)
    document: object = {"object": "list", "data": list(models.values())}
    if name := unquote(request.path.removeprefix(_MODELS)[1:]):
        if name not in models:
            raise Refusal(404, "model_not_found", "That model does not exist.", "model")
        document = models[name]
    request.respond(200, msgspec.json.encode(document))
