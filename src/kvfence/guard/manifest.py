"""A transfer's seal: a manifest of what one prefill rank wrote to one decode rank, and its HMAC.

Each half digests its own copy of the bytes that the manifest names. No digest leaves a node.
"""

import hashlib
import hmac
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from kvfence.guard import layout
from kvfence.guard.digest import Buffer, Digester, Pending, Plan, Region
from kvfence.guard.layout import Overlap, Slice

if TYPE_CHECKING:
    import numpy as np

Ids: TypeAlias = "np.ndarray[Any, Any]"

_VERSION = b"kvfence seal 2"
_PEERS = 256  # layouts whose plans are kept


class Span(NamedTuple):
    """Consecutive positions among the ids that decode reserved for a component."""

    component: int
    start: int
    stop: int


class Seal(NamedTuple):
    layout: str  # the prefill rank's
    spans: tuple[Span, ...]
    has_token: bool  # an early pipeline stage does not know the reply's first token
    mac: str = ""

    def encode(self) -> str:
        return json.dumps(self)

    @classmethod
    def decode(cls, text: str) -> "Seal":
        source, spans, has_token, mac = json.loads(text)
        return cls(source, tuple(Span(*span) for span in spans), has_token, mac)


@dataclass
class Written:
    """What prefill has sent to one decode rank so far, and the digests of it."""

    spans: list[Span] = field(default_factory=list)
    digests: list[Ids] = field(default_factory=list)


class Sealer:
    """One rank's buffers, by component, as `own` lays them out. An observer never `wipes`."""

    def __init__(
        self,
        key: bytes,
        digester: Digester,
        own: layout.Layout,
        buffers: list[list[Buffer]],
        wipes: bool = True,
    ) -> None:
        self.layout, self._wipes = layout.encode(own), wipes
        self._key, self._digester, self._own, self._buffers = key, digester, own, buffers
        self._plans = lru_cache(_PEERS)(self._make_plans)
        self._unfilled = lru_cache(_PEERS)(self._find_unfilled)

    def sent(self, target: str, component: int, ids: Ids) -> tuple[Plan, Ids] | None:
        """Prefill's read of what goes to a rank with the layout `target`, if anything does."""
        plan = self._plans(self.layout, target, True)[component]
        return (plan, ids) if plan is not None and len(ids) else None

    def seal(self, written: Written, binding: bytes, token: int | None) -> str:
        order = sorted(range(len(written.spans)), key=written.spans.__getitem__)
        seal = Seal(self.layout, _joined(written.spans), token is not None)
        digests = [written.digests[place] for place in order]
        return seal._replace(mac=self._mac(seal, binding, token, digests)).encode()

    def received(self, seals: list[Seal], reserved: Sequence[Ids]) -> list[tuple[Plan, Ids]] | None:
        """Decode's reads of its own pages, span by span. None if a seal names any others."""
        reads = []
        for seal in seals:
            plans = self._plans(seal.layout, self.layout, False)
            for component, start, stop in seal.spans:
                plan = plans[component] if component < len(plans) else None
                if plan is None or stop > len(reserved[component]):
                    return None
                reads.append((plan, reserved[component][start:stop]))
        return reads

    def covers(self, seals: list[Seal], reserved: Sequence[Ids]) -> bool:
        """Whether the seals together name every reserved byte, and the first token.

        A prefill node that runs no draft model leaves decode's draft entries as they were, so
        those are wiped.
        """
        drafted = any(layout.decode(seal.layout)[0].drafts for seal in seals)
        for component, ids in enumerate(reserved):
            if not len(ids):
                continue
            spans: dict[str, list[Span]] = defaultdict(list)
            for seal in seals:
                mine = [span for span in seal.spans if span.component == component]
                spans[seal.layout] += mine
            whole = (Span(component, 0, len(ids)),)
            sources = frozenset(name for name, mine in spans.items() if _joined(mine) == whole)
            if missing := self._unfilled(component, sources):
                own = self._own[component]
                if drafted or missing[0] < len(own.entries) - own.drafts:
                    return False
                if self._wipes:
                    self._digester.wipe([self._buffers[component][j] for j in missing], ids)
        return any(seal.has_token for seal in seals)

    def start(self, reads: Sequence[tuple[Plan, Ids]]) -> Pending:
        return self._digester.start(reads)

    def matches(self, seals: list[Seal], binding: bytes, token: int, digests: list[Ids]) -> bool:
        """`digests` are those of the reads that `received` gave."""
        rest = iter(digests)
        for seal in seals:
            own = [next(rest) for _ in seal.spans]
            mac = self._mac(seal, binding, token if seal.has_token else None, own)
            if not hmac.compare_digest(mac, seal.mac):
                return False
        return True

    def _mac(self, seal: Seal, binding: bytes, token: int | None, digests: list[Ids]) -> str:
        header = json.dumps([seal.layout, seal.spans, binding.hex(), token]).encode()
        mac = hmac.new(self._key, _VERSION + len(header).to_bytes(8) + header, hashlib.sha256)
        for part in digests:
            mac.update(part.astype("<u8", copy=False).tobytes())
        return mac.hexdigest()

    def _make_plans(self, source: str, target: str, sends: bool) -> list[Plan | None]:
        plans: list[Plan | None] = []
        for component, buffers in enumerate(self._buffers):
            shared = _overlap(source, target, component)
            regions = [_region(buffers, s) for s in (shared.source if sends else shared.target)]
            plans.append(self._digester.plan(regions) if regions else None)
        return plans

    def _find_unfilled(self, component: int, sources: frozenset[str]) -> list[int]:
        overlaps = [_overlap(source, self.layout, component) for source in sources]
        return layout.unfilled(self._own[component], overlaps)


def _overlap(source: str, target: str, component: int) -> Overlap:
    ours, theirs = layout.decode(source), layout.decode(target)
    if component >= min(len(ours), len(theirs)):
        return Overlap((), (), frozenset())
    return layout.overlap(ours[component], theirs[component])


def _region(buffers: list[Buffer], part: Slice) -> Region:
    buffer = buffers[part.entry]
    if part.run_bytes == buffer.item_bytes:
        return Region(buffer)
    return Region(buffer, part.offset, part.run_bytes, part.runs, part.stride)


def _joined(spans: Iterable[Span]) -> tuple[Span, ...]:
    found: list[Span] = []
    for span in sorted(spans):
        if found and (found[-1].component, found[-1].stop) == (span.component, span.start):
            span = span._replace(start=found.pop().start)
        found.append(span)
    return tuple(found)
