"""Response ids that carry their own proof of ownership, so that replicas share no state."""

import base64
import hashlib
import hmac
import re

from kvfence.gateway.refusal import Refusal
from kvfence.salt import keyed_digest

# Format 1 ends in one signature, and format 2 in two.
_SEALED = re.compile(
    r"(?P<signed>resp_kv(?:1|(?P<two>2))(?P<place>[0-9a-f]{12})(?P<tokens>[0-9a-f]{8})(?P<id>[\w-]*))"
    r"(?P<mac>[0-9a-f]{32})(?(two)(?P<other>[0-9a-f]{32}))",
    re.ASCII,
)


def seal(upstream_id: str, key: str | tuple[str, ...], place: str, tokens: int) -> str:
    """With two keys, as in a rotation, a replica that has either one accepts the id."""
    keys = (key,) if isinstance(key, str) else key[:2]
    packed = base64.urlsafe_b64encode(upstream_id.encode()).decode().rstrip("=")
    signed = f"resp_kv{len(keys)}{_tag(place)}{min(max(tokens, 0), 0xFFFFFFFF):08x}{packed}"
    return signed + "".join(_mac(each, signed) for each in keys)


def unseal(sealed: str, owner: tuple[str, ...], place: str) -> tuple[str, int | None]:
    """Return the upstream's id and the conversation's size. Another's id is simply not found."""
    match = _SEALED.fullmatch(sealed)
    if (
        match is None
        or not any(_signed_by(key, match) for key in owner)
        or match["place"] != _tag(place)
    ):
        message = "The previous response was not found."
        raise Refusal(404, "previous_response_not_found", message, "previous_response_id")
    return base64.urlsafe_b64decode(match["id"] + "==").decode(), int(match["tokens"], 16) or None


def _signed_by(key: str, match: re.Match[str]) -> bool:
    ours = _mac(key, match["signed"])
    return any(hmac.compare_digest(ours, mac) for mac in match.group("mac", "other") if mac)


def _tag(place: str) -> str:
    """A short, fixed stand-in for an upstream's name."""
    return hashlib.sha256(place.encode(errors="surrogatepass")).hexdigest()[:12]


def _mac(key: str, signed: str) -> str:
    return keyed_digest(key.encode(), "kvfence/response/v1", signed)[:32]
