"""A watch's state as Prometheus metrics. Every label value is a name of kvfence's own."""

from collections.abc import Iterable, Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvfence.findings import Verdict
from kvfence.watch.state import RunOutcome, WatchState
from kvfence.watch.watcher import Watcher

_KEY_LABELS = ("probe", "route")
_Samples = Iterable[tuple[Sequence[str], float]]


class WatchCollector(Collector):
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def collect(self) -> Iterator[Metric]:
        state, budget = self._watcher.state, self._watcher.budget
        yield from _verdicts(state)
        yield _family(
            "runs_total",
            "Scheduled runs, by how they ended.",
            ["outcome"],
            [([outcome], state.runs[outcome]) for outcome in RunOutcome],
        )
        spent = state.spent
        yield _family(
            "tokens_total",
            "Tokens spent.",
            ["kind"],
            [(["prompt"], spent.prompt_tokens), (["completion"], spent.completion_tokens)],
        )
        for name, meaning, value in (
            ("requests_total", "Requests sent, retries included.", spent.requests),
            ("last_run_timestamp_seconds", "When the last run ended, or 0.", state.last_run),
            ("daily_budget_tokens", "Tokens allowed over a rolling 24 hours.", budget.limit),
            ("budget_left_tokens", "Tokens left of the daily budget.", budget.left),
            ("hold_left_seconds", "Time until runs resume.", self._watcher.hold_left),
        ):
            yield _family(name, meaning, [], [([], value)])


def _verdicts(state: WatchState) -> Iterator[Metric]:
    findings = state.findings
    yield _family(
        "verdict",
        "1 for the current verdict of a probe on a route, 0 for the others.",
        [*_KEY_LABELS, "verdict"],
        [([*key, v], f.verdict is v) for key, f in findings.items() for v in Verdict],
    )
    # A skipped probe never concludes, and must not set off an alert on staleness.
    last = {
        key: state.conclusions.get(key)
        for key, finding in findings.items()
        if finding.verdict is not Verdict.SKIPPED or key in state.conclusions
    }
    yield _family(
        "last_conclusive_timestamp_seconds",
        "When the probe last passed or failed on the route, or 0.",
        _KEY_LABELS,
        [(key, c.at if c else 0) for key, c in last.items()],
    )
    yield _family(
        "last_conclusive_failed",
        "1 from a failure until the next pass.",
        _KEY_LABELS,
        [(key, bool(c and c.finding.verdict is Verdict.FAIL)) for key, c in last.items()],
    )
    yield _family("failures_total", "Failures found.", _KEY_LABELS, state.failures.items())
    yield _family(
        "route_lost",
        "1 if the route used to answer and no longer does.",
        ["route"],
        [([route], lost) for route, lost in state.lost.items()],
    )


def _family(name: str, meaning: str, labels: Sequence[str], samples: _Samples) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"kvfence_{name}", meaning, labels=labels)
    for values, value in samples:
        family.add_metric([str(v) for v in values], float(value))
    return family
