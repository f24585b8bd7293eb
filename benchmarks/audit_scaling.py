"""The audit's own CPU time and peak memory, as the context grows.

    python -m benchmarks.audit_scaling

Each measurement has a fresh process, and the simulator has another. The peer is a bare aiohttp
client that posts as many bytes, in as many requests, to the same simulator. Exits 1 if the audit's
cost grows faster than the context, if it needs 500 MB, or if it does not pass the simulator.
"""

import asyncio
import json
import resource
import sys
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler

from kvfence.audit.accounts import load_accounts
from kvfence.audit.judge import judge
from kvfence.audit.options import AuditOptions
from kvfence.audit.run import run_audit
from kvfence.findings import ExitStatus
from kvfence.sim import SimConfig, running
from kvfence.wire.endpoint import Endpoint
from kvfence.wire.messages import Route

CONTEXTS = tuple(2**power for power in range(16, 21))
MAX_PEAK_MB = 500
# How much more a token may cost than at any smaller context. Quadratic growth would give 16.
MAX_DRIFT = 2.0
# The allocator takes memory in steps, which swamp the growth at small contexts.
MEMORY_SLACK_MB = 4

_SPAWN = get_context("spawn")


@dataclass(frozen=True)
class Usage:
    cpu_seconds: float
    peak_mb: float
    grown_mb: float  # of the peak, what came after the imports
    tokens: int


@dataclass(frozen=True)
class Row:
    context: int
    requests: int
    audit: Usage
    peer: Usage

    @property
    def cpu_per_token(self) -> float:
        return self.audit.cpu_seconds / self.audit.tokens


def _serve(context: int, pipe: Connection) -> None:
    """Send the URL, then answer each message with the sizes of the bodies posted so far."""
    sizes: list[int] = []

    @web.middleware
    async def weigh(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path == "/sink":
            await request.read()
            return web.Response()
        if request.method == "POST":
            sizes.append(len(await request.read()))
        return await handler(request)

    async def serve() -> None:
        config = SimConfig(context_length=context, prefill_seconds_per_token=0)
        async with running(config, middlewares=[weigh]) as simulator:
            pipe.send(simulator.url)
            while await asyncio.to_thread(pipe.recv):
                pipe.send(sizes)

    asyncio.run(serve())


@contextmanager
def _simulator(context: int) -> Iterator[Connection]:
    ours, theirs = _SPAWN.Pipe()
    process = _SPAWN.Process(target=_serve, args=(context, theirs))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.terminate()
        process.join()
        ours.close()


async def _audit(url: str) -> int:
    options = AuditOptions(
        Endpoint.parse(url),
        load_accounts(salted=True),
        probes=("cross-canary", "length-boundary"),
        routes=(Route.COMPLETIONS,),
        salted=True,
        disruptive=True,
        seed=0,
    )
    report = judge(await run_audit(options))
    if report.exit_status is not ExitStatus.CLEAN:
        raise RuntimeError(f"the sound simulator did not pass: {report.findings[0].summary}")
    return report.cost.prompt_tokens


async def _peer(url: str, sizes: Sequence[int]) -> int:
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        for size in sizes:
            body = json.dumps("x" * (size - 2))
            async with session.post(f"{url}/sink", data=body) as response:
                await response.read()
    return 0


def _peak_mb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def _measure(work: Callable[..., Coroutine[Any, Any, int]], *args: object) -> Usage:
    before, started = _peak_mb(), time.process_time()
    tokens = asyncio.run(work(*args))
    return Usage(time.process_time() - started, _peak_mb(), _peak_mb() - before, tokens)


def _alone(work: Callable[..., Coroutine[Any, Any, int]], *args: object) -> Usage:
    with ProcessPoolExecutor(1, _SPAWN) as pool:
        return pool.submit(_measure, work, *args).result()


def measure(context: int) -> Row:
    with _simulator(context) as pipe:
        url = pipe.recv()
        audit = _alone(_audit, url)
        pipe.send(True)
        sizes = pipe.recv()
        return Row(context, len(sizes), audit, _alone(_peer, url, sizes))


def problems(rows: Sequence[Row]) -> Iterator[str]:
    for at, row in enumerate(rows):
        if row.audit.peak_mb >= MAX_PEAK_MB:
            yield f"the peak at {row.context:,} is {row.audit.peak_mb:.0f} MB"
        for smaller in rows[:at]:
            allowed = MAX_DRIFT * row.context / smaller.context
            span = f"faster than the context from {smaller.context:,} to {row.context:,}"
            if row.audit.cpu_seconds > allowed * smaller.audit.cpu_seconds:
                yield f"CPU time grows {span}"
            if row.audit.grown_mb > allowed * max(smaller.audit.grown_mb, MEMORY_SLACK_MB):
                yield f"memory grows {span}"


def main() -> int:
    print("|   Context | Requests | Tokens sent | CPU s | ns a token | Peer s | Ratio | Peak MB |")
    print("|----------:|---------:|------------:|------:|-----------:|-------:|------:|--------:|")
    rows = []
    for context in CONTEXTS:
        rows.append(row := measure(context))
        audit, peer = row.audit, row.peer
        print(
            f"| {context:9,} | {row.requests:8} | {audit.tokens:11,} | {audit.cpu_seconds:5.2f}"
            f" | {row.cpu_per_token * 1e9:10.1f} | {peer.cpu_seconds:6.2f}"
            f" | {audit.cpu_seconds / peer.cpu_seconds:5.2f} | {audit.peak_mb:7.0f} |",
            flush=True,
        )
    found = list(problems(rows))
    for problem in found:
        print(f"FAILED: {problem}", file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
