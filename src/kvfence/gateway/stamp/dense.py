"""Dense bodies: those of so many small values that they cost far more than text of their size."""

import random
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from kvfence.catalog.routes import Policy, field_table
from kvfence.gateway.stamp.parsing import Parsed, too_many
from kvfence.wire.messages import Route

MAX_OBJECTS = 2**15  # messages, parts and tools
MAX_SCOPED = 2**13  # each is replaced by an HMAC

_ALWAYS_CHEAP = 2**12
_WINDOWS, _WINDOW = 128, 64
# Rough nanoseconds to decode, screen, size and encode what each mark opens. Python takes
# quadratic time over a long integer, and an escaped quotation mark is only text.
_COSTS = ((b'"', 500), (b'\\"', -500), (b"{", 200), (b"[", 200), (b",", 100), (b"0" * 16, 1500))
_DIGITS = bytes.maketrans(b"123456789", b"0" * 9)
_ALLOWED, _ALLOWED_PER_BYTE, _MOST_ALLOWED = 1_000_000, 4, 32_000_000
_DECODED_BYTES = 2**16  # of passed values, in all
_IDS_PER_OBJECT = 16
_SMALL_VALUE = 64
_TOKEN_IDS = {Route.COMPLETIONS: "prompt", Route.EMBEDDINGS: "input"}


def is_dense(body: bytes) -> bool:
    """Judged from windows at random places, which a caller cannot arrange to avoid."""
    size = len(body)
    if size <= _ALWAYS_CHEAP:
        return False
    sample = body
    if size > 2 * _WINDOWS * _WINDOW:
        step = size / _WINDOWS
        starts = (int((n + random.random()) * step) for n in range(_WINDOWS))
        sample = b"".join([body[start : start + _WINDOW] for start in starts])
    sample = sample.translate(_DIGITS)
    cost = sum(sample.count(mark) * each for mark, each in _COSTS) * size / len(sample)
    return cost > min(_ALLOWED + _ALLOWED_PER_BYTE * size, _MOST_ALLOWED)


def pack(parsed: Parsed, table: str | None = None) -> Parsed:
    """Encode in place what is only passed on, so that its values are never objects again."""
    fields, longest = parsed.fields, 0
    objects = list(_objects(fields, table or parsed.route))
    if len(objects) > MAX_OBJECTS:
        raise too_many(f"{MAX_OBJECTS:,} messages, parts and tools")
    if len(parsed.scoped) > MAX_SCOPED:
        raise too_many(f"{MAX_SCOPED:,} ids")
    prompt = fields.get(key := _TOKEN_IDS.get(parsed.route, ""))
    if type(prompt) is list and type(prompt[0]) is not str:
        longest = len(prompt) if type(prompt[0]) is int else max(map(len, prompt))
        fields[key] = Raw(msgspec.json.encode(prompt))
    passed = [
        (encoded, holder, key)
        for holder, table in objects
        for key, value in holder.items()
        if type(value) in (dict, list, int)
        and ((rule := field_table(table).fields.get(key)) is None or rule.rule is Policy.PASS)
        and len(encoded := msgspec.json.encode(value)) > _SMALL_VALUE
    ]
    room = _DECODED_BYTES
    for encoded, holder, key in sorted(passed, key=lambda each: len(each[0])):
        if (room := room - len(encoded)) < 0:
            holder[key] = Raw(encoded)
    rules = field_table(table or parsed.route).fields
    batch = sum(
        _prompts(fields[k]) for k in fields if k in rules and rules[k].rule is Policy.PROMPT
    )
    return replace(parsed, objects=len(objects) + batch, longest_ids=longest)


def _prompts(value: Any) -> int:
    """What a batch that stays decoded costs, in objects."""
    if type(value) is not list:
        return 0
    if type(value[0]) is int:
        return len(value) // _IDS_PER_OBJECT
    return len(value) + sum(map(_prompts, value))


def _objects(value: Any, name: str) -> Iterator[tuple[dict[str, Any], str]]:
    """Each object that a table describes, with that table's name."""
    if type(value) is list:
        for item in value:
            yield from _objects(item, name)
    elif type(value) is dict:
        if variants := field_table(name).variants:
            name = variants.get(value.get("type") or "", name)
        yield value, name
        fields = field_table(name).fields
        for key, item in value.items():
            if key in fields and fields[key].table:
                yield from _objects(item, fields[key].table)
