"""Folders that are slow to build, built once for each recipe."""

import fcntl
import hashlib
import json
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from lab.errors import LabError

STAMP = ".complete"


def root() -> Path:
    if chosen := os.environ.get("KVFENCE_LAB_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvfence-lab"


def has(name: str, recipe: object) -> bool:
    return (_folder(name, recipe) / STAMP).exists()


def cached(name: str, recipe: object, build: Callable[[Path], None]) -> Path:
    """Return the folder for `recipe` (any JSON value), having `build` fill it if need be."""
    folder = _folder(name, recipe)
    if (folder / STAMP).exists():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with Path(f"{folder}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            # Whoever held the lock may have finished the job.
            if not (folder / STAMP).exists():
                print(f"lab: installing {name} into {folder}", file=sys.stderr)
                # A virtual environment cannot be moved, so it is built in place and stamped last.
                if folder.exists():
                    shutil.rmtree(folder)
                folder.mkdir()
                build(folder)
                (folder / STAMP).write_text(_text(recipe))
    except OSError as error:
        raise LabError(f"cannot install {name} into {folder}: {error}") from error
    return folder


def _folder(name: str, recipe: object) -> Path:
    return root() / f"{name}-{hashlib.sha256(_text(recipe).encode()).hexdigest()[:12]}"


def _text(recipe: object) -> str:
    return json.dumps(recipe, sort_keys=True, indent=1)
