"""Runs processes in groups of their own, and leaves none behind."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from lab.errors import LabError

POLL_SECONDS = 0.1
TAIL_LINES = 25
TAIL_BYTES = 6000

# Leaves a watcher in the group, blocked on a pipe that only the supervisor can write to. However
# the supervisor dies, even by SIGKILL, the pipe closes and the watcher kills the group. It also
# keeps the group's id from being reused after the leader has exited.
TETHER = 'exec 3<&0 </dev/null; ({ read -r _ <&3; kill -s KILL 0; } &); exec "$@" 3<&-'

Argv = Sequence[str | Path]


@dataclass(frozen=True)
class Node:
    name: str
    log: Path
    process: subprocess.Popen[bytes]

    def has_logged(self, text: str) -> bool:
        return text.encode() in self.log.read_bytes()

    def failure(self, what: str) -> LabError:
        lines = self.log.read_bytes()[-TAIL_BYTES:].decode(errors="replace").splitlines()
        tail = "\n".join(f"  | {line}" for line in lines[-TAIL_LINES:] or ["(empty)"])
        return LabError(f"{self.name} {what}. The end of {self.log}:\n{tail}")

    def death(self) -> LabError:
        status = self.process.returncode
        if status < 0:
            return self.failure(f"was killed by signal {-status}")
        return self.failure(f"exited with status {status}")

    def stop(self) -> None:
        # Engines keep nothing worth saving, and a hung one would sit out a polite signal.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        assert self.process.stdin is not None
        self.process.stdin.close()
        self.process.wait()


class Supervisor:
    """Owns the nodes started through it, until its `with` block ends."""

    def __init__(self, logs: Path, env: Mapping[str, str] | None = None) -> None:
        self._logs = logs
        self._env = env
        self._nodes: list[Node] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._nodes:
            self._nodes.pop().stop()

    def start(self, name: str, argv: Argv) -> Node:
        log = self._logs / f"{name}.log"
        try:
            with log.open("wb") as output:
                process = subprocess.Popen(
                    ["/bin/sh", "-c", TETHER, name, *argv],
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    env=self._env,
                    start_new_session=True,
                )
        except OSError as error:
            raise LabError(f"cannot start {name}: {error}") from error
        node = Node(name, log, process)
        self._nodes.append(node)
        return node

    def wait(self, node: Node, ready: Callable[[], bool], timeout: float) -> None:
        """Wait until `ready()`. Fails as soon as any node dies, not only this one."""
        deadline = time.monotonic() + timeout
        while True:
            for other in self._nodes:
                if other.process.poll() is not None:
                    raise other.death()
            if ready():
                return
            if time.monotonic() >= deadline:
                raise node.failure(f"was not ready after {timeout:g} s")
            time.sleep(POLL_SECONDS)


def run_step(name: str, argv: Argv, logs: Path, env: Mapping[str, str] | None = None) -> None:
    """Run one command to its end. It is tethered, so a cut install cannot write into the next."""
    with Supervisor(logs, env) as supervisor:
        node = supervisor.start(name, argv)
        if node.process.wait() != 0:
            raise node.death()
