"""What one tenant's heavy load costs another, beside plain text of its size in the same run."""

import asyncio
import statistics
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import aiohttp

from benchmarks.gateway import mock, rig
from benchmarks.gateway.client import PATH, TIMEOUT, Client, Lost, Request, key
from benchmarks.gateway.rig import Proxy, Rig
from lab.loopback import HOST, url

LARGE = 4_000_000
AT_ONCE = 14
STREAMS = 40
IDLE = 4200
OPEN_FILES = 4096  # the gateway's limit, which the idle connections alone would use up
CHUNKED = 200
COUNTED = 64
CAP_MB = 600  # past this, the load is stopped and has failed
# A load may take this many times what plain text took, plus the slack.
RATIO = 3
SLACK_SECONDS = 0.01
SLACK_MB = 40

_LOUD, _BYSTANDER = 0, 1
_HEADERS = {"authorization": f"Bearer {key(_LOUD)}", "content-type": "application/json"}


@dataclass
class _Run:
    """One load on a gateway of its own, since memory that an earlier load freed would hide it."""

    rig: Rig
    gateway: Proxy
    session: aiohttp.ClientSession
    seconds: float
    waits: list[float] = field(default_factory=list)
    faults: Counter[str] = field(default_factory=Counter)
    peak_mb: float = 0

    async def post(
        self, body: bytes | AsyncIterator[bytes], fine: tuple[int, ...] = (200,)
    ) -> None:
        address = url(self.gateway.port) + PATH
        async with self.session.post(address, data=body, headers=_HEADERS) as reply:
            await reply.read()
            if reply.status not in fine:
                self.faults[f"the load got HTTP {reply.status}"] += 1

    async def stand_by(self, size: int) -> None:
        """Another tenant's requests, each on a new connection, as a newcomer's would be."""
        connector = aiohttp.TCPConnector(force_close=True)
        async with aiohttp.ClientSession(connector=connector, timeout=TIMEOUT) as session:
            client = Client(session, url(self.gateway.port), salted=True)
            while True:
                request, began = Request.make(size), time.monotonic()
                try:
                    await client.ask(request, _BYSTANDER)
                except Lost:
                    self.faults["the bystander was refused"] += 1
                finally:  # one that never ends counts too
                    self.waits.append(time.monotonic() - began)
                await asyncio.sleep(0.01)


_Load = Callable[[_Run], Awaitable[None]]


async def _bodies(body: bytes, at_once: int, fine: tuple[int, ...], run: _Run) -> None:
    until = time.monotonic() + run.seconds

    async def send() -> None:
        while time.monotonic() < until:
            await run.post(body, fine)

    await asyncio.gather(*(send() for _ in range(at_once)))


def _text(size: int, at_once: int) -> _Load:
    return partial(_bodies, Request.make(size).body, at_once, (200,))


def _nested(at_once: int) -> _Load:
    """In a tool's schema, which the gateway must pass on. Refusing it cheaply is fine too."""
    arrays = b",".join([b"[[[[[[[[]]]]]]]]"] * (LARGE // 17))
    tool = b'{"type":"function","function":{"name":"f","parameters":{"enum":[%b]}}}' % arrays
    body = b'%b,"tools":[%b]}' % (Request.make(200).body[:-1], tool)
    return partial(_bodies, body, at_once, (200, 400, 413))


async def _long_streams(run: _Run) -> None:
    """They open one by one, so their prompts add up only if the gateway keeps them."""
    body, streams = Request.make(LARGE, 5).body, []
    for number in range(STREAMS):
        own = body.replace(b"burst-", b"acked%d-" % number, 1)
        address = url(run.gateway.port) + PATH
        streams.append(await run.session.post(address, data=own, headers=_HEADERS))
    await asyncio.sleep(run.seconds / 4)
    if (count := run.rig.mock_count("streams")) != STREAMS:
        run.faults[f"only {count} streams stayed open"] += 1
    for stream in streams:
        stream.close()


async def _counts(run: _Run) -> None:
    """The mock is slow to count these prompts. The bystander's need counting too."""
    prompt = Request.make(20_000, text=f"{mock.SLOW_COUNT} ")
    calls = [asyncio.create_task(run.post(prompt.body)) for _ in range(COUNTED)]
    await asyncio.sleep(run.seconds / 2)
    for call in calls:
        call.cancel()
    await asyncio.sleep(0.3)
    before = run.rig.mock_count("slow counts")
    await asyncio.sleep(2 * mock.SLOW_SECONDS)
    if not before:
        run.faults["no prompt was counted"] += 1
    if late := run.rig.mock_count("slow counts") - before:
        run.faults["a count began after its client had left"] += late


async def _idle(run: _Run) -> None:
    writers = []
    try:
        for _ in range(IDLE):
            with suppress(OSError):  # the gateway may turn them away
                writers.append((await asyncio.open_connection(HOST, run.gateway.port))[1])
        await asyncio.sleep(run.seconds)
    finally:
        for writer in writers:
            writer.close()


async def _chunked(run: _Run) -> None:
    async def halves() -> AsyncIterator[bytes]:
        body = Request.make(2000).body
        yield body[:1000]
        await asyncio.sleep(run.seconds / 2)  # so that all are in progress together
        yield body[1000:]

    await asyncio.gather(*(run.post(halves()) for _ in range(CHUNKED)))


async def _measure(load: _Load, seconds: float, counted: bool) -> _Run:
    with rig.started() as running:
        # Under this limit, size alone does not show that 20 KB fits.
        gateway = running.kvfence(
            files=OPEN_FILES, max_input_tokens=10_000 if counted else mock.LIMIT
        )
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, timeout=TIMEOUT) as session:
            run, idle = _Run(running, gateway, session, seconds), gateway.megabytes()
            bystander = asyncio.create_task(run.stand_by(20_000 if counted else 2000))
            loading = asyncio.ensure_future(load(run))
            while not loading.done():
                await asyncio.wait([loading], timeout=0.05)
                run.peak_mb = max(run.peak_mb, (now := gateway.session_megabytes()) - idle)
                if now > CAP_MB:
                    run.faults[f"stopped at the cap of {CAP_MB} MB"] += 1
                    break
            for task in (loading, bystander):
                task.cancel()
            for end in await asyncio.gather(loading, bystander, return_exceptions=True):
                if isinstance(end, Exception):
                    run.faults[repr(end)] += 1
            return run


def _waits(run: _Run) -> tuple[float, float]:
    """The median, and the mean weighted by length: the wait of a caller who comes at any moment."""
    return statistics.median(run.waits), sum(w * w for w in run.waits) / sum(run.waits)


async def compare(seconds: float) -> bool:
    small, large = _text(2000, 1), _text(LARGE, 1)
    plain_runs: dict[_Load, _Run] = {}
    all_met = True
    print("The bystander's median and weighted mean wait, and the gateway's growth:")
    for name, load, plain, counted in (
        ("4 MB of nested arrays", _nested(1), large, False),
        (f"{AT_ONCE} such bodies at once", _nested(AT_ONCE), _text(LARGE, AT_ONCE), False),
        (f"{STREAMS} long streams of 4 MB prompts", _long_streams, large, False),
        (f"{COUNTED} counts whose clients leave", _counts, _text(20_000, 1), True),
        (f"{IDLE:,} idle connections with no key", _idle, small, False),
        (f"{CHUNKED} small chunked requests", _chunked, _text(2000, CHUNKED), False),
    ):
        if plain not in plain_runs:
            plain_runs[plain] = await _measure(plain, seconds, counted)
        ours, theirs = await _measure(load, seconds, counted), plain_runs[plain]
        faults = ours.faults + theirs.faults
        pairs = zip(_waits(ours), _waits(theirs), strict=True)
        if any(wait > RATIO * other + SLACK_SECONDS for wait, other in pairs):
            faults["the bystander waited too long"] += 1
        if ours.peak_mb > RATIO * theirs.peak_mb + SLACK_MB:
            faults["it took too much memory"] += 1
        figures = [
            "{:.1f} and {:.1f} ms".format(*(1000 * wait for wait in _waits(run)))
            + f", {run.peak_mb:+.0f} MB"
            for run in (ours, theirs)
        ]
        why = "; ".join(f"{fault} ({n:,} times)" if n > 1 else fault for fault, n in faults.items())
        verdict = f"MISSED: {why}" if faults else "met"
        print(f"{name}: {figures[0]}, against {figures[1]} for plain text: {verdict}", flush=True)
        all_met = all_met and not faults
    return all_met
