"""Weighs cross-account trials against same-account ones, until either answer is clear. Pure."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from statistics import median

from kvfence.audit.evidence import ClockTiming, TrialEvidence
from kvfence.audit.history import History
from kvfence.audit.sharing.trial import Trial, clock_tests, median_saving, whole_trials
from kvfence.stats import HalfEffectTest, SequentialTest
from kvfence.stats.hits import (
    BIAS_SECONDS,
    BIAS_SHARE,
    FAINT,
    NOISE_SHARE,
    TIMING_RULES,
    counts_show_sharing,
    is_hit,
)
from kvfence.stats.saving_bound import SavingBoundTest, saving_ruled_out
from kvfence.wire.messages import Route

CLOCKS = 2  # the client's and the server's
FUTILE_ROUNDS = 40  # after these, a comparison goes on only if it is getting somewhere
CALIBRATION = ("prefix-sharing", "calibration")
BASELINE_CONTROL = ("prefix-sharing", "0-1 control")
_LEAST_CONTROLS = 3  # so that one stall cannot set the median saving
_BLIND = 0.5  # by the first rules, the e-value under which a clock shows no hits at all
STRONG = 20.0  # the likelihood ratio at which a timing looks real


@dataclass(frozen=True)
class ErrorBounds:
    """The chance that a pass is wrong about sharing of half the same-account effect."""

    false_pass: float
    # Counts pass alone only after timing has shown no same-account hit in this many rounds.
    blind_rounds: int


STRICT = ErrorBounds(0.01, 30)
# Whether a field or a shape of request loses its scope is all or nothing.
QUICK = ErrorBounds(0.1, 8)


@dataclass(frozen=True)
class TrialCase:
    """Where a history keeps one comparison, and how it is judged."""

    probe: str
    name: str
    control: tuple[str, str]  # the probe and case that hold its same-account trials
    bounds: ErrorBounds
    siblings: int  # the probe's cases, which share its alpha


@dataclass
class ClockTests:
    """The timing tests on one clock's times."""

    cross: SequentialTest
    own: SequentialTest
    half: HalfEffectTest = field(default_factory=HalfEffectTest)
    # Whether the cross-account saving is the smaller, which noise hides less than it does a half.
    smaller: SequentialTest = field(default_factory=partial(SequentialTest, fitted=False))
    # On the pairs of both kinds. Hits that noise hides in each kind alone show here first.
    pooled: SequentialTest = field(default_factory=partial(SequentialTest, fitted=False))
    # On the same pairs, since the prompts last grew: whether any saving is small beside the noise.
    small: SavingBoundTest = field(default_factory=SavingBoundTest)


class TrialCounts:
    """One comparison's results. A round pairs a cross-account trial with a same-account one."""

    def __init__(self, history: History, route: Route, case: TrialCase) -> None:
        self.case = case
        self.cross: list[Trial] = []
        self.own: list[Trial] = []
        # A history that was stopped by the bets on ranks alone must be judged by them.
        test = partial(SequentialTest, distances=bool(history.header.least_saving))
        fitted = history.header.timing_rules >= TIMING_RULES
        self.clocks = defaultdict[str, ClockTests](
            lambda: ClockTests(test(fitted=fitted), test(fitted=False))
        )
        self.alpha = history.header.alpha / (len(history.header.routes) * CLOCKS * case.siblings)
        self.history = history
        self.route = route
        self._words = 0
        self.update()

    def update(self) -> None:
        """Take in the trials that the history has gained."""
        cross = whole_trials(self.history.trials(self.route, self.case.probe, self.case.name))
        controls = whole_trials(self.history.trials(self.route, *self.case.control))
        for trial in cross[len(self.cross) :]:
            for name, (hit, miss) in trial.times.items():
                self.clocks[name].cross.add(hit + self._bias(trial, name, controls), miss)
        self.cross = cross
        own, least = controls[: len(cross)], self.history.header.least_saving
        for control, trial in list(zip(own, cross, strict=False))[len(self.own) :]:
            if trial.candidate.aim > self._words:
                self._words = trial.candidate.aim
                for clock in self.clocks.values():
                    clock.small = SavingBoundTest()
            for name in control.times.keys() & trial.times.keys():
                clock, (hit, miss) = self.clocks[name], control.times[name]
                clock.own.add(hit + least, miss)
                clock.half.add(hit, miss, *trial.times[name])
                if least:
                    for candidate, fresh in (control.times[name], trial.times[name]):
                        clock.pooled.add(candidate + least, fresh)
                        small = NOISE_SHARE * clock.small.noise
                        clock.small.add(candidate, fresh, least + small)
                # A control on longer prompts would save more even if the cache were shared.
                if least and control.candidate.aim <= trial.candidate.aim:
                    clock.smaller.add(trial.saving(name) + least, control.saving(name))
        self.own = own

    def _bias(self, trial: Trial, clock: str, controls: list[Trial]) -> float:
        """The handicap of a cross-account candidate: a saving too small to be a cache hit."""
        if not (least := self.history.header.least_saving):
            return 0.0
        savings = [
            t.saving(clock)
            for t in whole_trials(self.history.trials(self.route, *CALIBRATION)) + controls
            if t.candidate.id < trial.candidate.id and t.candidate.aim <= trial.candidate.aim
            if clock in t.times
        ]
        return (
            max(least, BIAS_SHARE * median(savings)) if len(savings) >= _LEAST_CONTROLS else least
        )

    @property
    def hits(self) -> list[Trial]:
        """Cross-account trials whose count shows more than any prompt hits."""
        frame = max((trial.frame for trial in self.cross + self.own), default=0)
        return [t for t in self.cross if t.counted or self._shallow(t, frame)]

    @property
    def shared_by(self) -> str | None:
        """`counts`, or the clock that shows sharing, or None."""
        hits = self.hits
        if counts_show_sharing(len(hits), sum(t.counted for t in hits)):
            return "counts"
        return next((n for n, c in self.clocks.items() if c.cross.p_value <= self.alpha), None)

    @property
    def suspicious(self) -> bool:
        return bool(self.hits) or any(c.cross.evidence >= STRONG for c in self.clocks.values())

    @property
    def own_hits(self) -> int:
        return sum(trial.counted for trial in self.own)

    @property
    def sensitive_clocks(self) -> list[str]:
        """Those that show an account hitting its own cache."""
        false_pass = self.case.bounds.false_pass
        return [
            name
            for name, clock in self.clocks.items()
            if clock.own.evidence >= STRONG
            or (clock.own.evidence >= FAINT and clock.half.p_value <= false_pass)
        ]

    @property
    def isolated(self) -> bool:
        bounds = self.case.bounds
        if self.shared_by or self.hits or len(self.own) < len(self.cross):
            return False
        if self.trending:
            return False
        counts_agree = self._evidence_of_counts() >= 1 / bounds.false_pass
        if sensitive := self.sensitive_clocks:
            false_pass = bounds.false_pass if counts_agree else bounds.false_pass / 10
            return all(
                clock.half.p_value <= false_pass
                or (counts_agree and self._lacks_full_saving(clock))
                for clock in map(self.clocks.__getitem__, sensitive)
            )
        return counts_agree and len(self.own) >= bounds.blind_rounds and self._blind

    @property
    def own_saving_seen(self) -> bool:
        """Whether an account's own hits have saved time on prompts no longer than this case's.

        A short comparison can miss what the route's earlier trials showed.
        """
        history, last = self.history, self.cross[-1].candidate
        controls = dict.fromkeys([CALIBRATION, BASELINE_CONTROL, self.case.control])
        earlier = [
            trial
            for control in controls
            for trial in whole_trials(history.trials(self.route, *control))
            if trial.candidate.id < last.id and trial.candidate.aim <= last.aim
        ]
        tests = clock_tests(earlier, history.header.least_saving)
        return any(test.evidence >= STRONG for test in tests)

    @property
    def smallest_saving(self) -> float | None:
        """The smallest cross-account saving that timing ruled out, on its best clock."""
        false_pass = self.case.bounds.false_pass
        savings = []
        for name in self.sensitive_clocks:
            share = 0.5 if self.clocks[name].half.p_value <= false_pass else 1
            savings.append(max(BIAS_SECONDS, share * median_saving(self.own, name)))
        if savings:
            return min(savings)
        # A server's clock that has shown no hit may not time the prefill at all.
        pairs = [trial.times["client"] for trial in self.cross]
        return saving_ruled_out(pairs, false_pass, BIAS_SECONDS)

    @property
    def trending(self) -> bool:
        """Whether timing leans towards sharing, enough to bar a pass."""
        return any(clock.cross.evidence >= FAINT for clock in self.clocks.values())

    @property
    def nearing_pass(self) -> bool:
        """Whether the bets on isolation have gained anything. If not, the noise is too great."""
        if sensitive := self.sensitive_clocks:
            return all(
                clock.half.evidence > 1
                or (self.case.bounds is QUICK and clock.smaller.evidence > 1)
                for clock in map(self.clocks.__getitem__, sensitive)
            )
        return bool(self.own_hits)

    @property
    def evidence(self) -> TrialEvidence:
        last = self.cross[-1] if self.cross else None
        return {
            "shared": True if self.shared_by else False if self.isolated else None,
            "method": self.shared_by,
            "trials": len(self.cross),
            "counted_hits": len(self.hits),
            "control_trials": len(self.own),
            "control_counted_hits": self.own_hits,
            "prompt_tokens": last.candidate.sent_tokens if last else None,
            "warming_requests": len(last.warms) if last else None,
            "timing": {name: self._timing(name) for name in self.clocks},
        }

    def _timing(self, name: str) -> ClockTiming:
        clock = self.clocks[name]
        return {
            "p_value": clock.cross.p_value,
            "alpha": self.alpha,
            "effect_seconds": round(median_saving(self.cross, name), 6),
            "effect_size": round(clock.cross.effect_size, 3),
            "control_effect_seconds": round(median_saving(self.own, name), 6) if self.own else None,
            "half_effect_p_value": clock.half.p_value,
            "pairs": [t.times[name] for t in self.cross if name in t.times],
            "control_pairs": [t.times[name] for t in self.own if name in t.times],
        }

    @property
    def _blind(self) -> bool:
        """Whether timing shows no hit of either kind, so that counts may pass alone."""
        clocks, bounds = self.clocks.values(), self.case.bounds
        if any(clock.own.evidence >= FAINT for clock in clocks):
            return False
        pooled = [clock for clock in clocks if clock.pooled.pairs and bounds is STRICT]
        if self.history.header.timing_rules < TIMING_RULES:
            return all(clock.pooled.evidence < _BLIND for clock in pooled)
        small = all(c.pooled.evidence < 1 and c.small.p_value <= bounds.false_pass for c in pooled)
        return small and not self.own_saving_seen

    def _lacks_full_saving(self, clock: ClockTests) -> bool:
        """Whether a scope that is lost altogether is ruled out, at a tenth of the usual chance."""
        return (
            self.case.bounds is QUICK
            and clock.smaller.p_value <= QUICK.false_pass / 10
            and clock.cross.evidence < 1
            and clock.cross.effect_seconds < clock.own.effect_seconds / 4
        )

    @staticmethod
    def _shallow(trial: Trial, frame: int) -> bool:
        return is_hit(trial.cached, max(frame, trial.fresh.cached_tokens or 0))

    def _evidence_of_counts(self) -> float:
        """An e-value against cross-account hits at half the control's rate, if none was seen.

        It mixes two bets, each fair or worse whatever that rate is: one gains half with each
        same-account hit, and one doubles with each but is lost with the first same-account miss.
        """
        all_in = 2.0 ** len(self.own) if self.own_hits == len(self.own) else 0.0
        return 0.25 * 1.5**self.own_hits + 0.75 * all_in
