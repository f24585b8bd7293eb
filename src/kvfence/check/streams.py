"""Bytes as people save them, compressed or in any Unicode encoding, as one stream of UTF-8."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, BinaryIO, cast

from kvfence.errors import InputError
from kvfence.text import encoding_of

BLOCK_BYTES = 2**20
_DOCKER_FRAMES = (b"\1\0\0\0\0", b"\2\0\0\0\0")  # a log from Docker's API, which looks like UTF-32
_OTHER_ARCHIVES = {
    b"PK\x03\x04": "zip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ": "xz",
    b"BZh9": "bzip2",
}


class InputBlocks:
    """An input's UTF-8 blocks, to iterate once. `damage` then says why it ended early, if so."""

    def __init__(self, name: str, raw: BinaryIO) -> None:
        self.damage: str | None = None
        first = raw.read(BLOCK_BYTES)
        for magic, kind in _OTHER_ARCHIVES.items():
            if first.startswith(magic):
                raise InputError(f"{name} is a {kind} file: unpack it first")
        blocks: Iterator[bytes] = chain([first], iter(lambda: raw.read(BLOCK_BYTES), b""))
        if first.startswith(b"\x1f\x8b"):
            blocks = self._gunzipped(blocks)
            first = next(blocks, b"")
            blocks = chain([first], blocks)
        if first[257:262] == b"ustar":
            raise InputError(f"{name} is a tar file: unpack it first")
        encoding = "utf-8-sig" if first.startswith(_DOCKER_FRAMES) else encoding_of(first[:4])
        if encoding == "utf-8-sig":
            blocks = chain([next(blocks).removeprefix(codecs.BOM_UTF8)], blocks)
        else:
            blocks = map(str.encode, codecs.iterdecode(blocks, encoding, "replace"))
        self._blocks = blocks

    def __iter__(self) -> Iterator[bytes]:
        first = next(self._blocks, b"")
        blocks = chain([first], self._blocks)
        # Where there are line feeds, a lone CR is a progress bar's or a caller's, not a line end.
        if b"\r" in first[:-1] and b"\n" not in first[:-1]:
            return (block.replace(b"\r", b"\n") for block in blocks)
        return blocks

    def _gunzipped(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        try:
            with gzip.GzipFile(fileobj=as_stream(blocks)) as unpacked:
                yield from iter(lambda: unpacked.read1(BLOCK_BYTES), b"")
        except (EOFError, gzip.BadGzipFile, zlib.error):
            self.damage = "its gzip data is cut or damaged, so only its start was read"


class _Joined(io.RawIOBase):
    def __init__(self, blocks: Iterable[bytes]) -> None:
        self._blocks = filter(None, blocks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def as_stream(blocks: Iterable[bytes]) -> BinaryIO:
    return cast(BinaryIO, io.BufferedReader(_Joined(blocks)))
