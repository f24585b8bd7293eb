"""The counts and times of one salt test, and what they show. Pure."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto

from kvfence.stats.hits import LEAST_SAVING_SECONDS, is_deep, is_hit

_LEAST_SAVING_SHARE = 0.1
_FEW_MISSES = 6  # too few to say how noisy they are
# How often the same salt may hit, and the wealth that starts on each guess.
_HIT_RATES = ((1.0, 0.7), (0.8, 0.2), (0.4, 0.1))


class Arm(Enum):
    """The three kinds of request that are compared."""

    SAME_SALT = auto()  # as the prompt was first sent
    OTHER_SALT = auto()  # a salt that was never used
    COLD = auto()  # a new prompt and salt: a sure miss


@dataclass(frozen=True)
class Sample:
    seconds: float
    cached: int | None
    prompt_tokens: int | None = None


@dataclass
class Samples:
    """Replies by arm, judged afresh each time: a later cold prompt can explain an earlier hit."""

    words: int
    first: Sample  # the request that cached the prompt
    same: list[Sample] = field(default_factory=list)
    other: list[Sample] = field(default_factory=list)
    cold: list[Sample] = field(default_factory=list)
    reads: list[tuple[Arm, Sample]] = field(default_factory=list)  # since the first hit
    randomised: list[tuple[Arm, Sample]] = field(default_factory=list)  # arm chosen by a coin

    def add(self, arm: Arm, sample: Sample) -> None:
        by_arm = {Arm.SAME_SALT: self.same, Arm.OTHER_SALT: self.other, Arm.COLD: self.cold}
        by_arm[arm].append(sample)

    def counted(self, samples: list[Sample]) -> list[Sample]:
        """Those with a count beyond the chat template, which any prompt hits."""
        template = max(r.cached or 0 for r in (self.first, *self.cold))
        return [r for r in samples if is_hit(r.cached, template)]

    def quick(self, samples: list[Sample]) -> list[Sample]:
        """Those nearer to the prompt's best time than to the best of any sure miss."""
        misses = sorted(r.seconds for r in (self.first, *self.cold))
        miss = misses[0]
        noise = misses[len(misses) // 2] - miss if len(misses) > _FEW_MISSES else 0
        hit = min((r.seconds for r in self.same + self.other), default=miss)
        if miss - hit < max(LEAST_SAVING_SECONDS, _LEAST_SAVING_SHARE * miss, noise):
            return []
        return [r for r in samples if r.seconds < (hit + miss) / 2]

    def deep(self, sample: Sample) -> bool:
        """With fewer tokens than words, the template left some out, and depth is unknown."""
        tokens = sample.prompt_tokens or 0
        return tokens >= self.words and is_deep(sample.cached or 0, tokens, self.words)

    @property
    def suspicious(self) -> bool:
        return bool(self.counted(self.other) or self.quick(self.other))

    @property
    def workers(self) -> int:
        """The same salt misses once on each worker. An eviction looks like one worker more."""
        return 1 + len(self.same) - len(self.counted(self.same) or self.quick(self.same))

    @property
    def streak(self) -> tuple[int, int]:
        """Same-salt hits and other-salt requests since the last same-salt miss."""
        same = other = 0
        for arm, sample in reversed(self.reads):
            if arm is Arm.OTHER_SALT:
                other += 1
            elif self.counted([sample]):
                same += 1
            else:
                break
        return same, other

    @property
    def evidence(self) -> float:
        """An e-value against a lost salt: a bet on each coin, given whether the request hit.

        An upstream that ignores salts cannot know the coin, however it balances or evicts. So
        this ever reaches 1/p with a chance of at most p.
        """
        calls = [(arm is Arm.SAME_SALT, bool(self.counted([r]))) for arm, r in self.randomised]
        return sum(
            weight * math.prod(2 * _chance(same, hit, rate) for same, hit in calls)
            for rate, weight in _HIT_RATES
        )


def _chance(same: bool, hit: bool, rate: float) -> float:
    """The chance of this arm, on a sound upstream where the same salt hits at `rate`."""
    if hit:
        return float(same)
    return ((1 - rate) if same else 1) / (2 - rate)


def reads_to_reach(workers: int, alpha: float) -> int:
    """The requests after which a given worker has had one, except with a chance of `alpha`."""
    return 1 if workers <= 1 else math.ceil(math.log(alpha) / math.log(1 - 1 / workers))
