"""Bind the arguments of a LiteLLM call to one tenant. Nothing here imports LiteLLM."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import msgspec

from kvfence.gateway.refusal import Refusal
from kvfence.gateway.stamp import Binding, bind, parse
from kvfence.gateway.stamp.headers import SALT_HEADER
from kvfence.salt import derive_salt, keyed_digest
from kvfence.wire.messages import Route

TENANT_HEADER = "x-tenant-id"
ROUTES = {
    "acompletion": Route.CHAT,
    "atext_completion": Route.COMPLETIONS,
    "aresponses": Route.RESPONSES,
    "anthropic_messages": Route.MESSAGES,
    "aembedding": Route.EMBEDDINGS,
}
_MAX_TENANT = 256
_DASHBOARD = "litellm-dashboard"  # the team of everyone who signs in to LiteLLM's pages

# LiteLLM mixes its own arguments with the caller's body. Only these stay, because many of the
# rest set headers, fields or the cache's key: `fallbacks`, `additional_drop_params`, `cache_key`.
_KEPT = frozenset(
    {
        *("metadata", "litellm_metadata", "proxy_server_request", "secret_fields", "user"),
        *("litellm_call_id", "litellm_logging_obj", "litellm_session_id", "litellm_trace_id"),
        *("timeout", "request_timeout", "stream_timeout", "client_side_timeout", "num_retries"),
        *("tags", "guardrails", "disable_fallbacks", "drop_params", "allowed_model_region"),
        *("ttl", "turn_off_message_logging", "litellm_disabled_callbacks", "_router_weights"),
        *("success_callback", "failure_callback", "litellm_trusted_callback_vars"),
    }
)
_CACHE_CONTROLS = ("no-cache", "no-store", "ttl", "s-maxage", "s-max-age", "use-cache")
_NARROWING = ("cache_salt", "extra_key")


class _Stamp(str):
    """A value that `bind_call` set. No JSON from a caller decodes to this type."""


def tenant_of(team: str | None, user: str | None) -> str:
    """The key's team, or else `user:ID`. Escaping keeps any team's name apart from a user's."""
    if team and team != _DASHBOARD:
        tenant = quote(team, safe="@")
    elif user:
        tenant = "user:" + quote(user, safe="@")
    else:
        raise Refusal(403, "no_tenant", "This key belongs to no team. Ask for one that does.")
    if len(tenant) > _MAX_TENANT:
        raise Refusal(403, "no_tenant", f"This key's tenant has over {_MAX_TENANT} characters.")
    return tenant


def bind_call(
    data: Mapping[str, Any], call_type: str, tenant: str, secret: bytes | None, namespace: str = ""
) -> dict[str, Any]:
    """Return the call's arguments, salted with `secret`, or with none, named for the gateway."""
    if (route := ROUTES.get(call_type)) is None:
        raise Refusal(403, "route_not_served", "This route cannot be kept to one tenant.")
    kept = {name: data[name] for name in _own_names(data)}
    nested = data.get("extra_body") or {}
    if not isinstance(nested, dict):
        raise Refusal(400, "invalid_field", "`extra_body` must be an object.", "extra_body")
    sent = {name: value for name, value in (nested | dict(data)).items() if name not in kept}
    parsed = parse(route, msgspec.json.encode(sent, enc_hook=repr), drop_unknown=True)
    if secret is None:
        fields = dict(parsed.fields)
        body = {name: fields.pop(name) for name in _NARROWING if name in fields}
        headers = {TENANT_HEADER: _Stamp(tenant)}
    else:
        # The gateway's salt for `scope = "tenant"`, so that moving behind one keeps the cache.
        salt = derive_salt(secret, "cache", tenant, "tenant", "", "")
        fields = bind(parsed, Binding(salt, ())).fields
        body = {"cache_salt": _Stamp(fields.pop("cache_salt"))}
        headers = {SALT_HEADER: body["cache_salt"]}
    cache = _cache_controls(data.get("cache"), tenant, namespace)
    return fields | kept | {"extra_headers": headers, "extra_body": body, "cache": cache}


def is_bound(arguments: Mapping[str, Any], *, salted: bool) -> bool:
    """Whether a call that is about to leave LiteLLM still has what `bind_call` gave it."""
    holder, name = ("extra_body", "cache_salt") if salted else ("extra_headers", TENANT_HEADER)
    found = arguments.get(holder)
    return isinstance(found, Mapping) and isinstance(found.get(name), _Stamp)


def _own_names(data: Mapping[str, Any]) -> set[str]:
    """The arguments that are for LiteLLM itself, and stay as they are."""
    names = set(_KEPT) | set(data.get("litellm_trusted_callback_vars") or ())
    # A team's router settings arrive under a name that a caller can send too.
    if "router_settings_override" in data["proxy_server_request"]["body"]:
        message = "`router_settings_override` is refused."
        raise Refusal(400, "field_not_allowed", message, "router_settings_override")
    return (names | {"router_settings_override"}) & data.keys()


def _cache_controls(asked: object, tenant: str, namespace: str) -> dict[str, Any]:
    given = asked if isinstance(asked, dict) else {}
    controls = {name: given[name] for name in _CACHE_CONTROLS if name in given}
    own = keyed_digest(b"", "kvfence/replies/v1", tenant, str(given.get("namespace", "")))
    return controls | {"namespace": f"{namespace}:{own}" if namespace else own}
