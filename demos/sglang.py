"""The leak, its cause and its cure on real SGLang: `make demo-sglang`."""

import asyncio
import sys
from collections.abc import Callable
from pathlib import Path

from kvfence.audit.accounts import load_accounts
from kvfence.check.run import CheckOptions, run_check
from kvfence.cli.demo import present
from kvfence.demo.gateway import gateway_before
from kvfence.demo.stages import CAUSE, CURE, LEAK, ROUTES, DemoStage, audit
from kvfence.errors import InputError
from kvfence.findings import ExitStatus, Report
from kvfence.report.saved import Run
from lab import LabError, plugins, sglang
from lab.deployment import Deployment

VERSION = "0.5.19"
OUTPUT = Path("kvfence-demo.html")
READY_SECONDS = 600.0


def leak(pair: Deployment) -> DemoStage:
    return LEAK(
        f"SGLang {VERSION} runs as a prefill and decode pair behind its router. It takes prompts "
        "of up to 2,048 tokens, but its prefill pool holds 512.",
        Run("Before: audit of SGLang", asyncio.run(audit(pair.url, load_accounts(salted=True)))),
    )


def cause(pair: Deployment) -> DemoStage:
    return CAUSE(
        "check reads each node's /server_info and metrics, and sends no prompt.",
        Run(
            "Before: check of SGLang",
            run_check(CheckOptions(list(pair.nodes.values()), salted=True)),
        ),
    )


def cure(pair: Deployment) -> DemoStage:
    return CURE(
        "The same release restarts with the same pools, and with KVFENCE_GUARD=enforce. The "
        "gateway learns the limit from the nodes and proves that its salts arrive.",
        Run("After: audit of SGLang, with gateway and guard", asyncio.run(_behind_gateway(pair))),
    )


async def _behind_gateway(pair: Deployment) -> Report:
    nodes = list(pair.nodes.values())
    async with gateway_before(pair.url, ROUTES, nodes, READY_SECONDS) as (front, accounts):
        return await audit(front, accounts)


def play(show: Callable[[DemoStage], None]) -> None:
    for guard, stages in ((None, (leak, cause)), ("enforce", (cure,))):
        print(f"Starting SGLang {VERSION}. This part takes a few minutes.", file=sys.stderr)
        with sglang.pair(VERSION, env=plugins.environment(guard)) as pair:
            for stage in stages:
                show(stage(pair))


if __name__ == "__main__":
    try:
        sys.exit(present(play, OUTPUT))
    except (InputError, LabError) as error:
        print(error, file=sys.stderr)
        sys.exit(ExitStatus.BAD_INPUT)
