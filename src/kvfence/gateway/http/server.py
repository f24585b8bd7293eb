"""Accepts connections, runs a handler for each request, and times out stalled ones."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from ssl import SSLContext

from kvfence.gateway.http.cap import ConnectionCap, most_connections
from kvfence.gateway.http.connection import ClientConnection
from kvfence.gateway.http.request import ClientLeft, HttpRequest
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.settings import Limits

Handler = Callable[[HttpRequest], Awaitable[None]]

BACKLOG = 4096
_FAILED = Refusal(500, "internal_error", "The gateway failed to handle the request.")
_log = logging.getLogger("kvfence.gateway")


class Server:
    _stop_listening: Callable[[], object]

    def __init__(self, handler: Handler, limits: Callable[[], Limits]) -> None:
        self.limits = limits
        self.connections: set[ClientConnection] = set()
        self.stopping = False
        self._handler = handler
        self._loop = asyncio.get_running_loop()
        self._tasks: dict[HttpRequest, asyncio.Task[None]] = {}
        self._handshakes: set[asyncio.Task[None]] = set()
        allowed = most_connections()
        self._cap = ConnectionCap(lambda: limits().connections or allowed)

    async def listen(self, sock: socket.socket, ssl: SSLContext | None) -> None:
        if ssl is None:
            listener = await self._loop.create_server(self._connection, sock=sock, backlog=BACKLOG)
            self._stop_listening = listener.close
        else:
            sock.setblocking(False)
            sock.listen(BACKLOG)
            accepting = self._loop.create_task(self._accept_tls(sock, ssl))
            accepting.add_done_callback(lambda _: sock.close())
            self._stop_listening = accepting.cancel
        self._sweep()

    async def _accept_tls(self, sock: socket.socket, ssl: SSLContext) -> None:
        """`create_server` hides a connection until its handshake ends, and so from the cap."""
        while True:
            try:
                client, _ = await self._loop.sock_accept(sock)
            except OSError:  # out of files, or the client has gone
                await asyncio.sleep(0.01)
                continue
            handshake = self._loop.create_task(self._shake_hands(client, ssl))
            self._handshakes.add(handshake)
            handshake.add_done_callback(self._handshakes.discard)
            handshake.add_done_callback(self._cap.remove)
            await asyncio.sleep(0)  # a task that never starts would not close its socket
            if not handshake.done():
                self._cap.add(handshake, handshake.cancel)

    async def _shake_hands(self, client: socket.socket, ssl: SSLContext) -> None:
        seconds = self.limits().client_idle_seconds
        with suppress(OSError):
            await self._loop.connect_accepted_socket(
                self._connection, client, ssl=ssl, ssl_handshake_timeout=seconds
            )

    async def shutdown(self, seconds: float) -> None:
        """Stop accepting, give requests `seconds` to finish, then cut them."""
        self.stopping = True
        self._stop_listening()
        for handshake in self._handshakes:
            handshake.cancel()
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

    def _connection(self) -> ClientConnection:
        identify = self._cap.identify
        return ClientConnection(self._opened, identify, self._start, self._closed, self.limits)

    def _closed(self, connection: ClientConnection) -> None:
        self.connections.discard(connection)
        self._cap.remove(connection)

    def _opened(self, connection: ClientConnection) -> None:
        self.connections.add(connection)
        self._cap.add(connection, connection.drop)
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
