"""What an endpoint's errors say, and making them safe to keep."""

import re
from collections.abc import Iterable
from datetime import UTC
from email.utils import parsedate_to_datetime
from time import time

from multidict import CIMultiDictProxy

from kvfence.text import printable
from kvfence.wire.body import decode, describe, is_markup
from kvfence.wire.dialects import MalformedReplyError, dig
from kvfence.wire.messages import Ending

_MESSAGE_PATHS: tuple[tuple[str | int, ...], ...] = (
    ("error", "message", "message"),
    ("error", "message"),
    ("error",),
    ("message",),
    ("detail",),
    ("detail", 0, "msg"),
    ("errors", 0, "message"),
    (0, "error", "message"),
)
_CONTEXT = re.compile(
    r"(?:context (?:length|size|window)(?: is| of)?(?: only)? \(?|tokens > )(\d[\d,]{1,12})", re.I
)
_LIMIT_AND_REQUEST = re.compile(r"limit:? (\d[\d,]{0,15}).{0,40}?requested:? (\d[\d,]{0,15})", re.I)
_STRUCTURED = re.compile(rb"\s*(?:[{\[:]|data:|event:)")
# sglang-router wraps the refusal of a streamed request in something that is not JSON, and cuts it.
_ROUTER_ERROR = re.compile(rb'data: \{\'error\': .{0,80}?"message":"((?:[^"\\]|\\.){0,1000})')
_ENDINGS = {
    **dict.fromkeys((400, 413, 422), Ending.REFUSED),
    **dict.fromkeys((401, 402, 403), Ending.DENIED),
    **dict.fromkeys((404, 405, 501), Ending.ABSENT),
    429: Ending.THROTTLED,
}
_KEPT_CHARACTERS = 240
_SECRET_RUN = 8
_PROMPT_RUN = 20
_REPLY_RUN = 12


def ending_of(status: int) -> Ending:
    return _ENDINGS.get(status, Ending.SERVER_ERROR if status >= 500 else Ending.BROKEN)


def status_of_type(kind: object) -> int | None:
    """The status behind an error in a messages stream, which has a type and no code."""
    return 400 if kind == "invalid_request_error" else None


def message_in(document: object) -> str:
    found = (dig(document, *path) for path in _MESSAGE_PATHS)
    return next((text for text in found if isinstance(text, str)), "no message")


def message_of(body: bytes) -> str:
    if wrapped := _ROUTER_ERROR.match(body):
        return wrapped[1].decode(errors="replace")
    try:
        return message_in(decode(body))
    except MalformedReplyError:
        # Cut JSON or a stream under an error status can hold reply text.
        if is_markup(body) or not body.strip() or _STRUCTURED.match(body):
            return f"the reply is {describe(body)}"
        return body[:4096].decode(errors="replace")


def context_length_in(message: str) -> int | None:
    """The context length that a refusal names."""
    match = _CONTEXT.search(message)
    return int(match[1].replace(",", "")) or None if match else None


def over_whole_limit(message: str) -> bool:
    """Whether a 429 says that the request alone is over the limit, so that no wait will help."""
    sizes = _LIMIT_AND_REQUEST.search(message[:4096])
    return bool(sizes and int(sizes[2].replace(",", "")) > int(sizes[1].replace(",", "")))


def retry_after(headers: CIMultiDictProxy[str]) -> float | None:
    """Seconds that an error asks us to wait, given as a number or as a date."""
    if re.fullmatch(
        r"[0-9]+(\.[0-9]+)?", milliseconds := headers.get("Retry-After-Ms", "").strip()
    ):
        return float(milliseconds) / 1000
    value = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    try:
        date = parsedate_to_datetime(value)
        # HTTP's dates are in GMT, even in the form that does not say so.
        return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time())
    except (ValueError, OverflowError):
        return None


def hide(text: str, secrets: Iterable[str]) -> str:
    """Take out each word that echoes a secret, even in part, as providers do with keys."""
    runs = {
        secret[at : at + _SECRET_RUN]
        for secret in secrets
        if len(secret) >= 4
        for at in range(max(1, len(secret) - _SECRET_RUN + 1))
    }
    # Marked by position, because a secret with a space in it spans words.
    echoed = bytearray(len(text))
    for run in runs | {"****"}:
        at = -1
        while (at := text.find(run, at + 1)) >= 0:
            echoed[at : at + len(run)] = b"\1" * len(run)
    return re.sub(r"\S+", lambda m: "[hidden]" if 1 in echoed[m.start() : m.end()] else m[0], text)


def scrub(message: str, secrets: Iterable[str], prompt: str = "") -> str:
    """Shorten an error message, and take out whatever it echoes of a secret or the prompt."""
    message = hide(" ".join(message[: 4 * _KEPT_CHARACTERS].split()), secrets)[:_KEPT_CHARACTERS]
    # The prompts repeat themselves, so their two ends hold every phrase that they have.
    ends = " ".join(f"{prompt[:4096]} {prompt[-4096:]}".split())
    plain = message.replace('\\"', '"').replace("\\n", " ")
    for at in range(len(plain) - _PROMPT_RUN + 1):
        if plain[at : at + _PROMPT_RUN] in ends:
            return printable(plain[:at]) + "[prompt hidden]"
    return printable(message)


def without_reply(message: str, text: str) -> str:
    """Cut a scrubbed message where it starts to quote the reply, which may be another's."""
    text = printable(" ".join(text.split()))
    run = min(len(text), _REPLY_RUN)
    for at in range(len(message) - run + 1 if run >= _SECRET_RUN else 0):
        if message[at : at + run] in text:
            return message[:at] + "[reply hidden]"
    return message
