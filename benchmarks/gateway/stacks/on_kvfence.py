"""The gateway's own server and pool: httptools on uvloop."""

import asyncio
import socket
import sys

import uvloop

from benchmarks.gateway.stacks import stamped
from kvfence.gateway.http import HttpPool, HttpRequest, serve
from kvfence.gateway.settings import Limits


async def _serve(port: int, upstream: str) -> None:
    pool, limits = HttpPool(upstream), Limits()

    async def handle(call: HttpRequest) -> None:
        if call.method == "GET":
            call.respond(200, b"{}")
            return
        body, _ = stamped(await call.read())
        seconds = limits.upstream_idle_seconds
        await pool.relay(call, call.path, [], body, idle_seconds=seconds, scope="one")

    await serve(handle, socket.create_server(("127.0.0.1", port)), ssl=None, limits=lambda: limits)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1]), sys.argv[2]))
