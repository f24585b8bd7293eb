"""Seeded audits of the simulator: every fault must fail, and no sound simulator may.

    python -m benchmarks.audit_faults [--runs 100] [--only NAME ...] [--whole]

Each run is in one process, on the tests' virtual clock, with a network's jitter. For each fault,
first audits, which are not counted, find a route and a probe that show it, and whether they need
`--disruptive`. The counted runs send that probe alone, or all with `--whole`. A sound simulator
always gets every probe, and each seed takes the next route.

Exits 1 if a fault fails in under 99% of its runs, or if a sound simulator ever fails.
"""

import argparse
import asyncio
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice, product
from typing import Any
from unittest.mock import patch

from kvfence.audit.probes import PROBES
from kvfence.audit.probes.probe import Phase
from kvfence.findings import ExitStatus, Report
from kvfence.sim import Fault
from kvfence.wire.messages import Route
from tests.audit import harness

LEAST_FOUND = 0.99
CONTEXT = 1024
JITTER_SECONDS = 0.005
SOUND: dict[str, dict[str, Any]] = {
    "sound": {},
    "sound-errors": {"error_rate": 0.01},
    "sound-workers": {"behind": 8},
    "sound-reasoner": {"reasoning_tokens": 1500, "context_length": 8192},
}
# What a fault needs before it does anything.
_SETTINGS: dict[Fault, dict[str, Any]] = {
    Fault.SALT_DROPPED: {"keys": {}},  # keys would keep the accounts apart with no salt
    Fault.ORGANISATION_CACHE: {"organisations": {"A": "acme", "B": "acme"}},
}
_ROUTES = (Route.CHAT, Route.RESPONSES, Route.COMPLETIONS, Route.MESSAGES, Route.EMBEDDINGS)


@dataclass(frozen=True)
class Run:
    name: str
    seed: int
    route: Route
    disruptive: bool
    probes: tuple[str, ...]  # none means all


@dataclass(frozen=True)
class Row:
    name: str
    how: str
    statuses: Counter[ExitStatus]
    wrong_seeds: list[int]
    cpu_seconds: float  # of the counted runs

    @property
    def holds(self) -> bool:
        failed = self.statuses[ExitStatus.FAILED]
        return not failed if self.name in SOUND else failed >= LEAST_FOUND * self.statuses.total()


def audit(name: str, seed: int, route: Route, **options: Any) -> Report:
    faults = () if name in SOUND else (Fault(name),)
    own = _SETTINGS.get(faults[0], {}) if faults else SOUND[name]
    settings = {"context_length": CONTEXT, "keys": harness.KEYS, **own}
    count = settings.pop("behind", 1)
    workers = [harness.sim(*faults, seed=seed * count + n, **settings) for n in range(count)]
    network = [harness.jitter(JITTER_SECONDS, seed)]
    options = {"probes": (), **harness.DEFAULT_DEPTH, **options}
    with (
        patch("kvfence.wire.client.perf_counter", lambda: asyncio.get_running_loop().time()),
        patch.object(harness, "MAX_REQUESTS", sys.maxsize),  # the audit's own ceiling ends a run
    ):
        return harness.run(*workers, middlewares=network, route=route, **options).report


def locate(name: str, seed: int) -> tuple[Route, bool, tuple[str, ...]]:
    """A route, whether `--disruptive` is needed, and a probe; all probes if none shows it."""
    # Cheapest first: cross-canary's load costs more than most of the others together.
    probes = sorted(
        PROBES.values(),
        key=lambda probe: (probe.phase is Phase.DISRUPTIVE, probe.id == "cross-canary"),
    )
    for route, probe in product(_ROUTES, probes):
        if route in probe.routes:
            disruptive = probe.phase is Phase.DISRUPTIVE
            report = audit(name, seed, route, disruptive=disruptive, probes=(probe.id,))
            if report.exit_status is ExitStatus.FAILED:
                return route, disruptive, (probe.id,)
    return Route.CHAT, True, ()


def plan(name: str, runs: int, whole: bool) -> tuple[str, list[Run]]:
    """How a simulator is audited, in words, and its counted runs."""
    if name in SOUND:
        return "all probes, routes in turn", [
            Run(name, seed, _ROUTES[seed % len(_ROUTES)], seed % 2 == 1, ()) for seed in range(runs)
        ]
    route, disruptive, probes = locate(name, seed=runs)
    probes = () if whole else probes
    how = f"{', '.join(probes) or 'all probes'} on {route}{', disruptive' * disruptive}"
    return how, [Run(name, seed, route, disruptive, probes) for seed in range(runs)]


def outcome(run: Run) -> tuple[ExitStatus, float]:
    """A run's exit status, and its CPU seconds."""
    started = time.process_time()
    report = audit(run.name, run.seed, run.route, disruptive=run.disruptive, probes=run.probes)
    return report.exit_status, time.process_time() - started


def measure(
    names: Sequence[str], runs: int, whole: bool, spread: Callable[..., Iterator[Any]] = map
) -> Iterator[Row]:
    """Each row as it finishes. `spread` is a pool's `map`, to share every row among its workers."""
    plans = list(spread(partial(plan, runs=runs, whole=whole), names))
    outcomes = spread(outcome, [run for _, counted in plans for run in counted])
    for name, (how, _) in zip(names, plans, strict=True):
        statuses, seconds = zip(*islice(outcomes, runs), strict=True)
        wanted = ExitStatus.CLEAN if name in SOUND else ExitStatus.FAILED
        wrong = [seed for seed, status in enumerate(statuses) if status is not wanted]
        yield Row(name, how, Counter(statuses), wrong, sum(seconds))


def main() -> int:
    names = [*(fault.value for fault in Fault), *SOUND]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=100, help="seeds for each simulator")
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="NAME")
    parser.add_argument("--whole", action="store_true", help="send every probe to each fault")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()
    if min(args.runs, args.jobs) < 1:
        parser.error("--runs and --jobs must be 1 or more")
    print("| Simulator | Audit | Fail | Inconclusive | Pass | CPU s a run | Seeds to look at |")
    print("|---|---|--:|--:|--:|--:|---|", flush=True)
    rows = []
    pool = ProcessPoolExecutor(args.jobs)
    try:
        for row in measure(args.only, args.runs, args.whole, pool.map):
            rows.append(row)
            order = (ExitStatus.FAILED, ExitStatus.INCONCLUSIVE, ExitStatus.CLEAN)
            cells = [row.name, row.how, *(str(row.statuses[status]) for status in order)]
            cells += [f"{row.cpu_seconds / args.runs:.2f}", " ".join(map(str, row.wrong_seeds[:5]))]
            print(f"| {' | '.join(cells)} |", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)  # or an interrupt would wait for every run
    print(f"\nThe counted runs took {sum(row.cpu_seconds for row in rows):,.0f} s of CPU time.")
    if missed := [row.name for row in rows if not row.holds]:
        print(f"FAILED: {', '.join(missed)}", file=sys.stderr)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
