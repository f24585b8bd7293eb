"""The gateway under heavy tenants and a long run: python -m benchmarks.gateway.soak"""

import argparse
import asyncio
import resource
import statistics
import sys
import time
from collections import Counter

import aiohttp
import uvloop

from benchmarks.gateway import neighbours, rig
from benchmarks.gateway.client import PATH, TENANTS, TIMEOUT, Client, Lost, Request, Wrong, key
from benchmarks.gateway.rig import Proxy, Rig
from lab.errors import LabError
from lab.loopback import HOST, url

PEAK_MB = 300
GROWTH_MB = 2  # from the second quarter to the last: 40 bytes a request, in a full run
PIECES = 50
CLIENTS = 64
SAMPLES = 20
SETTLE_SECONDS = 30

# Of each 1,000 requests. A slow reader is sent 6.6 MB, more than the kernel's buffers take.
MIX = {
    "plain": 600,
    "stream": 289,
    "slow sender": 20,
    "slow reader": 1,
    "left while sending": 30,
    "left before the reply": 30,
    "left during a stream": 30,
}
_KINDS = [kind for kind, share in MIX.items() for _ in range(share)]


def _session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=TIMEOUT)


def _verdict(text: str, met: bool) -> bool:
    print(f"{text}: {'met' if met else 'MISSED'}")
    return met


async def _many_streams(running: Rig, gateway: Proxy, count: int) -> bool:
    _, acks = await asyncio.open_connection(HOST, running.ack_port)
    all_open = asyncio.Barrier(count + 1)
    idle = peak = gateway.megabytes()

    async def acknowledge(request: Request, pieces: int) -> None:
        if pieces == 0:
            await all_open.wait()
        acks.write(f"{request.tag}\n".encode())

    async with _session() as session, asyncio.TaskGroup() as group:
        client = Client(session, url(gateway.port), salted=gateway.salted)
        requests = (Request.make(2000, PIECES, "acked") for _ in range(count))
        streams = [
            group.create_task(client.ask(request, number % TENANTS, acknowledge))
            for number, request in enumerate(requests)
        ]
        while all_open.n_waiting < count:
            peak = max(peak, gateway.megabytes())
            await asyncio.sleep(0.1)
        at_once = running.mock_count("streams")
        await all_open.wait()
        while not all(stream.done() for stream in streams):
            peak = max(peak, gateway.megabytes())
            await asyncio.sleep(0.1)
    acks.close()
    peak = max(peak, gateway.megabytes("VmHWM"))
    print(f"{at_once:,} streams at once, of {PIECES} pieces each: none mixed or lost")
    text = f"RSS {idle:.0f} MB idle and {peak:.0f} MB at its peak, against under {PEAK_MB}"
    return _verdict(text, at_once == count and 0 < peak < PEAK_MB and gateway.is_whole())


async def _misbehave(port: int, kind: str, tenant: int) -> None:
    """What an HTTP client will not do. A stream that is left never ends unless it is cancelled."""
    request = Request.make(2000) if kind == "slow sender" else Request.make(2000, PIECES, "acked")
    message = (
        f"POST {PATH} HTTP/1.1\r\nhost: {HOST}\r\nauthorization: Bearer {key(tenant)}\r\n"
        f"content-type: application/json\r\ncontent-length: {len(request.body)}\r\n\r\n"
    ).encode() + request.body
    reader, writer = await asyncio.open_connection(HOST, port)
    try:
        if kind == "slow sender":
            for start in range(0, len(message), 100):
                writer.write(message[start : start + 100])
                await asyncio.sleep(0.01)
        else:
            writer.write(message[:1000] if kind == "left while sending" else message)
        if kind in ("slow sender", "left during a stream"):
            async with asyncio.timeout(TIMEOUT.sock_read):
                status = await reader.readuntil(b"\r\n")
                if not status.startswith(b"HTTP/1.1 200"):
                    raise Lost(f"{kind}: {status!r}")
                await reader.readuntil(request.receipt.encode())
    except (OSError, asyncio.IncompleteReadError) as error:
        raise Lost(f"{kind}: {error!r}") from error
    finally:
        writer.close()


async def _dawdle(_: Request, pieces: int) -> None:
    await asyncio.sleep(0.002 if pieces else 1)


class _Churn:
    def __init__(self, running: Rig, gateway: Proxy, client: Client, total: int) -> None:
        self._rig, self._gateway, self._client, self._total = running, gateway, client, total
        self._numbers = iter(range(total))
        self._halfway = asyncio.Event()
        self._excused_until = 0.0  # a request that began before then may fail
        self.done: Counter[str] = Counter()
        self.samples: list[float] = []

    async def _one(self, kind: str, tenant: int) -> None:
        if kind == "plain":
            await self._client.ask(Request.make(2000), tenant)
        elif kind == "stream":
            await self._client.ask(Request.make(2000, 10), tenant)
        elif kind == "slow reader":
            await self._client.ask(Request.make(2000, 400, "flood"), tenant, _dawdle)
        else:
            await _misbehave(self._gateway.port, kind, tenant)

    async def work(self) -> None:
        for number in self._numbers:
            # A stride with no factor in common with 1,000 spreads the kinds out.
            kind, began = _KINDS[number * 377 % len(_KINDS)], time.monotonic()
            if number == self._total // 2:
                self._halfway.set()
            try:
                await self._one(kind, number % TENANTS)
            except Lost:
                if began > self._excused_until:
                    raise
                kind = "failed during the restart"
                await asyncio.sleep(0.2)
            self.done[kind] += 1
            if self.done.total() % (self._total // SAMPLES) == 0:
                self.samples.append(self._gateway.megabytes())
                print(f"{self.done.total():>8,} requests: {self.samples[-1]:.1f} MB", flush=True)

    async def restart(self) -> None:
        await self._halfway.wait()
        self._excused_until = float("inf")
        self._rig.stop_mock()
        await asyncio.to_thread(self._rig.start_mock)
        back = time.monotonic()
        while True:
            try:
                await self._one("plain", 0)
                break
            except Lost:
                if time.monotonic() > back + SETTLE_SECONDS:
                    raise
                await asyncio.sleep(0.1)
        self._excused_until = time.monotonic()
        print(f"The upstream was killed, and served {self._excused_until - back:.1f} s after start")


async def _long_run(running: Rig, gateway: Proxy, total: int) -> bool:
    files = gateway.open_files()
    async with _session() as session, asyncio.TaskGroup() as group:
        client = Client(session, url(gateway.port), salted=gateway.salted)
        churn = _Churn(running, gateway, client, total)
        group.create_task(churn.restart())
        for _ in range(CLIENTS):
            group.create_task(churn.work())
    print(", ".join(f"{count:,} {kind}" for kind, count in churn.done.most_common()))
    for _ in range(SETTLE_SECONDS):
        await asyncio.sleep(1)
        if not (left := running.mock_count("streams")):
            break
    print(f"Open files: {files} before, {gateway.open_files()} after, idle connections included")
    quarter = SAMPLES // 4
    early = statistics.median(churn.samples[quarter : 2 * quarter])
    growth = statistics.median(churn.samples[-quarter:]) - early
    flat = f"RSS grew {growth:+.1f} MB from the second quarter to the last, against {GROWTH_MB}"
    met = _verdict(f"{left} abandoned streams still run upstream, against 0", left == 0)
    return _verdict(flat, growth <= GROWTH_MB and gateway.is_whole()) and met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the load: a trial")
    parser.add_argument("--neighbours", action="store_true", help="only the heavy tenants' loads")
    options = parser.parse_args()
    streams, requests, seconds = (200, 10_000, 2) if options.quick else (2000, 100_000, 10)
    # The gateway inherits this, and needs two sockets a stream.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < (needed := max(3 * streams, neighbours.IDLE + 500)):
        sys.exit(f"the loads need {needed:,} open files; the hard limit is {most:,}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    fair = uvloop.run(neighbours.compare(seconds))
    if options.neighbours:
        return int(not fair)
    with rig.started() as running:
        met = uvloop.run(_many_streams(running, running.kvfence(), streams))
    # A new gateway: a leak could hide in the memory that the streams left free.
    with rig.started() as running:
        flat = uvloop.run(_long_run(running, running.kvfence(), requests))
    return int(not (met and flat and fair))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except* (LabError, Lost, Wrong) as failures:
        print(failures.exceptions[0], file=sys.stderr)
    sys.exit(1)
