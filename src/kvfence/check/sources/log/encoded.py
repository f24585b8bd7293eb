"""Notice an engine's lines in records whose payload is base64, with or without gzip."""

import base64
import binascii
import re
import zlib
from collections import defaultdict

MAX_UNPACKED = 32 << 20  # of one payload

# From a start-up, a prefill's traffic, and each kind of rejection.
_PHRASES = (
    *(b"server_args={'", b"server_args=ServerArgs(", b"Prefill batch", b"exceeds the maximum "),
    *(b"Request length is longer", b"longer than the maximum "),
)
_RARE = b"XYJQW"  # seldom in a plain log, and all but surely in a packed line
_GZIP = re.compile(rb"H4sI[\w+/\\-]{20,}+")
_WRAPPED = re.compile(rb"[\w+/]{60,76}\r?\n[\w+/]{4}")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def _needles() -> dict[int, list[bytes]]:
    """Each phrase at each of base64's three offsets, under a rare letter of it."""
    needles = defaultdict(list)
    for phrase in _PHRASES:
        for rest in (phrase[shift:] for shift in range(3)):
            needle = base64.b64encode(rest[: len(rest) // 3 * 3])
            # One needle has none of those, and under a common letter every block is searched.
            needles[next(c for c in _RARE + b"M" + needle if c in needle)].append(needle)
    return needles


_NEEDLES = _needles()


def find_encoded(block: bytes) -> int | None:
    """The offset of an encoded payload that holds an engine's lines, if there is one."""
    if _WRAPPED.match(block):  # as the base64 command writes a whole file
        return None if _find(b"".join(block.split())) is None else 0
    return _find(block)


def _find(block: bytes) -> int | None:
    firsts = {letter: block.find(letter) for letter in {*_RARE, *_NEEDLES}}
    for rare, needles in _NEEDLES.items():
        if (first := firsts[rare]) >= 0:
            for needle in needles:
                if (at := block.find(needle, max(0, first - len(needle)))) >= 0:
                    return at
    packed = _GZIP.finditer(block) if any(firsts[letter] >= 0 for letter in _RARE) else ()
    return next((match.start() for match in packed if _may_hold_log(match[0])), None)


def _may_hold_log(payload: bytes) -> bool:
    digits = payload.replace(b"\\n", b"").translate(_URL_SAFE, b"\\")
    try:
        packed = base64.b64decode(digits[: len(digits) // 4 * 4])
        data = zlib.decompressobj(wbits=31).decompress(packed, MAX_UNPACKED)
    except (binascii.Error, zlib.error):
        return False
    return len(data) == MAX_UNPACKED or any(phrase in data for phrase in _PHRASES)
