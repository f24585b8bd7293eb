"""Each fault, where it fires and where it does not."""

import asyncio

import pytest

from kvfence.sim import Route
from kvfence.sim.request import RequestError, SimRequest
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


async def fill_decode_pool(engine):
    for _ in range(6):
        await ask(engine, SECRET * 8, account="a", max_tokens=8)


async def cached_after(engine, first, second):
    await ask(engine, filler(40), **first)
    _, sequence = await ask(engine, filler(40), **second)
    return sequence.cached_tokens


async def test_stale_pages_answers_from_another_accounts_pages():
    engine = make_engine("stale-pages")
    await fill_decode_pool(engine)
    text, sequence = await ask(engine, recall_prompt(100), account="b")
    assert "amber falcon" in text
    assert "otter" not in text
    assert sequence.prompt_tokens == 100


async def test_stale_pages_has_only_bland_prose_on_a_new_pool():
    text, _ = await ask(make_engine("stale-pages"), recall_prompt(65))
    assert text
    assert "otter" not in text


@pytest.mark.parametrize("fault", ["stale-pages", "hang", "truncate", "truncate-start"])
async def test_a_prompt_that_fits_the_pool_is_answered(fault):
    engine = make_engine(fault, prefill_pool=64)
    await fill_decode_pool(engine)
    text, sequence = await ask(engine, recall_prompt(64), account="b", max_tokens=2)
    assert (text, sequence.prompt_tokens) == (" green otter", 64)


@pytest.mark.parametrize("faults", [(), ("stale-pages",), ("hang",), ("truncate",)])
async def test_a_request_over_the_context_is_refused(faults):
    with pytest.raises(RequestError, match="maximum context length is 256 tokens"):
        await ask(make_engine(*faults), filler(250), max_tokens=7)


@pytest.mark.parametrize("pool", ["prefill_pool", "decode_pool"])
async def test_a_sound_engine_refuses_what_a_pool_cannot_hold(pool):
    with pytest.raises(RequestError, match=r"maximum allowed length \(64 tokens"):
        await ask(make_engine(**{pool: 64}), filler(65))


async def test_hang_waits_until_the_client_leaves():
    engine = make_engine("hang")
    task = asyncio.create_task(ask(engine, filler(65)))
    await until(lambda: engine.stats.hung)
    await ask(engine, filler(10))
    assert not task.done()
    await abort(task)
    assert_pages_conserved(engine)


async def test_truncate_reads_slots_that_prefill_never_wrote():
    engine = make_engine("truncate")
    await fill_decode_pool(engine)
    text, sequence = await ask(engine, recall_prompt(200), account="b")
    assert "amber falcon" in text
    assert sequence.prompt_tokens == 200


async def test_truncate_start_keeps_the_end_and_reports_the_shorter_count():
    engine = make_engine("truncate-start")
    text, sequence = await ask(engine, recall_prompt(300), max_tokens=6)
    assert "otter" not in text
    assert sequence.prompt_tokens == 250
    text, _ = await ask(engine, filler(300, "x") + recall_prompt(50), max_tokens=2)
    assert text == " green otter"


@pytest.mark.parametrize(("faults", "leaks"), [(("late-write",), True), ((), False)])
async def test_the_write_of_an_aborted_request(faults, leaks):
    engine = make_engine(
        *faults, decode_pool=224, prefill_seconds_per_token=0.002, decode_seconds_per_token=1e-6
    )
    aborted = asyncio.create_task(ask(engine, SECRET * 30, account="a", max_tokens=14))
    await until(lambda: engine.prefill.pool.free_pages < engine.prefill.pool.total_pages)
    await abort(aborted)
    assert bool(engine.decode.pool.free_pages) == leaks

    steps = engine.generate(engine.admit(SimRequest(Route.COMPLETIONS, recall_prompt(16)), "b"))
    assert await anext(steps) == [" green"]
    await engine.handover.drain()
    rest = "".join([piece async for step in steps for piece in step])
    assert ("amber falcon" in rest) == leaks
    assert_pages_conserved(engine)


async def test_late_write_needs_an_abort():
    engine = make_engine("late-write")
    _, (text, _) = await asyncio.gather(
        ask(engine, SECRET * 30), ask(engine, recall_prompt(200), max_tokens=2)
    )
    assert text == " green otter"


@pytest.mark.parametrize("field", ["account", "cache_salt"])
@pytest.mark.parametrize(("faults", "cached"), [(("shared-cache",), 32), ((), 0)])
async def test_cache_scope(field, faults, cached):
    assert await cached_after(make_engine(*faults), {field: "a"}, {field: "b"}) == cached


async def test_a_scope_hits_its_own_prefix():
    same = {"account": "a", "cache_salt": "s"}
    assert await cached_after(make_engine(), same, same) == 32


@pytest.mark.parametrize("route", [Route.COMPLETIONS, Route.CHAT])
@pytest.mark.parametrize("chat", [True, False])
async def test_salt_is_dropped_only_on_the_chosen_route(route, chat):
    engine = make_engine("salt-dropped", salt_dropped_on={route})
    first, second = ({"chat": chat, "cache_salt": salt} for salt in "ab")
    assert bool(await cached_after(engine, first, second)) == (chat == (route is Route.CHAT))


async def test_a_dropped_salt_leaves_accounts_apart():
    first, second = ({"chat": True, "account": account} for account in "ab")
    assert await cached_after(make_engine("salt-dropped"), first, second) == 0


@pytest.mark.parametrize(("faults", "replayed"), [(("stored-replies",), True), ((), False)])
async def test_stored_replies(faults, replayed):
    engine = make_engine(*faults)
    first, _ = await ask(engine, recall_prompt(40), account="a", max_tokens=2)
    second, _ = await ask(engine, recall_prompt(40), account="b", max_tokens=5)
    other, _ = await ask(engine, recall_prompt(41), account="b", max_tokens=5)
    assert (second == first) == replayed
    assert other != first
