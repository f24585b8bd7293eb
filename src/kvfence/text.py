"""Text that comes from outside: reading it as people save it, and showing it safely."""

import codecs
import io
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO, TypeVar

from kvfence.errors import InputError

T = TypeVar("T")

MAX_TOML_CHARACTERS = 2**20

# Control characters, lone surrogates, and the marks that reorder or hide text in a terminal.
_UNPRINTABLE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u061c\u200b-\u200f\u2028-\u202e\u2060-\u2069\ud800-\udfff\ufeff"
    "\U000e0000-\U000e007f]"
)


def printable(text: str) -> str:
    """Return `text` as one line that cannot steer a terminal."""
    return _UNPRINTABLE.sub(lambda m: m[0].encode("unicode_escape").decode(), text)


def encoding_of(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if len(start) >= 2 and start[:2].count(0) == 1:
        return "utf-16-le" if start[0] else "utf-16-be"
    return "utf-8-sig"


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a user's file in any Unicode encoding, with any line ends."""
    try:
        with path.open("rb") as raw, io.TextIOWrapper(raw, encoding_of(raw.peek(4))) as text:
            yield text
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except UnicodeError:
        raise InputError(f"cannot read {path}: it is not UTF-8 or UTF-16 text") from None


def read_text(path: Path, limit: int) -> str:
    """All of a user's file, which may have up to `limit` characters."""
    with open_text(path) as file:
        text = file.read(limit + 1)
    if len(text) > limit:
        raise InputError(f"{path} is over {limit >> 20} MiB")
    return text


def read_toml(
    path: Path, type: type[T], version: int, hint: str = "", limit: int = MAX_TOML_CHARACTERS
) -> T:
    """Read a user's TOML file into a msgspec type. `hint` follows an error in its shape."""
    import tomllib

    import msgspec

    text = read_text(path, limit)
    try:
        document = tomllib.loads(text)
        found = document.get("version")
        if isinstance(found, int) and found != version:
            raise InputError(f"{path}: this kvfence reads only `version = {version}`")
        return msgspec.convert(document, type)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {error}. {hint}".rstrip()) from None
    except ValueError as error:
        raise InputError(f"{path}: {error}{_pasted(text)}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None


def _pasted(text: str) -> str:
    """Name what a web page or a word processor left in the file, since it is hard to see."""
    for number, line in enumerate(text.split("\n"), 1):
        if match := re.search("[\u00a0\u200b\u2018\u2019\u201c\u201d]", line):
            return f". Line {number} has a {unicodedata.name(match[0]).lower()}: retype it"
    return ""
