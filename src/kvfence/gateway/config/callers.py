"""Who may call: tenants and their keys, a token issuer, a trusted proxy, and their classes."""

import hashlib
import re
from contextlib import suppress
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from pathlib import Path

from msgspec.structs import replace

from kvfence import text
from kvfence.errors import InputError
from kvfence.gateway import classes
from kvfence.gateway.config.values import naming, resolve_path
from kvfence.gateway.jwt import PublicKey, is_name, read_keys
from kvfence.gateway.settings import ConfigFile, Handling, Jwt, Key, Tenant, TrustedProxy
from kvfence.gateway.urls import parse_url

Network = IPv4Network | IPv6Network

# Bare, or as sha256sum, `openssl dgst` or a registry prints it.
_HASH = re.compile(r"(?:sha256:|sha(?:2-)?256 ?\(.*\) ?= ?)?([0-9a-f]{64})(?: +-| [ *]\S+)?")
_EMPTY = {hashlib.sha256(nothing).hexdigest() for nothing in (b"", b"\n", b"\r\n")}
_WORD = re.compile(r"[A-Za-z0-9._-]+")


def resolve_tenants(settings: ConfigFile) -> tuple[Tenant, ...]:
    resolved: dict[str, Tenant] = {}
    holders: dict[str, str] = {}
    for index, tenant in enumerate(settings.tenant):
        at = f"tenant[{index}]"
        if not is_name(tenant.id) or tenant.id != tenant.id.strip():
            raise InputError(f"{at}.id: it must be printable, with no space at either end")
        if tenant.id in resolved:
            raise InputError(f"{at}.id: two tenants have the id {tenant.id!r}")
        listed = [(f"{at}.key_sha256[{n}]", Key(sha256=h)) for n, h in enumerate(tenant.key_sha256)]
        listed += [(f"{at}.key[{n}].sha256", key) for n, key in enumerate(tenant.key)]
        keys = []
        for setting, key in listed:
            digest = _hash(setting, key.sha256)
            if digest in holders:
                raise InputError(f"{setting}: tenant {holders[digest]!r} already has this key")
            holders[digest] = tenant.id
            keys.append(replace(key, sha256=digest))
        resolved[tenant.id] = replace(tenant, key_sha256=(), key=tuple(keys))
    return tuple(resolved.values())


def _hash(setting: str, value: str) -> str:
    match = _HASH.fullmatch(value.strip().lower())
    if match is None:
        raise InputError(
            f"{setting}: it is not 64 hex digits. Give the key's hash, never the key: "
            'printf %s "$KEY" | sha256sum'
        )
    if match[1] in _EMPTY:
        raise InputError(f"{setting}: it is the hash of an empty key; was the variable set?")
    return match[1]


def check_callers(settings: ConfigFile) -> None:
    """Someone can call, each class exists, and each dedicated caller has somewhere to go."""
    vouchers = [way for way in (settings.jwt, settings.trusted_proxy) if way]
    any_tenant = any(way.any_tenant for way in vouchers)
    if not (any_tenant or any(tenant.key or vouchers for tenant in settings.tenant)):
        raise InputError(
            "nobody can authenticate: add a [[tenant]] with key_sha256, or [jwt] or "
            "[trusted_proxy] with either a [[tenant]] or any_tenant = true"
        )
    for name, handling in settings.classes.items():
        if not _WORD.fullmatch(name):
            raise InputError(f"classes: {name!r} may hold only letters, digits, '.', '_' and '-'")
        if name.lower() in tuple(Handling) and name.lower() != handling:
            raise InputError(f"classes: {name!r} is built in, and cannot mean anything else")
    ids = {tenant.id for tenant in settings.tenant}
    housed = set()
    for index, upstream in enumerate(settings.upstream):
        for name in upstream.dedicated_to:
            if name not in ids and not any_tenant:
                raise InputError(f"upstream[{index}].dedicated_to: there is no tenant {name!r}")
            housed.add(name)
    known = classes.table(settings.classes)
    for index, tenant in enumerate(settings.tenant):
        named = [("class", tenant.class_), *(("key.class", key.class_) for key in tenant.key)]
        for setting, class_ in named:
            if class_ is None:
                continue
            at = f"tenant[{index}].{setting}"
            if class_ not in known:
                raise InputError(f"{at}: {class_!r} is not one of {', '.join(known)}")
            if known[class_].dedicated and tenant.id not in housed:
                raise InputError(f"{at}: no upstream has {tenant.id!r} in its dedicated_to")


def resolve_jwt(jwt: Jwt, folder: Path) -> tuple[Jwt, tuple[PublicKey, ...]]:
    for setting, value in (("issuer", jwt.issuer), ("audience", jwt.audience)):
        if not value.strip():
            raise InputError(f"jwt.{setting}: it must not be empty")
    if (jwt.jwks_url is None) == (jwt.jwks_file is None):
        raise InputError("set exactly one of jwt.jwks_url and jwt.jwks_file")
    if jwt.jwks_url is not None:
        url = parse_url("jwt.jwks_url", jwt.jwks_url, query=True)
        loopback = url.host == "localhost"
        with suppress(ValueError):
            loopback = ip_address(str(url.host)).is_loopback
        if url.scheme != "https" and not loopback:
            raise InputError(
                "jwt.jwks_url: use https; whoever can alter the keys can be any tenant"
            )
        return replace(jwt, jwks_url=jwt.jwks_url.strip()), ()
    file = resolve_path("jwt.jwks_file", jwt.jwks_file, folder)
    with naming("jwt.jwks_file"):
        keys = read_keys(Path(str(file)))
        if not keys:
            raise InputError("it has no public signing key (RSA of 2048 bits or more, EC or EdDSA)")
    return replace(jwt, jwks_file=file), keys


def resolve_proxy(proxy: TrustedProxy) -> tuple[TrustedProxy, tuple[Network, ...]]:
    if not proxy.addresses:
        raise InputError("trusted_proxy.addresses: list the proxy's addresses")
    networks = []
    for index, value in enumerate(proxy.addresses):
        at = f"trusted_proxy.addresses[{index}]"
        try:
            network = ip_network(value.strip())
        except ValueError as error:
            raise InputError(f"{at}: {text.printable(str(error))}") from None
        if isinstance(network, IPv6Network) and (mapped := network.network_address.ipv4_mapped):
            network = IPv4Network((mapped, network.prefixlen - 96))
        if network.prefixlen == 0:
            raise InputError(f"{at}: it would let anyone be any tenant")
        networks.append(network)
    headers = {}
    for setting in ("tenant_header", "user_header", "group_header"):
        if (name := getattr(proxy, setting)) is not None:
            if not _WORD.fullmatch(name):
                raise InputError(f"trusted_proxy.{setting}: {name!r} is not a header's name")
            # A tenant's id is logged, and a key must never be.
            if name.lower() in ("authorization", "x-api-key"):
                raise InputError(f"trusted_proxy.{setting}: that header carries keys")
            headers[setting] = name.lower()
    return replace(proxy, **headers), tuple(networks)
