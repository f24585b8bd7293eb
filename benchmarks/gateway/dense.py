"""One tenant's latency while another sends dense bodies: python -m benchmarks.gateway.dense"""

import asyncio
import statistics
import sys
import time

import aiohttp
import uvloop

from benchmarks.gateway import client, rig
from benchmarks.gateway.client import TIMEOUT, Request
from benchmarks.stamp_cost import DENSE
from kvfence.wire.messages import Route
from lab.errors import LabError
from lab.loopback import url

SIZE = 4_000_000
SERVED_SIZE = 800_000  # most shapes are refused at the full size, so each is sent at both
SENDERS = 14
SECONDS = 1.5
TARGET = 2.0  # the most that the mean may be, as a multiple of that beside plain text
_OTHER = {"authorization": f"Bearer {client.key(0)}"}


async def _latencies(port: int, route: Route, bodies: list[bytes]) -> list[float]:
    headers = {"authorization": f"Bearer {client.key(1)}"}
    async with aiohttp.ClientSession(timeout=TIMEOUT) as session:

        async def flood(body: bytes) -> None:
            while True:
                async with session.post(url(port) + route.path, data=body, headers=headers) as got:
                    await got.read()

        floods = [asyncio.create_task(flood(bodies[n % len(bodies)])) for n in range(SENDERS)]
        found = []
        until = time.monotonic() + SECONDS
        while (start := time.monotonic()) < until:
            # The gateway answers this itself, so the busy mock is not measured.
            async with session.get(url(port) + "/v1/models", headers=_OTHER) as got:
                got.raise_for_status()
            found.append(time.monotonic() - start)
            await asyncio.sleep(0.005)
        for task in floods:
            task.cancel()
        await asyncio.wait(floods)
        return found


def _text(size: int) -> bytes:
    return Request.make(size).body


def main() -> int:
    plain = (Route.CHAT, _text)
    means = {}
    print(f"{'ms, beside':<18}{'median':>8}{'mean':>8}{'longest':>9}{'worker MB':>11}")
    with rig.started() as running:
        proxy = running.kvfence()
        for name, (route, build) in {"plain text": plain, **DENSE}.items():
            found = uvloop.run(_latencies(proxy.port, route, [build(SIZE), build(SERVED_SIZE)]))
            means[name] = statistics.mean(found)
            times = (statistics.median(found), means[name], max(found))
            cells = "".join(f"{each * 1e3:>8.1f}" for each in times)
            print(f"{name:<18}{cells}{proxy.megabytes('VmHWM'):>12.0f}")
    return int(max(means.values()) > TARGET * means["plain text"])


if __name__ == "__main__":
    try:
        sys.exit(main())
    except LabError as failure:
        sys.exit(str(failure))
