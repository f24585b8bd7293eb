"""One test of a salt: cache a random prompt, then repeat it under that salt and fresh ones."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from random import Random

from kvfence.gateway.proof.samples import Arm, Sample, Samples, reads_to_reach
from kvfence.stats import HalfEffectTest, SequentialTest
from kvfence.stats.hits import FAINT, counts_show_sharing

MAX_READS = 600
MAX_ROUNDS = 120
MAX_WORKERS = 32
_FUTILE_ROUNDS = 10
# A time can show at most a few workers: noise makes a hit look like a miss.
_MOST_TIMED_WORKERS = 8
# Closing a route by mistake is an outage, and the question is put every few minutes.
_TIMED_LEAK_ALPHA = 1e-5

Ask = Callable[[Arm], Awaitable[Sample]]


class SaltResult(Enum):
    SOUND = auto()
    LEAK = auto()
    NO_HIT = auto()  # not even the same salt hits
    UNSTEADY = auto()  # the same salt hits, but not reliably
    SUSPECT = auto()  # a fresh salt seemed to hit, and that was neither confirmed nor explained


@dataclass(frozen=True)
class ProofBounds:
    alpha: float  # the chance of calling a lost salt sound
    same: int  # the fewest same-salt hits since the last same-salt miss
    other: int  # the fewest other-salt requests in that time
    proves: bool = True  # false: it only looks for a leak, on a route that has the evidence


FULL = ProofBounds(1e-3, 7, 10)
# A leaking route is tried again and again, and each try is one more chance to be wrong.
AFTER_LEAK = ProofBounds(1e-6, 14, 20)
SPOT = ProofBounds(0.1, 0, 2, proves=False)


@dataclass
class SaltTest:
    """A sequential test, by cached-token counts or else by times.

    The same salt gets `misses` tries to hit. In a `small_pool`, other salts soon evict its prompt.
    """

    ask: Ask
    samples: Samples
    bounds: ProofBounds
    random: Random
    misses: int
    known_workers: int
    small_pool: bool = False
    leak: SequentialTest = field(default_factory=SequentialTest)

    async def run(self) -> SaltResult:
        samples = self.samples
        for _ in range(self.misses):
            sample = await self._read(Arm.SAME_SALT)
            if samples.counted([sample]):
                return await self._by_counts()
            if len(samples.quick(samples.same)) >= 3:
                break
        if min(r.seconds for r in samples.same) >= samples.first.seconds * 0.99:
            return SaltResult.NO_HIT
        return await self._by_times()

    async def _read(self, arm: Arm) -> Sample:
        sample = await self.ask(arm)
        self.samples.add(arm, sample)
        if self.small_pool and self.bounds.proves and arm is not Arm.SAME_SALT:
            # Once or twice, or a round-robin could send every other salt to one worker.
            for _ in range(self.random.randint(1, 2)):
                await self._read(Arm.SAME_SALT)
        return sample

    async def _shuffled(self, *arms: Arm) -> list[float]:
        """Each arm's seconds. The timing tests are valid only if the order is random."""
        order = self.random.sample(arms, len(arms))
        seconds = {arm: (await self._read(arm)).seconds for arm in order}
        return [seconds[arm] for arm in arms]

    def _others_needed(self, workers: int) -> int:
        """Enough to meet one leaking worker among sound ones."""
        bounds, workers = self.bounds, max(workers, self.known_workers)
        if workers == 1:
            return bounds.other
        # One more, since the same salt never misses on a leaking worker that another has warmed.
        # And on a cold worker, it takes one other salt to warm it and a second to hit.
        return max(bounds.other, reads_to_reach(workers + 1, bounds.alpha) + workers)

    async def _by_counts(self) -> SaltResult:
        samples, bounds = self.samples, self.bounds
        for _ in range(MAX_READS):
            same, other = samples.streak
            if randomised := bounds.proves and samples.evidence < 1 / bounds.alpha:
                arm = self.random.choice((Arm.SAME_SALT, Arm.OTHER_SALT))
            elif same < bounds.same:
                arm = Arm.SAME_SALT
            elif other < self._others_needed(samples.workers):
                arm = Arm.OTHER_SALT
            else:
                return SaltResult.SOUND
            sample = await self._read(arm)
            samples.reads.append((arm, sample))
            if randomised:
                samples.randomised.append((arm, sample))
            if samples.suspicious and (result := await self._confirm_leak()):
                return result
            if not samples.counted(samples.same):  # it hit only the template
                return await self._by_times()
            if samples.workers > MAX_WORKERS:
                break
        return SaltResult.UNSTEADY

    async def _confirm_leak(self) -> SaltResult | None:
        """Compare other salts with cold prompts. None if that explains the seeming hit."""
        for _ in range(MAX_ROUNDS):
            self.leak.add(*await self._shuffled(Arm.OTHER_SALT, Arm.COLD))
            if self._confirmed():
                return SaltResult.LEAK
            if not self.samples.suspicious and self.leak.evidence < FAINT:
                return None
        return SaltResult.SUSPECT

    def _confirmed(self) -> bool:
        samples = self.samples
        hits = samples.counted(samples.other)
        # A shallow hit could be the template, on a worker that no cold prompt has met.
        matched, deep = min(len(hits), len(samples.cold)), sum(map(samples.deep, hits))
        return counts_show_sharing(matched, deep) or self.leak.p_value <= _TIMED_LEAK_ALPHA

    async def _by_times(self) -> SaltResult:
        samples, bounds = self.samples, self.bounds
        control, apart, half = SequentialTest(), SequentialTest(), HalfEffectTest()
        for rounds in range(1, MAX_ROUNDS + 1):
            same, other, cold = await self._shuffled(*Arm)
            self.leak.add(other, cold)
            control.add(same, cold)
            apart.add(same, other)
            # The two savings must not share a miss, so one takes the last round's.
            earlier = samples.cold[-2] if rounds > 1 else samples.first
            half.add(same, earlier.seconds, other, cold)
            if self._confirmed():
                return SaltResult.LEAK
            if samples.suspicious or self.leak.evidence >= FAINT:
                continue
            if rounds >= _FUTILE_ROUNDS and control.evidence < 1:
                return SaltResult.NO_HIT
            if rounds < self._others_needed(min(samples.workers, _MOST_TIMED_WORKERS)):
                continue
            if not bounds.proves and len(samples.quick(samples.same)) >= rounds:
                return SaltResult.SOUND
            if max(apart.p_value, half.p_value) <= bounds.alpha:
                return SaltResult.SOUND
        doubtful = samples.suspicious or self.leak.evidence >= FAINT
        return SaltResult.SUSPECT if doubtful else SaltResult.UNSTEADY
