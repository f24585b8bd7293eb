"""The lines of a message's head as we write them, and the limits on those we read."""

import re
from collections.abc import Iterable
from functools import lru_cache
from http import HTTPStatus

Headers = Iterable[tuple[str, str]]

HEAD_BYTES = 64 * 1024
HEADER_COUNT = 128

_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+").fullmatch
_VALUE = re.compile(r"[\t\x20-\x7e\x80-\xff]*").fullmatch
_TARGET = re.compile(r"/[\x21-\x7e]*").fullmatch
_PHRASES = {status.value: status.phrase for status in HTTPStatus}


@lru_cache(maxsize=256)
def header_line(name: str, value: str) -> bytes:
    """Raises ValueError, quoting neither argument, rather than let text start a new line."""
    if not (_NAME(name) and _VALUE(value)):
        raise ValueError("a header holds a character that HTTP does not allow")
    return f"{name}: {value}\r\n".encode("latin-1")


@lru_cache(maxsize=128)
def request_line(method: str, target: str) -> bytes:
    if not (_NAME(method) and _TARGET(target)):
        raise ValueError("a method or path holds a character that HTTP does not allow")
    return f"{method} {target} HTTP/1.1\r\n".encode()


@lru_cache(maxsize=128)
def status_line(status: int) -> bytes:
    return f"HTTP/1.1 {status} {_PHRASES.get(status, '')}\r\n".encode()


@lru_cache(maxsize=256)
def header_key(name: bytes) -> str:
    return name.lower().decode("latin-1")


def add_header(headers: dict[str, str], name: bytes, value: bytes) -> None:
    key, text = header_key(name), value.rstrip().decode("latin-1")
    headers[key] = f"{headers[key]},{text}" if key in headers else text
