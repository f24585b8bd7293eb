"""What ranks gather from one another. Each is a thread, and the collectives are stand-ins."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from types import SimpleNamespace

import pytest

pytest.importorskip("sglang", reason="needs SGLang's Python: make test-guard")

from kvfence.guard.sglang import ranks


class Group:
    """A collective that one of its ranks leaves out breaks the barrier for the others."""

    def __init__(self, size):
        self.given, self._barrier = [None] * size, threading.Barrier(size, timeout=10)

    def exchange(self, rank, value):
        self.given[rank] = value
        self._barrier.wait()
        everyone = list(self.given)
        self._barrier.wait()
        return everyone


class Collectives:
    """A rank's handle on a group is the group and its place there."""

    def __init__(self):
        self.calls = []

    def get_world_size(self, handle):
        return len(handle[0].given)

    def get_rank(self, handle):
        return handle[1]

    def all_reduce(self, total, group):
        self.calls.append("count")
        total.fill_(sum(group[0].exchange(group[1], int(total))))

    def all_gather_object(self, everyone, mine, group):
        self.calls.append("objects")
        everyone[:] = group[0].exchange(group[1], mine)


def gathered(monkeypatch, tensor, context, found):
    """On the first of two pipeline stages. Returns each rank's result, and the calls made."""
    monkeypatch.setattr(ranks, "distributed", collectives := Collectives())
    rows, columns = [Group(tensor) for _ in range(context)], [Group(context) for _ in range(tensor)]

    def run(place):
        row, column = place
        scheduler = SimpleNamespace(
            attn_tp_cpu_group=(rows[row], column),
            attn_cp_cpu_group=(columns[column], row),
            pp_group=SimpleNamespace(cpu_group=(Group(2), 0)),
        )
        rank = ranks.Ranks(None, scheduler)
        return rank.gather(iter(found.get(rank.rank, ())))

    with ThreadPoolExecutor(tensor * context) as threads:
        return list(threads.map(run, product(range(context), range(tensor)))), collectives.calls


@pytest.mark.parametrize(
    ("found", "expected"), [({3: "a"}, "a"), ({2: "c", 1: "ab"}, "abc"), ({0: "a", 3: "a"}, "aa")]
)
@pytest.mark.parametrize("shape", [(4, 1), (1, 4), (2, 2)])
def test_every_rank_gets_every_finding_in_the_ranks_order(monkeypatch, shape, found, expected):
    assert gathered(monkeypatch, *shape, found)[0] == 4 * [list(expected)]


def test_with_no_finding_only_counts_are_exchanged(monkeypatch):
    assert gathered(monkeypatch, 2, 1, {}) == ([[], []], ["count", "count"])


def test_a_stage_of_one_rank_needs_no_collective(monkeypatch):
    assert gathered(monkeypatch, 1, 1, {0: "a"}) == ([["a"]], [])
