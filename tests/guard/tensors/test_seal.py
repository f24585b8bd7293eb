from dataclasses import replace

import pytest

pytest.importorskip("torch", reason="needs an engine's torch: make test-guard")

import torch

from kvfence.guard import selftest
from kvfence.guard.digest import Pool, weights
from kvfence.guard.errors import GuardError
from tests.guard.tensors.support import BINDING, KEY, digests_of, noise, seal_of, sealer_of

ROWS = [4, 9, 2]


def test_the_same_bytes_match_in_other_rows_of_another_pool(device):
    sent, received = noise(device), noise(device, shape=(8, 24))
    for source, target in zip(sent, received, strict=True):
        target[:3] = source[ROWS]
    decode = sealer_of(received, chunk_bytes=24)
    assert decode.matches(BINDING, digests_of(decode, [0, 1, 2]), seal_of(sealer_of(sent), ROWS))


@pytest.mark.parametrize(
    "change",
    [
        {"request": "other"},
        {"tokens": [5, 6, 8]},
        {"tokens": [5, 6]},
        {"salt": ""},
        {"salt": "\ud800"},
        {"start": 4},
        {"shard": "rank 1"},
        {"request": "requests", "salt": "alt"},
    ],
    ids=ascii,
)
def test_every_field_is_bound(device, change):
    sealer = sealer_of(noise(device))
    seal = seal_of(sealer, ROWS, replace(BINDING, **change))
    assert not sealer.matches(BINDING, digests_of(sealer, ROWS), seal)


def test_a_wrong_key_or_a_short_seal_does_not_match(device):
    buffers = noise(device)
    sealer = sealer_of(buffers)
    digests = digests_of(sealer, ROWS)
    forged = sealer_of(buffers, b"another key").seal(BINDING, digests)
    for seal in (forged, b"", bytes(32), seal_of(sealer, ROWS)[:16]):
        assert not sealer.matches(BINDING, digests, seal)


def test_a_binding_shows_no_secret():
    assert repr(BINDING) == "Binding(request='request', start=3, shard='rank 0')"


@pytest.mark.parametrize("width", [16, 12, 6, 3])
def test_any_one_bit_changes_the_seal_if_its_row_is_sealed(device, width):
    buffers = noise(device, 2, (3, width))
    sealer = sealer_of(buffers)
    seal = seal_of(sealer, [2, 0])
    for buffer in buffers:
        for bit in range(8 * buffer.numel()):
            byte = buffer.view(-1)[bit // 8]
            byte ^= 1 << bit % 8
            assert (seal_of(sealer, [2, 0]) == seal) == (bit // 8 // width == 1)
            byte ^= 1 << bit % 8


def test_order_and_number_are_bound(device):
    first, second = noise(device, 2)
    seals = [seal_of(sealer_of([first, second]), rows) for rows in (ROWS, [9, 4, 2], ROWS[:2], [])]
    for buffers in ([second, first], [first.roll(8, 1), second], [first, second, first * 0]):
        seals.append(seal_of(sealer_of(buffers), ROWS))
    assert len(set(seals)) == len(seals)


@pytest.mark.parametrize("width", [4096, 12, 6, 3])
@pytest.mark.parametrize("padding", [0, 8])
@pytest.mark.parametrize("rows", [[], [7], [*range(40, 60), *range(20)], [*range(63, 0, -1)] * 2])
def test_each_path_gives_the_digest_as_defined(device, width, padding, rows, monkeypatch):
    monkeypatch.setattr("kvfence.guard.digest.pool._DEVICE_BLOCK", 1 << 16)
    pool = Pool([each[:, :width] for each in noise(device, 2, (64, width + padding))], KEY)
    expected = []
    for index, buffer in enumerate(pool.buffers):
        factors = weights(KEY, f"buffer {index}", buffer.shape[1]).tolist()
        sums = [sum(map(int.__mul__, buffer[row].tolist(), factors)) for row in rows]
        expected.append([(each + 2**63) % 2**64 - 2**63 for each in sums])
    rows = torch.tensor(rows, dtype=torch.int64, device=device)
    assert pool.digest(rows).tolist() == expected
    pool._arrays = []  # as on an accelerator
    assert pool.digest(rows).tolist() == expected


@pytest.mark.parametrize("count", [0, 7, 32])
def test_reading_in_spans_changes_nothing(device, monkeypatch, count):
    sealer, rows = sealer_of(noise(device), chunk_bytes=72), torch.randperm(32)[:count]
    whole = sealer.read(rows)
    monkeypatch.setattr("kvfence.guard.seal._SPAN", 20)
    parts = sealer.read(rows)
    assert torch.equal(parts.digests, whole.digests)
    assert torch.equal(parts.marks, whole.marks)


@pytest.mark.parametrize("rows", [range(-1, 3), range(6, 10)])
def test_a_row_outside_the_pool_is_an_error(rows):
    pool = Pool(noise("cpu", 1, (8, 1 << 16)), KEY)
    for use in (pool.digest, pool.wipe):
        with pytest.raises(GuardError, match="outside"):
            use(torch.tensor(rows))


def test_buffers_that_are_not_rows_are_refused(device):
    block = torch.zeros((4, 6, 8), device=device)
    for buffers in ([], [block, block[:2]], [block.transpose(0, 1)], [block[:, :0]]):
        with pytest.raises(GuardError):
            Pool(buffers, KEY)


@pytest.mark.parametrize("as_accelerator", [False, True])
def test_wiping_clears_those_rows_and_no_other(device, as_accelerator):
    with torch.inference_mode():
        buffers = noise(device)
    expected = torch.stack(buffers)
    expected[:, ROWS] = 0
    pool = Pool(buffers, KEY)
    if as_accelerator:
        pool._arrays = []
    pool.wipe(torch.tensor(ROWS, dtype=torch.int32))
    assert torch.equal(torch.stack(buffers), expected)


def test_the_self_test_leaves_the_pool_alone_and_fails_a_blind_digest(device):
    with torch.inference_mode():
        buffers = noise(device)
    before, sealer = torch.stack(buffers), sealer_of(buffers)
    selftest.check_seals(sealer)
    assert torch.equal(torch.stack(buffers), before)
    sealer.pool._weights[-1].zero_()
    with pytest.raises(GuardError, match="digest"):
        selftest.check_seals(sealer)
