"""Finding an endpoint's model, its context length and the routes that answer."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kvfence.audit.length_schedule import MAX_CONTEXT, MIN_CONTEXT, UNKNOWN_CEILING
from kvfence.audit.options import AuditOptions
from kvfence.audit.records import Exchange, Step, Unserved
from kvfence.audit.route_profile import RouteProfile
from kvfence.audit.runner import BASE_TIMEOUT_SECONDS, Runner
from kvfence.catalog import providers
from kvfence.errors import InputError, OutageError
from kvfence.wire.account import Account
from kvfence.wire.client import Client
from kvfence.wire.dialects import count, dig
from kvfence.wire.messages import Ending, Reply, Route
from kvfence.wire.refusals import context_length_in, hide

_CONTEXT_FIELDS = (
    ("max_model_len",),
    ("context_length",),
    ("context_window",),
    ("max_context_length",),
    ("max_input_tokens",),
    ("meta", "n_ctx"),
)
_NOT_OFFERED = re.compile(
    r"chat template|not a chat model|(?:does not|doesn't) support .{0,30}API"
    r"|not supported (?:in|by|for) (?:the|this) .{0,30}(?:endpoint|model)"
    r"|(?:does not|doesn't) support (?:embeddings?|chat|completions?|generate)\b"
    r"|not (?:appear to be )?an embedding model|operation does not work with the specified model"
    # llama.cpp: a generating model asked to embed, and an embedding model asked to generate.
    r"|pooling type 'none'|context does not (?:support )?logits",
    re.I,
)
_REPLY_CAP = re.compile(r"max_(?:output_|completion_|new_)?tokens")
_LEAST_REPLY_TOKENS = (3, 16)  # SGLang's responses, then OpenAI
# Should a request for too long a reply be accepted, these end it at once. Responses has no stop.
_STOPS: dict[Route, dict[str, list[str]]] = {
    Route.COMPLETIONS: {"stop": [" ", "\n", "e", "."]},
    Route.CHAT: {"stop": [" ", "\n", "e", "."]},
    Route.MESSAGES: {"stop_sequences": ["e", "o", "."]},  # Anthropic refuses blank ones
    Route.RESPONSES: {},
}
_HELLO_TOKENS = 48
_EMBEDDED_HELLO_TOKENS = 4

Listing = dict[str, Any]  # the entries of /v1/models, by id


@dataclass(frozen=True)
class Model:
    name: str
    context_length: int | None
    provider: str = providers.GENERIC
    own_models: Mapping[str, str] = field(default_factory=dict)  # by account, where not `name`


async def discover_model(client: Client, options: AuditOptions) -> Model:
    """Read the accounts' `/v1/models`, which costs no tokens, and give the client its preset."""
    named = [account.model or options.model for account in options.accounts]
    if not all(name.isprintable() for name in named if name):
        raise InputError("--model holds a character that cannot be printed")
    known = _known_preset(options)
    client.preset = known or client.preset
    first, *others = options.accounts
    reply, models = await _list_models(client, options, first)
    if reply.ending is Ending.UNREACHABLE:
        raise OutageError(f"cannot reach {client.endpoint}: {reply.error}")
    problem = reply.error if reply.status in (None, 200) else f"HTTP {reply.status}: {reply.error}"
    if not (models or named[0]):
        if reply.ending is Ending.DENIED:
            raise _denied(first, problem)
        raise _error(reply)(
            f"{client.endpoint} lists no model at /v1/models ({problem or 'none in the reply'}):"
            " check the URL, or name the model with --model"
        )
    lists = [models]
    for account in others:
        # Accounts that differ only by a body field are one to a GET.
        asks = account.model or not options.model
        asks = asks and replace(account, name=first.name, body=first.body) != first
        own = (await _list_models(client, options, account))[1] if asks else {}
        lists.append(own or models)
    names = [
        name or _choose_model(own, lists, named[0], client)
        for name, own in zip(named, lists, strict=True)
    ]
    owner = dig(models.get(names[0]) or next(iter(models.values()), None), "owned_by")
    client.preset = known or providers.by_owner(owner) or client.preset
    advertised = filter(None, map(_advertised_context, names, lists))
    context = options.context_length or min(advertised, default=None)
    differing = {a.name: n for a, n in zip(options.accounts, names, strict=True) if n != names[0]}
    return Model(names[0], context, client.preset.name, differing)


async def _list_models(
    client: Client, options: AuditOptions, account: Account
) -> tuple[Reply, Listing]:
    timeout = min(options.timeout or BASE_TIMEOUT_SECONDS, BASE_TIMEOUT_SECONDS)
    reply, listing = await client.get(account, "/v1/models", timeout)
    entries = listing if isinstance(listing, list) else dig(listing, "data")
    return reply, {
        name: entry
        for entry in (entries if isinstance(entries, list) else [])
        if isinstance(name := dig(entry, "id"), str)
    }


def _advertised_context(name: str, models: Listing) -> int | None:
    """An adapter that states no context has its parent's."""
    parent = dig(models.get(name), "parent")
    entries = (models.get(name), models.get(parent) if isinstance(parent, str) else None)
    stated = (_context(count(dig(entry, *path))) for entry in entries for path in _CONTEXT_FIELDS)
    return next(filter(None, stated), None)


def _known_preset(options: AuditOptions) -> providers.Preset | None:
    """The preset that needs no request to tell."""
    if options.provider is None:
        preset = providers.by_host(options.endpoint.base.host or "")
    else:
        preset = providers.named(options.provider)
    bases = [(account.endpoint or options.endpoint).base for account in options.accounts]
    if preset and "ACCOUNT_ID" in preset.base_path and any(base.path == "/" for base in bases):
        raise InputError(f"a {preset.title} URL must end in {preset.base_path}")
    return preset


def _choose_model(models: Listing, lists: list[Listing], first: str | None, client: Client) -> str:
    """The first account's named model, the one base model, or the one that is this list's own."""
    if first and (first in models or not models):
        return first
    # Adapters have a parent, and aliases share a root.
    bases = {str(e.get("root") or name): name for name, e in models.items() if not e.get("parent")}
    if len(bases) == 1:
        return next(name for name, entry in models.items() if not entry.get("parent"))
    own = [name for name in models if not all(name in other for other in lists)] or list(models)
    if len(own) == 1:
        return own[0]
    some = hide(", ".join(name[:60] for name in list(models)[:5]), client.secrets)
    raise InputError(f"the endpoint serves {len(models)} models ({some}): choose one with --model")


def _context(tokens: int | None) -> int | None:
    """Engines with no limit of their own advertise 0, or an absurd one."""
    return tokens if tokens and MIN_CONTEXT <= tokens <= MAX_CONTEXT else None


def _error(*failures: Reply | Exchange) -> type[InputError]:
    waits = (Ending.UNREACHABLE, Ending.TIMEOUT, Ending.SERVER_ERROR, Ending.THROTTLED)
    cut = (f.ending is Ending.BROKEN and f.status is None for f in failures)
    return OutageError if any(f.ending in waits for f in failures) or any(cut) else InputError


def _denied(account: Account, problem: str) -> InputError:
    advice = "check its key" if account.key or account.headers else "give a key with --key-env"
    return InputError(f"the endpoint rejects account {account.name} ({problem}): {advice}")


async def discover_routes(runner: Runner, model: Model) -> list[RouteProfile]:
    """The routes that answer. Raises InputError if none does, or if a key is wrong."""
    first, *others = runner.options.accounts
    preset, routes = runner.client.preset, runner.history.header.routes
    profiles: list[RouteProfile] = []
    failures = []
    # Where a server that embeds cannot generate, asking for an embedding first spares it the rest.
    for route in sorted(routes, key=lambda r: preset.embeds_or_generates and r.generates):
        if not runner.options.routes and (reason := _lacking(preset, route, profiles)):
            runner.record(Unserved(route=route, reason=reason, absent=True))
            continue
        profile = _profile(route, model, preset, runner.options)
        exchange = await _negotiate(runner, profile, first)
        if exchange.ok:
            profiles.append(profile)
            continue
        if exchange.status == 401 and not profiles:
            raise _denied(first, exchange.problem)
        failures.append(exchange)
        runner.record(Unserved(route=route, reason=exchange.problem, absent=_absent(exchange)))
    profiles.sort(key=lambda profile: routes.index(profile.route))
    if not profiles:
        if all(e.ending is Ending.DENIED for e in failures):
            raise _denied(first, failures[0].problem)
        problems = "; ".join(f"{e.route.path}: {e.problem}" for e in failures)
        raise _error(*failures)(f"no route of {runner.client.endpoint} answers. {problems}")
    for account in others:
        exchange = await _hello(runner, profiles[0], account)
        if exchange.ending is Ending.DENIED:
            raise _denied(account, exchange.problem)
        if not exchange.ok:
            raise _error(exchange)(f"account {account.name} gets no answer: {exchange.problem}")
    context = model.context_length or await _ask_context(runner, profiles)
    for profile in profiles:
        profile.context_length = context
        runner.record_profile(profile)
    return profiles


def _lacking(preset: providers.Preset, route: Route, found: list[RouteProfile]) -> str | None:
    """Why the route is not worth a request, if it is not."""
    if route.value in preset.lacks:
        return f"{preset.title} has no such route"
    if preset.embeds_or_generates and any(not profile.route.generates for profile in found):
        return "the server runs an embedding model"
    return None


def _absent(exchange: Exchange) -> bool:
    if exchange.ending is Ending.ABSENT or exchange.status == 403:
        return True
    declined = exchange.ending in (Ending.REFUSED, Ending.SERVER_ERROR, Ending.BROKEN)
    return declined and bool(_NOT_OFFERED.search(exchange.error))


def _profile(
    route: Route, model: Model, preset: providers.Preset, options: AuditOptions
) -> RouteProfile:
    return RouteProfile(
        route,
        model.name,
        options.stream and route.generates,
        model.context_length,
        least_reply_tokens=preset.least_reply_tokens.get(route.value, 1),
        smallest_prefix=preset.smallest_prefix,
        max_tokens_field=preset.chat_max_tokens_field if route is Route.CHAT else "max_tokens",
        own_models=model.own_models,
        fields=dict.fromkeys(preset.omitted_fields),
    )


async def _hello(runner: Runner, profile: RouteProfile, account: Account, **how: Any) -> Exchange:
    prompt, tokens = "Hello.", _EMBEDDED_HELLO_TOKENS
    if profile.route.generates:
        prompt, tokens = f"{runner.markers.nonce()}. Say hello.", _HELLO_TOKENS
    how.setdefault("max_tokens", profile.least_reply_tokens)
    return await runner.send(profile, account, Step.DISCOVER, prompt, tokens, **how)


async def _negotiate(runner: Runner, profile: RouteProfile, account: Account) -> Exchange:
    """Say hello, giving up each field that the route objects to."""
    while True:
        exchange = await _hello(runner, profile, account)
        # An engine that checks a request only once its stream has begun objects with HTTP 200.
        objects = exchange.ending is Ending.REFUSED or (
            exchange.status == 200 and _REPLY_CAP.search(exchange.error)
        )
        objection = exchange.error.lower() if objects else ""
        more = next((n for n in _LEAST_REPLY_TOKENS if n > profile.least_reply_tokens), None)
        if "max_completion_tokens" in objection and profile.max_tokens_field == "max_tokens":
            profile.max_tokens_field = "max_completion_tokens"
        elif more and _REPLY_CAP.search(objection):
            profile.least_reply_tokens = more
        elif "temperature" in objection and "temperature" not in profile.fields:
            profile.fields["temperature"] = None
        elif profile.stream and (
            "stream" in objection or (exchange.ok and exchange.prompt_tokens is None)
        ):
            profile.stream = False  # counts matter more than the time of the first token
        else:
            return exchange


async def _ask_context(runner: Runner, profiles: list[RouteProfile]) -> int | None:
    """Routers hide the context length, but an engine names it when asked for too long a reply."""
    max_tokens, budget = 2 * UNKNOWN_CEILING, runner.options.budget
    if budget is not None and budget < 2 * max_tokens:
        return None  # if accepted, the reply could overrun the budget; the sweep finds the limit
    profile = next((c for route in _STOPS for c in profiles if c.route is route), None)
    if profile is None:
        return None
    exchange = await _hello(
        runner,
        profile,
        runner.options.accounts[0],
        max_tokens=max_tokens,
        fields=_STOPS[profile.route],
        timeout=min(runner.options.timeout or 15.0, 15.0),
    )
    return _context(context_length_in(exchange.error))
