"""Response ids that carry their own proof of ownership, so that replicas share no state."""

import base64
import hashlib
import hmac
import re

from kvfence.gateway.refusal import Refusal
from kvfence.salt import keyed_digest

_PREFIX = "resp_kv1"  # 1 is the format's version
_SEALED = re.compile(
    rf"(?P<signed>{_PREFIX}(?P<place>[0-9a-f]{{12}})(?P<tokens>[0-9a-f]{{8}})(?P<id>[\w-]*))"
    r"(?P<mac>[0-9a-f]{32})",
    re.ASCII,
)


def seal(upstream_id: str, key: str, place: str, tokens: int) -> str:
    packed = base64.urlsafe_b64encode(upstream_id.encode()).decode().rstrip("=")
    signed = f"{_PREFIX}{_tag(place)}{min(max(tokens, 0), 0xFFFFFFFF):08x}{packed}"
    return signed + _mac(key, signed)


def unseal(sealed: str, owner: tuple[str, ...], place: str) -> tuple[str, int | None]:
    """Return the upstream's id and the conversation's size. Another's id is simply not found."""
    match = _SEALED.fullmatch(sealed)
    if (
        match is None
        or not any(hmac.compare_digest(_mac(key, match["signed"]), match["mac"]) for key in owner)
        or match["place"] != _tag(place)
    ):
        message = "The previous response was not found."
        raise Refusal(404, "previous_response_not_found", message, "previous_response_id")
    return base64.urlsafe_b64decode(match["id"] + "==").decode(), int(match["tokens"], 16) or None


def _tag(place: str) -> str:
    """A short, fixed stand-in for an upstream's name."""
    return hashlib.sha256(place.encode(errors="surrogatepass")).hexdigest()[:12]


def _mac(key: str, signed: str) -> str:
    return keyed_digest(key.encode(), "kvfence/response/v1", signed)[:32]
