"""JSON Web Tokens: the issuer's public keys, kept fresh, and the claims that they vouch for."""

import asyncio
import contextlib
import logging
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
    tenant: str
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


def _claim(claims: dict[str, Any], path: str | None) -> str | None:
    value = _ABSENT if path is None else _find(claims, path)
    if value is _ABSENT:
        return None
    if not is_name(value):
        raise _invalid(f"its {path} claim must be a string of 1 to 256 printable characters")
    return str(value)


def _invalid(why: str) -> Refusal:
    return Refusal(401, "invalid_token", f"The token is not valid: {why}.")


class Verifier:
    """Verifies tokens. `keys` is replaced only when it changes, which voids cached verdicts."""

    def __init__(self, settings: Jwt, keys: tuple[PublicKey, ...] = ()) -> None:
        self.settings = settings
        self.keys = keys
        self.ready = bool(keys)
        self.problem: str | None = None
        self._wanted = asyncio.Event()

    def verify(self, token: str, now: float) -> JwtClaims:
        if not self.ready:
            raise Refusal(503, "keys_unavailable", "The token issuer's keys are not loaded yet.")
        if len(token) > MAX_TOKEN:
            raise _invalid(f"it is over {MAX_TOKEN >> 10} KiB")
        settings = self.settings
        try:
            key = self._key_for(jwt.get_unverified_header(token))
            claims = jwt.decode(
                token,
                key.key,
                algorithms=key.algorithms,
                issuer=[settings.issuer],
                audience=settings.audience,
                leeway=SKEW_SECONDS,
                options={"require": ["iss", "aud", "exp"]},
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
        tenant = _claim(claims, settings.tenant_claim)
        if tenant is None:
            raise _invalid(f"it has no {settings.tenant_claim} claim")
        user, group = _claim(claims, settings.user_claim), _claim(claims, settings.group_claim)
        return JwtClaims(tenant, user, group, _claim(claims, settings.class_claim), expires)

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
            self.ready, self.problem = True, None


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
