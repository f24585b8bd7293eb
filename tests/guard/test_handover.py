"""Both sides of the guard's hand-over, joined in memory."""

import copy
from dataclasses import replace

import pytest

from kvfence.guard.errors import Reason
from kvfence.guard.handover import (
    DecodeSide,
    Envelope,
    Forget,
    PrefillSide,
    Quiet,
    Read,
    Release,
    Stop,
)
from kvfence.protocol import Restart, State

ROOM, PAGES = 7, (3, 4)
RELEASE = Release(ROOM, PAGES)


class Pair:
    def __init__(self, ranks=("p0",), **options):
        self.decode = DecodeSide("d", limit=100, budget=2)
        self.ranks = {name: PrefillSide(name, limit=50, **options) for name in ranks}
        self.prefill = self.ranks["p0"]

    def deliver(self, actions):
        """What is left for the engines to do, once every envelope has been answered."""
        left = []
        for action in actions:
            if isinstance(action, Envelope):
                side = self.ranks.get(action.to, self.decode)
                left += self.deliver(side.receive(Envelope.verify(b"key", action.sign(b"key"))))
            else:
                left.append(action)
        return left

    def open(self, attempt="a", tokens=10, room=ROOM):
        return self.deliver(self.decode.open(room, attempt, tokens, self.ranks))

    def reserve(self, attempt="a", group=()):
        self.open(attempt)
        return self.deliver(self.decode.reserve(ROOM, PAGES, self.ranks, group, "layout"))

    def write(self, rank="p0", to="d"):
        assert self.ranks[rank].begin_chunk(ROOM)
        return self.ranks[rank].end_chunk(ROOM, {to: f"seal of {rank}"})

    def abort(self):
        return self.deliver(self.decode.abort(ROOM))


def test_a_room_is_read_once_every_rank_has_written_and_can_be_used_again():
    pair = Pair(("p0", "p1"))
    for attempt in "ab":
        pair.reserve(attempt)
        assert pair.prefill.reservations(ROOM)["d"].note == "layout"
        assert pair.deliver(pair.write("p0")) == [Forget(ROOM)]
        assert pair.deliver(pair.write("p1")) == [Forget(ROOM), Read(ROOM)]
        assert pair.decode.finish(ROOM) == [RELEASE]
    assert (pair.decode.uses, pair.prefill.uses, pair.prefill.rank.jobs) == ({}, {}, {})


def test_a_group_reads_only_when_each_of_it_has_checked_its_seals():
    pair = Pair()
    pair.reserve(group="01")
    assert pair.decode.seals(ROOM) is None
    pair.deliver(pair.write())
    assert pair.decode.seals(ROOM) == ["seal of p0"]
    assert [pair.decode.confirm(ROOM, rank, True) for rank in "01"] == [[], [Read(ROOM)]]


def test_a_group_frees_only_when_each_of_it_is_quiet():
    pair = Pair()
    pair.reserve(group="01")
    assert pair.abort()[-1] == Quiet(ROOM)
    assert [pair.decode.confirm(ROOM, rank) for rank in ("0", "p0", "1")] == [[], [], [RELEASE]]


def test_between_chunks_an_abort_is_answered_at_once_and_closes_the_room():
    pair = Pair()
    pair.reserve()
    assert pair.prefill.begin_chunk(ROOM)
    assert pair.prefill.end_chunk(ROOM) == []
    assert pair.abort() == [Stop(ROOM, None), Forget(ROOM), RELEASE]
    assert not pair.prefill.begin_chunk(ROOM)
    assert pair.open("b")[0] == Stop(ROOM, Reason.TRANSFER_FIELDS)


@pytest.mark.parametrize("reserve_is_lost", [False, True])
def test_an_abort_waits_for_the_chunk_under_way(reserve_is_lost):
    pair = Pair()
    pair.open()
    reserve = pair.decode.reserve(ROOM, PAGES, ["p0"])
    pair.deliver([] if reserve_is_lost else reserve)
    assert pair.prefill.begin_chunk(ROOM)
    assert RELEASE not in pair.abort()
    assert pair.deliver(pair.prefill.end_chunk(ROOM, {"d": "seal"})) == [Forget(ROOM), RELEASE]


def test_a_failed_write_is_never_drained_and_past_the_budget_decode_restarts():
    pair = Pair()
    pair.decode.node.budget = 1
    pair.reserve()
    assert pair.prefill.begin_chunk(ROOM)
    left = pair.deliver(pair.prefill.fail_chunk(ROOM))
    pair.prefill.finish(ROOM)
    left += pair.deliver(pair.decode.time_out(ROOM))
    assert RELEASE not in left
    assert (left[-1], pair.decode.state_of(ROOM)) == (Restart(), State.QUARANTINED)
    assert pair.decode.rejection(1) is Reason.DRAINING


def test_a_rank_that_was_not_written_to_is_not_told_that_it_is_drained():
    pair = Pair()
    pair.reserve()
    assert pair.write(to="another decode") == []


def test_an_old_answer_says_nothing_of_a_new_attempt():
    pair = Pair()
    pair.reserve()
    old = pair.write()
    pair.deliver(old)
    pair.decode.finish(ROOM)
    pair.reserve("b")
    assert pair.deliver(old) == [Forget(ROOM)]
    assert pair.decode.state_of(ROOM) is State.WAITING


def test_a_decode_with_no_guard_is_served():
    pair = Pair()
    assert [pair.write(), pair.write(), pair.prefill.uses] == [[], [], {}]


@pytest.mark.parametrize(("tokens", "stops"), [(50, 0), (51, 2)])
def test_a_prompt_past_prefills_limit_ends_both_halves(tokens, stops):
    assert Pair().open(tokens=tokens).count(Stop(ROOM, Reason.TOO_LONG)) == stops


def test_with_nothing_reserved_either_half_ends_the_other():
    pair = Pair()
    pair.open()
    assert Stop(ROOM, Reason.NO_SALT) in pair.deliver(pair.decode.abort(ROOM, Reason.NO_SALT))
    pair.open(room=8)
    assert Stop(8, Reason.OTHER_HALF) in pair.deliver(pair.prefill.fail(8, Reason.OTHER_HALF))


def test_prefill_remembers_a_bounded_number_of_rooms():
    pair = Pair(remembered=2)
    for room in range(9):
        pair.open(room=room)
    assert [len(each) for each in (pair.prefill.uses, pair.prefill.closed)] == [2, 2]


def test_an_envelope_needs_the_key_and_the_right_rank():
    pair = Pair()
    (envelope,) = pair.decode.open(ROOM, "a", 99, ["p0"])
    assert Envelope.verify(b"key", envelope.sign(b"key")) == envelope
    assert Envelope.verify(b"other", envelope.sign(b"key")) is None
    assert pair.prefill.receive(replace(envelope, to="p1")) == []


def test_a_copy_goes_its_own_way():
    pair = Pair()
    pair.reserve()
    assert RELEASE in copy.deepcopy(pair).abort()
    assert pair.decode.state_of(ROOM) is State.WAITING
