"""Caches as vLLM's own allocator lays them out, from its own specs."""

from functools import partial

import pytest

pytest.importorskip("vllm", reason="needs vLLM's Python: make test-guard")

import torch
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.utils import allocate_kv_cache

from kvfence.guard.errors import GuardError
from kvfence.guard.monitor import Monitor
from kvfence.guard.settings import Mode, Settings
from kvfence.guard.vllm.worker import Order, Rank, Read

KEY = b"the key that the nodes share"
LAYERS, HEADS, BLOCKS = ["layer 0", "layer 1"], 4, 8
# vLLM keeps fp8 as bytes.
DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.uint8}


def caches(mla, block_size, dtype, layout, device, heads=HEADS, split=1):
    """Each layer's [block, head, token, content], full of what earlier requests left."""
    kind = interface.MLAAttentionSpec if mla else interface.FullAttentionSpec
    spec = kind(block_size=block_size, num_kv_heads=1 if mla else heads, head_size=16, dtype=dtype)
    strides = interface.compute_layout_strides(spec, BLOCKS, len(LAYERS), layout)
    size = spec.page_size_bytes * BLOCKS * len(LAYERS)
    config = interface.KVCacheConfig(
        BLOCKS,
        [interface.KVCacheTensor(size, LAYERS, *strides[:2])],
        [interface.KVCacheGroupSpec(LAYERS, spec)],
    )
    layers = allocate_kv_cache(config, device, layout, [block_size // split])
    return [each.random_(1, 100) for each in layers.values()]


def rank_of(layers, **settings):
    return Rank(Monitor(Settings(Mode.ENFORCE, KEY, **settings)), layers, BLOCKS)


def seal_of(rank, blocks):
    order = Order(digest=blocks, reads=[Read("sealed", blocks, 0, 0)])
    return rank.run(order).digests["sealed"]


def watch(rank, request, blocks, new):
    rank.run(Order(digest=new, reads=[Read(request, blocks, len(blocks), len(blocks))]))


def swept(rank):
    return rank.run(Order(sweep=True)).changed | rank.run(Order(sweep=True)).changed


@pytest.mark.parametrize(
    "layout", [each for each in KVCacheLayout if each.is_block_compact], ids=lambda each: each.name
)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("block_size", [1, 16, 64])
@pytest.mark.parametrize("mla", [False, True], ids=["MHA", "MLA"])
def test_a_transfer_is_sealed_swept_and_wiped(mla, block_size, dtype, layout, device):
    sent, received = (caches(mla, block_size, DTYPES[dtype], layout, device) for _ in range(2))
    prefill, decode = rank_of(sent), rank_of(received, sweep_bytes=1 << 30)
    source, target, others = [1, 2, 5], [6, 0, 3], [1, 2, 4, 5, 7]
    for theirs, ours in zip(sent, received, strict=True):
        assert seal_of(decode, target) != seal_of(prefill, source)
        ours[target] = theirs[source]
    assert seal_of(decode, target) == seal_of(prefill, source)

    for order in (Order(sweep=True), Order(strict=["request", "unknown"])):
        watch(decode, "request", target, target)
        received[0][others] = 7
        assert not decode.run(order).changed
        received[-1][3, 0, 0, 0] += 1
        assert decode.run(order).changed == {"request": [3]}

    decode.run(Order(wipe=target))
    assert all(cache[others].all() and not cache[target].any() for cache in received)


@pytest.mark.parametrize("layout", [each for each in KVCacheLayout if not each.is_block_compact])
def test_a_layout_that_splits_a_block_is_refused(layout, device):
    with pytest.raises(GuardError, match="one stretch of memory"):
        rank_of(caches(False, 16, torch.bfloat16, layout, device))


def test_each_rank_matches_only_its_own_heads(device):
    build = partial(caches, False, 16, torch.bfloat16, KVCacheLayout.LBHNC, device)
    whole = build()

    def seal(rank, blocks):
        share = build(HEADS // 2)
        for part, cache in zip(share, whole, strict=True):
            part[blocks] = cache[:2].chunk(2, dim=1)[rank]
        return seal_of(rank_of(share), blocks)

    assert seal(0, [1, 2]) == seal(0, [7, 3]) != seal(1, [1, 2]) == seal(1, [7, 3])


@pytest.mark.parametrize("layout", [KVCacheLayout.LBHNC, KVCacheLayout.LBNHC])
def test_a_block_is_all_of_the_smaller_ones_that_a_kernel_sees(layout, device):
    layers = caches(False, 64, torch.bfloat16, layout, device, split=4)
    rank = rank_of(layers)
    for small in range(3, 9):
        before = seal_of(rank, [1])
        layers[0][small, 0, 0, 0] += 1
        assert (seal_of(rank, [1]) != before) == (small // 4 == 1)


def test_a_shared_block_is_watched_for_all_its_requests_and_held_to_its_first_digest(device):
    layers = caches(False, 16, torch.bfloat16, KVCacheLayout.LBHNC, device)
    rank = rank_of(layers, sweep_bytes=1)  # so only samples can find a change
    for request, own in (("a", 2), ("b", 3), ("c", 4)):
        watch(rank, request, [1, own], [1, own] if request == "a" else [own])
    watch(rank, "apart", [5], [5])
    rank.run(Order(forget=["a"]))
    layers[-1][2] = 0
    assert not swept(rank)
    layers[-1][1] = 0
    layers[0][4, 0, 0, 0] += 1
    assert swept(rank) == {"b": [1], "c": [1, 4]}

    watch(rank, "from the cache", [1], [])
    assert swept(rank) == {"from the cache": [1]}
    watch(rank, "reused", [1, 2], [1, 2])
    assert not swept(rank)
