"""Turn a log that was exported as one JSON document into a record a line."""

import codecs
import json
import re
from collections.abc import Iterator

from kvfence.check.sources.log.header import MESSAGE, may_hold_message
from kvfence.check.sources.log.records import flattened
from kvfence.errors import InputError

MAX_VALUE = 64 << 20  # an array's items count one by one

_OPENING = re.compile(rb"\s*(?:\[\s*[{\[\"]|\{\s*\n|\{[^\n]*\Z)")
_BETWEEN = re.compile(r"[\s,\[\]]*")
_LISTS = re.compile(r"\s*\[(?=\s*\[)")
_AFTER_LIST = re.compile(r"[\s,\]]*")


def is_document(head: bytes) -> bool:
    text = head.decode(errors="replace") if _OPENING.match(head) else ""
    return may_hold_message(text) and bool(MESSAGE.search(text))


def as_lines(name: str, blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Where an item has lines of its own, its record keeps the number of the first."""
    chunks = codecs.iterdecode(blocks, "utf-8", "replace")
    decoder, text, at, ahead = json.JSONDecoder(strict=False), next(chunks, ""), 0, 0
    between = _BETWEEN
    if rows := _LISTS.match(text):
        between, at = _AFTER_LIST, rows.end()
    lines: list[str] = []
    while True:
        gap = between.match(text, at)
        assert gap  # it may be empty
        try:
            value, end = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError):
            yield "".join(lines).encode()
            lines, text, at = [], text[at:], 0
            if len(text) > MAX_VALUE:
                raise InputError(
                    f"{name} has a JSON value over {MAX_VALUE >> 20} MiB: export a record a line"
                ) from None
            # Doubling keeps the failed attempts' cost linear.
            more, size = [], 0
            while size <= len(text) and (chunk := next(chunks, None)):
                more.append(chunk)
                size += len(chunk)
            if not more:
                yield text.encode()  # what was cut or is not JSON is read line by line
                return
            text += "".join(more)
            continue
        ahead -= gap[0].count("\n")
        records = [json.dumps(fields) + "\n" for fields in flattened(value)]
        lines += ["\n" * -ahead, *records]
        ahead = max(ahead, 0) + len(records) - text.count("\n", gap.end(), end)
        at = end
