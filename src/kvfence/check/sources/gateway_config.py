"""The TOML file of `kvfence gateway`."""

import re
import tomllib
from typing import Any

from kvfence.check.facts import Fact, Node, Origin, Position, Program, Reading, Role
from kvfence.check.sources.source import Source
from kvfence.check.sources.words import Files
from kvfence.errors import InputError
from kvfence.wire.endpoint import Endpoint

_UPSTREAM = re.compile(r"^[ \t]*+(\[\[ *upstream *\]\]|upstream *= *\[)", re.MULTILINE)
_OURS = re.compile(r"^[ \t]*+secret_(?:env|file) *=|\bkey_sha256 *=", re.MULTILINE)


def read_gateway_config(name: str, text: str) -> Reading:
    text = text.removeprefix("\ufeff")
    if not (first := _UPSTREAM.search(text)) or not _OURS.search(text):
        return Reading()
    source = Source(name, text, long_line=120)
    at = source.position(*first.span(1))
    try:
        config = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        line = re.search(r"\(at line (\d+)", str(error))  # the rest may quote the file
        raise InputError(f"{name}:{line[1] if line else 1}: this is not valid TOML") from None

    def where(key: str, value: str = "") -> Position:
        match = re.search(rf"^[ \t]*+({key} *= *{value}[^\s#]*)", text, re.MULTILINE)
        return source.position(*match.span(1)) if match else at

    upstreams = config.get("upstream")
    if not upstreams or not isinstance(upstreams, list) or not all(map(_well_formed, upstreams)):
        raise InputError(
            f"{name}:{at.line}: each [[upstream]] needs a url, and any max_input_tokens must be a"
            " positive whole number"
        )
    try:
        endpoints = [Endpoint.parse(upstream["url"]) for upstream in upstreams]
    except InputError:
        raise InputError(
            f"{name}:{at.line}: an upstream's url must look like http://HOST:PORT, with no password"
        ) from None
    node = Node(name, at, {Origin.DECLARED}, Program.GATEWAY, Fact(Role.GATEWAY, at))
    node.flags["upstreams"] = Fact([str(endpoint) for endpoint in endpoints], where("url"))
    if any(upstream.get("verify_salt") is False for upstream in upstreams):
        node.flags["skips_proof"] = Fact(True, where("verify_salt", "false"))
    if all(upstream.get("salt_header") == "x-tenant-id" for upstream in upstreams):
        node.flags["salts_tenant_header"] = Fact(True, where("salt_header"))
    proxy = config.get("trusted_proxy")
    if isinstance(proxy, dict):
        proxy.setdefault("tenant_header", "x-tenant-id")
        keys = ("group_header", "user_header", "tenant_header")
        trusted = {key: str(proxy[key]).lower() for key in keys if key in proxy}
        node.flags["trusted_headers"] = Fact(list(trusted.values()), at)
        for key in (key for key in trusted if trusted[key].startswith("x-litellm-")):
            node.flags["litellm_header"] = Fact(True, where(key))
    limits = [upstream.get("max_input_tokens") for upstream in upstreams]
    if all(limits):
        digits = "_?".join(str(max(limits))) + r"\b"
        node.max_input_tokens = Fact(max(limits), where("max_input_tokens", digits))
    return Reading([node], secrets={s for endpoint in endpoints for s in endpoint.secrets if s})


def add_mounted_config(gateway: Node, files: Files, reading: Reading) -> None:
    """Give a gateway's container the settings that it mounts."""
    path = gateway.flags.get("config")
    if not (found := files(str(path.value) if path else "kvfence.toml")):
        return
    try:
        config = read_gateway_config(*found)
    except InputError as error:
        reading.mark_unread(gateway.at, str(error), "Correct the gateway's settings.")
        return
    reading.secrets |= config.secrets
    for node in config.nodes:
        gateway.flags |= node.flags
        gateway.max_input_tokens = node.max_input_tokens


def _well_formed(upstream: Any) -> bool:
    if not isinstance(upstream, dict) or not isinstance(upstream.get("url"), str):
        return False
    limit = upstream.get("max_input_tokens", 1)
    return type(limit) is int and 0 < limit < 2**63
