"""What a slow command is doing, on standard error. A quick one says nothing."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

FIRST_LINE_SECONDS, LINE_SECONDS = 2.0, 5.0


@contextmanager
def status_lines(status: str) -> Iterator[Callable[[str], None]]:
    """Gives a function that sets the status. A thread prints it, however long one step takes."""
    started, done = time.monotonic(), threading.Event()

    def update(text: str) -> None:
        nonlocal status
        status = text

    def tick() -> None:
        wait = FIRST_LINE_SECONDS
        while not done.wait(wait):
            with suppress(OSError, ValueError):  # a full disk or a closed stream ends no check
                print(f"{status} ({time.monotonic() - started:.0f} s)", file=sys.stderr, flush=True)
            wait = LINE_SECONDS

    thread = threading.Thread(target=tick, daemon=True)
    if sys.stderr is not None:  # print would fall back to standard output
        thread.start()
    try:
        yield update
    finally:
        done.set()
        if thread.is_alive():
            thread.join()
