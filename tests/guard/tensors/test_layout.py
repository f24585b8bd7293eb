"""Which bytes two ranks have in common, checked against tensors that are really split."""

import pytest

pytest.importorskip("torch", reason="needs an engine's torch: make test-guard")

import numpy as np

from kvfence.guard import layout
from kvfence.guard.layout import Component, Entry

ROWS = 3


def share(groups, rank, size):
    """A rank's item, in which each byte is its own place in the whole model's item."""
    whole = np.arange(ROWS * sum(groups) * 4).reshape(ROWS, sum(groups), 4)
    parts = []
    for group in np.split(whole, np.cumsum(groups)[:-1], axis=1):
        shares = min(size, group.shape[1])
        parts.append(np.split(group, shares, axis=1)[rank * shares // size])
    item = np.concatenate(parts, axis=1).ravel()
    return item, Component("kv", (Entry(len(item), ROWS, groups),), rank, size)


def read(item, slices):
    runs = [(s.offset + run * s.stride, s.run_bytes) for s in slices for run in range(s.runs)]
    return [int(byte) for start, length in runs for byte in item[start : start + length]]


@pytest.mark.parametrize("groups", [(1,), (2,), (8,), (4, 4, 8)])
@pytest.mark.parametrize(("senders", "receivers"), [(1, 1), (1, 2), (2, 1), (4, 1), (2, 4), (4, 2)])
def test_both_ranks_name_the_same_bytes_and_together_all_of_them(groups, senders, receivers):
    for rank in range(receivers):
        theirs, target = share(groups, rank, receivers)
        first, overlaps, found = rank * senders // receivers, [], []
        for sender in range(first, first + max(1, senders // receivers)):
            ours, source = share(groups, sender, senders)
            overlaps.append(shared := layout.overlap(source, target))
            assert read(ours, shared.source) == read(theirs, shared.target)
            found += read(theirs, shared.target)
        assert sorted(found) == sorted(theirs)
        assert layout.unfilled(target, overlaps) == []
        assert layout.unfilled(target, overlaps[1:]) == [0]


@pytest.mark.parametrize(("halves", "entries"), [(True, [2, 3, 6, 7, 8]), (False, [2, 3, 4, 5, 8])])
def test_a_pipeline_stage_fills_its_own_layers_and_the_drafts(halves, entries):
    target = Component("kv", 9 * (Entry(8),), halves=halves, drafts=1)
    source = target._replace(entries=target.entries[:5], start=2)
    assert [each.entry for each in layout.overlap(source, target).target] == entries


def test_entries_are_paired_by_layer_and_empty_ones_need_no_writer():
    target = Component("dsa", (Entry(8, layer=0), Entry(0, layer=1), Entry(8, layer=2)))
    first, second = (target._replace(entries=e) for e in (target.entries[:2], target.entries[2:]))
    overlaps = [layout.overlap(source, target) for source in (first, second)]
    assert [layout.unfilled(target, overlaps[:n]) for n in (1, 2)] == [[2], []]


@pytest.mark.parametrize("source", [Component("kv", (Entry(16),)), Component("swa", (Entry(8),))])
def test_what_does_not_fit_fills_nothing(source):
    target = Component("kv", (Entry(8),))
    assert layout.unfilled(target, [layout.overlap(source, target)]) == [0]


def test_a_layout_survives_the_wire():
    own = (Component("mamba", (Entry(8, 2, (1, 3), 5),), 1, 2),)
    assert layout.decode(layout.encode(own)) == own
