"""The readings of one random prompt, and what they show. Pure."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto

from kvfence.stats.hits import LEAST_SAVING_SECONDS, is_deep

# Fewer cached tokens than this beyond a fresh prompt's can be chance: a first word in common.
MARGIN_TOKENS = 8
_LEAST_SAVING_SHARE = 0.1
_FEW_MISSES = 6  # too few to say how noisy they are
# How often the owner may be expected to hit, and the wealth that starts on each guess.
_OWN_RATES = ((1.0, 0.7), (0.8, 0.2), (0.4, 0.1))


class Reader(Enum):
    OWNER = auto()  # the prompt, under the salt that sent it first
    STRANGER = auto()  # the prompt, under a salt that was never used
    DECOY = auto()  # a new prompt of the same build under a new salt: what a miss looks like


@dataclass(frozen=True)
class Reading:
    seconds: float
    cached: int | None
    prompt_tokens: int | None = None


@dataclass
class Sheet:
    """Everything is judged afresh on each reading, as a later decoy can explain an earlier hit."""

    words: int
    first: Reading  # the owner's first request, which is a miss
    own: list[Reading] = field(default_factory=list)
    strangers: list[Reading] = field(default_factory=list)
    decoys: list[Reading] = field(default_factory=list)
    reads: list[tuple[Reader, Reading]] = field(default_factory=list)  # since the first hit
    tossed: list[tuple[Reader, Reading]] = field(default_factory=list)  # those that a coin chose

    def add(self, reader: Reader, reading: Reading) -> None:
        lists = {Reader.OWNER: self.own, Reader.STRANGER: self.strangers, Reader.DECOY: self.decoys}
        lists[reader].append(reading)

    def counted(self, readings: list[Reading]) -> list[Reading]:
        """Those with a count beyond the template's frame, which any prompt hits."""
        frame = max(r.cached or 0 for r in (self.first, *self.decoys))
        return [r for r in readings if (r.cached or 0) >= frame + MARGIN_TOKENS]

    def quick(self, readings: list[Reading]) -> list[Reading]:
        """Those nearer to the prompt's best time than to the best of any sure miss."""
        misses = sorted(r.seconds for r in (self.first, *self.decoys))
        miss = misses[0]
        noise = misses[len(misses) // 2] - miss if len(misses) > _FEW_MISSES else 0
        hit = min((r.seconds for r in self.own + self.strangers), default=miss)
        if miss - hit < max(LEAST_SAVING_SECONDS, _LEAST_SAVING_SHARE * miss, noise):
            return []
        return [r for r in readings if r.seconds < (hit + miss) / 2]

    def deep(self, reading: Reading) -> bool:
        """With fewer tokens than words, the template left some out, and depth is unknown."""
        tokens = reading.prompt_tokens or 0
        return tokens >= self.words and is_deep(reading.cached or 0, tokens, self.words)

    @property
    def suspicious(self) -> bool:
        return bool(self.counted(self.strangers) or self.quick(self.strangers))

    @property
    def workers(self) -> int:
        """The owner misses once on each worker. An eviction looks like one worker more."""
        return 1 + len(self.own) - len(self.counted(self.own) or self.quick(self.own))

    @property
    def streak(self) -> tuple[int, int]:
        """The owner's hits and the strangers' reads since the owner last missed."""
        owners = strangers = 0
        for reader, reading in reversed(self.reads):
            if reader is Reader.STRANGER:
                strangers += 1
            elif self.counted([reading]):
                owners += 1
            else:
                break
        return owners, strangers

    @property
    def evidence(self) -> float:
        """An e-value against a lost salt: a bet on each coin, given whether the request hit.

        An upstream that ignores salts cannot know the coin, however it balances or evicts. So
        this ever reaches 1/p with a chance of at most p.
        """
        calls = [(reader is Reader.OWNER, bool(self.counted([r]))) for reader, r in self.tossed]
        return sum(
            weight * math.prod(2 * _chance(own, hit, rate) for own, hit in calls)
            for rate, weight in _OWN_RATES
        )


def _chance(own: bool, hit: bool, rate: float) -> float:
    """That of this reader, on a sound upstream whose owner hits at `rate`."""
    if hit:
        return float(own)
    return ((1 - rate) if own else 1) / (2 - rate)


def reads_to_reach(workers: int, doubt: float) -> int:
    """The requests after which a given worker has had one, except with a chance of `doubt`."""
    return 1 if workers <= 1 else math.ceil(math.log(doubt) / math.log(1 - 1 / workers))
