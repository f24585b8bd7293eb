"""The gateway's own worker, on a free port, as `kvfence gateway init` would set it up."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import structs

from kvfence.errors import OutageError
from kvfence.gateway.access_log import AccessLog
from kvfence.gateway.config import Config, load
from kvfence.gateway.init import init
from kvfence.gateway.worker import Worker
from kvfence.wire.account import Account
from kvfence.wire.messages import Route

TENANTS = ("tenant-a", "tenant-b")


@asynccontextmanager
async def gateway_before(
    upstream: str, routes: Sequence[Route], nodes: Sequence[str] = (), seconds: float = 30.0
) -> AsyncIterator[tuple[str, tuple[Account, ...]]]:
    """Yield the gateway's URL and two tenants' accounts, once it has proved its salts."""
    with ExitStack() as stack:
        path = Path(stack.enter_context(TemporaryDirectory()), "kvfence.toml")
        keys = init(path, upstream, TENANTS, nodes=nodes)
        config = _serving_only(routes, path)
        log = os.open(os.devnull, os.O_WRONLY)
        stack.callback(os.close, log)
        worker = Worker(path, config, stack.enter_context(closing(AccessLog(log))))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with worker.serving(listener):
            await _until_ready(worker, seconds)
            yield url, tuple(Account(name, key) for name, key in keys.items())


def _serving_only(routes: Sequence[Route], path: Path) -> Config:
    """Each route costs a proof, which on a real engine with no GPU takes a minute."""
    config = load(path)
    upstreams = tuple(structs.replace(u, routes=tuple(routes)) for u in config.settings.upstream)
    return replace(config, settings=structs.replace(config.settings, upstream=upstreams))


async def _until_ready(worker: Worker, seconds: float) -> None:
    clock = asyncio.get_running_loop().time
    deadline = clock() + seconds
    while reasons := worker.pipeline.not_ready:
        if clock() > deadline:
            raise OutageError(f"the demo's gateway did not get ready: {'; '.join(reasons)}")
        await asyncio.sleep(0.05)
