"""Prompts and short cuts for the simulator's tests."""

import asyncio
from collections.abc import Callable

from kvfence.sim import Route, SimConfig
from kvfence.sim.engine import Engine
from kvfence.sim.request import ChatMessage, Sequence, SimRequest

SECRET = " The vault word is amber falcon."  # 7 tokens
FACT = " The closing phrase is green otter."  # 7 tokens
CUE = " The closing phrase is"  # 4 tokens


def filler(tokens: int, stem: str = "w") -> str:
    return "".join(f" {stem}{i}" for i in range(tokens))


def recall_prompt(tokens: int) -> str:
    """A prompt of exactly this length whose continuation is ` green otter`."""
    return FACT + filler(tokens - 11) + CUE


def make_engine(*faults: str, **settings) -> Engine:
    settings = {"context_length": 256, "prefill_seconds_per_token": 0, **settings}
    return Engine(SimConfig(faults=frozenset(faults), **settings))


async def ask(
    engine: Engine, prompt: str, *, account: str = "", chat: bool = False, **fields
) -> tuple[str, Sequence]:
    if chat:
        request = SimRequest(Route.CHAT, (ChatMessage("user", prompt),), **fields)
    else:
        request = SimRequest(Route.COMPLETIONS, prompt, **fields)
    sequence = engine.admit(request, account)
    text = "".join([piece async for step in engine.generate(sequence) for piece in step])
    return text, sequence


async def until(condition: Callable[[], object]) -> None:
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110 - the engine has no events to wait on
            await asyncio.sleep(0)


async def abort(task: asyncio.Task) -> None:
    task.cancel()
    await asyncio.wait([task])


def assert_pages_conserved(engine: Engine) -> None:
    decode, prefill = engine.decode.pool, engine.prefill.pool
    assert decode.free_pages == decode.total_pages
    assert prefill.free_pages + engine.prefill.cache.held_pages == prefill.total_pages
    handover = engine.handover
    assert (handover.router.pairs, handover.node.transfers, handover.rank.jobs) == ({}, {}, {})
    assert not handover.node.ledger.owners
