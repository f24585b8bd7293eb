"""Accepts connections, runs a handler for each request, and times out stalled ones."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from ssl import SSLContext

from kvfence.gateway.http.connection import ClientConnection
from kvfence.gateway.http.request import ClientLeft, HttpRequest
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.settings import Limits

Handler = Callable[[HttpRequest], Awaitable[None]]

BACKLOG = 4096
_FAILED = Refusal(500, "internal_error", "The gateway failed to handle the request.")
_log = logging.getLogger("kvfence.gateway")


class Server:
    _listener: asyncio.Server

    def __init__(self, handler: Handler, limits: Callable[[], Limits]) -> None:
        self.limits = limits
        self.connections: set[ClientConnection] = set()
        self.stopping = False
        self._handler = handler
        self._loop = asyncio.get_running_loop()
        self._tasks: dict[HttpRequest, asyncio.Task[None]] = {}

    async def listen(self, sock: socket.socket, ssl: SSLContext | None) -> None:
        self._listener = await self._loop.create_server(
            lambda: ClientConnection(
                self._opened, self._start, self.connections.discard, self.limits
            ),
            sock=sock,
            backlog=BACKLOG,
            ssl=ssl,
            ssl_handshake_timeout=self.limits().client_idle_seconds if ssl else None,
        )
        self._sweep()

    async def shutdown(self, seconds: float) -> None:
        """Stop accepting, give requests `seconds` to finish, then cut them."""
        self.stopping = True
        self._listener.close()
        for connection in list(self.connections):
            connection.stop()
        deadline = self._loop.time() + seconds
        while (self._tasks or self.connections) and self._loop.time() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        self._timer.cancel()
        for connection in list(self.connections):
            connection.drop()
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.sleep(0)  # transports close their sockets on the next turn

    def _opened(self, connection: ClientConnection) -> None:
        self.connections.add(connection)
        if self.stopping:
            connection.stop()

    def _start(self, request: HttpRequest) -> None:
        self._tasks[request] = self._loop.create_task(self._handle(request))

    async def _handle(self, request: HttpRequest) -> None:
        answer = _FAILED
        try:
            await self._handler(request)
        except ClientLeft:
            pass
        except Refusal as refusal:
            answer = refusal
        except Exception as error:
            # Its message may quote a prompt or a key.
            _log.error("a request failed with %s", type(error).__name__)
        finally:
            del self._tasks[request]
            if request.started:
                request.cut()
            else:
                request.respond(answer.status, answer.body(None))

    def _sweep(self) -> None:
        idle_seconds = self.limits().client_idle_seconds
        self._timer = self._loop.call_later(min(1, max(0.01, idle_seconds / 4)), self._sweep)
        now = self._loop.time()
        for connection in list(self.connections):
            connection.sweep(now, idle_seconds)


async def serve(
    handler: Handler,
    sock: socket.socket,
    *,
    ssl: SSLContext | None = None,
    limits: Callable[[], Limits] = Limits,
) -> Server:
    server = Server(handler, limits)
    await server.listen(sock, ssl)
    return server
