"""Processes that parse dense bodies, since a thread would keep the interpreter's lock."""

import asyncio
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from kvfence.gateway.fair_queue import FairQueue, to_its_end
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.stamp import Parsed, dense, parse
from kvfence.gateway.stamp.parsing import count_marks
from kvfence.wire.messages import Route

_IDLE_SECONDS = 60
_NICENESS = 10
# The loop still spends about this on each message or part. Pausing for several times as long
# keeps dense bodies to a small share of it.
_PAUSE_PER_OBJECT = 10e-6


class ParserProcess:
    """One process, started when it is needed and ended when idle. Tenants take turns at it."""

    def __init__(self) -> None:
        self._queue = FairQueue(1, 1)
        self._process: subprocess.Popen[bytes] | None = None
        self._idle: asyncio.TimerHandle | None = None
        self._free_at = 0.0

    async def parse(self, tenant: str, route: Route, body: bytes, **options: Any) -> Parsed:
        loop = asyncio.get_running_loop()
        async with self._queue.turn(tenant):
            await asyncio.sleep(max(0, self._free_at - loop.time()))
            if self._idle:
                self._idle.cancel()
            try:
                answer = await to_its_end(asyncio.to_thread(self._ask, (route, body, options)))
            finally:
                self._idle = loop.call_later(_IDLE_SECONDS, self.close)
            if isinstance(answer, Parsed):
                self._free_at = loop.time() + _PAUSE_PER_OBJECT * answer.objects
                return answer
        raise Refusal(*answer)

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            threading.Thread(target=_reap, args=(process,), daemon=True).start()

    def _ask(self, job: object) -> Any:
        try:
            if self._process is None or self._process.poll() is not None:
                self.close()
                self._process = _start()
            pipes: Any = self._process
            pickle.dump(job, pipes.stdin)
            pipes.stdin.flush()
            return pickle.load(pipes.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            self.close()
            return 503, "parser_failed", "The gateway could not read the body. Please retry."


def _start() -> subprocess.Popen[bytes]:
    # It gets none of the gateway's secrets, and a traceback could quote a prompt.
    kept = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**kept, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
    )


def _reap(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:  # leaving the block closes its pipes and waits
        pass


def _answer(route: Route, body: bytes, options: dict[str, Any]) -> object:
    try:
        count_marks(body)  # this bounds the memory that decoding takes
        return dense.pack(parse(route, body, **options), options.get("table"))
    except Refusal as refusal:
        return refusal.status, refusal.code, refusal.message, refusal.param


def _serve() -> None:
    """Answer until the worker closes the pipe. Signals to the group are the worker's business."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    os.nice(_NICENESS)
    gc.freeze()
    gc.disable()  # it would walk a growing body again and again
    with suppress(EOFError):
        while True:
            sys.stdout.buffer.write(pickle.dumps(_answer(*pickle.load(sys.stdin.buffer))))
            sys.stdout.buffer.flush()
            gc.collect()


if __name__ == "__main__":
    _serve()
