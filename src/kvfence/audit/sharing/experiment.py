"""Chooses how long and how warm a prompt must be to show a hit, and runs comparisons with it."""

from dataclasses import replace
from statistics import median

from kvfence.audit.latency import latency
from kvfence.audit.records import Exchange, Step
from kvfence.audit.route_profile import RouteProfile
from kvfence.audit.runner import Runner
from kvfence.audit.sharing.pair_limits import PairReserve
from kvfence.audit.sharing.trial import (
    Trial,
    clock_tests,
    look_evicted,
    looks_hit,
    plainly_quicker,
    whole_trials,
)
from kvfence.audit.sharing.trial_counts import CALIBRATION, STRICT, STRONG, TrialCase, TrialCounts
from kvfence.audit.sharing.trial_sender import PLAIN, TrialSender, TrialSize, Variation
from kvfence.wire.account import Account
from kvfence.wire.messages import Ending

# Words in a prompt: past an engine's block, OpenAI's smallest cached prefix, and every provider's.
SIZES = (176, 1280, 4608)
WARMING = (1, 5, 25)  # times that a prompt is sent first, to reach more workers behind a balancer
# Left free in the context for a template, a tool's definition and the reply.
_ROOM_TOKENS = 192
_PLAIN_TRIALS = 3
_FAILURES = 3
_LEAST_NOISY_TRIALS, _MOST_NOISY_TRIALS = 10, 49


def sizes(longest: int | None, smallest_prefix: int) -> list[int]:
    """The numbers of words to try, ascending."""
    most = max(longest - _ROOM_TOKENS, longest // 2) if longest else 2**30
    chosen: list[int] = []
    for size in SIZES:
        size = min(max(size, round(1.25 * smallest_prefix)), most)
        if not chosen or size >= 1.5 * chosen[-1] or chosen[-1] < 4096 < size:
            chosen.append(size)
    return chosen


def warming_for(workers: int) -> int:
    """The warming that calibration settles on behind so many workers that take turns."""
    return next((n for n in WARMING[:-1] if n >= workers), min(workers, WARMING[-1]))


class CacheExperiment:
    def __init__(self, runner: Runner, profile: RouteProfile, longest: int | None) -> None:
        self.sender = TrialSender(runner, profile)
        self.calibrated = False
        self.runner = runner
        self.profile = profile
        self._sizes = sizes(longest, profile.smallest_prefix)
        self.setting = TrialSize(self._sizes[0], WARMING[0])
        self._since_change: list[Trial] = []
        self._prefix_hits: list[bool] = []
        self._cheapest: int | None = None
        self._reserve = PairReserve(runner.options.timing_pairs)

    async def calibrate(self) -> None:
        """Find the cheapest setting at which an account is seen to hit its own cache."""
        for warming in WARMING:
            for words in self._sizes[-1:] if warming == WARMING[-1] else list(self._sizes):
                self.setting = TrialSize(words, warming)
                if words in self._sizes and await self._hits_plainly():
                    if warming == WARMING[-1]:
                        await self._warm_less()
                    self.calibrated = True
                    return
            if warming == WARMING[0] and look_evicted(self._largest_calibration()):
                self.setting = TrialSize(self._sizes[-1], warming, rewarms=True)
                if await self._hits_plainly():
                    self.calibrated = True
                    return
        for warming in WARMING[:2] if self._sizes and self._too_noisy_to_tell() else ():
            self.setting = TrialSize(self._sizes[-1], warming)
            if await self._hits_on_average():
                self.calibrated = True
                return

    async def compare(
        self, case: TrialCase, one: Account, other: Account, variation: Variation = PLAIN
    ) -> TrialCounts:
        """Send rounds until the accounts are seen to share, or not to, or it is no use going on.

        The control is varied too, unless the case borrows another probe's.
        """
        counts = TrialCounts(self.runner.history, self.profile.route, case)
        control = variation if case.control[0] == case.probe else PLAIN
        failures, before, self._since_change = 0, self.setting, []
        while not (counts.shared_by or counts.isolated) and failures < _FAILURES:
            # A failure needs no control, so none is sent while one seems to be coming.
            own = len(counts.own) < len(counts.cross) and not counts.suspicious
            if not (own or self._reserve.take(counts)):
                break
            number = len(counts.own if own else counts.cross)
            # Both directions, since one account's scope can lie inside the other's.
            owner, reader = (one, other) if number % 4 < 2 else (other, one)
            exchange = await self.sender.trial(
                self.runner.label(*case.control if own else (case.probe, case.name)),
                owner,
                owner if own else reader,
                self.setting,
                Step.PREFIX if number % 2 and self._tries_prefixes() else Step.REPLAY,
                control if own else variation,
            )
            counts.update()
            if exchange.ok:
                if own and len(counts.own) == len(counts.cross):
                    self._adapt(counts.own[-1])
            elif exchange.turned_down and not self._shrink():
                break
            else:
                failures += 1
        if variation != PLAIN and not (counts.own_hits or counts.sensitive_clocks):
            # More did not help this kind of request, so the next kind should not pay for it.
            self.setting = replace(before, words=min(before.words, self.setting.words))
        if case.bounds is STRICT and counts.isolated and not counts.sensitive_clocks:
            # Timing is blind even at this length, so the shortest that counts show will do.
            self._cheapest = min(t.candidate.aim for t in counts.own if t.counted)
        return counts

    def economise(self) -> None:
        """Stop paying for long prompts, if a strict comparison found them of no use to timing."""
        if self._cheapest:
            counted = [t.candidate.aim for t in self._calibration() if t.counted]
            self._sizes = [min([self._cheapest, *counted])]
            self.setting = replace(self.setting, words=self._sizes[0])

    async def compare_long(self, case: TrialCase, one: Account, other: Account) -> None:
        """A tier that stores only long prompts can have a scope of its own.

        One trial each way at the largest size, and a whole comparison only if either looks hit.
        """
        before, words = self.setting, max(self._sizes, default=0)
        sends = [(one, other, Step.PREFIX), (other, one, Step.REPLAY)]
        while sends and words > before.words:
            owner, reader, step = sends[0]
            exchange = await self.sender.trial(
                self.runner.label(case.probe, case.name),
                owner,
                reader,
                replace(before, words=words),
                step if self._tries_prefixes() else Step.REPLAY,
            )
            if exchange.ok:
                del sends[0]
            elif exchange.ending is Ending.REFUSED:
                words //= 2
            else:
                return
        if any(map(looks_hit, TrialCounts(self.runner.history, self.profile.route, case).cross)):
            self.setting = replace(before, words=max(words, before.words))
            if not (await self.compare(case, one, other)).shared_by:
                self.setting = before

    async def _warm_less(self) -> None:
        """Step down from the costliest setting, if `--workers` warm-ups at some size will do."""
        found, warming = self.setting, warming_for(self.runner.options.workers)
        for words in list(self._sizes) if warming not in WARMING[:-1] else ():
            self.setting = TrialSize(words, warming)
            if words in self._sizes and await self._hits_plainly():
                return
        self.setting = found

    async def _own_trial(self) -> Trial | None:
        account = self.runner.options.accounts[0]
        label = self.runner.label(*CALIBRATION)
        exchange = await self.sender.trial(label, account, account, self.setting, Step.REPLAY)
        if exchange.ok:
            return self._calibration()[-1]
        if await self._objects_to_affinity(exchange, account):
            return await self._own_trial()
        self._sizes = [words for words in self._sizes if words < self.setting.words]
        # A limit between two sizes, as an embedding model's is, should not cost the larger one.
        half = self.setting.words // 2
        if exchange.ending is Ending.REFUSED and half >= 1.5 * max(self._sizes, default=32):
            self._sizes.append(half)
            self.setting = replace(self.setting, words=half)
            return await self._own_trial()
        return None

    async def _objects_to_affinity(self, exchange: Exchange, account: Account) -> bool:
        if exchange.ending is not Ending.REFUSED or not self.profile.takes_affinity:
            return False
        label = self.runner.label(*CALIBRATION)
        self.profile.takes_affinity = (await self.sender.short(label, account, Step.CALM)).ok
        return not self.profile.takes_affinity

    async def _hits_plainly(self) -> bool:
        trials: list[Trial] = []
        while len(trials) < _PLAIN_TRIALS and (trial := await self._own_trial()):
            trials.append(trial)
            if trial.counted:
                if not (plainly_quicker([trial]) or await self._plain_twice()):
                    self.setting = replace(self.setting, words=self._next_size())
                return True
            if not plainly_quicker(trials):
                return False
        return len(trials) == _PLAIN_TRIALS

    async def _plain_twice(self) -> bool:
        """A second look, so that one stall does not put every later trial on longer prompts."""
        if self._next_size() == self.setting.words:
            return False
        for _ in range(2):
            if not ((trial := await self._own_trial()) and plainly_quicker([trial])):
                return False
        return True

    async def _hits_on_average(self) -> bool:
        trials: list[Trial] = []
        while len(trials) < _MOST_NOISY_TRIALS and (trial := await self._own_trial()):
            trials.append(trial)
            evidence = max(test.evidence for test in clock_tests(trials))
            if trial.counted or evidence >= STRONG:
                return True
            if len(trials) >= _LEAST_NOISY_TRIALS and evidence <= 1:
                break
        return False

    def _calibration(self) -> list[Trial]:
        return whole_trials(self.runner.history.trials(self.profile.route, *CALIBRATION))

    def _largest_calibration(self) -> list[Trial]:
        return [t for t in self._calibration() if t.candidate.aim in self._sizes[-1:]]

    def _too_noisy_to_tell(self) -> bool:
        """Whether a hit at the largest size could have gone unnoticed so far."""
        trials = self._largest_calibration()
        times = [latency(e) for t in trials for e in (*t.warms, t.candidate, t.fresh)]
        discoveries = self.runner.history.exchanges(self.profile.route, Step.DISCOVER)
        if not times:
            return False
        prefill = median(times) - min(latency(e) for e in discoveries if e.ok)
        return median(times) - min(times) > 0.2 * prefill

    def _tries_prefixes(self) -> bool:
        """Some providers match only a whole prompt, and there a prefix would dilute the test."""
        return len(self._prefix_hits) < 2 or any(self._prefix_hits)

    def _adapt(self, own: Trial) -> None:
        """Warm more if the control often misses; go longer if timing does not show its hits."""
        if own.candidate.step is Step.PREFIX:
            self._prefix_hits.append(looks_hit(own))
            if not any(self._prefix_hits):
                return
        trials = self._since_change = [*self._since_change, own]
        if len(trials) < _PLAIN_TRIALS:
            return
        setting = self.setting
        counted = [t for t in trials if t.counted]
        # A stream may report no cached tokens, so a hit that only timing shows is no miss.
        reports_counts = counted or any(t.counted for t in self._calibration())
        misses = sum(not looks_hit(t) for t in trials) if reports_counts else 0
        if misses >= 2 and 3 * misses > len(trials):
            if look_evicted(trials) and not setting.rewarms:
                setting = replace(setting, rewarms=True)
            else:
                more = next((n for n in WARMING if n > setting.warming), setting.warming)
                setting = TrialSize(setting.words, more)
        elif 2 * sum(plainly_quicker([t]) for t in counted or trials) <= len(counted or trials):
            setting = replace(setting, words=self._next_size())
        if setting != self.setting:
            self.setting, self._since_change = setting, []

    def _next_size(self) -> int:
        return next((n for n in self._sizes if n > self.setting.words), self.setting.words)

    def _shrink(self) -> bool:
        """After a refusal, go back from a size that was never seen to be answered."""
        history, route = self.runner.history, self.profile.route
        proven = max(
            e.aim
            for case in history.cases(route, CALIBRATION[0])
            for trial in history.trials(route, CALIBRATION[0], case)
            for e in trial
            if e.ok
        )
        if proven >= self.setting.words:
            return False
        self._sizes = [words for words in self._sizes if words <= proven]
        self.setting = replace(self.setting, words=proven)
        return True
