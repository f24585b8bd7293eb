"""The process from which forked nodes come. It is kept for this program's next deployment."""

import atexit
import socket
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

# -P keeps this folder's modules off the engine's path.
SCRIPT = ("-P", str(Path(__file__).with_name("script.py")))
# Variables that no engine reads while it is imported, so nodes may differ in them.
READ_LATER = ("KVFENCE_", "LAB_", "PYTEST_")


class ForkServer:
    """A Python that has imported `modules` under `env`. Nodes outlive it."""

    def __init__(self, python: Path, env: Mapping[str, str], modules: Sequence[str]) -> None:
        self._setup = python, env, modules
        self._folder = tempfile.TemporaryDirectory(prefix="kvfence-fork-")
        self.address = f"{self._folder.name}/socket"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self.address)
            listener.listen()
            self._process = subprocess.Popen(
                [python, *SCRIPT, "--serve", str(listener.fileno()), *modules],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                env=env,
                start_new_session=True,
            )

    def serves(self, python: Path, env: Mapping[str, str], modules: Sequence[str]) -> bool:
        return (python, env, modules) == self._setup and self._process.poll() is None

    def stop(self) -> None:
        with self._process:
            self._process.kill()
        self._folder.cleanup()


_kept: list[ForkServer] = []  # at most one: each holds most of a gigabyte


def launcher(python: Path, env: Mapping[str, str], modules: Sequence[str]) -> list[str]:
    """In place of `python -m`: arguments for `python` that fork with `modules` imported."""
    env = {name: value for name, value in env.items() if not name.startswith(READ_LATER)}
    if not (_kept and _kept[0].serves(python, env, modules)):
        _stop()
        _kept.append(ForkServer(python, env, modules))
    return [*SCRIPT, _kept[0].address]


@atexit.register
def _stop() -> None:
    while _kept:
        _kept.pop().stop()
