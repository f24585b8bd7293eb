from copy import deepcopy

import pytest

from kvfence.protocol import (
    DECODE,
    ROUTER,
    Abort,
    Cancel,
    Commit,
    DecodeNode,
    Drained,
    Failed,
    Free,
    Open,
    OwnershipError,
    PrefillRank,
    Refused,
    Reply,
    Reserve,
    Restart,
    State,
    Write,
)
from tests.protocol.cluster import Cluster

TWO = ("r0", "r1")


def held(cluster, **request):
    ticket = cluster.start(**request)
    cluster.do(ROUTER, "cancel", ticket)
    cluster.deliver()
    return ticket


def test_a_request_is_written_in_batches_read_and_freed():
    cluster = Cluster(TWO)
    ticket = cluster.start((4, 2, 0, 1, 3), (10, 11, 12, 13, 14))
    cluster.run()
    assert [write.pages for write in cluster.said("r0", Write)] == [(4, 2), (0, 1), (3,)]
    assert [cluster.memory["r1", page] for page in (4, 2, 0, 1, 3)] == [10, 11, 12, 13, 14]
    assert cluster.said(DECODE, Commit) == [Commit(ticket)]
    cluster.decode.grow(ticket, (7,))
    cluster.do(DECODE, "finish", ticket)
    cluster.run()
    assert cluster.said(DECODE, Free) == [Free(ticket, (4, 2, 0, 1, 3, 7))]
    assert cluster.said(ROUTER, Reply) == [Reply(ticket, "same id", served=True)]
    assert cluster.is_idle()


def test_decode_waits_for_every_rank_however_often_one_speaks():
    cluster = Cluster(TWO)
    ticket = cluster.start()
    for sender in ("r0", "r0", "stranger"):
        assert cluster.decode.receive(Drained(ticket, sender, (0, 1))) == []
    assert not cluster.decode.may_read(ticket)
    assert cluster.decode.receive(Drained(ticket, "r1", (0, 1))) == [Commit(ticket)]
    assert cluster.decode.may_read(ticket)
    cluster.decode.ledger.reallocated([1])
    assert not cluster.decode.may_read(ticket)


@pytest.mark.parametrize("written", [(), (0,), (0, 0), (0, 5)])
def test_pages_that_are_not_covered_are_never_read(written):
    cluster = Cluster()
    ticket = cluster.start()
    effects = cluster.decode.receive(Drained(ticket, "r0", written))
    assert effects == [Refused(ticket, DECODE), Free(ticket, (0, 1))]


@pytest.mark.parametrize("limit", ["limit", "prefill_limit"])
def test_a_prompt_over_either_limit_ends_both_halves(limit):
    cluster = Cluster(**{limit: 3})
    refused = cluster.open(4)
    assert cluster.said(ROUTER, Reply) == [Reply(refused, "same id", served=False)]
    assert cluster.is_idle()
    assert cluster.decode.state_of(cluster.open(3)) is State.ADMITTED


def test_aborted_pages_are_held_until_the_last_write_settles():
    cluster = Cluster(TWO)
    ticket = held(cluster, pages=(0, 1, 2), sources=(10, 11, 12))
    cluster.settle(cluster.writes[0])
    cluster.deliver()
    assert cluster.said(DECODE, Free) == cluster.said("r1", Free) == []
    with pytest.raises(OwnershipError, match="page 0 is not free"):
        cluster.start()
    cluster.run()
    assert cluster.said(DECODE, Free) == [Free(ticket, (0, 1, 2))]
    assert len(cluster.said("r1", Write)) == 1


def test_a_failure_that_prefill_reports_holds_the_pages():
    cluster = Cluster()
    ticket = cluster.start()
    assert cluster.do("r0", "fail", ticket) == [Failed(ticket, "r0"), Refused(ticket, "r0")]
    cluster.deliver(skip=[ROUTER])
    assert cluster.decode.state_of(ticket) is State.HELD
    cluster.run()
    assert cluster.is_idle()


def test_a_rank_is_not_done_while_an_earlier_copy_can_land():
    cluster = Cluster()
    ticket = cluster.start()
    cluster.do("r0", "retry", ticket)
    first, second = cluster.writes
    assert cluster.settle(second) == []
    assert cluster.settle(first) == [Drained(ticket, "r0", (0, 1)), Free(ticket, (10, 11))]
    assert cluster.do("r0", "settled", first, True) == []


def test_a_write_that_keeps_failing_ends_the_request():
    cluster = Cluster()
    cluster.start()
    while cluster.writes:
        cluster.settle(cluster.writes[0], landed=False)
    cluster.run()
    assert [write.attempt for write in cluster.said("r0", Write)] == [0, 1, 2]
    assert cluster.said(DECODE, Commit) == []
    assert cluster.is_idle()


def test_an_abort_that_overtakes_its_reservation_is_remembered():
    rank = PrefillRank("r0", 8)
    assert rank.receive(Abort(0, "r0")) == [Drained(0, "r0")]
    assert rank.receive(Open(0, "r0", 1)) == rank.receive(Reserve(0, "r0", (0,))) == []
    assert rank.computed(0, (10,)) == [Free(0, (10,))]
    assert rank.receive(Abort(0, "r0")) == [Drained(0, "r0")]
    assert not rank.jobs


def test_a_restarted_rank_ignores_what_was_sent_to_its_predecessor():
    rank = PrefillRank("r0 again", 8)
    for message in (Open(0, "r0", 1), Reserve(0, "r0", (0,)), Abort(1, "r0")):
        assert rank.receive(message) == []
    assert not rank.jobs


def test_reporting_sources_twice_does_not_free_them_under_a_write():
    cluster = Cluster()
    ticket = cluster.start()
    assert cluster.do("r0", "computed", ticket, (10, 11)) == []
    assert cluster.do("r0", "computed", ticket, (11, 12)) == [Free(ticket, (12,))]


def test_pages_after_a_prefix_get_the_end_of_the_prompt():
    cluster = Cluster()
    first = cluster.start()
    cluster.run()
    cluster.decode.publish(first, (0, 1))
    second = cluster.start((2, 3, 4), (20, 21, 22, 23, 24), prefix=(0, 1))
    cluster.run()
    assert [cluster.memory["r0", page] for page in (2, 3, 4)] == [22, 23, 24]
    assert cluster.decode.may_read(second)


@pytest.mark.parametrize(
    ("pages", "sources", "reads"), [((), (), True), ((), (10,), True), ((0,), (), False)]
)
def test_no_pages_or_no_sources(pages, sources, reads):
    cluster = Cluster()
    ticket = cluster.start(pages, sources)
    cluster.run()
    assert cluster.decode.may_read(ticket) is reads
    cluster.do(DECODE, "finish", ticket)
    cluster.run()
    assert cluster.is_idle()


def test_a_timeout_quarantines_and_asks_again_but_never_frees():
    cluster = Cluster(budget=2)
    ticket = held(cluster)
    for _ in range(3):
        assert cluster.do(DECODE, "time_out", ticket) == [Abort(ticket, "r0")]
    assert (cluster.decode.quarantined, cluster.decode.healthy) == (2, True)
    cluster.run()
    assert cluster.decode.quarantined == 0
    assert cluster.is_idle()


def test_past_its_budget_a_worker_finishes_its_requests_and_is_fenced():
    cluster = Cluster(budget=1)
    reader = cluster.start((4,), (14,))
    cluster.run()
    stuck = held(cluster)
    held(cluster, pages=(2,), sources=(12,))
    assert Restart() not in cluster.do(DECODE, "time_out", stuck)
    assert cluster.decode.state_of(cluster.open(1)) is State.ENDED
    with pytest.raises(OwnershipError, match="asked for a restart"):
        cluster.decode.fenced()
    assert cluster.do(DECODE, "finish", reader)[-1] == Restart()
    assert cluster.decode.drain() == []
    cluster.decode.fenced()
    assert not cluster.decode.transfers
    assert not cluster.decode.ledger.owners


def test_holds_of_no_pages_count_against_the_budget():
    node = DecodeNode(8, budget=2)
    restarts = []
    for ticket in range(3):
        node.receive(Open(ticket, DECODE, 1))
        node.reserve(ticket, (), ["dead"], "a")
        node.receive(Cancel(ticket, DECODE))
        restarts.append(Restart() in node.time_out(ticket))
    assert restarts == [False, False, True]


@pytest.mark.parametrize(
    ("method", "arguments", "cause"),
    [
        ("reserve", (1, (2, 0), ["r0"], "a"), "not free"),
        ("reserve", (1, (2,), ["r0"], "a", (0,)), "not a prefix"),
        ("reserve", (1, (2,), [], "a"), "at least one"),
        ("reserve", (0, (2,), ["r0"], "a"), "cannot reserve"),
        ("reserve", (9, (2,), ["r0"], "a"), "cannot reserve"),
        ("grow", (0, (2,)), "not reading"),
        ("publish", (0, (0,)), "not reading"),
    ],
)
def test_a_refused_call_changes_nothing(method, arguments, cause):
    cluster = Cluster()
    cluster.start()
    cluster.open(1)
    node, before = cluster.decode, deepcopy(cluster.decode)
    with pytest.raises((OwnershipError, ValueError), match=cause):
        getattr(node, method)(*arguments)
    assert vars(node.ledger) == vars(before.ledger)
    assert {t: vars(each) for t, each in node.transfers.items()} == {
        t: vars(each) for t, each in before.transfers.items()
    }
