import pytest

pytest.importorskip("torch", reason="needs an engine's torch: make test-guard")

import numpy as np
import torch

from kvfence.guard.digest import Buffer, Digester, Pending
from kvfence.guard.errors import GuardError
from kvfence.guard.sweep import Sweep

PAGE = 3 * 1024  # bytes, in all three buffers
WATCHED = np.arange(3, 43, 2)


def pool(device, budget=1, pages=50, size=1024, buffers=3):
    tensors = [
        torch.randint(256, (pages, size), dtype=torch.uint8).to(device) for _ in range(buffers)
    ]
    digester = Digester(b"key", device)
    return tensors, Sweep(digester, [Buffer.of(each) for each in tensors], budget)


def swept(sweep, steps=16):
    return {page for _ in range(steps) for page in sweep.step().result().tolist()}


class Unfinished:
    """An event that stays unfinished until someone waits for it."""

    waits = 0

    def query(self):
        return False

    def synchronize(self):
        Unfinished.waits += 1


@pytest.fixture
def slow_device(monkeypatch):
    monkeypatch.setattr(Unfinished, "waits", 0)
    monkeypatch.setattr(
        "kvfence.guard.digest.digester.Pending",
        lambda digests, done, plans: Pending(digests, done or Unfinished(), plans),
    )


def test_at_256_requests_of_64k_tokens_an_overwritten_page_is_found_within_16_steps(device):
    pages = 256 * (65536 // 64)
    tensors, sweep = pool(device, pages=pages, size=16, buffers=2)
    random = np.random.default_rng(0)
    for request in random.permutation(pages).reshape(256, -1):
        sweep.watch(request)
    for head_start in (16, 5):
        assert not swept(sweep, head_start)
        victims = np.unique([0, pages - 1, *random.choice(pages, 500)])
        for tensor in tensors:
            tensor[victims] = tensor[victims].roll(1, 0)
        assert swept(sweep) == set(victims)
        sweep.forget(victims)
        sweep.watch(victims)


def test_the_sample_tells_apart_pages_that_differ_only_in_the_last_token_of_late_layers(device):
    tensors, sweep = pool(device, size=64 * 656, buffers=12)
    sweep.watch(WATCHED)
    for tensor in tensors[6:11]:
        tensor[7, -656:] = tensor[8, -656:]
    assert swept(sweep) == {7}


def test_pages_that_come_and_go_do_not_put_off_a_sample(device):
    tensors, sweep = pool(device)
    sweep.watch(np.array([48]))
    tensors[-1][48] = 0
    found = set()
    for step in range(16):
        sweep.forget(np.arange(48))
        sweep.watch(np.arange(step, 3 * step))
        found |= swept(sweep, 1)
    assert found == {48}


@pytest.mark.parametrize("buffer", range(3))
@pytest.mark.parametrize("budget", [PAGE // 2, PAGE, 3 * PAGE])
def test_one_bit_is_found_within_a_pass_and_at_once_by_a_check(device, buffer, budget):
    tensors, sweep = pool(device, budget)
    sweep.watch(WATCHED)
    for page in (3, 4, 21, 41, 49):
        expected = {page} & set(WATCHED)
        tensors[buffer][page, page] ^= 128
        assert swept(sweep, -(-len(WATCHED) * PAGE // budget)) == expected
        assert set(sweep.check(np.arange(50)).result()) == expected
        tensors[buffer][page, page] ^= 128


@pytest.mark.parametrize(("budget", "whole"), [(0, 0), (PAGE // 4, 4), (PAGE, 16), (1 << 40, 320)])
def test_a_step_is_one_launch_within_its_budget(device, budget, whole, monkeypatch):
    _, sweep = pool(device, budget)
    sweep.watch(WATCHED)
    launches, start = [], Digester.start

    def recording(self, reads, after):
        launches.append(reads)
        return start(self, reads, after)

    monkeypatch.setattr(Digester, "start", recording)
    assert not swept(sweep)
    reads = [read for launch in launches for read in launch]
    assert len(launches) <= 16
    assert sum(len(pages) for plan, pages in reads if plan is sweep.plan) == whole
    sampled = [page for plan, pages in reads if plan is not sweep.plan for page in pages]
    assert sampled == (WATCHED.tolist() if budget else [])


def test_given_digests_are_the_baseline_and_a_second_watch_keeps_the_first(device):
    tensors, sweep = pool(device)
    (digests,) = Digester(b"key", device).start([(sweep.plan, WATCHED)]).result()
    tensors[0][5, 0] ^= 1
    sweep.watch(WATCHED[:4], digests[:4])
    tensors[0][7, 0] ^= 1
    sweep.watch(WATCHED)
    assert sweep.check(WATCHED).result().tolist() == [5, 7]


@pytest.mark.parametrize("reused", [False, True])
def test_a_forgotten_page_raises_no_alarm_from_a_step_in_flight(device, slow_device, reused):
    tensors, sweep = pool(device, 1 << 30)
    sweep.watch(WATCHED)
    tensors[-1][[5, 9]] = 0
    in_flight = [sweep.step(16), sweep.check(WATCHED)]
    sweep.forget(np.array([5, 7]))
    tensors[-1][[5, 7]] = 1
    if reused:
        sweep.watch(np.array([5, 7]))
    in_flight.append(sweep.step(16))
    assert Unfinished.waits == 0
    assert [each.result().tolist() for each in reversed(in_flight)] == [[9]] * 3


def test_a_late_baseline_does_not_replace_the_next_owners(device, slow_device):
    tensors, sweep = pool(device)
    page = np.array([5])
    sweep.watch(page)
    sweep.forget(page)
    tensors[0][5] = 0
    sweep.watch(page, Digester(b"key", device).start([(sweep.plan, page)]).result()[0])
    assert not len(sweep.check(page).result())


@pytest.mark.parametrize("page", [-1, 50])
def test_a_page_outside_the_pool_is_an_error(device, page):
    _, sweep = pool(device)
    for use in (sweep.watch, sweep.forget, sweep.check):
        with pytest.raises(GuardError, match="outside"):
            use(np.array([page]))
