"""The order of the guard's work on a real GPU's streams, behind a forward pass that is slow."""

import pytest

pytest.importorskip("torch", reason="needs an engine's torch: make test-guard")

import numpy as np
import torch

from kvfence.guard.digest import Buffer, Digester, Region
from kvfence.guard.sglang.page_log import PageLog, upload
from kvfence.guard.sweep import PASS_STEPS, Sweep

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU, PAGES = torch.device("cuda"), np.arange(64)


def slow_forward_pass():
    """Keeps the caller's stream busy for about a second. The event follows it."""
    torch.cuda._sleep(2_000_000_000)
    return torch.cuda.current_stream().record_event()


@pytest.fixture
def pool():
    # A kernel's first launch loads it, and that may wait for the device.
    torch.cuda._sleep(1)
    memory = torch.randint(256, (len(PAGES), 4096), dtype=torch.uint8, device=GPU).add_(1)
    yield memory
    torch.cuda.synchronize()


@pytest.fixture
def digester():
    return Digester(b"key", GPU)


@pytest.fixture
def read(digester, pool):
    plan = digester.plan([Region(Buffer.of(pool))])
    return lambda after=None: digester.start([(plan, PAGES)], after)


def test_a_digest_follows_queued_writes_and_the_host_does_not_wait(pool, read):
    before = read().result()[0].copy()
    forward = slow_forward_pass()
    pool.add_(1)
    pending = read()
    assert not forward.query()
    assert not pending.ready()
    assert (pending.result()[0] != before).all()
    assert (pending.result()[0] == read().result()[0]).all()


def test_a_digest_after_an_event_overtakes_the_next_forward_pass(read):
    before = read().result()[0].copy()
    written = torch.cuda.current_stream().record_event()
    forward = slow_forward_pass()
    assert (read(written).result()[0] == before).all()
    assert not forward.query()


def test_many_digests_in_flight_keep_their_own_results(digester, pool, read):
    whole, plan = read().result()[0].copy(), digester.plan([Region(Buffer.of(pool))])
    slow_forward_pass()
    pending = [digester.start([(plan, PAGES[page:][:1])]) for page in PAGES]
    assert [each.result()[0][0] for each in pending] == whole.tolist()


def test_the_sweep_sees_a_write_from_another_stream(digester, pool):
    sweep = Sweep(digester, [Buffer.of(pool)], 4096)
    sweep.watch(PAGES)
    assert not len(sweep.step(PASS_STEPS).result())
    with torch.cuda.stream(transfer := torch.cuda.Stream()):
        pool[7] = pool[8]
    transfer.synchronize()
    assert sweep.step(PASS_STEPS).result().tolist() == [7]


def test_a_wipe_follows_queued_writes_and_the_host_does_not_wait(digester, pool):
    digester.wipe(buffers := [Buffer.of(pool)], np.array([0]))
    forward = slow_forward_pass()
    pool.add_(1)
    digester.wipe(buffers, np.array([3, 5]))
    assert not forward.query()
    assert (~pool.any(1)).nonzero().flatten().tolist() == [3, 5]


def test_page_ids_reach_the_host_in_order_and_only_when_they_are_ready():
    log, seen = PageLog(), []

    def note(*ids):
        for each in ids:
            log.add(lambda pages: seen.append(pages.tolist()), ids=upload(np.array(each), GPU) + 1)

    note([0], [0])
    log.replay_all()
    forward = slow_forward_pass()
    note([1, 2], [3])
    log.replay_arrived()
    assert not forward.query()
    assert seen == [[1], [1]]
    log.replay_all()
    assert seen[2:] == [[2, 3], [4]]
