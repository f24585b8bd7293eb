"""From a caller's bytes to fields that are on the allow-list."""

import gc
from collections.abc import Collection, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from kvfence.catalog.routes import field_table, route_headers
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.stamp.allow_list import screen, unknown
from kvfence.gateway.stamp.findings import Findings, Scoped
from kvfence.gateway.stamp.long_texts import LongTexts, worth_keeping
from kvfence.wire.messages import Route

_MAX_HEADER = 2048
# A small value takes twenty times its bytes in memory.
MAX_VALUES = 2**18  # in a conversation
MAX_PLAIN_VALUES = 2**22  # where token ids are taken
MAX_BRACKETS = 2**20
MAX_SEQUENCES = 2**14  # an engine sets up each one before it schedules any
_UNCOUNTED_BYTES = 2**22  # a body of this size is decoded before its values are counted
_decode = msgspec.json.Decoder().decode


class Parsed(msgspec.Struct, frozen=True):
    """A screened request. It still holds the caller's own salt and ids: send only a `Bound`."""

    route: Route
    fields: dict[str, Any]
    model: str | None
    stream: bool
    sequences: int  # its prompts times its choices
    findings: Findings
    texts: LongTexts | None = None  # what the placeholders in `fields` stand for
    objects: int = 0  # its messages, parts and tools, if it is dense
    longest_ids: int = 0  # of its prompts, if they are token ids that are left encoded

    @property
    def scoped(self) -> Scoped:
        return self.findings.scoped


def parse(
    route: Route,
    body: bytes,
    *,
    depth: int = 64,
    extra_fields: Collection[str] = (),
    drop_unknown: bool = False,
    observe: bool = False,
    keep_texts: bool = False,
    table: str = "",  # in place of the route's own
) -> Parsed:
    """`extra_fields` pass at the top level, unless the catalog has a rule for such a name."""
    found = Findings(drop_unknown, observe)
    texts = LongTexts() if keep_texts and worth_keeping(body) else None
    try:
        if len(body) > _UNCOUNTED_BYTES:
            count_marks(body)
        fields = _object(body, texts)
        if _deeper(fields, depth, MAX_VALUES if route.converses else MAX_PLAIN_VALUES):
            raise _too_deep(depth)
        screen(fields, table or route, (), found, extra_fields)
    except RecursionError:
        raise _too_deep(depth) from None
    if (sequences := _sequences(route, fields)) > MAX_SEQUENCES:
        message = f"The request's prompts times its choices come to over {MAX_SEQUENCES:,}."
        raise Refusal(400, "too_many_sequences", message)
    stream = route.generates and fields.get("stream") is True
    return Parsed(route, fields, fields.get("model"), stream, sequences, found, texts)


def without_extras(parsed: Parsed, names: Collection[str]) -> Parsed:
    """`parsed` for an upstream that does not take `names`, which another's `extra_fields` hold."""
    ruled = field_table(parsed.route).fields
    gone = [name for name in names if name in parsed.fields and name not in ruled]
    if not gone:
        return parsed
    old = parsed.findings
    found = replace(old, dropped=list(old.dropped), would_refuse=list(old.would_refuse))
    for name in gone:
        unknown((name,), found)
    fields = {name: value for name, value in parsed.fields.items() if name not in gone}
    return replace(parsed, fields=fields, findings=found)


def forwarded_headers(route: Route, headers: Mapping[str, str]) -> list[tuple[str, str]]:
    """The caller's headers that may go upstream. Names in `headers` are in lower case."""
    return [
        (name, value)
        for name in route_headers(route)
        if (value := headers.get(name))
        and len(value) <= _MAX_HEADER
        and value.isascii()
        and value.isprintable()
    ]


def _object(body: bytes, texts: LongTexts | None) -> dict[str, Any]:
    try:
        fields = texts.decode(body) if texts else _decode(body)
    except (msgspec.DecodeError, ValueError) as error:
        cause = "it is not UTF-8" if isinstance(error, UnicodeError) else str(error)
        raise Refusal(400, "invalid_json", f"The body is not valid JSON: {cause}.") from None
    if type(fields) is not dict:
        raise Refusal(400, "invalid_json", "The body must be a JSON object.")
    return fields


def _sequences(route: Route, fields: dict[str, Any]) -> int:
    prompts = fields.get("input" if route is Route.EMBEDDINGS else "prompt")
    batch = len(prompts) if type(prompts) is list and type(prompts[0]) is not int else 1
    n, best_of = fields.get("n"), fields.get("best_of")
    return batch * max(n if type(n) is int else 1, best_of if type(best_of) is int else 1, 1)


def count_marks(body: bytes) -> None:
    """Those inside strings count too: no prompt of a million tokens has so many."""
    if body.count(b"{") + body.count(b"[") > MAX_BRACKETS:
        raise too_many(f"{MAX_BRACKETS:,} opening brackets")
    if body.count(b",") > MAX_PLAIN_VALUES:
        raise too_many(f"{MAX_PLAIN_VALUES:,} commas")


def too_many(what: str) -> Refusal:
    return Refusal(413, "too_many_values", f"The body has over {what}.")


def _deeper(value: Any, depth: int, most: int) -> bool:
    # A level at a time, in C: the referents of lists and dicts are their members.
    level, values = [value], 0
    for _ in range(depth):
        level = gc.get_referents(*level)
        if not level:
            return False
        values += len(level)
        if values > most:
            raise too_many(f"{most:,} JSON values")
    return not {dict, list}.isdisjoint(map(type, level))


def _too_deep(depth: int) -> Refusal:
    return Refusal(400, "too_deep", f"The body is nested more than {depth} levels deep.")
