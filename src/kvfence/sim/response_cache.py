"""A cache of whole replies, keyed on the prompt alone, for the faults that store replies."""

import asyncio
from array import array
from collections import OrderedDict
from dataclasses import dataclass, replace
from hashlib import sha256

from kvfence.sim.config import SimConfig
from kvfence.sim.faults import Fault
from kvfence.sim.request import Sequence

_CAPACITY = 1024
_SIMILAR = 0.8


@dataclass(frozen=True, slots=True)
class _Entry:
    original: Sequence
    pieces: list[str]
    tokens: frozenset[int]  # empty unless the cache is semantic


class ResponseCache:
    def __init__(self, config: SimConfig) -> None:
        self._config = config
        self._semantic = Fault.SEMANTIC_REPLIES in config.faults
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()

    def store(self, sequence: Sequence, pieces: list[str]) -> None:
        if self._config.store_only_greedy and sequence.temperature > 0:
            return
        tokens = _distinct(sequence.prompt) if self._semantic else frozenset()
        entry = _Entry(replace(sequence, prompt=b"", conversation=None), pieces, tokens)
        key = sha256(sequence.prompt).digest()
        if Fault.LATE_REPLIES in self._config.faults:
            asyncio.get_running_loop().call_later(self._config.tier_delay, self._write, key, entry)
        else:
            self._write(key, entry)

    def _write(self, key: bytes, entry: _Entry) -> None:
        self._entries[key] = entry
        if len(self._entries) > _CAPACITY:
            self._entries.popitem(last=False)

    def replay(self, sequence: Sequence) -> list[str] | None:
        """Finish `sequence` as the first one with its prompt finished, if there was one."""
        if (entry := self._find(sequence.prompt)) is None:
            return None
        original = entry.original
        sequence.cached_tokens = min(original.cached_tokens, sequence.prompt_tokens)
        sequence.completion_tokens = original.completion_tokens
        sequence.finish_reason = original.finish_reason
        sequence.stopped_by = original.stopped_by
        if not self._config.restamp_replies:
            sequence.serial = original.serial
        return entry.pieces

    def _find(self, prompt: bytes) -> _Entry | None:
        exact = self._entries.get(sha256(prompt).digest())
        if exact or not self._semantic:
            return exact
        tokens = _distinct(prompt)
        nearest = max(
            self._entries.values(), key=lambda entry: _jaccard(tokens, entry.tokens), default=None
        )
        return nearest if nearest and _jaccard(tokens, nearest.tokens) >= _SIMILAR else None


def _distinct(prompt: bytes) -> frozenset[int]:
    return frozenset(array("I", prompt))


def _jaccard(first: frozenset[int], second: frozenset[int]) -> float:
    common = len(first & second)
    return common / (len(first) + len(second) - common)
