"""Runs jobs in worker processes, so that a crash spoils one job and Ctrl-C ends them all."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import TypeVar

T = TypeVar("T")

MOST_WORKERS = 2


@dataclass(frozen=True)
class Crash:
    reason: str


def run_all(jobs: Sequence[Callable[[], T]]) -> Generator[tuple[int, T | Crash], None, None]:
    """Start the jobs in order, and yield each one's index and result as it ends.

    The standard pools will not do: one hangs when a worker is killed, and the other fails every
    job and cannot be stopped.
    """
    waiting, most = deque(enumerate(jobs)), min(MOST_WORKERS, _cores())
    started: list[_Worker] = []
    idle: list[_Worker] = []
    busy: dict[_Worker, int] = {}
    try:
        while waiting or busy:
            while waiting and len(busy) < most:
                if not idle:
                    started.append(_Worker())
                    idle.append(started[-1])
                worker = idle.pop()
                busy[worker], job = waiting.popleft()
                with suppress(OSError):  # a dead worker shows when its pipe is read
                    worker.pipe.send(job)
            ready = wait([worker.pipe for worker in busy])
            for worker in [worker for worker in busy if worker.pipe in ready]:
                try:
                    result = worker.pipe.recv()
                    idle.append(worker)
                except (EOFError, OSError):
                    worker.process.join()
                    result = Crash(f"its process ended with status {worker.process.exitcode}")
                yield busy.pop(worker), result
    finally:
        for worker in started:
            worker.process.kill()
        for worker in started:
            worker.process.join()
            worker.pipe.close()


class _Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets it too, and ends this process
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(EOFError, OSError):
        while True:
            job = pipe.recv()
            try:
                result = job()
            except Exception as error:
                result = Crash(f"it raised {error!r}")
            pipe.send(result)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
