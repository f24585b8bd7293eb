"""The hand-over runs on the protocol's classes, and a guard undoes each transfer fault."""

import asyncio

import aiohttp
import pytest
from aiohttp import web

from kvfence.findings import ExitStatus, Verdict
from kvfence.protocol import State
from kvfence.protocol.designs import DESIGNS, SOUND
from kvfence.sim import Fault, Route, SimConfig, running
from tests.sim.helpers import (
    SECRET,
    abort,
    ask,
    assert_pages_conserved,
    filler,
    make_engine,
    recall_prompt,
    until,
)

NAMES = {
    "stale-pages": "rejected-goes-on",
    "truncate": "digest-of-sent",
    "hang": "cancel-one-half",
    "late-write": "free-on-abort",
}
OVERFLOWS = ("stale-pages", "truncate", "hang")


def classes(engine):
    return type(engine.handover.router), type(engine.handover.node), type(engine.handover.rank)


def gate_writes(engine, monkeypatch):
    """Return a list of the posted writes, and an event that lets them land."""
    posted, gate, copy = [], asyncio.Event(), engine.prefill.copy

    async def gated(write, remote):
        posted.append(write)
        await gate.wait()
        await copy(write, remote)

    monkeypatch.setattr(engine.prefill, "copy", gated)
    return posted, gate


@pytest.mark.parametrize("fault", Fault)
def test_each_fault_runs_its_design(fault):
    design = DESIGNS[NAMES.get(fault, "sound")]
    assert classes(make_engine(fault)) == (design.router, design.decode, design.rank)
    assert classes(make_engine(fault, guard=True)) == (SOUND.router, SOUND.decode, design.rank)


@pytest.mark.parametrize("fault", OVERFLOWS)
def test_two_faults_run_both_designs(fault):
    router, decode, rank = classes(make_engine(fault, "late-write"))
    design = DESIGNS[NAMES[fault]]
    assert (router, rank) == (design.router, design.rank)
    assert issubclass(decode, design.decode)
    assert issubclass(decode, DESIGNS["free-on-abort"].decode)


@pytest.mark.parametrize("faults", [("late-write",), ("stale-pages", "late-write")])
@pytest.mark.parametrize("guard", [False, True])
async def test_a_write_posted_before_an_abort_lands_after_it(faults, guard, monkeypatch):
    engine = make_engine(*faults, guard=guard)
    pool = engine.decode.pool
    posted, gate = gate_writes(engine, monkeypatch)
    task = asyncio.create_task(ask(engine, SECRET * 2))
    await until(lambda: posted)
    await abort(task)
    [write] = posted
    assert engine.handover.node.state_of(write.ticket) is (State.HELD if guard else State.ENDED)
    assert (pool.free_pages < pool.total_pages) == guard
    assert not any(pool.read((range(1),), 14))
    gate.set()
    await engine.handover.drain()
    assert pool.read((range(1),), 14) == engine.tokenizer.encode(SECRET * 2)
    assert_pages_conserved(engine)


@pytest.mark.parametrize(("leaves", "batches"), [(False, [1024, 1024, 452]), (True, [1024])])
async def test_an_abort_stops_the_batches_that_were_not_posted(leaves, batches, monkeypatch):
    engine = make_engine(context_length=8192, page_size=2)
    posted, gate = gate_writes(engine, monkeypatch)
    task = asyncio.create_task(ask(engine, recall_prompt(4999), max_tokens=2))
    await until(lambda: posted)
    if leaves:
        await abort(task)
    gate.set()
    await engine.handover.drain()
    assert leaves or (await task)[0] == " green otter"
    assert [len(write.pages) for write in posted] == batches
    assert_pages_conserved(engine)


async def test_a_request_that_leaves_before_its_compute_is_not_sent_or_cached(monkeypatch):
    engine = make_engine("late-write", prefill_pool=64, decode_seconds_per_token=0)
    posted, gate = gate_writes(engine, monkeypatch)
    first = asyncio.create_task(ask(engine, filler(64)))
    await until(lambda: posted)
    second = asyncio.create_task(ask(engine, filler(64, "x")))
    await until(lambda: engine.stats.active == 2)
    await abort(second)
    gate.set()
    await first
    await engine.handover.drain()
    assert len(posted) == 1
    assert (await ask(engine, filler(64, "x")))[1].cached_tokens == 0
    assert_pages_conserved(engine)


async def test_a_stream_that_never_starts_is_withdrawn(monkeypatch):
    async def gone(self, request):
        request.transport.close()
        raise ConnectionResetError

    monkeypatch.setattr(web.StreamResponse, "prepare", gone)
    async with running(SimConfig()) as sim, aiohttp.ClientSession() as session:
        with pytest.raises(aiohttp.ClientError):
            await session.post(sim.url + "/v1/completions", json={"prompt": "a", "stream": True})
        assert sim.engine.handover.router.next_ticket == 1
        assert_pages_conserved(sim.engine)


@pytest.mark.parametrize("fault", OVERFLOWS)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_guard_refuses_only_what_prefill_cannot_hold(fault, stream):
    async def post(tokens, **settings):
        config = SimConfig(prefill_pool=505, **settings)
        body = {"prompt": recall_prompt(tokens), "max_tokens": 2, "stream": stream}
        async with running(config) as sim, aiohttp.ClientSession() as session:
            async with session.post(sim.url + Route.COMPLETIONS.path, json=body) as response:
                answer = response.status, await response.text()
            assert_pages_conserved(sim.engine)
            return answer

    status, text = await post(505, faults={fault}, guard=True)
    assert status == 200
    assert "otter" in text
    status, text = await post(506, faults={fault}, guard=True)
    assert status == 400
    assert (status, text) == await post(506)


@pytest.mark.parametrize("fault", NAMES)
@pytest.mark.parametrize("guard", [False, True])
def test_an_audit_passes_only_with_the_guard(audit, fault, guard):
    probes = ("cross-canary", "length-boundary", "abort-race")
    result = audit(SimConfig(faults={fault}, guard=guard), probes=probes, disruptive=True)
    assert result.report.exit_status is (ExitStatus.CLEAN if guard else ExitStatus.FAILED)
    assert (result.verdicts == {Verdict.PASS}) == guard
