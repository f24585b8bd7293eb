"""One process's guard: whether it is on, what it has seen, and what happens when it breaks."""

import functools
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import ParamSpec, TypeVar

from kvfence.guard import counters
from kvfence.guard.errors import GuardError, Reason
from kvfence.guard.settings import Check, Mode, Settings

EXIT_STATUS = 78  # EX_CONFIG
RESTART_STATUS = 75  # EX_TEMPFAIL
_P = ParamSpec("_P")
_R = TypeVar("_R")


def say(line: str) -> None:
    """Not through `logging`, which an engine may not have set up yet, or may have turned down."""
    # A log that is closed or full must not keep the guard from stopping an engine.
    with suppress(OSError, ValueError):
        print(f"kvfence guard {line}", file=sys.stderr, flush=True)


def give_up(mode: Mode, error: BaseException) -> None:
    say(f"failed: {_describe(error)}")
    if mode is Mode.ENFORCE:
        os._exit(EXIT_STATUS)


class Monitor:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.enforcing = settings.mode is Mode.ENFORCE
        self.checks = settings.wanted  # until the node's role leaves only those in force
        self.counters = counters.SharedCounters()
        self.counts = True  # False on all ranks but one, which see the same requests
        self.broken = False
        self._depth = 0

    def activate(self, coverage: dict[str, object]) -> None:
        if not self.broken:
            self.counters["active"] = 1
            for check in self.checks:
                self.counters[f"check_{check}"] = 1
            fields = coverage | {check: int(check in self.checks) for check in Check}
            covered = " ".join(f"{name}={value}" for name, value in fields.items())
            say(f"active: mode={self.settings.mode} {covered}")

    def count(self, figure: str, amount: float = 1) -> None:
        if self.counts:
            self.counters[figure] += amount

    def refuses(self, request: str, reason: Reason) -> bool:
        """Record the reason, and say whether to end the request. Its id is the caller's text."""
        self.count(reason)
        if self.enforcing:
            self.count("refused")
        say(f"{'refused' if self.enforcing else 'would refuse'} {request[:64]!a}: {reason}")
        return self.enforcing

    def fail(self, error: BaseException) -> None:
        """Stop the engine, or when observing, stop the guard. An engine would swallow a raise."""
        self.broken = True
        self.counters["failed"] = 1
        give_up(self.settings.mode, error)

    def hook(self, function: Callable[_P, _R]) -> Callable[_P, _R | None]:
        """Time the guard's own code, and fail if it raises. None means that it did not run."""

        @functools.wraps(function)
        def guarded(*args: _P.args, **kwargs: _P.kwargs) -> _R | None:
            if self.broken:
                return None
            self._depth += 1
            start = perf_counter()
            try:
                return function(*args, **kwargs)
            except Exception as error:
                self.fail(error)
                return None
            finally:
                self._depth -= 1
                if not self._depth:
                    self.count("hook_seconds", perf_counter() - start)

        return guarded


def _describe(error: BaseException) -> str:
    """Another's exception may quote a prompt or a salt, so give only its type and place."""
    if isinstance(error, GuardError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    places = " from ".join(f"{Path(f.filename).name}:{f.lineno}" for f in reversed(frames))
    return f"{type(error).__name__} at {places}"
