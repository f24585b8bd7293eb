"""The shape of the gateway's configuration. It is a stored format: add fields, change none."""

from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from kvfence.wire.messages import Route

VERSION = 1

Positive = Annotated[int, Meta(ge=1, le=2**40)]
Seconds = Annotated[float, Meta(gt=0, le=10**7)]
Name = Annotated[str, Meta(min_length=1, max_length=256)]
# Dynamo drops the body's salt on some routes, and takes the second on all.
SaltHeader = Literal["x-request-id-kvfence", "x-tenant-id"]


class _Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Sharing(StrEnum):
    """Who shares cached prefixes. Users and groups lie inside their tenant."""

    TENANT = "tenant"
    GROUP = "group"
    USER = "user"
    REQUEST = "request"


class Handling(StrEnum):
    """What a class of prompts gets, from the least strict to the most."""

    SHARED = "shared"
    NO_REUSE = "no-reuse"
    DEDICATED = "dedicated"
    REFUSE = "refuse"


class Model(_Section, frozen=True, kw_only=True):
    name: Name
    max_input_tokens: Positive


class Upstream(_Section, frozen=True, kw_only=True):
    url: str
    name: Name | None = None
    key_env: str | None = None
    ca_file: str | None = None
    models: tuple[Name, ...] = ()  # empty: the base models that it lists
    routes: tuple[Route, ...] = tuple(Route)
    max_input_tokens: Positive | None = None
    model: tuple[Model, ...] = ()  # those with a limit of their own
    nodes: tuple[str, ...] = ()
    tokenizer: str | None = None  # a folder with tokenizer.json and the chat template
    media_tokens: Positive | None = None  # the most that one image or clip can take
    media_hosts: tuple[Name, ...] = ("*",)  # that a media URL may name; "*" is any public one
    media_ids: bool | None = None  # None: unless the upstream is known to take none
    isolation: Literal["salt", "marker"] = "salt"
    salt_header: SaltHeader = "x-request-id-kvfence"  # which repeats the body's salt
    verify_salt: bool = True
    proof_seconds: Seconds = 600
    watch_seconds: Annotated[float, Meta(ge=0, le=3600)] = 1  # 0: do not look for a new engine
    topology: Literal["disaggregated", "single", "guarded"] = "disaggregated"
    dedicated_to: tuple[Name, ...] = ()  # tenants; it then takes no shared traffic
    unproven_routes: tuple[Literal["score", "rerank"], ...] = ()  # served on the operator's word
    extra_fields: tuple[Name, ...] = ()  # passed on besides the allow-list


class Key(_Section, frozen=True, kw_only=True):
    sha256: str
    user: Name | None = None
    group: Name | None = None
    class_: Name | None = field(default=None, name="class")


class Tenant(_Section, frozen=True, kw_only=True):
    id: Name
    key_sha256: tuple[str, ...] = ()
    key: tuple[Key, ...] = ()
    scope: Sharing | None = None
    class_: Name | None = field(default=None, name="class")
    loras: tuple[Name, ...] = ()
    concurrency: Positive | None = None
    models: tuple[Name, ...] | None = None  # None: all
    requests_per_minute: Positive | None = None


class Jwt(_Section, frozen=True, kw_only=True):
    issuer: str
    audience: str
    jwks_url: str | None = None
    jwks_file: str | None = None
    tenant_claim: Name = "tenant"
    user_claim: Name = "sub"
    group_claim: Name | None = None
    class_claim: Name | None = None
    any_tenant: bool = False  # also those with no [[tenant]]
    models: tuple[Name, ...] | None = None  # for those
    extra_types: tuple[Name, ...] = ()  # of token, taken besides access tokens


class TrustedProxy(_Section, frozen=True, kw_only=True):
    addresses: tuple[str, ...]
    tenant_header: Name = "x-tenant-id"
    user_header: Name | None = None
    group_header: Name | None = None
    any_tenant: bool = False
    models: tuple[Name, ...] | None = None


class Tls(_Section, frozen=True, kw_only=True):
    cert_file: str
    key_file: str


class Limits(_Section, frozen=True, kw_only=True):
    body_bytes: Positive = 32 * 2**20
    depth: Annotated[int, Meta(ge=8, le=500)] = 64
    client_idle_seconds: Seconds = 60
    upstream_idle_seconds: Seconds = 600
    concurrency: Positive = 4096  # a tenant's requests, on each worker
    bytes_in_flight: Positive = 2**31  # likewise
    aborts_per_minute: Positive = 120  # a tenant's, on each worker
    requests_per_minute: Positive | None = None  # likewise
    connections: Positive | None = None  # on each worker; None: half of the limit on open files
    shutdown_seconds: Seconds = 30


class ConfigFile(_Section, frozen=True, kw_only=True):
    version: int = VERSION
    listen: str = "127.0.0.1:8080"
    metrics_listen: str | None = None
    workers: Annotated[int, Meta(ge=1, le=256)] = 1
    secret_env: str | None = None
    secret_file: str | None = None  # unlike the environment, it is read again on reload
    previous_secret_env: str | None = None
    previous_secret_file: str | None = None
    rotate_days: Annotated[float, Meta(gt=0, le=3650)] | None = None
    usage: bool = False
    usage_tenants: Annotated[int, Meta(ge=0, le=10**6)] = 1000  # with a metric label of their own
    scope: Sharing = Sharing.TENANT
    classes: dict[Name, Handling] = {}  # besides the four that are named for their handling
    unknown_fields: Literal["drop", "refuse"] = "drop"
    observe: bool = False  # serve what would be refused for a field, a length or a closed route
    upstream: tuple[Upstream, ...] = ()
    tenant: tuple[Tenant, ...] = ()
    jwt: Jwt | None = None
    trusted_proxy: TrustedProxy | None = None
    tls: Tls | None = None
    limits: Limits = Limits()
