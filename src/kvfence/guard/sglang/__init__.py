"""The guard inside SGLang."""

import multiprocessing
import sys
from importlib import import_module

from kvfence.guard.monitor import Monitor

_PARTS = {"scheduler": "managers.scheduler", "server": "entrypoints.engine"}


def install(monitor: Monitor) -> None:
    """A spawned process has already imported what it will run, and is spared the other part."""
    # The front's part goes wherever an `Engine` or its HTTP server runs.
    first = multiprocessing.parent_process() is None
    for part, engine_module in _PARTS.items():
        if first or f"sglang.srt.{engine_module}" in sys.modules:
            import_module(f"{__name__}.{part}").install(monitor)
