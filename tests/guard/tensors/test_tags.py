import random

import pytest

pytest.importorskip("torch", reason="needs an engine's torch: make test-guard")

import numpy as np

from kvfence.guard import selftest
from kvfence.guard.errors import GuardError
from kvfence.guard.tags import UNKNOWN, PageTags, Rows, scope_number
from kvfence.protocol import PUBLIC, PageLedger


def pages(*numbers):
    return np.array(numbers, np.int64)


class Named:
    """Tags by the requests' names."""

    def __init__(self, size=1024):
        self.rows, self.lengths, self.found = Rows(), {}, set()
        self.tags = PageTags(size, self.found.add)

    def expect(self, request, scope, pages, **options):
        self.tags.open(row := self.rows.take(request), scope_number(scope))
        self.tags.expect(row, 0, pages, **options)
        self.lengths[request] = len(pages)

    def take(self, request, scope, pages, **options):
        self.tags.allocated(pages)
        self.expect(request, scope, pages, **options)

    def expect_each(self, requests, new):
        rows, places = (pages(*map(each.get, requests)) for each in (self.rows, self.lengths))
        self.tags.expect_each(rows, places, new)
        self.lengths |= dict(zip(requests, places + 1, strict=True))

    def forget(self, request):
        self.tags.forget(row := self.rows.give_back(request))
        self.found.discard(row)

    def stale(self):
        return {request for request, row in self.rows.items() if row in self.found}


@pytest.fixture
def named():
    return Named()


@pytest.mark.parametrize("seed", range(20))
def test_tags_agree_with_the_ledger(seed):
    """Requests come, share prefixes, grow and go, while the allocator now and then goes wrong."""
    draw, size = random.Random(seed), 64
    ledger, named = PageLedger(), Named(size)
    tags, live, prefixes, caught, borrowed = named.tags, {}, [], 0, 0

    def end(ticket):
        named.forget(ticket)
        tags.freed(pages(*ledger.release(ticket)))
        del live[ticket]

    for ticket in range(250):
        free = [page for page in range(1, size) if ledger.is_free(page)]
        draw.shuffle(free)
        match draw.randrange(8):
            case 0 | 1 if len(free) > 3:
                scope = live[ticket] = draw.choice(["", "a"])
                usable = [p for p in prefixes if all(ledger.may_borrow(page, scope) for page in p)]
                prefix, own = draw.choice([(), *usable]), tuple(free[: draw.randint(1, 3)])
                ledger.claim(ticket, own, scope, prefix)
                tags.allocated(pages(*own))
                named.expect(ticket, scope, pages(*prefix, *own), shared=len(prefix))
                borrowed += len(prefix)
                if not prefix and draw.random() < 0.5:
                    ledger.publish(ticket, own, scope)
                    prefixes.append(own)
            case 2 | 3 if batch := list(live)[: len(free)]:
                for each, page in zip(batch, free, strict=False):
                    ledger.claim(each, (page,), live[each])
                tags.allocated(pages(*free[: len(batch)]))
                named.expect_each(batch, pages(*free[: len(batch)]))
            case 4 if live:
                end(draw.choice(list(live)))
            case 5 if prefixes:
                prefix = prefixes.pop(draw.randrange(len(prefixes)))
                tags.freed(pages(*filter(ledger.evict, prefix)))
            case 6:
                wrong = draw.choices(range(1, size), k=2)
                ledger.reallocated(wrong)
                tags.allocated(pages(*wrong))
        for each in live:
            assert sorted(tags.stale_pages(named.rows[each])) == list(ledger.stale(each))
        if draw.random() < 0.7:
            stale = {each for each in live if ledger.stale(each)}
            assert named.stale() == stale
            caught += len(stale)
            for each in stale:
                end(each)
    assert caught
    assert borrowed


def test_a_page_freed_under_its_readers_is_stale_for_them_only(named):
    named.take("author", "a", pages(1, 2))
    named.expect("reader", "a", pages(1), shared=1)
    named.take("other", "a", pages(3))
    assert not named.stale()
    named.tags.freed(pages(1))
    assert named.stale() == {"author", "reader"}


@pytest.mark.parametrize(
    ("scope", "prefix", "stale"),
    [
        ("a", (1, 2), False),
        ("b", (1, 2), True),
        ("", (1,), True),
        (PUBLIC, (1,), True),
        ("a", (2,), True),  # written for another place
        ("a", (3,), True),  # allocated, but never written
        ("a", (4,), True),  # free
        ("a", (0,), True),  # padding
    ],
)
def test_a_prefix_must_be_of_the_same_scope_and_place(named, scope, prefix, stale):
    named.take("author", "a", pages(1, 2))
    named.tags.allocated(pages(3))
    named.expect("reader", scope, pages(*prefix), shared=len(prefix))
    assert named.stale() == ({"reader"} if stale else set())


@pytest.mark.parametrize("still_cached", [False, True])
def test_a_freed_page_is_a_prefix_only_while_cached(named, still_cached):
    named.take("author", "a", pages(1))
    named.forget("author")
    named.tags.freed(pages(1), still_cached)
    named.expect("reader", "a", pages(1), shared=1)
    assert named.stale() == (set() if still_cached else {"reader"})


def test_a_public_prefix_is_shared_and_nothing_after_it(named):
    named.take("author", "a", pages(1, 2), public=1)
    named.expect("fair", "b", pages(1), shared=1, public=1)
    named.expect("too far", "b", pages(1, 2), shared=2, public=1)
    named.expect("claims more", "b", pages(1, 2), shared=2, public=2)
    assert named.stale() == {"too far", "claims more"}


def test_a_page_from_outside_goes_to_its_first_reader(named):
    named.tags.allocated(pages(1), UNKNOWN)
    for request, scope in (("first", "a"), ("same", "a"), ("other", "b")):
        named.expect(request, scope, pages(1), shared=1)
    assert named.stale() == {"other"}


@pytest.mark.parametrize("scope", ["a", "b"])
@pytest.mark.parametrize("together", [False, True])
def test_one_new_page_for_two_requests_is_found(named, scope, together):
    named.take("first", "a", pages(1))
    named.take("second", scope, pages(2))
    named.tags.allocated(pages(3, 3))
    for batch in [["first", "second"]] if together else [["first"], ["second"]]:
        named.expect_each(batch, pages(*[3] * len(batch)))
    assert named.stale() == ({"first", "second"} if together else {"second"})


def test_a_table_that_grows_loses_nothing(named):
    for request in range(200):
        named.take(request, "a", pages(request + 1))
    named.take("long", "a", np.arange(300, 900))
    named.tags.freed(pages(1, 899))
    assert named.stale() == {0, "long"}


def test_the_self_test_passes_only_with_working_tags(monkeypatch):
    selftest.check_tags()
    monkeypatch.setattr(PageTags, "freed", lambda *_: None)
    with pytest.raises(GuardError, match="ownership tags"):
        selftest.check_tags()
