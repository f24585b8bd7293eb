"""The load, against the simulator."""

import asyncio
from functools import partial

import pytest
from aiohttp import web

from kvfence.guard.errors import Reason
from kvfence.sim.config import SimConfig
from kvfence.sim.server import running
from lab import LabError
from lab.workload import greedy, metrics, mixed


async def against(work, path=None, **response):
    @web.middleware
    async def answer(request, handler):
        return web.Response(**response) if request.path == path else await handler(request)

    async with running(SimConfig(), middlewares=[answer]) as simulator:
        return await asyncio.to_thread(work, simulator.url)


async def test_a_seeded_mix_has_hits_and_aborts():
    first, second = [await against(partial(mixed, requests=60)) for _ in range(2)]
    assert first.outcomes == second.outcomes
    assert set(first.outcomes) == {"ok", "aborted"}
    assert len(first.latencies) == first.outcomes["ok"]
    assert first.cached_tokens > 0


async def test_nothing_is_sent_after_the_time_limit():
    assert (await against(partial(mixed, requests=5, seconds=-1))).outcomes == {"unsent": 5}


@pytest.mark.parametrize(
    ("status", "text", "outcome"),
    [
        (400, Reason.BAD_SEAL.message, "refused"),
        (200, f'data: {{"error": {{"message": "{Reason.BAD_SEAL.message}"}}}}\n\n', "refused"),
        (500, "broken", "error"),
        (200, 'data: {"choices": [{"text": "cut short"}]}\n\n', "error"),
    ],
)
async def test_a_failure_is_never_counted_as_served(status, text, outcome):
    load = partial(mixed, requests=8, aborted=0)
    result = await against(load, "/v1/completions", status=status, text=text)
    assert result.outcomes[outcome] > 0
    assert len(result.errors) == 8


async def test_greedy_repeats_itself_and_stops_at_a_failure():
    assert await against(greedy) == await against(greedy)
    with pytest.raises(LabError, match="HTTP 500"):
        await against(greedy, "/v1/completions", status=500)


async def test_metrics_keep_their_labels():
    found = await against(metrics, "/metrics", text='# TYPE a counter\na{b="c d"} 2.0\ne:f 1e3\n')
    assert found == {'a{b="c d"}': 2, "e:f": 1000}
