from copy import deepcopy

import pytest

from kvfence.protocol import PUBLIC, OwnershipError, PageLedger, Prefix

COPY = (0, Prefix(0, "a"))


def with_prefix(scope="a"):
    """Page 0 is cached, and its author has gone."""
    ledger = PageLedger()
    ledger.claim(0, (0,), scope)
    ledger.publish(0, (0,), scope)
    assert ledger.release(0) == ()
    return ledger


@pytest.mark.parametrize(
    ("written", "reader", "lent"),
    [
        ("a", "a", True),
        ("a", "b", False),
        (PUBLIC, "b", True),
        ("a", PUBLIC, False),
        ("", "b", False),
        ("public", "b", False),
    ],
)
def test_a_prefix_is_lent_in_its_own_scope_or_from_the_public_one(written, reader, lent):
    assert with_prefix(written).may_borrow(0, reader) is lent


@pytest.mark.parametrize(
    ("method", "arguments", "cause"),
    [
        ("claim", (2, (2, 1), "a"), "page 1 is not free"),
        ("claim", (2, (2, 0), "a"), "page 0 is not free"),
        ("claim", (2, (2, 2), "a"), "twice"),
        ("claim", (2, (2,), "b", (0,)), "not a prefix"),
        ("claim", (2, (2,), "a", (0, 1)), "not a prefix"),
        ("publish", (1, (1, 0), "a"), "owner"),
        ("restore", (COPY, 2), "no such copy"),
        ("end_offload", (0,), "not being copied"),
    ],
)
def test_a_wrong_pick_is_refused_and_changes_nothing(method, arguments, cause):
    ledger = with_prefix()
    ledger.claim(1, (1,), "a")
    before = deepcopy(vars(ledger))
    with pytest.raises(OwnershipError, match=cause):
        getattr(ledger, method)(*arguments)
    assert vars(ledger) == before


def test_a_prefix_stays_until_its_last_reader_leaves():
    ledger = with_prefix()
    ledger.claim(1, (1,), "a", (0, 0))
    ledger.claim(2, (2,), "a", (0,))
    assert ledger.release(1) == (1,)
    assert ledger.release(1) == ()
    assert not ledger.evict(0)
    assert not ledger.evict(2)
    assert ledger.release(2) == (2,)
    assert ledger.evict(0)
    assert ledger.is_free(0)


def test_a_tag_goes_stale_only_when_its_page_is_handed_out_again():
    ledger = with_prefix()
    ledger.claim(1, (1, 2), "a", (0,))
    ledger.reallocated([3])
    assert ledger.stale(1) == ()
    ledger.reallocated([0, 2])
    assert ledger.stale(1) == (0, 2)
    ledger.release(1)
    ledger.claim(2, (2, 3), "b")
    assert ledger.stale(2) == ()


def test_a_stale_page_is_not_passed_on_through_the_cache():
    ledger = PageLedger()
    ledger.claim(0, (0, 1, 2), "a")
    ledger.reallocated([0])
    ledger.publish(0, (0, 1, 2), "a")
    ledger.reallocated([1])
    assert [ledger.may_borrow(page, "a") for page in range(3)] == [False, False, True]
    assert [ledger.begin_offload(page) for page in range(3)] == [False, False, True]


def test_a_copy_pins_its_page_and_comes_back_in_its_scope():
    ledger = with_prefix()
    assert ledger.begin_offload(0)
    assert not ledger.begin_offload(0)
    assert not ledger.evict(0)
    ledger.end_offload(0)
    with pytest.raises(OwnershipError, match="not free"):
        ledger.restore(COPY, 0)
    assert ledger.evict(0)
    ledger.restore(COPY, 5)
    assert (ledger.may_borrow(5, "a"), ledger.may_borrow(5, "b")) == (True, False)
    ledger.discard(COPY)
    assert not ledger.saved


def test_a_copy_is_dropped_if_its_page_was_handed_out_meanwhile():
    ledger = with_prefix()
    ledger.begin_offload(0)
    ledger.reallocated([0])
    ledger.end_offload(0)
    assert not ledger.saved


def test_two_host_copies_never_share_a_name():
    ledger = PageLedger()
    ledger.claim(1, (5,), "a")
    ledger.publish(1, (5,), "a")
    assert ledger.begin_offload(5)
    ledger.end_offload(5)
    assert not ledger.begin_offload(5)
    ledger.discard((5, Prefix(1, "a")))
    assert ledger.begin_offload(5)
