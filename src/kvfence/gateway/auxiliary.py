"""The routes that generate nothing: counting, tokenizing, scoring and reranking."""

import time
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from kvfence.gateway import intake, stamp
from kvfence.gateway.backend import Backend
from kvfence.gateway.failures import Refusals, unanswered
from kvfence.gateway.forwarding import Snapshot, conclude, model_of
from kvfence.gateway.http import FETCH_SCOPE, HttpOutcome, HttpRequest
from kvfence.gateway.quotas import Quotas
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.settings import ConfigFile, Upstream
from kvfence.gateway.stamp.parsing import MAX_SEQUENCES
from kvfence.gateway.tenants import Principal
from kvfence.gateway.usage import UsageMeter
from kvfence.wire.messages import Route

_QUERIES = ("query", "queries", "text_1", "data_1")
_DOCUMENTS = ("documents", "items", "text_2", "data_2")
_INSTRUCTIONS = ("instruct", "instruction")
_TEMPLATE = 128  # tokens that a reranker's template puts around a pair
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


@dataclass(frozen=True)
class AuxiliaryRoute:
    name: str  # of its table in routes.toml, and in the log
    like: Route = Route.CHAT  # whose errors and headers it has
    runs_model: bool = False  # and so uses the prefix cache


_TOKENIZE, _DETOKENIZE = AuxiliaryRoute("tokenize"), AuxiliaryRoute("detokenize")
_SCORE, _RERANK = (AuxiliaryRoute(name, runs_model=True) for name in ("score", "rerank"))
AUXILIARY_ROUTES = {
    "/v1/messages/count_tokens": AuxiliaryRoute("count_tokens", Route.MESSAGES),
    "/v2/rerank": _RERANK,
    **{
        f"{version}/{route.name}": route
        for route in (_TOKENIZE, _DETOKENIZE, _SCORE, _RERANK)
        for version in ("", "/v1")
    },
}


async def forward_auxiliary(
    request: HttpRequest,
    route: AuxiliaryRoute,
    snapshot: Snapshot,
    principal: Principal,
    quotas: Quotas,
    entry: dict[str, Any],
) -> None:
    """Relay the request, on the caller's own path, to the first upstream that may take it."""
    tenants, settings = snapshot.tenants, snapshot.config.settings
    handling = tenants.handling(principal, request.headers)
    entry["class"] = handling.name
    body = await request.read()
    entry["bytes"] = len(body)
    parsed = await intake.parse(
        request, route.like, body, settings, (), principal.tenant, table=route.name
    )
    salt, owner = tenants.salt(principal, handling, time.time()), tenants.owner(principal)
    scope = salt, principal.user, principal.group
    FETCH_SCOPE.set(scope)
    refusals = Refusals()
    for backend in snapshot.fleet.candidates(principal.tenant, handling.dedicated):
        try:
            model = model_of(backend, parsed, principal)
            _require_open(route, backend.upstream)
            ids = backend.takes_media_ids(model)
            binding = stamp.Binding(salt, owner, principal.loras, place=backend.name, media_ids=ids)
            bound = stamp.bind(parsed, binding)
            await backend.media_hosts.check(bound.media_urls, principal.tenant)
            excused = None
            if route.runs_model:
                excused = await _admit_pairs(request, backend, bound, settings, entry)
            if not (backend.pool.has_idle(scope) or await backend.pool.connect(scope)):
                raise unanswered(HttpOutcome.UNREACHABLE)
        except Refusal as refusal:
            refusals.add(refusal, models_known=bool(backend.admission.models))
            continue
        entry["upstream"] = backend.name
        if model in backend.admission.models:
            entry["model"] = model
        intake.report(request, parsed, entry, excused)
        if backend.upstream.isolation == "marker":
            bound = _unsalted(bound)
        meter = None
        if settings.usage and route.runs_model:
            meter = UsageMeter(entry, None, hide=False)
        relayed = await backend.pool.relay(
            request,
            request.path,
            stamp.upstream_headers(bound, request.headers, backend.upstream.salt_header),
            bound.body,
            idle_seconds=settings.limits.upstream_idle_seconds,
            scope=scope,
            rewrite=meter,
            safe_to_cancel=None if backend.cancels_safely else lambda _: not route.runs_model,
        )
        conclude(relayed, snapshot, principal, quotas, entry)
        return
    raise refusals.take(handling.name)


def _require_open(route: AuxiliaryRoute, upstream: Upstream) -> None:
    """No reply to a score tells of a cache hit, so the gateway cannot prove its salt."""
    if route.like is Route.MESSAGES and Route.MESSAGES not in upstream.routes:
        raise Refusal(404, "route_absent", "The gateway does not serve this route.")
    if route.runs_model and route.name not in upstream.unproven_routes:
        detail = "it uses the prefix cache and has no proof: see `unproven_routes`"
        raise Refusal(403, "route_closed", "This route is not open for that model.", detail=detail)


def _unsalted(bound: stamp.Bound) -> stamp.Bound:
    """For a server that knows no salt, and may refuse the field."""
    members = _members(bound.body)
    del members["cache_salt"]
    return replace(bound, body=msgspec.json.encode(members), salt="")


async def _admit_pairs(
    request: HttpRequest,
    backend: Backend,
    bound: stamp.Bound,
    settings: ConfigFile,
    entry: dict[str, Any],
) -> str | None:
    """Each prompt is a query and a document, so the longest of each must fit together.

    Returns the code of a refusal that observe mode sets aside.
    """
    admission, fields = backend.admission, bound.decoded().fields

    def batch(name: str, before: int) -> stamp.Bound:
        value = fields[name]
        prompts = len(value) if type(value) is list and type(value[0]) is not int else 1
        if prompts > MAX_SEQUENCES:
            message = f"`{name}` has over {MAX_SEQUENCES:,} prompts."
            raise Refusal(400, "too_many_sequences", message, name)
        inputs = {"model": fields.get("model"), "input": value}
        return stamp.Bound(Route.EMBEDDINGS, inputs, b"", history_tokens=before, objects=prompts)

    # A single node refuses by itself a prompt that its template makes too long.
    margin = 0 if admission.single_node else _TEMPLATE
    groups = [
        [n for n in names if fields.get(n)] for names in (_INSTRUCTIONS, _QUERIES, _DOCUMENTS)
    ]
    size = margin
    for names in groups:
        size = max([await admission.size_of(batch(n, size)) for n in names], default=size)
    if size <= (admission.limit_of(fields.get("model")) or 0):
        return None
    tokens = margin
    for names in groups:
        before = tokens
        for name in names:
            try:
                counted, excused = await intake.admit(
                    request, admission, batch(name, before), settings, entry
                )
            except Refusal as refusal:
                refusal.param = refusal.param and name
                raise
            if counted is None:
                return excused
            tokens = max(tokens, counted)
    return None
