"""The address, headers and bytes of a request, as a preset and an account want them."""

from dataclasses import replace
from typing import Any

import msgspec
from multidict import CIMultiDict
from yarl import URL

from kvfence.catalog.providers import Preset
from kvfence.wire.account import Account
from kvfence.wire.dialects import DIALECTS
from kvfence.wire.endpoint import Endpoint
from kvfence.wire.messages import Request, Route

ANTHROPIC_VERSION = "2023-06-01"  # the one that look-alike servers know
_KEY_HEADERS = ("authorization", "x-api-key", "api-key")


def url(endpoint: Endpoint, preset: Preset, path: str, route: Route | None = None) -> URL:
    """Where `path`, spelt with /v1, lies. A preset never overrules a path that the user gave."""
    if endpoint.base.path == "/":
        if route and (own := preset.paths.get(route.value)):
            return endpoint.url(own)
        if endpoint.version is None:
            endpoint = replace(endpoint, version=preset.base_path)
    return endpoint.url(path)


def headers(preset: Preset, account: Account, request: Request | None = None) -> CIMultiDict[str]:
    """Each layer replaces the one before, and the account's own come last."""
    sent: CIMultiDict[str] = CIMultiDict()
    key_headers = [preset.key_header]
    if request:
        if request.extras.affinity and preset.affinity_header:
            sent[preset.affinity_header] = request.extras.affinity
        sent.update({k: v for k, v in request.extras.headers.items() if _harmless(k)})
        sent["Content-Type"] = "application/json"
        if request.route is Route.MESSAGES and "anthropic-version" not in preset.headers:
            # A look-alike may take either of the two ways in which Anthropic has taken keys.
            sent["anthropic-version"] = ANTHROPIC_VERSION
            key_headers.append("x-api-key")
    sent.update(preset.headers)
    for name in key_headers if account.key else ():
        sent[name] = f"Bearer {account.key}" if name == "Authorization" else f"{account.key}"
    sent.update(account.headers)
    return sent


def _harmless(header: str) -> bool:
    """A second credential could outrank the account's own, even under another name."""
    return header.lower() not in _KEY_HEADERS


def body(preset: Preset, account: Account, request: Request) -> bytes:
    extras, route = request.extras, request.route
    if extras.cache_through and route.value not in preset.cache_control:
        request = replace(request, extras=replace(extras, cache_through=0))
    fields: dict[str, Any] = DIALECTS[route].body(request)
    if affinity_field := preset.affinity_fields.get(route.value):
        fields[affinity_field] = extras.affinity
    fields |= {**account.body, **request.fields}
    own = msgspec.json.encode({k: v for k, v in fields.items() if v is not None})
    members = (extras.first_member.encode(), own[1:-1], extras.last_member.encode())
    return b"{%b}" % b",".join(filter(None, members))
