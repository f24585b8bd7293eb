"""JSON Web Tokens: the issuer's public keys, kept fresh, and the claims that they vouch for."""

import asyncio
import contextlib
import logging
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import jwt
import msgspec

from kvfence.errors import InputError
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.settings import Jwt
from kvfence.text import open_text

MAX_TOKEN = 16 * 2**10
MAX_JWKS = 2**20
MAX_KEYS = 256
REFRESH_SECONDS = 300.0
PAUSE_SECONDS = 10.0  # between fetches, however many unknown keys callers name
FETCH_SECONDS = 10.0
SKEW_SECONDS = 60  # for a token that was issued by a clock ahead of ours; expiry gets none

_ALGORITHMS = {
    "RSA": ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512"),
    "EC P-256": ("ES256",),
    "EC P-384": ("ES384",),
    "EC P-521": ("ES512",),
    "OKP Ed25519": ("EdDSA",),
    "OKP Ed448": ("EdDSA",),
}
_ACCESS_TYPES = frozenset({"jwt", "at+jwt", "jose", "bearer"})
# Issuers whose header always says JWT put the purpose in a claim. Others use these names freely.
_PURPOSE_CLAIMS = ("typ", "type", "token_use", "token_type", "tokenName")
_OTHER_PURPOSE = re.compile(
    r"(id|refresh|offline|logout|secevent|reset|serialized-id)([_-]?token)?|(?!at\+).+\+jwt"
).fullmatch
_ABSENT = object()
_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class PublicKey:
    id: str | None
    algorithms: tuple[str, ...]
    source: dict[str, Any] = field(repr=False)
    key: Any = field(compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class JwtClaims:
    tenants: frozenset[str]
    user: str | None
    group: str | None
    class_: str | None
    expires: float


class _KeySet(msgspec.Struct):
    keys: list[dict[str, Any]]


def parse_keys(document: str | bytes) -> tuple[PublicKey, ...]:
    """The keys of a JWKS that can verify a signature. Issuers publish other kinds beside them."""
    if len(document) > MAX_JWKS:
        raise InputError(f"the key set is over {MAX_JWKS >> 20} MiB")
    try:
        entries = msgspec.json.decode(document, type=_KeySet).keys
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise InputError('it is not a JSON key set, {"keys": [...]}') from None
    if len(entries) > MAX_KEYS:
        raise InputError(f"the key set has over {MAX_KEYS} keys")
    return tuple(key for entry in entries if (key := _public_key(entry)))


def read_keys(path: Path) -> tuple[PublicKey, ...]:
    with open_text(path) as file:
        return parse_keys(file.read(MAX_JWKS + 1))


def _public_key(entry: dict[str, Any]) -> PublicKey | None:
    kind = "RSA" if entry.get("kty") == "RSA" else f"{entry.get('kty')} {entry.get('crv')}"
    algorithms = tuple(a for a in _ALGORITHMS.get(kind, ()) if entry.get("alg", a) == a)
    # With "d", the private half was published too, and anyone can sign.
    if not algorithms or entry.get("use", "sig") != "sig" or "d" in entry:
        return None
    try:
        key = jwt.PyJWK(entry, algorithms[0]).key
        if "verify" not in entry.get("key_ops", ["verify"]):
            return None
    except (jwt.PyJWTError, ValueError, TypeError):
        return None
    if kind == "RSA" and key.key_size < 2048:
        return None
    return PublicKey(entry.get("kid"), algorithms, entry, key)


def is_name(value: object) -> bool:
    return (
        isinstance(value, str) and len(value) <= 256 and value.isprintable() and value.strip() != ""
    )


def _find(claims: object, path: str) -> object:
    """Follow a dotted path. A claim's own name may hold dots, as those that are URLs do."""
    if not isinstance(claims, dict):
        return _ABSENT
    if path in claims:
        return claims[path]
    for at, character in enumerate(path):
        if character == "." and path[:at] in claims:
            return _find(claims[path[:at]], path[at + 1 :])
    return _ABSENT


def _members(claim: object) -> list[object]:
    return claim if isinstance(claim, list) else [claim]


def _names(claims: dict[str, Any], path: str | None) -> frozenset[str]:
    """The names in a claim, which is one or an array of them. An integer is read as its digits."""
    value = _ABSENT if path is None else _find(claims, path)
    if value is _ABSENT:
        return frozenset()
    names = [str(name) if type(name) is int else name for name in _members(value)]
    if not all(map(is_name, names)):
        raise _invalid(f"its {path} claim must hold integers, or 1 to 256 printable characters")
    return frozenset(map(str, names))


def _claim(claims: dict[str, Any], path: str | None) -> str | None:
    names = _names(claims, path)
    if len(names) > 1:
        raise _invalid(f"its {path} claim must hold only one name")
    return next(iter(names), None)


def _media_type(value: str) -> str:
    return value.lower().partition(";")[0].strip().removeprefix("application/")


def _is_for_access(header: dict[str, Any], claims: dict[str, Any], extra: frozenset[str]) -> bool:
    """Whether nothing in a token says that it was issued for another purpose (RFC 8725, 3.11)."""
    kind = header.get("typ", "jwt")
    if not isinstance(kind, str) or _media_type(kind) not in _ACCESS_TYPES | extra:
        return False
    values = (v for name in _PURPOSE_CLAIMS for v in _members(claims.get(name)))
    stated = {_media_type(value) for value in values if isinstance(value, str)}
    # Logout and security event tokens need no type, but must have `events`.
    return not any(map(_OTHER_PURPOSE, stated - extra)) and type(claims.get("events")) is not dict


def _invalid(why: str) -> Refusal:
    return Refusal(401, "invalid_token", f"The token is not valid: {why}.")


class Verifier:
    """Verifies tokens. `keys` is replaced only when it changes, which voids cached verdicts."""

    def __init__(self, settings: Jwt, keys: tuple[PublicKey, ...] = ()) -> None:
        self.settings = settings
        self.keys = keys
        self.ready = bool(keys)
        self.problem: str | None = None
        self.read_at = time.monotonic()  # when `keys` were last known to be the issuer's
        self._extra_types = frozenset(map(_media_type, settings.extra_types))
        self._wanted = asyncio.Event()

    def verify(self, token: str, now: float) -> JwtClaims:
        if not self.ready:
            message = "Tokens cannot be checked at the moment. Retry shortly."
            raise Refusal(503, "keys_unavailable", message, detail=self.problem)
        if len(token) > MAX_TOKEN:
            raise _invalid(f"it is over {MAX_TOKEN >> 10} KiB")
        settings = self.settings
        try:
            header = jwt.get_unverified_header(token)
            key = self._key_for(header)
            claims = jwt.decode(
                token,
                key.key,
                algorithms=key.algorithms,
                issuer=[settings.issuer],
                audience=settings.audience,
                leeway=SKEW_SECONDS,
                # PyJWT would refuse an integer in `sub` or `jti`.
                options={
                    "require": ["iss", "aud", "exp"],
                    "verify_sub": False,
                    "verify_jti": False,
                },
            )
            expires = float(claims["exp"])
        except jwt.ExpiredSignatureError:
            raise _invalid("it has expired") from None
        except jwt.InvalidSignatureError:
            self._wanted.set()  # an issuer may replace a key and keep its id
            raise _invalid("its signature is wrong") from None
        except (jwt.InvalidIssuerError, jwt.InvalidAudienceError):
            raise _invalid("it is from another issuer, or for another audience") from None
        except jwt.MissingRequiredClaimError as error:
            raise _invalid(f"it has no {error.claim} claim") from None
        except jwt.ImmatureSignatureError:
            raise _invalid("its time has not come") from None
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError):
            raise _invalid("it is malformed") from None
        if not now < expires:
            raise _invalid("it has expired")
        if not _is_for_access(header, claims, self._extra_types):
            raise _invalid("it is not an access token")
        tenants = _names(claims, settings.tenant_claim)
        if not tenants:
            raise _invalid(f"it has no {settings.tenant_claim} claim")
        user, group = _claim(claims, settings.user_claim), _claim(claims, settings.group_claim)
        return JwtClaims(tenants, user, group, _claim(claims, settings.class_claim), expires)

    def _key_for(self, header: dict[str, Any]) -> PublicKey:
        """Only `alg` and `kid` are read: a token never says where keys come from."""
        algorithm, wanted = header.get("alg"), header.get("kid")
        able = [key for key in self.keys if algorithm in key.algorithms]
        for key in able:
            if key.id == wanted or (len(able) == 1 and None in (key.id, wanted)):
                return key
        self._wanted.set()
        raise _invalid("no known key has its id and algorithm")

    async def run(self) -> None:
        """Refresh the keys until cancelled."""
        while True:
            self._wanted.clear()
            await self.refresh()
            await asyncio.sleep(PAUSE_SECONDS if self.ready else PAUSE_SECONDS / 10)
            if self.problem is None:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(REFRESH_SECONDS - PAUSE_SECONDS):
                        await self._wanted.wait()

    async def refresh(self) -> None:
        """A failure keeps the old keys. A well-formed set replaces them, even an empty one."""
        try:
            if self.settings.jwks_file is not None:
                keys = await asyncio.to_thread(read_keys, Path(self.settings.jwks_file))
            else:
                keys = parse_keys(await _fetch(str(self.settings.jwks_url)))
            if keys != self.keys:
                self.keys = keys
            if not keys:
                raise InputError("the key set has no public signing key")
        except InputError as error:
            problem = f"cannot refresh the token issuer's keys: {error}"
            if problem != self.problem:
                _log.warning("%s", problem)
            self.problem = problem
        else:
            self.ready, self.problem, self.read_at = True, None, time.monotonic()


async def _fetch(url: str) -> bytes:
    body = bytearray()
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(FETCH_SECONDS)) as session,
            # A redirect could lead away from HTTPS.
            session.get(url, allow_redirects=False) as reply,
        ):
            if reply.status != 200:
                raise InputError(f"jwks_url answered HTTP {reply.status}")
            while len(body) <= MAX_JWKS and (chunk := await reply.content.read(2**16)):
                body += chunk
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise InputError(f"jwks_url did not answer ({type(error).__name__})") from None
    return bytes(body)
