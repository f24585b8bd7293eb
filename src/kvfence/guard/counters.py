"""Figures that an engine's processes share, so that its HTTP front can tell how the guard is."""

import atexit
import mmap
import os
import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

from kvfence.guard.checks import Check
from kvfence.guard.errors import Reason

_FOLDER = "_KVFENCE_COUNTERS"  # set by the first process, and inherited by those that it starts
_HITS = "prefixes"  # a folder within it
HITS = "hits of "  # and a public prefix's label, as the name of a figure

NAMES = (
    "active",
    "failed",
    "draining",
    "screened",
    "verified",
    "refused",
    "quarantined",
    "holds_acknowledged",
    "holds_timeout",
    "held_slots",
    "quarantined_slots",
    "budget_slots",
    "hook_seconds",
    "step_seconds",
    "steps",
    *Reason,
    *(f"check_{check}" for check in Check),
)
_INDEX = {name: index for index, name in enumerate(NAMES)}


def is_first_process() -> bool:
    """Of an engine's processes on this machine. Ask before there are any counters."""
    return _FOLDER not in os.environ


def _is_on_another_machine() -> bool:
    """Ray copies the variable to workers that lack the folder. Any other fault is raised."""
    try:
        Path(os.environ[_FOLDER]).stat()
    except FileNotFoundError:
        return True
    return False


def folder() -> Path:
    if is_first_process() or _is_on_another_machine():
        path, creator = tempfile.mkdtemp(prefix="kvfence-guard-"), os.getpid()
        os.environ[_FOLDER] = path
        atexit.register(_remove, path, creator)
    return Path(os.environ[_FOLDER])


def _remove(path: str, creator: int) -> None:
    if os.getpid() == creator:  # not in a child that was forked
        shutil.rmtree(path, ignore_errors=True)


class SharedCounters:
    """One process's figures, in a mapped file: an update is a store, with no system call."""

    def __init__(self) -> None:
        with tempfile.NamedTemporaryFile(dir=folder(), delete=False) as file:
            file.truncate(8 * len(NAMES))
            self._values = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")

    def __getitem__(self, name: str) -> float:
        return self._values[_INDEX[name]]

    def __setitem__(self, name: str, value: float) -> None:
        self._values[_INDEX[name]] = value


class PrefixHits:
    """One process's count for each public prefix. The labels follow the counts in the file."""

    def __init__(self, labels: list[str]) -> None:
        (place := folder() / _HITS).mkdir(exist_ok=True)
        size = 8 * len(labels)
        with tempfile.NamedTemporaryFile(dir=place, delete=False) as file:
            file.write(bytes(size) + f"\n{' '.join(labels)}".encode())
            file.flush()
            self._values = memoryview(mmap.mmap(file.fileno(), 0))[:size].cast("d")
        Path(file.name).rename(f"{file.name}.whole")

    def count(self, index: int) -> None:
        self._values[index] += 1


def totals() -> dict[str, float]:
    """Each figure, summed over the processes."""
    sums: Counter[str] = Counter(dict.fromkeys(NAMES, 0))
    for path in folder().glob("*"):
        with suppress(OSError):
            # A file is empty for a moment while its process starts.
            if len(data := path.read_bytes()) == 8 * len(NAMES):
                sums.update(dict(zip(NAMES, memoryview(data).cast("d"), strict=True)))
    for path in (folder() / _HITS).glob("*.whole"):
        with suppress(OSError):
            data, _, labels = path.read_bytes().rpartition(b"\n")
            names = [HITS + label for label in labels.decode().split()]
            sums.update(dict(zip(names, memoryview(data).cast("d"), strict=True)))
    return dict(sums)
