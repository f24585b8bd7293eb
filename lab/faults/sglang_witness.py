"""Says what happened to a request's prompt pages in SGLang, from their bytes alone.

It follows requests whose id ends in `WATCHED`, and writes `reserved-RID` when decode reserves
their slots and `seen-RID` after each step that they decode in.
"""

import zlib
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from .mailbox import Mailbox

WATCHED = "-watched"


@dataclass
class Seen:
    """Counts of the prompt's slots, but for `steps`."""

    wrong: int = 0  # at the first step, not what prefill computed
    unwritten: int = 0  # wrong, and still as they were when reserved
    changed: int = 0  # since the first step
    steps: int = 0
    shared_with: list[str] = field(default_factory=list)  # who else ran on them meanwhile


@dataclass
class _Case:
    req: Any
    slots: set[int]
    first: list[int]
    seen: Seen


def buffers(scheduler: Any) -> list[torch.Tensor]:
    pool = scheduler.token_to_kv_pool_allocator.get_kvcache()
    return [*pool.k_buffer, *pool.v_buffer]


def prompt_slots(scheduler: Any, req: Any) -> torch.Tensor:
    return _slots(scheduler, req, len(req.origin_input_ids))


class Witness:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._before: dict[str, list[int]] = {}
        self._cases: dict[str, _Case] = {}

    def reserved(self, scheduler: Any, req: Any) -> None:
        if req.rid.endswith(WATCHED):
            rows = _rows(scheduler, req)
            self._before[req.rid] = _checksums(rows)
            slots = prompt_slots(scheduler, req).tolist()
            self._mailbox.put(f"reserved-{req.rid}", slots=slots, dirty=int(rows.any(1).sum()))

    def stepped(self, scheduler: Any, batch: Any) -> None:
        self._cases = {rid: case for rid, case in self._cases.items() if not case.req.finished()}
        for req, length in zip(batch.reqs, batch.seq_lens_cpu.tolist(), strict=True):
            if req.finished() or req.kv.req_pool_idx is None:
                continue
            for case in self._cases.values():
                known = case.req is req or req.rid in case.seen.shared_with
                if not known and case.slots.intersection(_slots(scheduler, req, length).tolist()):
                    case.seen.shared_with.append(req.rid)
            if req.rid.endswith(WATCHED) and length >= len(req.origin_input_ids):
                now = _checksums(_rows(scheduler, req))
                if batch.forward_mode.is_decode():
                    self._decoded(scheduler, req, now)
                else:
                    self._mailbox.put(f"computed-{req.rid}", checksums=now)

    def _decoded(self, scheduler: Any, req: Any, now: list[int]) -> None:
        if req.rid not in self._cases:
            slots = set(prompt_slots(scheduler, req).tolist())
            self._cases[req.rid] = _Case(req, slots, now, self._arrived(req.rid, now))
        case = self._cases[req.rid]
        changed = sum(old != new for old, new in zip(case.first, now, strict=True))
        case.seen.changed = max(case.seen.changed, changed)
        case.seen.steps += 1
        self._mailbox.put(f"seen-{req.rid}", **asdict(case.seen))

    def _arrived(self, rid: str, now: list[int]) -> Seen:
        message = self._mailbox.take(f"computed-{rid}")
        computed = dict(enumerate(message["checksums"] if message else []))
        before = dict(enumerate(self._before.pop(rid, [])))
        wrong = [at for at, checksum in enumerate(now) if checksum != computed.get(at)]
        return Seen(len(wrong), sum(now[at] == before.get(at) for at in wrong))


def _slots(scheduler: Any, req: Any, length: int) -> torch.Tensor:
    table = scheduler.req_to_token_pool.req_to_token
    return table[req.kv.req_pool_idx, :length].to(torch.int64, copy=True)


def _rows(scheduler: Any, req: Any) -> torch.Tensor:
    slots = prompt_slots(scheduler, req)
    return torch.cat([b[slots].flatten(1) for b in buffers(scheduler)], 1).view(torch.uint8)


def _checksums(rows: torch.Tensor) -> list[int]:
    return [zlib.crc32(row) for row in rows.cpu().numpy()]
