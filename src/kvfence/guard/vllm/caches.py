"""A rank's KV memory: the bytes of a block, and their cut into shards that a seal can name.

A shard is a KV head, or a like share of recurrent state. It has the same number and the same bytes
under any tensor parallelism, so prefill can seal before it knows decode's.
"""

from collections import defaultdict
from collections.abc import Iterator
from math import gcd
from typing import Any, NamedTuple

import torch
from vllm.v1.kv_cache_interface import create_kv_cache_views
from vllm.v1.kv_cache_layout import KVCacheLayout

from kvfence.guard.digest import Buffer, Region
from kvfence.guard.errors import GuardError
from kvfence.guard.vllm import releases
from kvfence.guard.vllm.groups import KINDS, Kind

_STATE_SHARDS = 48  # at most; a multiple of the usual numbers of ranks


class Layer(NamedTuple):
    name: str
    group: int
    spec: Any
    buffer: Buffer
    pieces: int  # a backend may split each block into several of its own


class Share(NamedTuple):
    """Where a rank stands among those that split the heads."""

    rank: int = 0
    size: int = 1
    heads: int = 0  # the model's KV heads; with fewer than ranks, neighbours hold copies
    stage: int = 0


class Shard(NamedTuple):
    """One of `total` equal shares of a block, through a group's layers that have so many."""

    group: int
    stage: int  # of the pipeline
    total: int
    number: int


def layers_of(config: Any, tensors: list[Any], kernel_sizes: list[int]) -> list[Layer]:
    """Names the model runner's `tensors`, given the rank's `KVCacheConfig`."""
    if not tensors or not all(isinstance(each, torch.Tensor) for each in tensors):
        raise GuardError("this cache layout is not covered: it is not a list of tensors")
    raw = torch.empty(0, dtype=torch.int8, device=tensors[0].device)
    raw.set_(tensors[0].untyped_storage())
    groups = {
        name: at for at, each in enumerate(config.kv_cache_groups) for name in each.layer_names
    }
    layers, blocks, layout = [], config.num_blocks, KVCacheLayout[config.kv_cache_layout]
    for placement in config.kv_cache_tensors:
        group = groups[placement.layers[0]]
        spec = config.kv_cache_groups[group].kv_cache_spec
        if members := getattr(spec, "kv_cache_specs", None):  # layers alike but for their width
            spec = members[placement.layers[0]]
        if type(spec).__name__ not in KINDS:
            raise GuardError(f"this cache layout is not covered: {type(spec).__name__}")
        views = create_kv_cache_views(raw, spec, blocks, layout, placement, kernel_sizes[group])
        for name, view in zip(placement.layers, views, strict=True):
            buffer = Buffer.of(view.unflatten(0, (blocks, -1)))
            layers.append(Layer(name, groups[name], spec, buffer, len(view) // blocks))
    if {each.buffer.address for each in layers} != {each.data_ptr() for each in tensors}:
        raise GuardError("this cache layout is not covered: its tensors are not where it says")
    return layers


def named_layers(config: Any, views: dict[str, Any], kernel_sizes: list[int]) -> list[Layer]:
    """As `layers_of`, for a runner that has the names, and may have planned a larger pool."""
    layers, blocks = [], config.num_blocks
    stored = {name for placement in config.kv_cache_tensors for name in placement.layers}
    for index, group in enumerate(config.kv_cache_groups):
        for name in sorted(stored.intersection(group.kv_cache_specs)):
            spec, view = group.kv_cache_specs[name], views[name]
            # An extensible cache's views can span blocks that were reserved and never backed.
            if len(view) != blocks * (pieces := spec.block_size // kernel_sizes[index]):
                raise GuardError("this cache layout is not covered: its tensors are not by block")
            buffer = Buffer.of(view.unflatten(0, (blocks, pieces)))
            layers.append(Layer(name, index, spec, buffer, pieces))
    if {each.buffer.address for each in layers} != {each.data_ptr() for each in views.values()}:
        raise GuardError("this cache layout is not covered: its tensors are not where it says")
    return layers


def distinct_buffers(layers: list[Layer]) -> list[Buffer]:
    """All of a block, whichever group has it. The groups' layers lie over the same bytes."""
    widest = sorted((each.buffer for each in layers), key=lambda each: each.item_bytes)
    return [each for _, each in sorted({each.address: each for each in widest}.items())]


def shards_of(layers: list[Layer], share: Share) -> dict[Shard, list[Region]]:
    shards: dict[Shard, list[Region]] = defaultdict(list)
    for layer in sorted(layers, key=lambda each: each.name):
        is_state = KINDS.get(type(layer.spec).__name__) is Kind.STATE
        count, parts = (_state if is_state else _attention)(layer, share)
        own = max(1, count // share.size)
        for index, regions in enumerate(_cut(layer, parts, own)):
            number = share.rank * count // share.size + index
            shards[Shard(layer.group, share.stage, count, number)] += regions
    return dict(shards)


def describe(layers: list[Layer], shards: dict[Shard, list[Region]]) -> str:
    """What both halves of a pair must have in common. It is alike on a stage's ranks."""
    sizes = {
        shard[:-1]: [(region.runs, region.run_bytes) for region in regions]
        for shard, regions in shards.items()
    }
    kinds = [
        (name, group, spec.block_size, getattr(spec, "dtype", None) or spec.dtypes)
        for name, group, spec, *_ in layers
    ]
    return ascii((sorted(kinds), sorted(sizes.items())))


def _attention(layer: Layer, share: Share) -> tuple[int, list[int]]:
    """The layer's shards on all ranks, and the bytes of each part of a piece that they divide."""
    spec, size = layer.spec, layer.buffer.item_bytes // layer.pieces
    if spec.num_kv_heads > 1:
        return (1 if size % spec.num_kv_heads else spec.num_kv_heads) * share.size, [size]
    is_latent = KINDS.get(type(spec).__name__) is Kind.MLA
    heads = spec.max_tp_shards or (1 if is_latent else share.heads)
    return (heads if heads and not share.size % heads else share.size), [size]


def _state(layer: Layer, share: Share) -> tuple[int, list[int]]:
    """NIXL divides each projection of the convolution's state, and then the recurrent state."""
    spec, size = layer.spec, layer.buffer.item_bytes
    if spec.tp_replicated:
        return 1, [size]
    split = releases.conv_split(spec, share.size)
    parts = [*split.proj_bytes, split.ssm_sizes[1]]
    if sum(parts) != size:
        raise GuardError("not covered on vLLM: recurrent state that is sent only in part")
    count = gcd(share.size * gcd(*split.local_proj_dims, spec.shapes[1][0]), _STATE_SHARDS)
    return (share.size if count % share.size else count), parts


def _cut(layer: Layer, parts: list[int], count: int) -> Iterator[list[Region]]:
    """As NIXL cuts between ranks: each part of each piece into equal stretches of memory."""
    for index in range(count):
        regions, offset = [], 0
        for part in parts:
            run = part // count
            regions.append(
                Region(layer.buffer, offset + index * run, run, layer.pieces, sum(parts))
            )
            offset += part
        yield regions
