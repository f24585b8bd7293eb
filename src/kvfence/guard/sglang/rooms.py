"""A bootstrap room names a transfer between the halves, and its seal travels in its metadata."""

from typing import Any

import torch

from kvfence.guard.errors import GuardError
from kvfence.guard.readback import Readback
from kvfence.guard.seal import SEAL_BYTES, Binding, Reading, as_bytes
from kvfence.guard.sglang.admission import room_of as room_of
from kvfence.guard.sglang.node import Node
from kvfence.guard.sglang.salts import salt_of

NO_SEAL = bytes(SEAL_BYTES)
_COLUMNS = slice(8, 16)  # of `cached_tokens`, of which the engine uses the first 7


class Seals:
    def __init__(self, node: Node) -> None:
        self._table, self._sealer = node.scheduler.req_to_token_pool.req_to_token, node.sealer
        self._metadata = node.scheduler.disagg_metadata_buffers
        self._columns = self._metadata.cached_tokens[:, _COLUMNS]
        if self._columns[0].nbytes != SEAL_BYTES:
            raise GuardError("the transfer's metadata has no spare columns for a seal")
        # Every rank of an MLA model has the whole cache.
        self._shard = "" if node.layout == "mla" else f"{node.ranks.rank} of {node.ranks.size}"

    def get(self, index: int) -> bytes:
        seal: bytes = self._columns[index].cpu().numpy().astype("<i4").tobytes()
        return seal

    def put(self, index: int, seal: bytes) -> None:
        self._columns[index] = torch.frombuffer(bytearray(seal), dtype=torch.int32)

    def compute(self, req: Any, index: int, start: int, end: int) -> tuple[bytes, Reading]:
        """The seal of this half's own slots, prompt and salt, and of the first token sent."""
        reading = self._sealer.read(self._table[req.kv.req_pool_idx, start:end])
        digests: list[torch.Tensor] = []
        readback = Readback()
        readback.later(reading.digests, digests.append)
        readback.flush()
        tokens = [*req.origin_input_ids, *req.output_ids][:end]
        tokens.append(int(self._metadata.output_ids[index, 0]))
        # The engine appends an adapter's id, which each node may draw for itself.
        extra_key = (req.extra_key or "").removesuffix(req.lora_id or "")
        salt = ascii((salt_of(req), extra_key, bool(req.lora_id)))
        binding = Binding(str(req.bootstrap_room), tokens, salt, start, self._shard)
        return self._sealer.seal(binding, as_bytes(digests[0])), reading
