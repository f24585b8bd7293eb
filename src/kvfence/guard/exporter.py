"""Serves the guard's metrics and health at an address of its own, for an engine with no server."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer

from kvfence.guard import counters
from kvfence.guard.errors import GuardError
from kvfence.guard.health import Health
from kvfence.guard.metrics import CONTENT_TYPE, exposition
from kvfence.guard.settings import PREFIX, Mode


def serve(address: tuple[str, int], mode: Mode) -> ThreadingHTTPServer:
    """On a thread that ends with the process."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10  # seconds

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                self._answer(200, exposition(mode, counters.totals()))
            elif path == "/health":
                why = Health().unfit(asked=True)
                self._answer(503 if why else 200, f"{why or 'ok'}\n")
            else:
                self._answer(404, "Only /metrics and /health are served here.\n")

        def log_message(self, format: str, *args: object) -> None:
            """A caller's text stays out of the engine's log, which `kvfence check` reads."""

        def _answer(self, status: int, text: str) -> None:
            self.send_response(status)
            self.send_header("Content-Type", CONTENT_TYPE)
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text.encode())

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        server_bind = TCPServer.server_bind  # without the look-up of this host's name

    try:
        server = Server(address, Handler)
    except OSError as error:
        raise GuardError(f"cannot listen at {PREFIX}_METRICS_ADDRESS: {error.strerror}") from None
    threading.Thread(target=server.serve_forever, name="kvfence-metrics", daemon=True).start()
    return server
