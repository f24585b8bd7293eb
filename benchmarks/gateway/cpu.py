"""The gateway's CPU time beside vllm-router's and LiteLLM's: python -m benchmarks.gateway.cpu"""

import argparse
import asyncio
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pydoc_data.topics import topics

import aiohttp
import uvloop

from benchmarks.gateway import peers, rig
from benchmarks.gateway.client import MIXED, PROSE, TIMEOUT, Client, Lost, Request, Wrong
from benchmarks.gateway.rig import Proxy, Rig
from lab import models
from lab.errors import LabError
from lab.loopback import HOST, url


@dataclass(frozen=True)
class Case:
    name: str
    size: int
    pieces: int | None = None
    text: str = PROSE


SMALL = Case("2 KB", 2000)
LARGE = Case("2 MB", 2_000_000)
CHUNK = Case("chunk", 2000, pieces=200)
WIDE = Case("2 MB UTF-8", LARGE.size, text=MIXED)
CASES = (SMALL, LARGE, WIDE, CHUNK)
EMPTY_STREAM = Case("empty stream", CHUNK.size, pieces=0)

# The most that kvfence may cost, as a multiple of vllm-router.
ROUTER_TARGETS = {SMALL: 1.25, LARGE: 1.0, WIDE: 1.0, CHUNK: 2.0}
LITELLM_TARGET = 30

Rounds = dict[Case, dict[str, list[float]]]  # CPU seconds, by proxy, in the order of the rounds


async def _cpu_once_idle(proxy: Proxy) -> float:
    """What a proxy does after its replies, such as logging, belongs to those requests."""
    now = proxy.cpu_seconds()
    for _ in range(200):
        await asyncio.sleep(0.15)
        last, now = now, proxy.cpu_seconds()
        if now - last < 0.005:
            return now
    raise Lost("it is still busy 30 s after its last reply")


@dataclass(frozen=True)
class Meter:
    rig: Rig
    rounds: int
    seconds: float
    concurrency: int

    async def _request_cost(self, proxy: Proxy, case: Case) -> float:
        _, acks = await asyncio.open_connection(HOST, self.rig.ack_port)
        requests = [
            Request.make(case.size, case.pieces, "acked", case.text)
            for _ in range(self.concurrency)
        ]

        async def acknowledge(request: Request, _: int) -> None:
            acks.write(f"{request.tag}\n".encode())

        async def repeat(client: Client, request: Request, until: float) -> int:
            count = 0
            while not count or time.monotonic() < until:
                await client.ask(request, after_piece=acknowledge)
                count += 1
            return count

        async with aiohttp.ClientSession(timeout=TIMEOUT) as session:
            client = Client(session, url(proxy.port), salted=proxy.salted)
            # Connections are opened before the clock is read.
            await asyncio.gather(*(client.ask(Request.make(200)) for _ in requests))
            before, until = proxy.cpu_seconds(), time.monotonic() + self.seconds
            counts = await asyncio.gather(*(repeat(client, each, until) for each in requests))
            spent = await _cpu_once_idle(proxy) - before
        acks.close()
        return spent / sum(counts)

    def cost(self, proxy: Proxy, case: Case) -> float:
        """CPU seconds for a request, or for one piece of a stream."""
        try:
            spent = uvloop.run(self._request_cost(proxy, case))
        except (Lost, Wrong) as error:
            sys.exit(f"{proxy.name}, {case.name}: {error}")
        if not proxy.is_whole():
            sys.exit(f"{proxy.name} started or lost a process, so its CPU time is not known")
        return (spent - self.cost(proxy, EMPTY_STREAM)) / case.pieces if case.pieces else spent

    def table(self, proxies: Sequence[Proxy], cases: Sequence[Case]) -> Rounds:
        """Proxies take turns within a round, so that a noisy spell falls on them all."""
        found: Rounds = {case: {proxy.name: [] for proxy in proxies} for case in cases}
        for number in range(self.rounds + 1):
            for case in cases:
                for proxy in proxies if number % 2 else reversed(proxies):
                    spent = self.cost(proxy, case)
                    if number:  # the first round warms up
                        found[case][proxy.name].append(spent)
        print(f"\n{'CPU µs':<24}" + "".join(f"{case.name:>12}" for case in cases))
        for proxy in proxies:
            medians = (statistics.median(found[case][proxy.name]) for case in cases)
            print(f"{proxy.name:<24}" + "".join(f"{each * 1e6:>12,.1f}" for each in medians))
        return found


def _meets(found: Rounds, case: Case, over: str, under: str, bound: str, target: float) -> bool:
    ratios = [a / b for a, b in zip(found[case][over], found[case][under], strict=True)]
    ratio = statistics.median(ratios)
    met = 0 < ratio <= target if bound == "at most" else ratio >= target
    print(
        f"{case.name:<12}{over} / {under}: {ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f}), "
        f"against {bound} {target:g}: {'met' if met else 'MISSED'}"
    )
    return met


def _asks_upstream_to_count(meter: Meter, proxy: Proxy, case: Case) -> bool:
    before = meter.rig.mock_count("tokenize")
    meter.cost(proxy, case)
    # A gateway also tries the route now and then, to learn whether it is there.
    return meter.rig.mock_count("tokenize") - before >= meter.concurrency


def _compare(meter: Meter, *, litellm: bool) -> bool:
    proxies = [meter.rig.kvfence(), meter.rig.router()]
    if litellm:
        proxies.append(meter.rig.litellm())
    if any(_asks_upstream_to_count(meter, proxies[0], case) for case in (SMALL, LARGE)):
        sys.exit("kvfence counted tokens, though every body should fit by size alone")
    found = meter.table(proxies, CASES)
    print(f"\nvllm-router {peers.ROUTER}, LiteLLM {peers.LITELLM}")
    met = [
        _meets(found, case, "kvfence", "vllm-router", "at most", target)
        for case, target in ROUTER_TARGETS.items()
    ]
    if litellm:
        met.append(_meets(found, SMALL, "LiteLLM", "kvfence", "at least", LITELLM_TARGET))
    return all(met)


def _counting(meter: Meter) -> None:
    """A limit of half the body's bytes: its size proves nothing, and its tokens fit."""
    tokenizer = str(models.fetch(models.TRAINED).folder)
    by_size = meter.rig.kvfence("fits by size")
    # Python's own manual: one repeated paragraph would flatter a tokenizer's cache of words.
    varied = "".join(topics.values()).encode("ascii", "ignore").decode()
    print("\nCounting tokens, which has no target")
    for case in (replace(SMALL, text=varied), replace(LARGE, text=varied)):
        limit = case.size // 2
        local = meter.rig.kvfence("own tokenizer", max_input_tokens=limit, tokenizer=tokenizer)
        remote = meter.rig.kvfence("upstream's /tokenize", max_input_tokens=limit)
        for proxy, calls in ((local, False), (remote, True)):
            if _asks_upstream_to_count(meter, proxy, case) != calls:
                sys.exit(f"{proxy.name}: tokens were not counted that way")
        meter.table([by_size, local, remote], [case])


def _stacks(meter: Meter) -> None:
    proxies = [
        meter.rig.stack("kvfence.gateway.http", "on_kvfence"),
        meter.rig.stack("granian + pyreqwest", "on_granian", peers.granian() / "python"),
        meter.rig.stack("aiohttp + uvloop", "on_aiohttp"),
        meter.rig.router(),
    ]
    meter.table(proxies, (SMALL, LARGE, CHUNK))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one short round: a trial, and noisy")
    parser.add_argument("--concurrency", type=int, default=8, choices=range(1, 65), metavar="1-64")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--stacks", action="store_true", help="compare bare HTTP stacks instead")
    mode.add_argument("--counting", action="store_true", help="only the cost of counting tokens")
    mode.add_argument("--router", action="store_true", help="only the ratios to vllm-router")
    options = parser.parse_args()
    rounds, seconds = (1, 0.3) if options.quick else (5, 0.7)
    print(f"One worker, {options.concurrency} requests at a time, median of {rounds} round(s)")
    with rig.started() as running:
        meter = Meter(running, rounds, seconds, options.concurrency)
        if options.stacks:
            _stacks(meter)
            return 0
        if options.router:
            return int(not _compare(meter, litellm=False))
        met = options.counting or _compare(meter, litellm=True)
        try:
            _counting(meter)
        except models.NoTrainedModel as missing:
            if options.counting:
                raise
            print(f"\nCounting tokens is skipped, since it needs a real tokenizer: {missing}")
    return int(not met)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except LabError as failure:
        sys.exit(str(failure))
