from functools import partial

import pytest

pytest.importorskip("torch", reason="needs an engine's torch: make test-guard")

import torch

from kvfence.guard.errors import GuardError
from kvfence.guard.old_sweep import Sweep
from tests.guard.tensors.support import noise, reported, sealer_of

CHUNK = 4 * 24  # bytes: four rows of one buffer
PASS = 2 * 3 * 3  # chunks: two requests, of three in each of three buffers


def watching(buffers, budget=CHUNK):
    """Request "a" has rows 0 to 9, and "b" 10 to 19."""
    sealer = sealer_of(buffers, chunk_bytes=CHUNK)
    sweep = Sweep(sealer, budget)
    sweep.watch("a", sealer.read(torch.arange(10)))
    sweep.watch("b", sealer.read(torch.arange(10, 20)))
    return sweep


def swept(sweep, steps=PASS):
    return set().union(*(reported(sweep.step) for _ in range(steps)))


@pytest.mark.parametrize("buffer", range(3))
def test_one_byte_is_found_within_a_pass_and_at_once_in_strict_mode(device, buffer):
    buffers = noise(device)
    sweep = watching(buffers)
    for row, owners in enumerate([{"a"}] * 10 + [{"b"}] * 10 + [set()] * 2):
        buffers[buffer][row, row] ^= 128
        assert swept(sweep) == owners
        assert reported(partial(sweep.everything, ["a", "b", "unknown"])) == owners
        buffers[buffer][row, row] ^= 128


@pytest.mark.parametrize("head_start", range(0, PASS, 5))
def test_a_write_to_all_buffers_is_found_within_a_pass_over_one(device, head_start):
    buffers = noise(device)
    sweep = watching(buffers)
    assert not swept(sweep, head_start)
    for buffer in buffers:
        buffer[[10, 11]] = buffer[[11, 10]]
    assert swept(sweep, PASS // 3) == {"b"}


@pytest.mark.parametrize(
    ("budget", "chunks"), [(0, 0), (1, 1), (3 * CHUNK - 1, 2), (1 << 40, PASS)]
)
def test_a_step_reads_its_budget_and_nothing_twice(device, budget, chunks, monkeypatch):
    sweep, sizes = watching(noise(device), budget), []
    pool = sweep._sealer.pool
    digest = pool.digest

    def counting(rows, buffers):
        sizes.append(24 * len(rows) * len(buffers))
        return digest(rows, buffers)

    monkeypatch.setattr(pool, "digest", counting)
    assert not reported(sweep.step)
    assert len(sizes) == chunks
    assert all(size <= CHUNK for size in sizes)


def test_a_request_is_followed_to_its_new_rows(device):
    buffers = noise(device)
    sweep = watching(buffers)
    for buffer in buffers:
        buffer[22:32] = buffer[:10]
        buffer[:10] = 0
    sweep.moved("a", torch.arange(22, 32))
    assert not swept(sweep)
    buffers[0][31, 0] ^= 1
    assert swept(sweep) == {"a"}
    with pytest.raises(GuardError, match="fewer rows"):
        sweep.moved("a", torch.arange(4))


def test_rows_that_are_no_longer_watched_may_change(device):
    buffers = noise(device)
    sweep = watching(buffers)
    sweep.forget("a")
    sweep.watch("b", sweep._sealer.read(torch.arange(0)))
    buffers[0].zero_()
    assert not swept(sweep)
