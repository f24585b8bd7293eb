"""Serves a watch's metrics and its latest report. No request starts or changes anything."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from kvfence.errors import cannot_listen
from kvfence.report import json
from kvfence.watch.metrics import WatchCollector
from kvfence.watch.watcher import Watcher


def create_app(watcher: Watcher) -> web.Application:
    registry = CollectorRegistry()
    registry.register(WatchCollector(watcher))

    async def metrics(request: web.Request) -> web.Response:
        encode, content_type = choose_encoder("text/plain")
        return web.Response(body=encode(registry), headers={"Content-Type": content_type})

    async def health(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def report(request: web.Request) -> web.Response:
        if latest := watcher.state.report:
            return web.json_response(text=json.render(latest))
        return web.json_response({"error": "the first run has not ended"}, status=503)

    app = web.Application()
    app.add_routes(
        [web.get("/metrics", metrics), web.get("/healthz", health), web.get("/report", report)]
    )
    return app


@asynccontextmanager
async def serving(watcher: Watcher, host: str, port: int) -> AsyncIterator[str]:
    """Serve for the length of the block, which gets the URL. Port 0 is any free port."""
    # With no logger of its own, a malformed request would put a traceback among the runs' lines.
    quiet = logging.Logger(__name__, logging.CRITICAL)
    runner = web.AppRunner(create_app(watcher), access_log=None, logger=quiet, shutdown_timeout=1)
    await runner.setup()
    name = f"[{host}]" if ":" in host else host
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except (OSError, UnicodeError) as error:  # a malformed host name raises UnicodeError
            raise cannot_listen(f"{name}:{port}", error) from None
        yield f"http://{name}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
