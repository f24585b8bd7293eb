"""The access log: a JSON line for each decision and event. It is given no prompt, key or salt."""

import os
import re
import threading
import time
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec

# A reader that stalls must neither stop the gateway nor fill its memory.
MAX_PENDING_LINES = 20_000
_FLUSH_SECONDS = 0.1
_MAX_FIELD = 200
_STEP = re.compile(r"[A-Za-z_][A-Za-z_-]{0,39}\d{0,2}(\[\d+\])*", re.ASCII).fullmatch


def field_name(param: str) -> str:
    """A field's path, fit for the log. The caller wrote it, so what is not like a name is `?`."""
    return ".".join(step if _STEP(step) else "?" for step in param[:_MAX_FIELD].split("."))


class AccessLog:
    def __init__(self, descriptor: int, worker: int = 0) -> None:
        self.dropped = 0
        self._descriptor = descriptor
        self._worker = worker
        self._pending: deque[tuple[float, dict[str, Any]]] = deque()
        self._closing = threading.Event()
        self._writer = threading.Thread(target=self._write_on, daemon=True)
        self._writer.start()

    def write(self, entry: dict[str, Any]) -> None:
        if len(self._pending) < MAX_PENDING_LINES:
            self._pending.append((time.time(), entry))
        else:
            self.dropped += 1

    def close(self) -> None:
        self._closing.set()
        self._writer.join(2)

    def _write_on(self) -> None:
        while not self._closing.wait(_FLUSH_SECONDS):
            self._flush()
        self._flush()

    def _flush(self) -> None:
        batch = b""
        while self._pending:
            when, entry = self._pending.popleft()
            stamped = {"time": datetime.fromtimestamp(when, UTC), "worker": self._worker, **entry}
            try:
                line = msgspec.json.encode(stamped) + b"\n"
            except UnicodeError:
                self.dropped += 1
                continue
            # Only so much goes into a pipe whole, between other workers' lines.
            if len(batch) + len(line) > 4096:
                self._send(batch)
                batch = b""
            batch += line
        self._send(batch)

    def _send(self, data: bytes) -> None:
        with suppress(OSError):
            while data:
                data = data[os.write(self._descriptor, data) :]
        self.dropped += data.count(b"\n")
