"""The leak, its cause and its cure on real SGLang: `make demo-sglang`."""

import asyncio
import sys
from pathlib import Path

from kvfence.audit.accounts import load_accounts
from kvfence.check.run import Options, run_check
from kvfence.cli.output import require_writable, show
from kvfence.demo import page, terminal
from kvfence.demo.gateway import gateway_before
from kvfence.demo.story import CAUSE, PROBES, ROUTES, Act, audit
from kvfence.errors import InputError
from kvfence.findings import ExitStatus, Report, Verdict
from kvfence.report.saved import Run
from lab import LabError, plugins, sglang
from lab.deployment import Deployment

VERSION = "0.5.19"
OUTPUT = Path("kvfence-demo.html")
READY_SECONDS = 600.0


def leak(pair: Deployment) -> Act:
    return Act(
        "The audit finds a leak",
        f"SGLang {VERSION} runs as a prefill and decode pair behind its router. It takes prompts "
        "of up to 2,048 tokens, but its prefill pool holds 512.",
        Run("Before: audit of SGLang", asyncio.run(audit(pair.url, load_accounts(salted=True)))),
        "one account's text reaches the other",
        Verdict.FAIL,
        PROBES,
    )


def cause(pair: Deployment) -> Act:
    return Act(
        "check names the cause",
        "check reads each node's /server_info and metrics, and sends no prompt.",
        Run("Before: check of SGLang", run_check(Options(list(pair.nodes.values()), salted=True))),
        "the pool is below the context",
        Verdict.FAIL,
        (CAUSE,),
    )


def cure(pair: Deployment) -> Act:
    return Act(
        "With the gateway and the guard on, the audit is clean",
        "The same release restarts with the same pools, and with KVFENCE_GUARD=enforce. The "
        "gateway learns the limit from the nodes and proves that its salts arrive.",
        Run("After: audit of SGLang, with gateway and guard", asyncio.run(_behind_gateway(pair))),
        "both probes pass behind the gateway",
        Verdict.PASS,
        PROBES,
    )


async def _behind_gateway(pair: Deployment) -> Report:
    nodes = list(pair.nodes.values())
    async with gateway_before(pair.url, ROUTES, nodes, READY_SECONDS) as (front, accounts):
        return await audit(front, accounts)


def main() -> int:
    require_writable(OUTPUT)
    page.require_ours(OUTPUT)
    acts = []
    for guard, scenes in ((None, (leak, cause)), ("enforce", (cure,))):
        print(f"Starting SGLang {VERSION}. This part takes a few minutes.", file=sys.stderr)
        with sglang.pair(VERSION, env=plugins.environment(guard)) as pair:
            for scene in scenes:
                acts.append(scene(pair))
                show(terminal.render(acts[-1]))
    page.write(OUTPUT, [act.run for act in acts])
    show(terminal.ending(acts, OUTPUT))
    return ExitStatus.CLEAN if all(act.as_told for act in acts) else ExitStatus.FAILED


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (InputError, LabError) as error:
        print(error, file=sys.stderr)
        sys.exit(ExitStatus.BAD_INPUT)
