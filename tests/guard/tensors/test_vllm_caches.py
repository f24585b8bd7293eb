"""Caches as vLLM's own allocator lays them out, from its own specs."""

from itertools import zip_longest

import pytest

pytest.importorskip("vllm", reason="needs vLLM's Python: make test-guard")

import torch
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.utils import allocate_kv_cache

from kvfence.guard.errors import GuardError
from kvfence.guard.monitor import Monitor
from kvfence.guard.settings import Mode, Settings
from kvfence.guard.vllm.caches import Share, layers_of, named_layers
from kvfence.guard.vllm.releases import conv_split
from kvfence.guard.vllm.rpc import WorkerCall
from kvfence.guard.vllm.seals import Sealer
from kvfence.guard.vllm.worker import Order, Rank, Read

KEY = b"the key that the nodes share"
LAYERS, HEADS, BLOCKS = 2, 4, 8
ONE_RANK = Share()
# vLLM keeps fp8 as bytes.
DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.uint8}
ONE_SPEC = hasattr(interface, "KVCacheGroupSpec")  # in 0.36 a group has one for each layer


def group_of(specs):
    first, *_ = specs.values()
    if not ONE_SPEC:
        return interface.KVCacheGroup(specs, None, first.block_size)
    if len(set(specs.values())) > 1:
        first = interface.UniformTypeKVCacheSpecs(first.block_size, specs)
    return interface.KVCacheGroupSpec([*specs], first)


class Caches(list):
    """Each layer's [block, head, token, content], full of what earlier requests left.

    There is a group for each spec, and the groups lie over the same bytes.
    """

    def __init__(self, specs, device, layout=KVCacheLayout.LBHNC, split=1):
        groups, tensors, size = [], [], specs[0].page_size_bytes * BLOCKS * LAYERS
        for index, spec in enumerate(specs):
            names = [f"group {index} layer {layer}" for layer in range(LAYERS)]
            strides = interface.compute_layout_strides(spec, BLOCKS, LAYERS, layout)
            groups.append(group_of(dict.fromkeys(names, spec)))
            tensors.append(interface.KVCacheTensor(size, names, *strides[:2]))
        self.config = interface.KVCacheConfig(BLOCKS, tensors, groups, kv_cache_layout=layout.name)
        self.sizes = [spec.block_size // split for spec in specs]
        layers = allocate_kv_cache(self.config, device, layout, self.sizes)
        super().__init__(each.random_(1, 100) for each in layers.values())


def attention(mla=False, block_size=16, dtype=torch.bfloat16, heads=HEADS):
    plain = interface.FullAttentionSpec if ONE_SPEC else interface.AttentionSpec
    kind = interface.MLAAttentionSpec if mla else plain
    return kind(block_size=block_size, num_kv_heads=1 if mla else heads, head_size=16, dtype=dtype)


def caches(mla, block_size, dtype, layout, device, split=1):
    return Caches([attention(mla, block_size, dtype)], device, layout, split)


def rank_of(layers, share=ONE_RANK, **settings):
    if ONE_SPEC:
        named = layers_of(layers.config, layers, layers.sizes)
    else:
        names = [name for each in layers.config.kv_cache_tensors for name in each.layers]
        named = named_layers(layers.config, dict(zip_longest(names, layers)), layers.sizes)
    return Rank(Monitor(Settings(Mode.ENFORCE, KEY, **settings)), named, layers[0].device, share)


def sections(ranks, *groups):
    read = Read("sealed", [(0, blocks) for blocks in groups])
    return WorkerCall([read], None, [rank.run(Order(reads=[read])) for rank in ranks]).sections(
        read
    )


def seal_of(rank, *groups):
    return sections([rank], *groups)


def passes(prefill, source, decode, target):
    sealer = Sealer(KEY, prefill[0].layout)
    assert {rank.layout for rank in (*prefill, *decode)} == {prefill[0].layout}
    seal = sealer.seal("salt", b"prompt", {}, sections(prefill, source))
    return sealer.matches(seal, sections(decode, target))


def watch(rank, request, blocks, new):
    rank.run(Order(digest=new, watch={request: blocks}))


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


@pytest.mark.parametrize("split", [1, 2])
@pytest.mark.parametrize("sizes", [(1, 2), (2, 1), (2, 2), (4, 2), (1, 8), (8, 8)], ids=str)
@pytest.mark.parametrize("mla", [False, True], ids=["MHA", "MLA"])
def test_the_halves_may_split_the_heads_differently(mla, sizes, split, device):
    whole, heads = Caches([attention(mla)], device, split=split), 1 if mla else HEADS

    def node(size, first):
        own = max(1, heads // size)
        shares = [Caches([attention(mla, heads=own)], device, split=split) for _ in range(size)]
        for rank, share in enumerate(shares):
            for part, cache in zip(share, whole, strict=True):
                start = rank * heads // size
                part[first * split : (first + 2) * split] = cache[: 2 * split, start : start + own]
        return shares, [rank_of(each, Share(rank, size, heads)) for rank, each in enumerate(shares)]

    (_, prefill), (shares, decode) = node(sizes[0], 1), node(sizes[1], 4)
    assert passes(prefill, [1, 2], decode, [4, 5])
    for share in shares:  # each rank's copy counts
        share[-1][6 * split - 1, -1, -1, -1] += 1
        assert not passes(prefill, [1, 2], decode, [4, 5])
        share[-1][6 * split - 1, -1, -1, -1] -= 1
    if not mla:
        first, last = shares[0][0][4 * split, 0], shares[-1][0][4 * split, -1]
        first[:], last[:] = last.clone(), first.clone()
        assert not passes(prefill, [1, 2], decode, [4, 5])


def test_prefills_copies_of_a_latent_need_not_be_equal(device):
    sent, received = ([Caches([attention(mla=True)], device) for _ in range(2)] for _ in range(2))
    prefill, decode = (
        [rank_of(each, Share(rank, 2)) for rank, each in enumerate(node)]
        for node in (sent, received)
    )
    for theirs, ours in zip(sent, received, strict=True):
        assert not passes(prefill, [1], decode, [2])
        for source, target in zip(theirs, ours, strict=True):
            target[2] = source[1]
    assert passes(prefill, [1], decode, [2])


def test_recurrent_state_is_split_as_nixl_splits_it(device, monkeypatch):
    from vllm.distributed.kv_transfer.kv_connector.v1 import ssm_conv_transfer_utils as nixl

    monkeypatch.setattr(nixl, "is_conv_state_dim_first", lambda: True)

    def state(size):
        shapes = (128 // size, 3), (4 // size, 16, 16)
        kind = MambaAttentionBackendEnum.GDN_ATTN
        spec = interface.MambaSpec(16, shapes, (torch.float32,) * 2, mamba_type=kind)
        if ONE_SPEC:
            return spec
        parts = {"q": 32 // size, "k": 32 // size, "v": 64 // size}
        return mamba_utils.create_conv_temporal_state_spec(spec, parts, dim_first=True)

    whole, shares = Caches([state(1)], device), [Caches([state(2)], device) for _ in range(2)]
    split = conv_split(state(2), 2)
    conv, ssm = split.ssm_sizes
    for rank, share in enumerate(shares):
        stretches = [*split.remote_conv_offsets(rank, 2), (2 * conv + rank * ssm, ssm)]
        for part, cache in zip(share, whole, strict=True):
            part[2, 0, 0] = torch.cat([cache[1, 0, 0, at : at + size] for at, size in stretches])
    decode = [rank_of(each, Share(rank, 2)) for rank, each in enumerate(shares)]
    assert passes([rank_of(whole)], [1], decode, [2])
    shares[1][0][2, 0, 0, conv - 1] += 1
    assert not passes([rank_of(whole)], [1], decode, [2])


def test_groups_over_the_same_bytes_are_sealed_apart_and_swept_together(device):
    window = attention(block_size=32, heads=HEADS // 2)
    if ONE_SPEC:
        shape = {"num_kv_heads": HEADS // 2, "head_size": 16, "dtype": torch.bfloat16}
        window = interface.SlidingWindowSpec(block_size=32, sliding_window=64, **shape)
    layers = Caches([attention(), window], device)
    rank = rank_of(layers, sweep_bytes=1 << 30)
    before = seal_of(rank, [1], [2, 3])
    watch(rank, "request", [1, 2, 3], [1, 2, 3])
    rank.run(Order(left={"request": [2]}))
    layers[-1][2, 0, 0, 0] += 1
    assert not swept(rank)
    assert [now == then for now, then in zip(seal_of(rank, [1], [2, 3]), before, strict=True)] == [
        True,
        False,
    ]
    layers[-1][3, 0, 0, 0] += 1
    assert swept(rank) == {"request": [3]}


def test_a_groups_layers_may_differ_in_width_and_in_how_they_are_split(device):
    specs = {
        "latent": attention(True),
        "index": attention(True, dtype=torch.uint8),
        "draft": attention(),
    }
    size, offset, tensors = sum(each.page_size_bytes for each in specs.values()) * BLOCKS, 0, []
    for name, spec in specs.items():
        page = spec.page_size_bytes
        tensors.append(interface.KVCacheTensor(size, [name], page * BLOCKS, page, offset))
        offset += page * BLOCKS
    layers = Caches([attention()], device)
    group = group_of(specs)
    layers.config = interface.KVCacheConfig(BLOCKS, tensors, [group], kv_cache_layout="LBHNC")
    layers[:] = allocate_kv_cache(layers.config, device, KVCacheLayout.LBHNC).values()
    rank = rank_of(layers)
    for layer in layers:
        assert passes([rank], [1], [rank], [2])
        layer[2, -1, -1, -1] += 1
        assert not passes([rank], [1], [rank], [2])
        layer[2, -1, -1, -1] -= 1


def test_a_tensor_that_the_configuration_does_not_place_is_refused(device):
    layers = Caches([attention()], device)
    layers.append(torch.ones(BLOCKS))
    with pytest.raises(GuardError, match="not where it says"):
        rank_of(layers)


@pytest.mark.skipif(ONE_SPEC, reason="only 0.36 can reserve more blocks than it backs")
def test_tensors_that_span_more_than_the_pool_are_refused(device):
    layers = Caches([attention()], device)
    layers.config.num_blocks //= 2
    with pytest.raises(GuardError, match="not by block"):
        rank_of(layers)
    layers[:] = [each[: BLOCKS // 2].clone() for each in layers]  # as once it is committed
    assert seal_of(rank_of(layers), [1]) != seal_of(rank_of(layers), [2])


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
