"""The demo's three stages. Each is a real run, judged by what it reports."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from kvfence.audit.accounts import load_accounts
from kvfence.audit.judge import judge
from kvfence.audit.options import AuditOptions
from kvfence.audit.run import run_audit
from kvfence.check import run as check
from kvfence.demo.gateway import gateway_before
from kvfence.findings import ExitStatus, Finding, Report, Verdict, worst_first
from kvfence.report.saved import Run
from kvfence.sim import Fault, SimConfig, running
from kvfence.wire.account import Account
from kvfence.wire.endpoint import Endpoint
from kvfence.wire.messages import Route

LEAKING = SimConfig(faults=frozenset({Fault.STALE_PAGES}), prefill_pool=700)
PROBES = ("cross-canary", "length-boundary")
ROUTES = (Route.COMPLETIONS,)


@dataclass(frozen=True)
class DemoStage:
    title: str
    claim: str
    verdict: Verdict  # what each of the findings in `ids` must be for the claim to hold
    ids: tuple[str, ...]
    setting: str
    run: Run

    @property
    def findings(self) -> list[Finding]:
        """The worst finding of each id: a rule that fails on one node may pass on another."""
        worst: dict[str, Finding] = {}
        for finding in worst_first(self.run.report.findings):
            if finding.id in self.ids:
                worst.setdefault(finding.id, finding)
        return list(worst.values())

    @property
    def as_expected(self) -> bool:
        status = ExitStatus.CLEAN if self.verdict is Verdict.PASS else ExitStatus.FAILED
        found = {(finding.id, finding.verdict) for finding in self.findings}
        expected = {(name, self.verdict) for name in self.ids}
        return found == expected and self.run.report.exit_status is status


# Each takes a setting and a run.
LEAK = partial(
    DemoStage,
    "The audit finds a leak",
    "one account's text reaches the other",
    Verdict.FAIL,
    PROBES,
)
CAUSE = partial(
    DemoStage,
    "check names the cause",
    "the pool is below the context",
    Verdict.FAIL,
    ("pool-below-context",),
)
CURE = partial(
    DemoStage,
    "With the gateway and the guard on, the audit is clean",
    "both probes pass behind the gateway",
    Verdict.PASS,
    PROBES,
)


async def play(show: Callable[[DemoStage], None]) -> None:
    """Run the stages in order, and give each to `show` as it ends."""
    async with running(LEAKING) as simulator:
        show(await _leak(simulator.url))
        show(await _cause(simulator.url))
    async with running(replace(LEAKING, guard=True)) as simulator:
        show(await _cure(simulator.url))


async def _leak(url: str) -> DemoStage:
    report = await audit(url, load_accounts(salted=True))
    return LEAK(
        f"The simulator takes prompts of up to {LEAKING.context_length:,} tokens, but its prefill "
        f"has room for {LEAKING.prefill_capacity:,}. The audit is not told that, and "
        "sends prompts through two accounts.",
        Run("Before: audit of the leaking simulator", report),
    )


async def _cause(url: str) -> DemoStage:
    # In a thread, as it starts an event loop of its own while this one serves the simulator.
    report = await asyncio.to_thread(check.run_check, check.CheckOptions([url], salted=True))
    return CAUSE(
        "check reads the simulator's /server_info and sends no prompt. That reply has SGLang's "
        "shape, so the advice is worded for SGLang, whose pool is 7 tokens more than it admits. "
        "Rules that need an engine's flags or version are inconclusive, as a simulator has none.",
        Run("Before: check of the leaking simulator", report),
    )


async def _cure(url: str) -> DemoStage:
    async with gateway_before(url, ROUTES) as (front, accounts):
        report = await audit(front, accounts)
    return CURE(
        "The simulator restarts with the same faulty prefill and the same pool, and with --guard: "
        "that is the guard's protocol in the simulator, not the engine plugin. The real gateway "
        "stands in front, learns the limit and proves that its salts arrive. The same two "
        "probes go through it with two tenants' keys.",
        Run("After: audit of the simulator, with gateway and guard", report),
    )


async def audit(url: str, accounts: tuple[Account, ...]) -> Report:
    return await audited(audit_options(url, accounts))


def audit_options(url: str, accounts: tuple[Account, ...]) -> AuditOptions:
    return AuditOptions(
        Endpoint.parse(url),
        accounts,
        probes=PROBES,
        routes=ROUTES,
        salted=not any(account.key for account in accounts),
        disruptive=True,
        workers=1,
        mixup_rate=0.2,  # the demo's fault is no rare one, and it has to be quick
    )


async def audited(options: AuditOptions) -> Report:
    history = await run_audit(options)
    # An audit absorbs Ctrl-C to save its results, but what follows it must not go on.
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError
    return judge(history)
