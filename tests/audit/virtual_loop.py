"""An event loop with a virtual clock, whose own servers can be reached through memory.

The clock moves only when every task is waiting for a timer. So a latency is exactly what the
server slept, however busy the machine is, and a hang of a minute costs nothing.
"""

import asyncio
import selectors

import aiohttp

_HIGH_WATER = 1 << 18  # bytes that a connection holds before its writer must wait


class _SkippingSelector(selectors.DefaultSelector):
    now = 0.0
    idle_sockets = 1  # the loop's own, and those that only listen

    def select(self, timeout=None):
        if timeout is None:
            events = super().select(10)
            assert events, "every task is waiting, and no timer is set"
            return events
        connected = len(self.get_map()) > self.idle_sockets
        if not (timeout or connected):
            return []
        # Loopback delivers at once. Before a jump that could end in a timeout, make sure.
        events = super().select(0.005 if timeout > 5 else 0)
        if not events:
            self.now += timeout
        return events


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _SkippingSelector()
        self.servers = {}
        super().__init__(self._clock)

    def time(self):
        return self._clock.now

    async def create_server(self, protocol_factory, *args, **kwargs):
        server = await super().create_server(protocol_factory, *args, **kwargs)
        for listener in server.sockets:
            self.servers[listener.getsockname()[:2]] = server, protocol_factory
        return server

    def _start_serving(self, *args, **kwargs):
        super()._start_serving(*args, **kwargs)
        self._clock.idle_sockets += 1

    def _stop_serving(self, sock):
        super()._stop_serving(sock)
        self._clock.idle_sockets -= 1


class _MemoryTransport(asyncio.Transport):
    """One end of a connection. What is written in one turn of the loop arrives in the next."""

    def __init__(self, loop, protocol):
        super().__init__()
        self._loop, self._protocol = loop, protocol
        self.peer = None
        self._unread = bytearray()
        self._closing = self._due = self._reading_paused = self._writing_paused = False

    def write(self, data):
        if self._closing or self.peer._closing:
            return
        self.peer._unread += data
        self.peer._wake()
        if len(self.peer._unread) > _HIGH_WATER and not self._writing_paused:
            self._writing_paused = True
            self._protocol.pause_writing()

    def is_closing(self):
        return self._closing

    def close(self):
        if not self._closing:
            self._closing = True
            self._loop.call_soon(self._protocol.connection_lost, None)
            self.peer._wake()

    abort = close

    def pause_reading(self):
        self._reading_paused = True

    def resume_reading(self):
        self._reading_paused = False
        self._wake()

    def _wake(self):
        if not (self._due or self._closing) and (self._unread or self.peer._closing):
            self._due = True
            self._loop.call_soon(self._deliver)

    def _deliver(self):
        self._due, peer = False, self.peer
        if self._closing or self._reading_paused:
            return
        if not self._unread:
            self._protocol.eof_received()
            self.close()
            return
        data = bytes(self._unread)
        self._unread.clear()
        self._protocol.data_received(data)
        if peer._closing:
            self._wake()
        elif peer._writing_paused:
            peer._writing_paused = False
            peer._protocol.resume_writing()


class MemoryConnector(aiohttp.TCPConnector):
    """Reaches a server of the same `VirtualLoop` with the same bytes, but with no socket."""

    async def _create_connection(self, req, traces, timeout):
        loop = asyncio.get_running_loop()
        server, accept = loop.servers.get((req.url.host, req.url.port), (None, None))
        if req.proxy or req.is_ssl() or not (server and server.is_serving()):
            return await super()._create_connection(req, traces, timeout)
        client, handler = self._factory(), accept()
        near, far = _MemoryTransport(loop, client), _MemoryTransport(loop, handler)
        near.peer, far.peer = far, near
        client.connection_made(near)
        handler.connection_made(far)
        return client
