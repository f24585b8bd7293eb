"""Reads the gateway's configuration, and refuses whatever would fail later or fail open."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from kvfence import environment, text
from kvfence.errors import InputError
from kvfence.gateway.config.callers import (
    Network,
    check_callers,
    resolve_jwt,
    resolve_proxy,
    resolve_tenants,
)
from kvfence.gateway.config.listening import parse_address, resolve_tls
from kvfence.gateway.config.secret import read_secret
from kvfence.gateway.config.upstreams import resolve_upstreams
from kvfence.gateway.config.values import naming, resolve_path
from kvfence.gateway.jwt import PublicKey
from kvfence.gateway.settings import VERSION, ConfigFile

MAX_CHARACTERS = 64 * 2**20
_HINT = "docs/reference/gateway-settings.md lists the settings."


@dataclass(frozen=True, slots=True)
class Config:
    """Resolved settings: upstreams have names, paths are absolute, and all hashes are in `key`."""

    settings: ConfigFile = field(repr=False)
    secret: bytes = field(repr=False)
    previous_secret: bytes | None = field(repr=False)
    upstream_keys: dict[str, str | None] = field(repr=False)
    ssl: ssl.SSLContext | None
    listen: tuple[str, int]
    metrics_listen: tuple[str, int] | None
    proxies: tuple[Network, ...]
    jwks: tuple[PublicKey, ...]


def load(path: Path) -> Config:
    settings = text.read_toml(path, ConfigFile, VERSION, _HINT, MAX_CHARACTERS)
    with naming(str(path)):
        return resolve(settings, path.absolute().parent)


def resolve(settings: ConfigFile, folder: Path) -> Config:
    """Check `settings`, and read the secrets and files that they name, relative to `folder`."""
    listen = parse_address("listen", settings.listen)
    metrics = None
    if settings.metrics_listen is not None:
        metrics = parse_address("metrics_listen", settings.metrics_listen)
        if metrics == listen and listen[1]:
            raise InputError("metrics_listen: it needs another port than listen")
    upstreams = resolve_upstreams(settings, folder)
    tenants = resolve_tenants(settings)
    jwt, jwks = resolve_jwt(settings.jwt, folder) if settings.jwt else (None, ())
    proxy, proxies = resolve_proxy(settings.trusted_proxy) if settings.trusted_proxy else (None, ())
    tls, context = resolve_tls(settings.tls, folder) if settings.tls else (None, None)
    secret_file = resolve_path("secret_file", settings.secret_file, folder)
    previous_file = resolve_path("previous_secret_file", settings.previous_secret_file, folder)
    secret = read_secret("secret", settings.secret_env, secret_file)
    if secret is None:
        raise InputError("set secret_env or secret_file: salts are derived from that secret")
    previous = read_secret("previous_secret", settings.previous_secret_env, previous_file)
    keys: dict[str, str | None] = {}
    for upstream in upstreams:
        with naming(f"upstream {upstream.name}: key_env"):
            variable = upstream.key_env
            keys[str(upstream.name)] = None if variable is None else environment.secret(variable)
    settings = replace(
        settings,
        upstream=upstreams,
        tenant=tenants,
        jwt=jwt,
        trusted_proxy=proxy,
        tls=tls,
        secret_file=secret_file,
        previous_secret_file=previous_file,
    )
    check_callers(settings)
    previous = None if previous == secret else previous
    return Config(settings, secret, previous, keys, context, listen, metrics, proxies, jwks)
