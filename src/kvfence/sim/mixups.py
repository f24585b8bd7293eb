"""The faults that give one request the text of another."""

from collections import deque
from random import Random

from kvfence.sim.config import SimConfig
from kvfence.sim.faults import Fault
from kvfence.sim.request import CacheScope, Sequence
from kvfence.sim.tokenizer import WIDTH, count

MIXUP_RATE = 0.03
MIXUP_IN_FLIGHT = 16
LONG_HIT = 256  # tokens
_UNCACHED = 32  # tokens at the end of a prompt that hits an evicted prefix
_REMEMBERED = 64  # prompts


def _fit(text: bytes, size: int) -> bytes:
    """The end of `text`, repeated if it is too short."""
    return (text * (size // len(text) + 1))[-size:]


class Mixups:
    def __init__(self, config: SimConfig) -> None:
        self._faults = config.faults
        self._random = Random(config.seed)
        self._active: dict[int, bytes] = {}
        self._residue = b""
        self._computed: deque[tuple[CacheScope, bytes]] = deque(maxlen=_REMEMBERED)

    def begin(self, sequence: Sequence) -> None:
        """Count a request as in flight, and perhaps swap its prompt."""
        others, own = list(self._active.values()), sequence.prompt
        self._active[sequence.serial] = own
        crowded = Fault.MIXED_REPLIES in self._faults and len(self._active) >= MIXUP_IN_FLIGHT
        if crowded and self._random.random() < MIXUP_RATE:
            sequence.prompt = _fit(self._random.choice(others), len(own))
        elif self._residue:
            sequence.prompt, self._residue = _fit(self._residue, len(own)), b""

    def end(self, sequence: Sequence) -> None:
        self._active.pop(sequence.serial, None)

    def abort(self, sequence: Sequence) -> None:
        if Fault.ABORT_RESIDUE in self._faults and sequence.completion_tokens:
            self._residue = sequence.prompt

    def prefix(self, scope: CacheScope, prompt: bytes, cached: bytes) -> bytes:
        """What prefill takes for the start of `prompt`, of which its cache holds `cached`."""
        if not self._faults & {Fault.WRONG_PREFIX, Fault.EVICTED_PREFIX}:
            return cached
        start, size = prompt[: LONG_HIT * WIDTH], 0
        if count(cached) >= LONG_HIT:
            size = len(cached) if Fault.WRONG_PREFIX in self._faults else 0
        elif Fault.EVICTED_PREFIX in self._faults and count(prompt) > LONG_HIT:
            known = any(s == scope and p.startswith(start) for s, p in self._computed)
            size = len(prompt) - _UNCACHED * WIDTH if known else 0
        other = next((p for s, p in reversed(self._computed) if s != scope), None)
        self._computed.append((scope, prompt))
        return (other * (size // len(other) + 1))[:size] if other and size else cached
