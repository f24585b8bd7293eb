"""Who is calling, and whose cache and stored responses they may share."""

import asyncio
import secrets
import time
import zlib
from collections import OrderedDict
from collections.abc import Mapping
from functools import lru_cache, partial
from hashlib import sha256
from ipaddress import IPv6Address, ip_address

from msgspec import Struct

from kvfence.gateway import classes
from kvfence.gateway.classes import ClassPolicy
from kvfence.gateway.config import Config
from kvfence.gateway.config.callers import Network
from kvfence.gateway.jwt import JwtClaims, PublicKey, Verifier, is_name
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.settings import Jwt, Sharing, Tenant, TrustedProxy
from kvfence.salt import derive_salt

TENANT_HEADER = "x-kvfence-tenant"
CACHED = 2**14  # entries in each of the caches: salts, owners, tokens and peers


class Principal(Struct, frozen=True, gc=False):
    tenant: str
    user: str | None
    group: str | None
    loras: tuple[str, ...]
    concurrency: int
    scope: Sharing
    policy: ClassPolicy
    sharing: tuple[str, str] | None  # the kind and name of those it shares with; None: nobody
    models: frozenset[str] | None = None  # None: all
    requests_per_minute: int | None = None

    def may_use(self, name: str | None, base: str | None) -> bool:
        """Whether its list has the model that it named, or the base model behind that name."""
        return self.models is None or name in self.models or base in self.models


class Tenants:
    """One configuration's callers. On reload, `previous` hands over the keys that it fetched."""

    def __init__(self, config: Config, previous: "Tenants | None" = None) -> None:
        self._settings = settings = config.settings
        self._classes = classes.table(settings.classes)
        self._tenants = {tenant.id: tenant for tenant in settings.tenant}
        self._keys = {
            key.sha256: self._principal(tenant, key.user, key.group, key.class_, key.sha256)
            for tenant in settings.tenant
            for key in tenant.key
        }
        self._period = (settings.rotate_days or 0) * 86400
        self._salt = lru_cache(CACHED)(partial(derive_salt, config.secret, "cache"))
        both = tuple(filter(None, (config.secret, config.previous_secret)))
        self._owner = lru_cache(CACHED)(partial(_owner_keys, both))
        self._trusted = lru_cache(CACHED)(partial(_is_among, config.proxies))
        self._tokens: OrderedDict[tuple[str, str | None], tuple[Principal, float]] = OrderedDict()
        self._tokens_under: tuple[PublicKey, ...] = ()
        self._verifier: Verifier | None = None
        if settings.jwt is not None:
            self._verifier = new = Verifier(settings.jwt, config.jwks)
            old = previous._verifier if previous else None
            if old and not new.keys and old.settings.jwks_url == settings.jwt.jwks_url:
                new.keys, new.ready = old.keys, bool(old.keys)
                new.read_at, new.problem = old.read_at, old.problem

    @property
    def ready(self) -> bool:
        return self._verifier is None or self._verifier.ready

    @property
    def problem(self) -> str | None:
        """Why the last refresh of the token issuer's keys failed."""
        return self._verifier.problem if self._verifier else None

    @property
    def keys_age(self) -> float | None:
        """Seconds since the token issuer's keys were last read; None if there is no issuer."""
        return time.monotonic() - self._verifier.read_at if self._verifier else None

    async def run(self) -> None:
        """Keep the token issuer's keys fresh until cancelled."""
        await (self._verifier.run() if self._verifier else asyncio.Event().wait())

    def authenticate(self, headers: Mapping[str, str], peer: str) -> Principal:
        proxy = self._settings.trusted_proxy
        if proxy is not None and proxy.tenant_header in headers and self._trusted(peer):
            return self._from_proxy(proxy, headers)
        credential = _credential(headers)
        # The look-up's time depends on the hash, which tells nothing about a key.
        digest = _digest(credential)
        if principal := self._keys.get(digest):
            return principal
        if self._verifier is not None and credential.count(".") == 2:
            return self._from_token(self._verifier, credential, digest, headers)
        raise Refusal(401, "invalid_api_key", "The API key is not known.")

    def handling(self, principal: Principal, headers: Mapping[str, str]) -> ClassPolicy:
        return classes.decide(self._classes, principal.policy, headers.get(classes.HEADER))

    def salt(self, principal: Principal, handling: ClassPolicy, now: float) -> str:
        """`now` is Unix time, so that replicas agree on the epoch."""
        if handling.fresh or principal.sharing is None or principal.scope is Sharing.REQUEST:
            return secrets.token_hex(32)
        epoch = ""
        if self._period:
            # Each tenant turns over at its own moment, or every cache would go cold at once.
            stagger = zlib.crc32(principal.tenant.encode()) / 2**32
            epoch = str(int(now / self._period + stagger))
        return self._salt(principal.tenant, *principal.sharing, epoch)

    def owner(self, principal: Principal) -> tuple[str, ...]:
        """Keys for the ids that a principal may name, the current secret's first."""
        if principal.sharing is None:
            return (secrets.token_hex(32),)
        return self._owner(principal.tenant, *principal.sharing)

    def _principal(
        self,
        tenant: Tenant,
        user: str | None,
        group: str | None,
        class_: str | None,
        key: str | None,
    ) -> Principal:
        scope = tenant.scope or self._settings.scope
        # What is missing narrows the sharing; it never widens to the tenant.
        sharing: tuple[str, str] | None
        if scope is Sharing.TENANT:
            sharing = ("tenant", "")
        elif scope is Sharing.GROUP and group is not None:
            sharing = ("group", group)
        elif user is not None:
            sharing = ("user", user)
        else:
            sharing = ("key", key) if key else None
        policy = self._classes[tenant.class_ or "shared"] | self._classes[class_ or "shared"]
        limits = self._settings.limits
        return Principal(
            tenant.id,
            user,
            group,
            tenant.loras,
            tenant.concurrency or limits.concurrency,
            scope,
            policy,
            sharing,
            None if tenant.models is None else frozenset(tenant.models),
            tenant.requests_per_minute or limits.requests_per_minute,
        )

    def _tenant(self, name: str | None, voucher: Jwt | TrustedProxy) -> Tenant:
        if name is not None:
            if tenant := self._tenants.get(name):
                return tenant
            if voucher.any_tenant:
                return Tenant(id=name, models=voucher.models)
        raise Refusal(403, "unknown_tenant", "This tenant is not served here.")

    def _from_proxy(self, proxy: TrustedProxy, headers: Mapping[str, str]) -> Principal:
        tenant = self._tenant(_named(headers, proxy.tenant_header), proxy)
        user, group = _named(headers, proxy.user_header), _named(headers, proxy.group_header)
        return self._principal(tenant, user, group, None, None)

    def _from_token(
        self, verifier: Verifier, token: str, digest: str, headers: Mapping[str, str]
    ) -> Principal:
        if self._tokens_under is not verifier.keys:
            self._tokens.clear()
            self._tokens_under = verifier.keys
        now = time.time()
        chosen = headers.get(TENANT_HEADER)
        cached = self._tokens.get((digest, chosen))
        if cached is not None and now < cached[1]:
            return cached[0]
        claims = verifier.verify(token, now)
        tenant = self._tenant(_choose(claims, chosen), verifier.settings)
        if claims.class_ is not None and claims.class_ not in self._classes:
            raise Refusal(403, "unknown_class", "The token names no known class.")
        principal = self._principal(tenant, claims.user, claims.group, claims.class_, digest)
        self._tokens[digest, chosen] = (principal, claims.expires)
        if len(self._tokens) > CACHED:
            self._tokens.popitem(last=False)
        return principal


def _choose(claims: JwtClaims, chosen: str | None) -> str:
    """The one tenant that a token acts for. The caller may pick, but only among the token's own."""
    if chosen is None:
        if len(claims.tenants) > 1:
            message = f"The token names several tenants. Choose one in the {TENANT_HEADER} header."
            raise Refusal(403, "ambiguous_tenant", message)
        return next(iter(claims.tenants))
    for name in claims.tenants:
        if name.encode().decode("latin-1") == chosen:
            return name
    raise Refusal(403, "unknown_tenant", f"The token does not name the tenant in {TENANT_HEADER}.")


def _owner_keys(both: tuple[bytes, ...], *principal: str) -> tuple[str, ...]:
    # Apart from the salt, which the upstream sees.
    return tuple(derive_salt(secret, "owner", *principal) for secret in both)


@lru_cache(maxsize=256)
def _digest(credential: str) -> str:
    return sha256(credential.encode(errors="surrogatepass")).hexdigest()


def _credential(headers: Mapping[str, str]) -> str:
    scheme, _, rest = headers.get("authorization", "").strip().partition(" ")
    bearer = rest.strip() if scheme.lower() == "bearer" else ""
    key = headers.get("x-api-key", "").strip()
    if bearer and key and bearer != key:
        raise Refusal(401, "conflicting_keys", "Authorization and x-api-key hold different keys.")
    if not (bearer or key):
        raise Refusal(401, "missing_api_key", "Send a key as Authorization: Bearer, or x-api-key.")
    return bearer or key


def _is_among(networks: tuple[Network, ...], peer: str) -> bool:
    try:
        address = ip_address(peer)
    except ValueError:
        return False
    if isinstance(address, IPv6Address):
        address = address.ipv4_mapped or address
    return any(address in network for network in networks)


def _named(headers: Mapping[str, str], header: str | None) -> str | None:
    if header is None or header not in headers:
        return None
    try:
        value = headers[header].encode("latin-1").decode().strip(" \t")
    except UnicodeError:
        value = ""
    # A comma means that the proxy appended its value to one that the client sent.
    if "," in value or not is_name(value):
        raise Refusal(401, "invalid_proxy_header", f"The {header} header must hold one name.")
    return value
