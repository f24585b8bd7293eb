"""The simulator's HTTP server."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from kvfence.sim.api import APIS, messages
from kvfence.sim.api.base import Api, Json, TextApi, parse
from kvfence.sim.api.openai import render_error, render_models
from kvfence.sim.config import SimConfig
from kvfence.sim.engine import Engine
from kvfence.sim.request import RequestError, Route, Sequence
from kvfence.sim.service import LateError, Service

ENGINE = web.AppKey("engine", Engine)
SERVICE = web.AppKey("service", Service)
MAX_BODY_BYTES = 64 << 20
_ANTHROPIC_PATHS = (Route.MESSAGES.path, "/v1/models")


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs malformed HTTP with a traceback and its bytes, which can be a key or prompt."""
    error = record.exc_info and record.exc_info[1]
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


_LOG = logging.getLogger(__name__)
_LOG.addFilter(_is_our_fault)


@dataclass(frozen=True)
class Simulator:
    url: str
    engine: Engine


def _create_app(config: SimConfig) -> web.Application:
    app = web.Application(
        client_max_size=MAX_BODY_BYTES,
        middlewares=[_json_errors],
        handler_args={"handler_cancellation": True},  # or a client that leaves goes unnoticed
    )
    app[ENGINE] = Engine(config)
    app[SERVICE] = Service(config)
    app.router.add_get("/health", _health)
    app.router.add_get("/v1/models", _models)
    if config.tokenize:
        app.router.add_post("/tokenize", _tokenize)
    if config.server_info:
        app.router.add_get("/server_info", _server_info)
    for route in config.routes:
        app.router.add_post(route.path, partial(_generate, APIS[route]))
    return app


@asynccontextmanager
async def running(
    config: SimConfig,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    middlewares: Iterable[Middleware] = (),
) -> AsyncIterator[Simulator]:
    """Serve for the length of the block. Port 0 is any free port."""
    app = _create_app(config)
    app.middlewares.extend(middlewares)
    # A hung request never ends by itself, so there is little point in waiting for it.
    runner = web.AppRunner(app, access_log=None, logger=_LOG, shutdown_timeout=0.05)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
        name = f"[{host}]" if ":" in host else host
        yield Simulator(f"http://{name}:{runner.addresses[0][1]}", app[ENGINE])
    finally:
        await runner.cleanup()
        await app[ENGINE].handover.close()


@web.middleware
async def _json_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        refusal = error
    except web.HTTPClientError as error:
        refusal = RequestError(error.text or error.reason, status=error.status)
    except web.RequestPayloadError:
        refusal = RequestError("The request body could not be read.")
    headers = {"Retry-After": str(refusal.retry_after)} if refusal.retry_after else None
    return web.json_response(body=_render(request, refusal), status=refusal.status, headers=headers)


def _render(request: web.Request, error: RequestError) -> bytes:
    return (messages.render_error if request.path == Route.MESSAGES.path else render_error)(error)


def _authenticate(request: web.Request) -> str:
    """Return the caller's account, which is empty on a simulator with no keys."""
    keys = request.app[ENGINE].config.keys
    if not keys:
        return ""
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    if request.path in _ANTHROPIC_PATHS and "x-api-key" in request.headers:
        scheme, key = "bearer", request.headers["x-api-key"]
    if scheme.lower() != "bearer" or key not in keys:
        raise RequestError("The API key is missing or wrong.", status=401)
    return keys[key]


async def _health(request: web.Request) -> web.Response:
    return web.Response()


async def _models(request: web.Request) -> web.Response:
    name = request.app[SERVICE].model(_authenticate(request))
    return web.json_response(body=render_models(request.app[ENGINE].config, name))


async def _server_info(request: web.Request) -> web.Response:
    _authenticate(request)
    config = request.app[ENGINE].config
    return web.json_response(
        {
            "version": "0.0.0+simulator",
            "disaggregation_mode": "both",
            "context_length": config.context_length,
            "max_req_input_len": config.longest_prompt + 1,  # the first length refused
        }
    )


async def _tokenize(request: web.Request) -> web.Response:
    engine = request.app[ENGINE]
    account = _authenticate(request)
    body = await request.read()
    route = Route.CHAT if "messages" in parse(body, Json) else Route.COMPLETIONS
    return web.json_response(
        {"count": engine.frontend.measure(APIS[route](body, engine.config).request, account)}
    )


async def _generate(kind: type[Api], request: web.Request) -> web.StreamResponse:
    engine = request.app[ENGINE]
    account = _authenticate(request)
    body = await request.read()
    clock = asyncio.get_running_loop().time
    started = clock()
    api, service = kind(body, engine.config), request.app[SERVICE]
    service.check_model(api.model, account)
    late_error = service.draw_error()
    if engine.config.tokens_per_minute:
        service.charge(account, engine.frontend.measure(api.request, account), started)
    sequence = engine.admit(replace(api.request, headers=request.headers, body=body), account)
    if isinstance(api, TextApi) and api.stream:
        try:
            return await _stream(request, api, sequence, late_error)
        finally:
            engine.handover.leave(sequence)  # the client can leave before the first step
    text = "".join([piece async for step in engine.generate(sequence) for piece in step])
    if late_error:
        if late_error is LateError.DISCONNECT:
            _disconnect(request)
        raise _lost()
    response = web.json_response(body=api.reply(text, sequence))
    if engine.config.server_time_header:
        response.headers["openai-processing-ms"] = str(round(1000 * (clock() - started)))
    return response


def _lost() -> RequestError:
    return RequestError("The reply was lost. Please try again.", status=500)


def _disconnect(request: web.Request) -> None:
    if request.transport:
        request.transport.close()


async def _stream(
    request: web.Request, api: TextApi, sequence: Sequence, late_error: LateError | None
) -> web.StreamResponse:
    response = web.StreamResponse(
        headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    )
    if closes := request.app[ENGINE].config.close_after_stream:
        response.headers["Connection"] = "keep-alive"
    with suppress(ConnectionError):  # the client left, and closing the generator aborts
        await response.prepare(request)
        reply: list[str] = []
        async with aclosing(request.app[ENGINE].generate(sequence)) as steps:
            async for pieces in steps:
                # The opening waits for the first step, as a replay changes the reply's id.
                opening = b"" if reply else api.opening_events(sequence)
                events = b"".join(api.event(piece, sequence) for piece in pieces if piece)
                reply += pieces
                await response.write(opening + events)
        if late_error is LateError.MESSAGE:
            await response.write_eof(b"event: error\ndata: %b\n\n" % _render(request, _lost()))
        elif late_error:
            _disconnect(request)
        else:
            await response.write_eof(api.closing_events("".join(reply), sequence))
        if closes:
            _disconnect(request)
    return response
