"""The watch's loop: one audit after another, each within what the budget and safety allow."""

import asyncio
import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count

from kvfence.audit.accounts import with_fresh_salts
from kvfence.audit.history import History
from kvfence.audit.judge import judge
from kvfence.audit.options import AuditOptions
from kvfence.audit.run import run_audit
from kvfence.errors import InputError, OutageError
from kvfence.findings import Cost, ExitStatus, Report, Verdict
from kvfence.text import printable
from kvfence.watch import safety
from kvfence.watch.archive import Archive
from kvfence.watch.budget import DailyBudget
from kvfence.watch.clock import Clock
from kvfence.watch.schedule import Schedule, Selection
from kvfence.watch.settings import WatchSettings
from kvfence.watch.state import RunOutcome, WatchState, key_of
from kvfence.wire.messages import Route

JITTER = 0.05  # of the interval, either way
REST = 0.1  # of the interval: the least pause after a run, however long it took
_Result = tuple[RunOutcome, Cost, list[str]]  # with notes for the log


class Watcher:
    def __init__(
        self,
        options: AuditOptions,
        settings: WatchSettings,
        log: Callable[[str], None],
        clock: Clock | None = None,
    ) -> None:
        if options.budget and options.budget > settings.daily_budget:
            raise InputError(
                f"--budget is over the daily budget of {settings.daily_budget:,} tokens,"
                " so no run could start: raise --daily-budget"
            )
        probes = safety.safe_probes(options)
        self._options = replace(options, disruptive=False, keep_replies=False, history=None)
        self._settings = settings
        self._log = log
        self._clock = clock or Clock()
        self._schedule = Schedule(Selection(probes, options.routes))
        self._archive = settings.history_dir and Archive(
            settings.history_dir, settings.keep, str(options.endpoint)
        )
        self._held_until = -math.inf
        self._last_cost = 1
        self._history: History | None = None  # of the run in progress
        self.finite = settings.runs is not None
        self.state = WatchState(probes, options.routes or tuple(Route))
        self.budget = DailyBudget(settings.daily_budget, self._clock)

    @property
    def hold_left(self) -> float:
        """Seconds until the next audit may be sent."""
        return max(0.0, self._held_until - self._clock.elapsed())

    async def run(self) -> ExitStatus:
        """Go on until cancelled, or return the status of the last of `WatchSettings.runs`."""
        every = self._settings.every
        for number in count(1):
            started = self._clock.elapsed()
            outcome, cost, notes = await self._run_once(first=number == 1)
            self._log(self._line(number, outcome, cost, notes))
            # An audit that is cancelled returns what it has, in place of raising.
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError
            if number == self._settings.runs:
                break
            due = started + every * random.uniform(1 - JITTER, 1 + JITTER)
            await self._clock.sleep(max(due - self._clock.elapsed(), every * REST))
        if outcome is RunOutcome.ERROR or not self.state.report:
            return ExitStatus.BAD_INPUT
        return self.state.report.exit_status

    async def _run_once(self, first: bool) -> _Result:
        if self.hold_left:
            return self._without_result(RunOutcome.HELD, "a repeat could hurt other tenants")
        left, needed = self.budget.left, self._options.budget or self._last_cost
        if left < needed:
            why = f"it needs {needed:,} tokens, and {left:,} are left of the daily budget"
            return self._without_result(RunOutcome.DEFERRED, why)
        selection = self._schedule.take()
        try:
            history = await run_audit(self._next_options(selection, left), self._observe)
            report = judge(history)
        except Exception as error:
            known = isinstance(error, InputError)
            if first and not isinstance(error, OutageError):
                raise
            # Any other error's message may hold a key.
            why = str(error) if known else f"internal error, {type(error).__name__}"
            return self._broken(why)
        finally:
            self._history = None
        return self._judged(history, report)

    def _next_options(self, selection: Selection, left: int) -> AuditOptions:
        options = self._options
        accounts = with_fresh_salts(options.accounts) if options.salted else options.accounts
        budget = options.budget or left
        return replace(
            options,
            accounts=accounts,
            probes=selection.probes,
            routes=selection.routes,
            budget=budget,
        )

    def _observe(self, history: History) -> None:
        self._history = history  # a run that raises returns none, but has spent tokens

    def _judged(self, history: History, report: Report) -> _Result:
        now = self._clock.now()
        tokens = self._settle(history, report)
        self._last_cost = min(max(tokens, 1), self.budget.limit)
        settled = [key_of(f) for f in report.findings if f.verdict is not Verdict.INCONCLUSIVE]
        self._schedule.carry_over(history, settled)
        self.state.withdraw(
            "this run took up what an earlier one left unfinished", keep_failures=True
        )
        self.state.record(history, report, now)
        notes = [f"stopped: {history.stopped}"] if history.stopped else []
        if self._archive:
            try:
                self._archive.add(history, RunOutcome.of(report), now)
            except InputError as error:  # a full disk must not hide the verdicts
                notes.append(str(error))
        return self.state.publish(report, now), report.cost, notes

    def _broken(self, why: str) -> _Result:
        cost = Cost()
        if self._history:
            cost = self._history.cost
            self._settle(self._history, Report(()))
        return self._without_result(RunOutcome.ERROR, why, cost)

    def _without_result(self, outcome: RunOutcome, why: str, cost: Cost | None = None) -> _Result:
        self.state.withdraw(why, keep_failures=outcome is not RunOutcome.ERROR)
        report = Report((), cost or Cost(), {"url": str(self._options.endpoint), "stopped": why})
        return self.state.publish(report, self._clock.now(), outcome), report.cost, [why]

    def _settle(self, history: History, report: Report) -> int:
        """Account for what a run spent and for any harm that it did. Returns its tokens."""
        tokens = history.cost.prompt_tokens + history.cost.completion_tokens
        self.budget.spend(tokens)
        self.state.add_cost(history.cost)
        if safety.did_harm(history, report):
            self._held_until = self._clock.elapsed() + self._settings.hold
        return tokens

    def _line(self, number: int, outcome: RunOutcome, cost: Cost, notes: list[str]) -> str:
        findings = self.state.findings
        verdicts = Counter(finding.verdict for finding in findings.values())
        parts = [
            ", ".join(f"{verdicts[verdict]} {verdict}" for verdict in Verdict if verdicts[verdict]),
            f"{cost.requests} requests, {cost.prompt_tokens + cost.completion_tokens:,} tokens,"
            f" {self.budget.left:,} left",
            *(f"{p} fails on {r}" for (p, r), f in findings.items() if f.verdict is Verdict.FAIL),
            *(f"{route} no longer answers" for route, lost in self.state.lost.items() if lost),
            *notes,
        ]
        if self.hold_left:
            parts.append(f"on hold for {math.ceil(self.hold_left / 60):,} min")
        when = datetime.fromtimestamp(self._clock.now(), UTC)
        return printable(f"{when:%Y-%m-%dT%H:%M:%SZ} run {number} {outcome}: {'; '.join(parts)}")
