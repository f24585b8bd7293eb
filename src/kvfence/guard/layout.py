"""How a rank's transfer buffers are arranged, and which of their bytes two ranks have in common."""

import json
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple


class Entry(NamedTuple):
    """One buffer. An item is `rows` rows, and a row has the rank's share of each of `groups`."""

    item_bytes: int
    rows: int = 1
    groups: tuple[int, ...] = (1,)  # their sizes, in any unit
    layer: int | None = None


class Component(NamedTuple):
    """Buffers that are indexed by the same ids, such as the main KV or the recurrent state."""

    kind: str
    entries: tuple[Entry, ...]
    rank: int = 0  # among those over which the heads are split
    size: int = 1
    start: int = 0  # the first layer of a pipeline stage
    halves: bool = False  # all layers' keys come first, then their values
    drafts: int = 0  # the last entries, which are a draft model's


Layout = tuple[Component, ...]


class Slice(NamedTuple):
    """The same bytes of each item of an entry."""

    entry: int
    offset: int
    run_bytes: int
    runs: int
    stride: int


class Overlap(NamedTuple):
    """What one prefill rank writes of one decode rank's component. The slices are in one order."""

    source: tuple[Slice, ...]
    target: tuple[Slice, ...]
    filled: frozenset[tuple[int, int, int]]  # a target entry, which part of it, and of how many


def encode(layout: Layout) -> str:
    return json.dumps(layout, separators=(",", ":"))


@lru_cache(256)
def decode(text: str) -> Layout:
    return tuple(
        Component(kind, tuple(Entry(n, rows, (*g,), layer) for n, rows, g, layer in entries), *rest)
        for kind, entries, *rest in json.loads(text)
    )


def overlap(source: Component, target: Component) -> Overlap:
    """Entries that do not fit each other are left out, so `unfilled` names them."""
    ours: list[Slice] = []
    theirs: list[Slice] = []
    filled = set()
    scatters = source.size <= target.size
    wide, narrow = (source, target) if scatters else (target, source)
    fan = narrow.size // wide.size
    for i, j in _pairs(source, target) if source.kind == target.kind else ():
        big, small = (i, j) if scatters else (j, i)
        wide_bytes, narrow_bytes = wide.entries[big].item_bytes, narrow.entries[small].item_bytes
        if not wide_bytes or not narrow_bytes or wide_bytes % narrow_bytes:
            continue
        parts = wide_bytes // narrow_bytes
        if fan % parts:
            continue
        # With fewer heads than ranks, neighbours hold copies. The first speaks for them.
        part, copy = divmod(narrow.rank % fan, fan // parts)
        if copy and not scatters:
            continue
        shape = source.entries[i]._replace(item_bytes=narrow_bytes)
        cut, whole = _slices(big, shape, part, parts), _slices(small, shape, 0, 1, parts > 1)
        ours += cut if scatters else whole
        theirs += whole if scatters else cut
        filled.add((j, 0, 1) if scatters else (j, part, parts))
    return Overlap(tuple(ours), tuple(theirs), frozenset(filled))


def unfilled(target: Component, overlaps: Iterable[Overlap]) -> list[int]:
    """The entries of which the overlaps together leave any byte out."""
    filled = frozenset().union(*(each.filled for each in overlaps))
    found = Counter((entry, parts) for entry, _, parts in filled)
    whole = {entry for (entry, parts), count in found.items() if count == parts}
    return [j for j, entry in enumerate(target.entries) if entry.item_bytes and j not in whole]


def _slices(entry: int, shape: Entry, part: int, parts: int, split: bool = False) -> list[Slice]:
    """One of `parts` shares of an entry, each of which is like `shape`."""
    if parts == 1 and not split:
        return [Slice(entry, 0, shape.item_bytes, 1, 0)]
    row, offset, found = shape.item_bytes // shape.rows, 0, []
    for group in shape.groups:
        run = row * group // sum(shape.groups)
        found.append(Slice(entry, offset + part * run, run, shape.rows, row * parts))
        offset += run * parts
    return found


def _pairs(source: Component, target: Component) -> list[tuple[int, int]]:
    """Each source entry, with the target's entry for the same layer."""
    count, room = len(source.entries), len(target.entries)
    if all(entry.layer is not None for entry in (*source.entries, *target.entries)):
        places = {name: j for j, name in enumerate(_names(target))}
        return [(i, places[name]) for i, name in enumerate(_names(source)) if name in places]
    own, theirs = count - source.drafts, room - target.drafts
    start = 0 if own == theirs else source.start
    if source.halves:
        layers = range(start, start + own // 2)
        found = [*layers, *(theirs // 2 + layer for layer in layers)]
    else:
        found = [*range(start, start + own)]
    found += range(theirs, theirs + source.drafts)
    return [(i, j) for i, j in enumerate(found) if j < room]


def _names(component: Component) -> list[tuple[int | None, int]]:
    seen: Counter[int | None] = Counter()
    names = []
    for entry in component.entries:
        names.append((entry.layer, seen[entry.layer]))
        seen[entry.layer] += 1
    return names
