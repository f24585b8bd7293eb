"""Says what happened to a request's memory in SGLang, from its bytes alone.

It follows requests whose id ends in `WATCHED`, and writes `reserved-RID` when decode reserves
their slots and `seen-RID` after each step that they decode in.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from .mailbox import Mailbox
from .sglang_memory import Memory

WATCHED = "-watched"


@dataclass
class Seen:
    """The first three count the prompt's slots in the main KV."""

    wrong: int = 0  # at the first step, not what prefill computed
    unwritten: int = 0  # wrong, and still as they were when reserved
    changed: int = 0  # since the first step
    steps: int = 0
    wrong_in: list[str] = field(default_factory=list)  # kinds of buffer, as for `wrong`
    changed_in: list[str] = field(default_factory=list)  # kinds that changed between two steps
    shared_with: list[str] = field(default_factory=list)  # who else ran on its slots meanwhile


@dataclass
class _Case:
    req: Any
    slots: set[tuple[str, int]]
    first: list[int]
    seen: Seen


class Witness:
    def __init__(self, mailbox: Mailbox, memory: Memory) -> None:
        self._mailbox, self._memory = mailbox, memory
        self._before: dict[str, list[int]] = {}
        self._cases: dict[str, _Case] = {}

    def is_decoding(self, req: Any) -> bool:
        return req.rid in self._cases and _is_running(req)

    def reserved(self, req: Any) -> None:
        if req.rid.endswith(WATCHED):
            self._before[req.rid] = self._by_slot(req)
            prompt = len(req.origin_input_ids)
            pools = self._memory.allocations(req, prompt)
            self._mailbox.put(
                f"reserved-{req.rid}",
                slots=pools["kv"][1].tolist(),
                dirty=int(self._memory.rows(pools["kv"][1]).any(1).sum()),
                pools={name: slots.tolist() for name, (_, slots) in pools.items()},
            )

    def prefilled(self, req: Any) -> None:
        prompt = len(req.origin_input_ids)
        if _is_watched(req) and req.kv.kv_allocated_len >= prompt:
            kinds = self._by_kind(req, prompt)
            self._mailbox.put(f"computed-{req.rid}", slots=self._by_slot(req), kinds=kinds)

    def about_to_decode(self, req: Any) -> None:
        if req.rid in self._cases or not _is_watched(req):
            return
        prompt, now = len(req.origin_input_ids), self._by_slot(req)
        message = self._mailbox.take(f"computed-{req.rid}") or {"slots": [], "kinds": {}}
        computed = dict(enumerate(message["slots"]))
        before = dict(enumerate(self._before.pop(req.rid, [])))
        wrong = [at for at, checksum in enumerate(now) if checksum != computed.get(at)]
        seen = Seen(len(wrong), sum(now[at] == before.get(at) for at in wrong))
        # A page's slots past the prompt are no part of it, so `kv` is judged by slot.
        others = [k for k in _differing(self._by_kind(req, prompt), message["kinds"]) if k != "kv"]
        seen.wrong_in = ["kv", *others] if wrong else others
        self._cases[req.rid] = _Case(req, self._held(req, prompt), now, seen)

    def stepped(self, reqs: list[Any], decoded: bool) -> None:
        self._cases = {rid: case for rid, case in self._cases.items() if not case.req.finished()}
        running = [req for req in reqs if _is_running(req)]
        for case in self._cases.values():
            if _is_running(case.req):  # slots that a window has left are anyone's
                case.slots = self._held(case.req, len(case.req.origin_input_ids))
            for req in running:
                known = case.req is req or req.rid in case.seen.shared_with
                if not known and case.slots & self._held(req, req.kv.kv_allocated_len):
                    case.seen.shared_with.append(req.rid)
        for req in filter(self.is_decoding, running if decoded else ()):
            case = self._cases[req.rid]
            pairs = zip(case.first, self._by_slot(req), strict=True)
            case.seen.changed = max(case.seen.changed, sum(old != new for old, new in pairs))
            case.seen.steps += 1
            self._mailbox.put(f"seen-{req.rid}", **asdict(case.seen))

    @contextmanager
    def between_steps(self, req: Any) -> Iterator[None]:
        """Meanwhile nothing of the request's may change, not even the state that a step writes."""
        length, seen = len(req.origin_input_ids), self._cases[req.rid].seen
        before = self._by_kind(req, length)
        yield
        if changed := _differing(self._by_kind(req, length), before):
            seen.changed_in = sorted({*seen.changed_in, *changed})
            self._mailbox.put(f"seen-{req.rid}", **asdict(seen))

    def _held(self, req: Any, length: int) -> set[tuple[str, int]]:
        pools = self._memory.allocations(req, length)
        return {(name, slot) for name, (_, slots) in pools.items() for slot in slots.tolist()}

    def _by_slot(self, req: Any) -> list[int]:
        rows = self._memory.rows(self._memory.slots(req, len(req.origin_input_ids)))
        return [zlib.crc32(row) for row in rows]

    def _by_kind(self, req: Any, length: int) -> dict[str, list[int]]:
        return {
            kind: [
                zlib.crc32(b"".join(buffer.item(item) for buffer in buffers))
                for item in self._memory.items(kind, req, length)
            ]
            for kind, buffers in self._memory.buffers.items()
        }


def _is_watched(req: Any) -> bool:
    return req.rid.endswith(WATCHED) and _is_running(req)


def _is_running(req: Any) -> bool:
    return not req.finished() and req.kv is not None and req.kv.req_pool_idx is not None


def _differing(now: dict[str, list[int]], then: dict[str, list[int]]) -> list[str]:
    """Items are matched from the end, since a window may have dropped its first."""
    return [kind for kind, items in now.items() if items != then.get(kind, [])[-len(items) :]]
