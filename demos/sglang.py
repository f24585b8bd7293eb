"""The leak, its cause and its cure on real SGLang: `make demo-sglang`."""

import asyncio
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from kvfence.audit.accounts import load_accounts
from kvfence.check.run import CheckOptions, run_check
from kvfence.cli.demo import present
from kvfence.demo.gateway import gateway_before
from kvfence.demo.stages import CAUSE, CURE, LEAK, PROBES, DemoStage, audit_options, audited
from kvfence.errors import InputError
from kvfence.findings import ExitStatus, Report
from kvfence.report.saved import Run
from kvfence.wire.account import Account
from kvfence.wire.messages import Route
from lab import LabError, plugins, sglang
from lab.deployment import Deployment

VERSION, MODEL = "0.5.19", "tiny-glm5-copy"
ROUTES = (Route.CHAT,)
OUTPUT = Path("kvfence-demo.html")
READY_SECONDS = 600.0


def leak(pair: Deployment) -> DemoStage:
    accounts = load_accounts(salted=True)
    stage = LEAK(
        f"SGLang {VERSION} serves chat from a prefill and decode pair behind its router. It takes "
        "prompts of up to 2,048 tokens, but its prefill pool holds 1,024. The model has GLM-5's "
        "architecture, with two layers and weights that are set to copy text.",
        Run("Before: audit of SGLang", asyncio.run(_audit(pair.url, accounts, PROBES))),
    )
    if stage.as_expected:
        return stage
    # That audit stops reading stale pages as soon as it can, and they may have been the reader's
    # own. A disruptive `length-boundary` would go on to the lengths that block this prefill.
    probes = ("cross-canary",)
    report = asyncio.run(_audit(pair.url, accounts, probes, disruptive=True))
    return replace(
        stage,
        ids=probes,
        setting=f"{stage.setting} A first audit saw no text of the other account, so this one has "
        "--disruptive, which refills the pages and reads them again.",
        run=replace(stage.run, report=report),
    )


def cause(pair: Deployment) -> DemoStage:
    targets = [*pair.nodes.values(), str(pair.logs / "prefill.log")]
    stage = CAUSE(
        "check reads each node's /server_info and metrics, and prefill's log. It sends no prompt.",
        Run("Before: check of SGLang", run_check(CheckOptions(targets, salted=True))),
    )
    return replace(
        stage,
        claim=f"{stage.claim}, and the log names the exposed requests",
        ids=(*stage.ids, "past-exposure"),
    )


def cure(pair: Deployment) -> DemoStage:
    # A router that loses the salt would make chat share its cache, so that is audited too.
    probes = (*PROBES, "prefix-sharing")
    stage = CURE(
        "The same release restarts with the same pools, and with the guard. The gateway learns "
        "the limit from the nodes. The router loses a chat's salt, so the guard takes it from "
        "the gateway's header, and the gateway proves that it arrives. Chat stays open.",
        Run(
            "After: audit of SGLang, with gateway and guard",
            asyncio.run(_behind_gateway(pair, probes)),
        ),
    )
    return replace(stage, claim="chat passes three probes behind the gateway", ids=probes)


async def _behind_gateway(pair: Deployment, probes: tuple[str, ...]) -> Report:
    nodes = list(pair.nodes.values())
    async with gateway_before(pair.url, ROUTES, nodes, READY_SECONDS) as (front, accounts):
        return await _audit(front, accounts, probes)


async def _audit(
    url: str, accounts: tuple[Account, ...], probes: tuple[str, ...], disruptive: bool = False
) -> Report:
    options = replace(audit_options(url, accounts), probes=probes, routes=ROUTES)
    # A CPU answers two requests a second.
    return await audited(replace(options, disruptive=disruptive, in_flight=4, mixup_rate=0.5))


def play(show: Callable[[DemoStage], None]) -> None:
    start = partial(
        sglang.pair, VERSION, model=MODEL, fork=True, prefill_pool=1024, decode_pool=4096
    )
    guarded = plugins.environment("enforce", require_salt=1, salt_header=1)
    for env, stages in (({}, (leak, cause)), (guarded, (cure,))):
        print(f"Starting SGLang {VERSION}. This part takes a minute or two.", file=sys.stderr)
        with start(env=env) as pair:
            for stage in stages:
                show(stage(pair))


if __name__ == "__main__":
    try:
        sys.exit(present(play, OUTPUT))
    except (InputError, LabError) as error:
        print(error, file=sys.stderr)
        sys.exit(ExitStatus.BAD_INPUT)
