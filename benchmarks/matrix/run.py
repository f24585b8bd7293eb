"""Starts one engine, without the guard and then with it, and tries every case on it."""

import asyncio
import sys
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.matrix.cases import CASES, Cell, Target, chat_is_served, until_proved
from benchmarks.matrix.setups import Setup
from benchmarks.matrix.table import Column, Defence
from kvfence.demo.gateway import gateway_before
from kvfence.text import printable
from kvfence.wire.account import Account
from kvfence.wire.messages import Route
from lab import plugins
from lab.deployment import Deployment, log_folder
from lab.faults.mailbox import Mailbox

ROUTES = (Route.COMPLETIONS, Route.CHAT)
READY_SECONDS = 900.0
# An engine with no keys takes these two customers for one, as it would any two.
CUSTOMERS = tuple(Account(name, headers={"x-customer": f"customer-{name}"}) for name in "AB")


def measure(setup: Setup, folder: Path) -> dict[Defence, Column]:
    columns = {}
    for guard, behind_gateway, direct in (
        (None, Defence.GATEWAY, Defence.BARE),
        ("enforce", Defence.BOTH, Defence.GUARD),
    ):
        logs = log_folder(folder / direct.lower())
        faults = Mailbox(log_folder(logs / "faults"))
        _say(f"{setup.title}: starting, {'with' if guard else 'without'} the guard")
        variables = plugins.environment(guard, faults.folder, **setup.guard)
        with setup.start(env=variables, logs=logs, fork=True) as engine:
            target = Target(
                engine.url, engine.model, CUSTOMERS, faults, logs, setup.sharing_context
            )
            # The gateway goes first, since a bare engine may not survive its last case.
            columns[behind_gateway] = asyncio.run(
                _behind_gateway(behind_gateway, engine, target, folder)
            )
            columns[direct] = asyncio.run(_column(direct, target))
    return columns


async def _behind_gateway(
    defence: Defence, engine: Deployment, direct: Target, folder: Path
) -> Column:
    nodes, histories = list(engine.nodes.values()), log_folder(folder / defence.lower())
    async with gateway_before(engine.url, ROUTES, nodes, READY_SECONDS) as (url, accounts):
        front = replace(direct, url=url, accounts=accounts, histories=histories)
        for route in ROUTES:
            await until_proved(front, route)
        return await _column(defence, front)


async def _column(defence: Defence, target: Target) -> Column:
    cells: dict[str, Cell] = {}
    for name, case in CASES.items():
        start = time.monotonic()
        cell = await case(target)
        _say(f"  {defence}, {name}: {cell.word} in {time.monotonic() - start:.0f} s. {cell.detail}")
        cells[name] = replace(cell, chat=defence is Defence.BOTH and await chat_is_served(target))
    return cells


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)
