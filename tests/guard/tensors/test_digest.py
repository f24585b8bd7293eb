"""Every backend against the digest's definition. test_kernel.py runs these for Triton too."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("torch", reason="needs an engine's torch: make test-guard")

import numpy as np
import torch

from kvfence.guard import selftest
from kvfence.guard.digest import Buffer, Digester, Region, function
from kvfence.guard.digest.device import TorchBackend
from kvfence.guard.errors import GuardError

KEY = b"the key that the nodes share"
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(params=["triton"] if INTERPRETED else ["best", "torch", "no VNNI", "signed"])
def digester(request, device, monkeypatch):
    if request.param == "triton":
        from kvfence.guard.digest.kernel import TritonBackend

        return Digester(KEY, device, TritonBackend)
    if request.param == "no VNNI":
        monkeypatch.setattr("torch.cpu._is_vnni_supported", lambda: False)
    if request.param == "signed":
        monkeypatch.setattr("kvfence.guard.digest.cpu._takes_unsigned", lambda: False)
    return Digester(KEY, device, TorchBackend if request.param == "torch" else None)


def noise(device, *shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8).to(device)


def whole(digester, *tensors):
    return digester.plan([Region(Buffer.of(each)) for each in tensors])


def digests(digester, plan, items):
    return digester.start([(plan, np.array(items))]).result()[0].tolist()


def defined(*regions):
    """One item's digest, in Python's own integers."""
    blocks = [block for each in regions for block in each.flatten().cpu().split(1024) if len(block)]
    matrix, total = function.matrix(KEY).astype(np.int64), 0
    for block, factors in zip(blocks, function.factors(KEY, len(blocks)).tolist(), strict=True):
        total += sum(map(int.__mul__, (matrix[:, : len(block)] @ block.numpy()).tolist(), factors))
    return total % 2**64


@pytest.mark.parametrize("size", [1, 16, 1023, 1024, 1025, 33 * 1024 + 16])
@pytest.mark.parametrize(("before", "after"), [(16, 32), (1, 2)])
def test_any_length_at_any_address_gives_the_digest_as_defined(digester, size, before, after):
    tensors = [noise(digester.device, 5, before + size + after) for _ in range(2)]
    tensors = [each[:, before : before + size] for each in tensors]
    items = [4, 0, 4]
    expected = [defined(*(each[item] for each in tensors)) for item in items]
    assert digests(digester, whole(digester, *tensors), items) == expected


@pytest.mark.parametrize("value", [-128, 127])
def test_the_largest_sums_are_exact(digester, value):
    tensor = torch.full((1, 4096), value, dtype=torch.int8, device=digester.device)
    with torch.autocast(digester.device.type):
        assert digests(digester, whole(digester, tensor), [0]) == [defined(tensor)]


@pytest.mark.parametrize(("tokens", "head"), [(64, 256), (7, 208), (5, 3), (3, 1027), (1, 32)])
def test_a_heads_slice_equals_the_whole_item_of_a_narrow_buffer(digester, tokens, head):
    wide = noise(digester.device, 3, tokens, 4, head)
    narrow = wide[:, :, 2].flip(0).contiguous()
    sliced = digester.plan([Region(Buffer.of(wide), 2 * head, head, tokens, 4 * head)] * 2)
    expected = [defined(wide[item, :, 2], wide[item, :, 2]) for item in (0, 2)]
    assert digests(digester, sliced, [0, 2]) == expected
    assert digests(digester, whole(digester, narrow, narrow), [2, 0]) == expected


def test_one_call_reads_several_plans_and_empty_ones(digester):
    pages, odd, state = (noise(digester.device, 6, size) for size in (2048, 7, 70_000))
    empty = noise(digester.device, 2, 0)
    reads = [
        (whole(digester, pages, empty, pages), [5, 1]),
        (whole(digester, empty), [0, 9]),
        (whole(digester, odd), [2, 3, 0]),
        (whole(digester, pages), []),
        (whole(digester, state), [4]),
    ]
    found = digester.start([(plan, np.array(items, np.int32)) for plan, items in reads]).result()
    assert [each.tolist() for each in found] == [
        [defined(pages[item], pages[item]) for item in (5, 1)],
        [0, 0],
        [defined(odd[item]) for item in (2, 3, 0)],
        [],
        [defined(state[4])],
    ]
    assert all(each.dtype == np.uint64 for each in found)
    assert digester.start([]).ready()


def test_an_item_past_four_gibibytes_is_addressed(digester):
    tensor = noise(digester.device, 1, 64)
    far = Buffer(tensor.data_ptr() - (5 << 30), 64, (5 << 24) + 1)
    if digester.device.type != "cpu":
        pytest.skip("a device checks that a tensor starts in its memory")
    assert digests(digester, digester.plan([Region(far)]), [5 << 24]) == [defined(tensor)]


@pytest.mark.parametrize(
    ("gather", "size"), [(100, 2096), (5000, 768), (7000, 2048), (40_000, 2096)]
)
def test_reading_in_parts_changes_nothing(digester, monkeypatch, gather, size):
    for module in ("cpu", "device"):
        monkeypatch.setattr(f"kvfence.guard.digest.{module}._GATHER", gather)
    tensors, items = [noise(digester.device, 9, size) for _ in range(3)], [8, 1, 5, 0, 2, 7, 3]
    expected = [defined(*(each[item] for each in tensors)) for item in items]
    assert digests(digester, whole(digester, *tensors), items) == expected


@pytest.mark.skipif(INTERPRETED, reason="Triton's interpreter is for one thread")
def test_threads_share_a_plan(digester):
    tensor = noise(digester.device, 32, 3000)
    plan = whole(digester, tensor)
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda item: digests(digester, plan, [item] * 50), range(32)))
    assert found == [[defined(row)] * 50 for row in tensor]


@pytest.mark.parametrize("item", [-1, 4])
def test_an_item_outside_any_buffer_is_an_error(digester, item):
    tensors = noise(digester.device, 8, 16), noise(digester.device, 4, 16)
    with pytest.raises(GuardError, match="outside"):
        digests(digester, whole(digester, *tensors), [0, item])
    with pytest.raises(GuardError, match="outside"):
        digester.wipe([Buffer.of(each) for each in tensors], np.array([item]))


@pytest.mark.parametrize("shape", [(17,), (-1, 4), (0, 17), (4, 4, 3, 5), (8, 4, 2, -4)])
def test_a_region_outside_its_item_is_an_error(digester, shape):
    with pytest.raises(GuardError, match="outside"):
        digester.plan([Region(Buffer.of(noise(digester.device, 4, 16)), *shape)])


def test_a_tensor_whose_items_are_in_pieces_is_refused(device):
    tensor = torch.zeros((4, 6, 8), device=device)
    assert Buffer.of(tensor.transpose(1, 2)) == Buffer(tensor.data_ptr(), 192, 4)
    with pytest.raises(GuardError, match="one stretch of memory"):
        Buffer.of(tensor.transpose(0, 1))


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("columns", [slice(0, 24), slice(8, 16), slice(1, 4)])
def test_wiping_clears_those_items_and_nothing_else(digester, as_tensor, columns):
    with torch.inference_mode():
        tensors = [noise(digester.device, 12, 24) for _ in range(3)]
    expected, items = torch.stack(tensors), np.array([4, 11, 2], np.int32)
    expected[:, items, columns] = 0
    buffers = [Buffer(0, 0, 0), *(Buffer.of(each[:, columns]) for each in tensors)]
    digester.wipe(buffers, torch.from_numpy(items).to(digester.device) if as_tensor else items)
    assert torch.equal(torch.stack(tensors), expected)


def test_the_self_test_leaves_the_buffers_alone_and_fails_a_blind_check(digester, monkeypatch):
    with torch.inference_mode():
        tensors = [noise(digester.device, 40, 320) for _ in range(3)]
    before, buffers = torch.stack(tensors), [Buffer.of(each) for each in tensors]
    selftest.check_digests(digester, buffers)
    monkeypatch.setattr("kvfence.guard.sweep._sample", lambda buffer: Region(buffer, 0, 16))
    with pytest.raises(GuardError, match="sweep"):
        selftest.check_digests(digester, buffers)
    monkeypatch.setattr(function, "factors", lambda _, blocks: np.zeros((blocks, 5), np.int64))
    with pytest.raises(GuardError, match="digest"):
        selftest.check_digests(digester, buffers)
    assert torch.equal(torch.stack(tensors), before)


def test_the_self_test_fails_a_fast_path_that_computes_something_else(monkeypatch):
    monkeypatch.setattr("torch.cpu._is_vnni_supported", lambda: False)
    monkeypatch.setattr(
        "kvfence.guard.digest.cpu._in_floats",
        lambda matrix, data: (matrix @ data.float()).clamp(-(2**15), 2**15).int(),
    )
    with pytest.raises(GuardError, match="arithmetic"):
        selftest.check_digests(Digester(KEY, torch.device("cpu")), [Buffer.of(noise("cpu", 4, 64))])
