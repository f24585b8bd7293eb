"""A seal matches only the bytes, places and request that it was made for."""

import pytest

pytest.importorskip("torch", reason="needs an engine's torch: make test-guard")

import numpy as np
import torch

from kvfence.guard import selftest
from kvfence.guard.digest import Buffer, Digester
from kvfence.guard.errors import GuardError
from kvfence.guard.layout import Component, Entry
from kvfence.guard.manifest import Seal, Sealer, Span, Written

SOURCES, PAGES, TOKEN = np.array([5, 1, 2]), np.array([3, 7, 4]), 9
DIGESTER = Digester(b"key", torch.device("cpu"))


def rank(tensors, number=0, size=1, drafts=0, key=b"key", wipes=True):
    entries = tuple(Entry(each[0].nbytes, rows=2) for each in tensors)
    own = Component("kv", entries, number, size, drafts=drafts)
    return Sealer(key, DIGESTER, (own,), [[Buffer.of(each) for each in tensors]], wipes)


class Transfer:
    """Two prefill ranks each write their head of three pages, in two chunks."""

    def __init__(self, draft=False, key=b"key", wipes=True):
        torch.manual_seed(0)
        self.pool = [torch.randn(8, 2, 2, 4) for _ in range(2 + draft)]
        self.decode, self.seals = rank(self.pool, drafts=int(draft), wipes=wipes), []
        for head in range(2):
            pool = [torch.randn(8, 2, 1, 4) for _ in range(2)]
            prefill, written = rank(pool, head, 2, key=key), Written()
            for ours, theirs in zip(pool, self.pool, strict=False):
                theirs[PAGES, :, head] = ours[SOURCES, :, 0]
            for start, stop in ((0, 2), (2, 3)):
                read = prefill.sent(self.decode.layout, 0, SOURCES[start:stop])
                written.spans.append(Span(0, start, stop))
                written.digests += prefill.start([read]).result()
            self.seals.append(Seal.decode(prefill.seal(written, b"request", TOKEN)))

    def passes(self, pages=PAGES, binding=b"request", token=TOKEN):
        decode, reads = self.decode, self.decode.received(self.seals, [pages])
        if reads is None or not decode.covers(self.seals, [pages]):
            return False
        return decode.matches(self.seals, binding, token, decode.start(reads).result())


def test_a_sound_transfer_passes_whatever_other_pages_hold():
    transfer = Transfer()
    transfer.pool[0][0] += 1
    assert transfer.passes()


@pytest.mark.parametrize("place", [(3, 0, 0, 0), (4, 1, 1, 3)])
def test_a_changed_bit_fails(place):
    transfer = Transfer()
    transfer.pool[1].view(torch.int32)[place] ^= 1
    assert not transfer.passes()


@pytest.mark.parametrize(
    "change",
    [
        {"binding": b"another"},
        {"token": TOKEN + 1},
        {"pages": PAGES[::-1]},
        {"pages": PAGES[:2]},
        {"pages": np.append(PAGES, 0)},
    ],
)
def test_another_request_or_reservation_fails(change):
    assert not Transfer().passes(**change)


def test_another_key_fails():
    assert not Transfer(key=b"other").passes()


def test_a_missing_rank_fails_even_if_another_speaks_twice():
    transfer = Transfer()
    transfer.seals[1] = transfer.seals[0]
    assert not transfer.passes()


def test_a_draft_that_prefill_does_not_run_is_wiped():
    transfer = Transfer(draft=True)
    assert transfer.passes()
    assert not transfer.pool[2][PAGES].any()
    assert transfer.pool[2][0].all()


def test_an_observer_leaves_that_draft_as_it_is():
    transfer = Transfer(draft=True, wipes=False)
    assert transfer.passes()
    assert transfer.pool[2].all()


@pytest.mark.parametrize(
    ("method", "answer"), [("matches", True), ("matches", False), ("covers", True)]
)
def test_the_self_test_finds_a_sealer_that_does_not_judge(monkeypatch, device, method, answer):
    digester = Digester(b"key", device)
    selftest.check_seals(digester, b"request", [b"another"])
    monkeypatch.setattr(Sealer, method, lambda *_: answer)
    with pytest.raises(GuardError, match="self-test of the seal's binding"):
        selftest.check_seals(digester, b"request", [b"another"])
