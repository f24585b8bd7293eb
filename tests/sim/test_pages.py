"""The page pools and the prefix cache."""

import asyncio
from random import Random

import pytest

from kvfence.sim import Fault
from kvfence.sim.pool import PagePool, to_numbers, to_runs
from tests.sim.helpers import abort, ask, assert_pages_conserved, filler, make_engine


async def test_pages_come_back_in_order_and_unwiped():
    pool = PagePool(4, page_size=1)
    first = await pool.allocate(3)
    pool.write(first, b"aaaabbbbcccc")
    pool.free(first)
    second = await pool.allocate(3)
    assert second == (range(3, 4), range(2))
    assert pool.read(second, 3) == b"\0\0\0\0aaaabbbb"
    pool.write(second, b"xxxx", at=2)
    assert pool.read(first, 3) == b"aaaaxxxxcccc"


def test_runs_and_page_numbers_convert_both_ways():
    runs = (range(5, 8), range(2), range(3, 4))
    assert to_numbers(runs) == (5, 6, 7, 0, 1, 3)
    assert to_runs(to_numbers(runs)) == runs


async def test_access_past_a_reservation_is_an_error():
    pool = PagePool(4, page_size=1)
    with pytest.raises(ValueError, match="past the end"):
        pool.read(await pool.allocate(2), 3)


async def test_a_waiter_that_leaves_does_not_block_the_queue():
    pool = PagePool(4, page_size=1)
    await pool.allocate(3)
    large, small = (asyncio.create_task(pool.allocate(tokens)) for tokens in (4, 1))
    await asyncio.sleep(0)
    assert not small.done()
    await abort(large)
    assert await small == (range(3, 4),)


async def test_a_hit_is_whole_pages_of_the_shared_prefix():
    engine = make_engine()
    await ask(engine, filler(64))
    assert (await ask(engine, filler(40) + filler(40, "x")))[1].cached_tokens == 32
    assert (await ask(engine, filler(64)))[1].cached_tokens == 48  # the last token is computed


async def test_prefill_sleeps_only_for_what_it_computes(monkeypatch):
    sleeps = []

    async def record(seconds):
        sleeps.append(seconds)

    monkeypatch.setattr(asyncio, "sleep", record)
    engine = make_engine("stale-pages", prefill_seconds_per_token=1)
    for tokens in (40, 40, 100):
        await ask(engine, filler(tokens))
    assert sleeps == [40, 8, 1]


async def test_the_least_recently_used_prefix_is_evicted():
    engine = make_engine(prefill_pool=192)
    for stem in "abcd":
        await ask(engine, filler(64, stem))
    assert (await ask(engine, filler(64, "c")))[1].cached_tokens == 48
    assert (await ask(engine, filler(64, "a")))[1].cached_tokens == 0


@pytest.mark.parametrize("faults", [(), *[(fault,) for fault in Fault]])
@pytest.mark.parametrize("seed", range(3))
async def test_pages_are_conserved_under_load_and_aborts(faults, seed):
    random = Random(seed)
    engine = make_engine(
        *faults, page_size=random.choice([1, 7, 16]), prefill_pool=100, decode_seconds_per_token=0
    )
    stems, tasks = [f"s{i}_" for i in range(5)], []
    for _ in range(60):
        stem = random.choice(stems)
        prompt = filler(random.randint(1, 130), stem)
        tasks.append((stem, asyncio.create_task(ask(engine, prompt))))
        for _ in range(random.randint(0, 4)):
            await asyncio.sleep(0)
        if random.random() < 0.4:
            random.choice(tasks[-4:])[1].cancel()
    if Fault.HANG in faults:
        for _, task in tasks:
            task.cancel()
    _, stuck = await asyncio.wait([task for _, task in tasks], timeout=30)
    await engine.handover.drain()

    assert not stuck
    assert_pages_conserved(engine)
    stats = engine.stats
    assert stats.requests == stats.served + stats.refused + stats.aborted
    for stem, task in tasks:
        if not task.cancelled() and not task.exception() and not faults:
            assert all(word.startswith(stem) for word in task.result()[0].split())
