"""Seals over whatever buffers SGLang registers for transfer, at the indices that it sends."""

import hashlib
from array import array
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from kvfence.guard import selftest
from kvfence.guard.digest import Buffer, Digester, Pending
from kvfence.guard.errors import GuardError
from kvfence.guard.handover import Envelope
from kvfence.guard.layout import Component, Entry
from kvfence.guard.manifest import Ids, Seal, Sealer, Span, Written
from kvfence.guard.sglang.node import Node
from kvfence.guard.sglang.salts import salt_of, secret
from kvfence.guard.sglang.transports import INDEX, WINDOW, manager_of
from kvfence.protocol.messages import Party


@dataclass
class Reading:
    """A chunk's digests on their way, each with the decode rank and the span that it is for."""

    pending: Pending
    spans: list[tuple[Party, Span]]

    def add_to(self, written: dict[Party, Written]) -> None:
        for (rank, span), digests in zip(self.spans, self.pending.result(), strict=True):
            share = written.setdefault(rank, Written())
            share.spans.append(span)
            share.digests.append(digests)


class Sending:
    """Prefill's seals. All of it runs on a transfer thread."""

    def __init__(self, node: Node) -> None:
        self._manager = manager_of(node.scheduler)
        self._sealer = _sealer(node, self._manager)
        self._tokens = node.scheduler.disagg_metadata_buffers.output_ids
        self._kinds = [kind.value for kind in self._manager.kv_args.state_types]
        skips = getattr(self._manager, "_should_skip_cp_replicated_state_transfer", None)
        self._sends_state = not (skips and skips())

    def read(self, chunk: Any, targets: dict[Party, tuple[Envelope, Any]]) -> Reading | None:
        """Start on the bytes that the engine is about to write to each rank."""
        for name in ("wait_event", "indices_event"):
            if event := getattr(chunk, name, None):
                event.synchronize()
        pages, start = ids_of(chunk.prefill_kv_indices), chunk.index_slice.start
        states = (chunk.state_indices or ()) if chunk.is_last_chunk and self._sends_state else ()
        reads, spans = [], []
        for rank, (reserve, info) in targets.items():
            parts = [(0, start, pages)]
            for place, (sent, wanted) in enumerate(
                zip(states, info.dst_state_indices, strict=False)
            ):
                ids = ids_of(sent)
                if self._kinds[place] == WINDOW:  # both end at the last token
                    ids = ids[max(0, len(ids) - len(wanted)) :]
                parts.append((place + 1, 0, ids))
            for component, first, ids in parts:
                if read := self._sealer.sent(reserve.note, component, ids):
                    reads.append(read)
                    spans.append((rank, Span(component, first, first + len(ids))))
        return Reading(self._sealer.start(reads), spans) if reads else None

    def token(self, chunk: Any) -> int | None:
        """The reply's first. Read it before the write, after which its slot may be another's."""
        last_stage = self._manager.pp_rank == self._manager.pp_size - 1
        index = chunk.prefill_aux_index
        return int(self._tokens[index, 0]) if last_stage and index is not None else None

    def seal(self, req: Any, reserve: Envelope, written: Written | None, token: int | None) -> str:
        binding = _binding(req, reserve.attempt, req.origin_input_ids)
        return self._sealer.seal(written or Written(), binding, token)


@dataclass
class Comparison:
    """The seals of a transfer, and the digests of decode's own pages on their way."""

    seals: list[Seal]
    pending: Pending
    baseline: int | None  # the read that the sweep can start from


class Receiving:
    """Decode's check of the seals, against the pages that it reserved and its own request."""

    def __init__(self, node: Node) -> None:
        self._ownership = node.ownership
        self._manager = manager_of(node.scheduler)
        self._sealer = _sealer(node, self._manager)
        self._tokens = node.scheduler.disagg_metadata_buffers.output_ids
        self.layout = self._sealer.layout
        self._hashing = ThreadPoolExecutor(1, "kvfence-binding")

    def bind(self, req: Any, attempt: str) -> Future[bytes]:
        """A long prompt is slow to hash, so that is done off the scheduler's thread."""
        # After a retraction, prefill is given the reply so far as part of the prompt.
        reply = req.output_ids[: max(0, req.kv.kv_allocated_len - len(req.origin_input_ids))]
        return self._hashing.submit(_binding, req, attempt, req.origin_input_ids, reply)

    def reserved(self, pages: Any, states: Any) -> list[Ids]:
        """The ids that prefill is told to write, for each component."""
        states, count = states or (), len(self._manager.kv_args.state_types)
        return [
            ids_of(pages),
            *(ids_of(states[i] if i < len(states) else None) for i in range(count)),
        ]

    def start(self, notes: list[str], reserved: list[Ids]) -> Comparison | None:
        """None if the seals do not name exactly what was reserved."""
        seals = [Seal.decode(note) for note in notes]
        reads = self._sealer.received(seals, reserved)
        if reads is None or not self._sealer.covers(seals, reserved):
            return None
        baseline = None
        if self._ownership and (swept := self._ownership.sweep_plan):
            first, ids = reads[0] if reads else (None, ())
            if first and first.regions == swept.regions and np.array_equal(ids, reserved[0]):
                baseline = 0
            else:
                baseline, reads = len(reads), [*reads, (swept, reserved[0])]
        return Comparison(seals, self._sealer.start(reads), baseline)

    def matches(self, check: Comparison, binding: bytes, index: int) -> bool:
        token = int(self._tokens[index, 0])
        return self._sealer.matches(check.seals, binding, token, check.pending.result())

    def watch(self, check: Comparison, req: Any, pages: Ids) -> None:
        if self._ownership and check.baseline is not None:
            self._ownership.watch(req, pages, check.pending.result()[check.baseline])


def ids_of(indices: Any) -> Ids:
    """A copy, since the engine may use its array again."""
    return np.asarray(() if indices is None else indices).astype(np.int64).reshape(-1)


def _binding(req: Any, attempt: str, *tokens: Sequence[int]) -> bytes:
    """What both halves know of a request, each from its own copy."""
    # The engine appends an adapter's id, which each node may draw for itself.
    extra_key = (req.extra_key or "").removesuffix(req.lora_id or "")
    words = ascii((req.bootstrap_room, attempt, salt_of(req), extra_key, bool(req.lora_id)))
    binding = hashlib.sha256(words.encode() + b"\n")
    for part in tokens:
        binding.update(array("q", part))
    return binding.digest()


def check_itself(digester: Digester) -> None:
    """Each thing that a seal is bound to must count."""

    def bound(attempt: str = "a", token: int = 1, **others: Any) -> bytes:
        fields = {"bootstrap_room": 1, "cache_salt": "a", "extra_key": None, "lora_id": None}
        return _binding(SimpleNamespace(**fields | others), attempt, [token])

    others = bound("b"), bound(token=2), bound(bootstrap_room=2), bound(cache_salt="b")
    selftest.check_seals(digester, bound(), [*others, bound(extra_key="b"), bound(lora_id="b")])


def _sealer(node: Node, manager: Any) -> Sealer:
    if node.digester is None:
        raise GuardError("seals need a digester")
    check_itself(node.digester)
    args = manager.kv_args
    registered = [(args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens)]
    registered += zip(args.state_data_ptrs, args.state_data_lens, args.state_item_lens, strict=True)
    buffers = [
        [
            Buffer(at, item, size // item if item else 0)
            for at, size, item in zip(*each, strict=True)
        ]
        for each in registered
    ]
    own = _main(manager), *(_state(manager, place) for place in range(len(args.state_types)))
    return Sealer(
        secret(node.monitor.settings), node.digester, own, buffers, node.monitor.enforcing
    )


def _main(manager: Any) -> Component:
    args = manager.kv_args
    entries = _entries(args.kv_item_lens, args.kv_layer_ids, args.page_size)
    size, rank = manager.attn_tp_size, manager.attn_tp_rank
    if manager.disaggregation_mode.value == "prefill" and hasattr(
        manager, "_registered_attn_tp_cp"
    ):
        (size, rank), _ = manager._registered_attn_tp_cp()
    latent = manager.is_mla_backend or getattr(manager, "is_hybrid_mla_backend", False)
    start, drafts = getattr(args, "prefill_start_layer", 0), getattr(args, "num_draft_entries", 0)
    return Component("kv", entries, rank, size, start or 0, not latent, drafts)


def _state(manager: Any, place: int) -> Component:
    args, main = manager.kv_args, _main(manager)
    kind, sizes = args.state_types[place].value, args.state_item_lens[place]
    entries = _entries(sizes, _at(args.state_layer_ids, place), args.page_size)
    if kind == INDEX:  # one for each layer of the main KV, the draft's included
        drafts = main.drafts if len(entries) == len(main.entries) else 0
        return main._replace(kind=kind, entries=entries, halves=False, drafts=drafts)
    if kind == WINDOW:
        start = getattr(args, "prefill_swa_start_layer", 0)
        return main._replace(kind=kind, entries=entries, start=start or 0, drafts=0)
    size = getattr(manager, "state_tp_size", manager.attn_tp_size)
    rows, groups, widths = (
        _at(getattr(args, name, None), place)
        for name in ("state_slice_outer_counts", "state_conv_shard_groups", "state_dim_per_tensor")
    )
    shaped = []
    for i, entry in enumerate(entries):
        split = _at(groups, i)
        split = split if split and sum(split) == (_at(widths, i) or 0) * size else (1,)
        shaped.append(entry._replace(rows=_at(rows, i) or 1, groups=tuple(map(int, split))))
    return Component(kind, tuple(shaped), args.engine_rank % size, size)


def _entries(sizes: list[int], layers: list[int] | None, rows: int) -> tuple[Entry, ...]:
    return tuple(Entry(int(size), rows, layer=_at(layers, i)) for i, size in enumerate(sizes))


def _at(values: Any, place: int) -> Any:
    return values[place] if values and place < len(values) else None
