import random

import pytest

pytest.importorskip("torch", reason="needs an engine's torch: make test-guard")

import torch

from kvfence.guard import selftest
from kvfence.guard.errors import GuardError
from kvfence.guard.tags import PageTags
from kvfence.protocol import PUBLIC, PageLedger
from tests.guard.tensors.support import reported


@pytest.fixture
def tags(device):
    return PageTags(1024, device)


@pytest.fixture
def pages(device):
    return lambda *numbers: torch.tensor(numbers, dtype=torch.int32, device=device)


def take(tags, request, scope, pages, **options):
    tags.allocated(pages)
    tags.expect(request, scope, pages, **options)


@pytest.mark.parametrize("seed", range(20))
def test_tags_agree_with_the_ledger(seed, device, pages, monkeypatch):
    """Requests come, share prefixes, grow and go, while the allocator now and then goes wrong."""
    monkeypatch.setattr("kvfence.guard.tags._TAIL", 3)
    draw, size = random.Random(seed), 64
    ledger, tags = PageLedger(), PageTags(size, device)
    live, prefixes, caught, borrowed = {}, [], 0, 0

    def end(ticket):
        tags.freed(pages(*ledger.release(ticket)))
        tags.forget(ticket)
        del live[ticket]

    for ticket in range(250):
        free = [page for page in range(size) if ledger.is_free(page)]
        draw.shuffle(free)
        match draw.randrange(8):
            case 0 | 1 if len(free) > 3:
                scope = live[ticket] = draw.choice(["", "a"])
                usable = [p for p in prefixes if all(ledger.may_borrow(page, scope) for page in p)]
                prefix, own = draw.choice([(), *usable]), tuple(free[: draw.randint(1, 3)])
                ledger.claim(ticket, own, scope, prefix)
                tags.allocated(pages(*own))
                tags.expect(ticket, scope, pages(*prefix, *own), shared=len(prefix))
                borrowed += len(prefix)
                if not prefix and draw.random() < 0.5:
                    ledger.publish(ticket, own, scope)
                    prefixes.append(own)
            case 2 | 3 if batch := list(live)[: len(free)]:
                for each, page in zip(batch, free, strict=False):
                    ledger.claim(each, (page,), live[each])
                tags.allocated(pages(*free[: len(batch)]))
                tags.expect_each(batch, pages(*free[: len(batch)]))
            case 4 if live:
                end(draw.choice(list(live)))
            case 5 if prefixes:
                prefix = prefixes.pop(draw.randrange(len(prefixes)))
                tags.freed(pages(*filter(ledger.evict, prefix)))
            case 6:
                wrong = draw.choices(range(size), k=2)
                ledger.reallocated(wrong)
                tags.allocated(pages(*wrong))
        for each in live:
            found = tags.pages(each)[tags.stale_pages(each)].tolist()
            assert sorted(found) == list(ledger.stale(each))
        if draw.random() < 0.7:
            stale = {each for each in live if ledger.stale(each)}
            assert reported(tags.check) == stale
            caught += len(stale)
            for each in stale:
                end(each)
    assert caught
    assert borrowed


def test_a_page_freed_under_its_readers_is_stale_for_them_only(tags, pages):
    take(tags, "author", "a", pages(1, 2))
    tags.expect("reader", "a", pages(1), shared=1)
    take(tags, "other", "a", pages(3))
    assert not reported(tags.check)
    tags.freed(pages(1))
    assert reported(tags.check) == {"author", "reader"}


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
    ],
)
def test_a_prefix_must_be_of_the_same_scope_and_place(tags, pages, scope, prefix, stale):
    take(tags, "author", "a", pages(1, 2))
    tags.allocated(pages(3))
    tags.expect("reader", scope, pages(*prefix), shared=len(prefix))
    assert reported(tags.check) == ({"reader"} if stale else set())


@pytest.mark.parametrize("still_cached", [False, True])
def test_a_freed_page_is_a_prefix_only_while_cached(tags, pages, still_cached):
    take(tags, "author", "a", pages(1))
    tags.forget("author")
    tags.freed(pages(1), still_cached)
    tags.expect("reader", "a", pages(1), shared=1)
    assert reported(tags.check) == (set() if still_cached else {"reader"})


def test_a_public_prefix_is_shared_and_nothing_after_it(tags, pages):
    take(tags, "author", "a", pages(1, 2), public=1)
    tags.expect("fair", "b", pages(1), shared=1, public=1)
    tags.expect("too far", "b", pages(1, 2), shared=2, public=1)
    tags.expect("claims more", "b", pages(1, 2), shared=2, public=2)
    assert reported(tags.check) == {"too far", "claims more"}


@pytest.mark.parametrize("scope", ["a", "b"])
@pytest.mark.parametrize("together", [False, True])
def test_one_new_page_for_two_requests_is_found(tags, pages, scope, together):
    take(tags, "first", "a", pages(1))
    take(tags, "second", scope, pages(2))
    tags.allocated(pages(3, 3))
    for batch in [["first", "second"]] if together else [["first"], ["second"]]:
        tags.expect_each(batch, pages(*[3] * len(batch)))
    assert reported(tags.check) == ({"first", "second"} if together else {"second"})


def test_an_engine_may_reuse_its_index_tensor(tags, pages):
    take(tags, "request", "a", pages(1))
    reported(tags.check)
    scratch = pages(1).long()
    tags.freed(scratch)
    scratch.fill_(9)
    assert reported(tags.check) == {"request"}


def test_a_generation_wraps_without_a_false_verdict(tags, pages):
    tags._generation.fill_(2**32 - 2)
    for _ in range(3):
        take(tags, "request", "a", pages(1023))
        assert not reported(tags.check)
        tags.freed(pages(1023))
        assert reported(tags.check) == {"request"}
        tags.forget("request")


def test_a_backlog_is_bounded_and_loses_nothing(tags, pages, monkeypatch):
    monkeypatch.setattr("kvfence.guard.tags._BACKLOG", 8)
    take(tags, "request", "a", pages(1))
    tags.freed(pages(1))
    for _ in range(50):
        tags.freed(pages(2))
    assert len(tags._touched) <= 8
    assert reported(tags.check) == {"request"}


def test_hooks_may_run_in_and_out_of_inference_mode(device, pages):
    with torch.inference_mode():
        tags = PageTags(8, device)
        take(tags, "request", "a", pages(1))
    tags.allocated(pages(2))
    tags.expect_each(["request"], pages(2))
    assert not reported(tags.check)


def test_the_self_test_passes_only_with_working_tags(device, monkeypatch):
    selftest.check_tags(device)
    monkeypatch.setattr(PageTags, "freed", lambda *_: None)
    with pytest.raises(GuardError, match="ownership tags"):
        selftest.check_tags(device)
