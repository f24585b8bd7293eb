"""The guard's adapter for vLLM. Importing it loads neither vLLM nor torch."""

import sys

from kvfence.guard.checks import Check
from kvfence.guard.monitor import Monitor
from kvfence.guard.vllm import releases


def install(monitor: Monitor) -> None:
    releases.require_recent()
    from kvfence.guard.vllm import engine, worker

    if Check.TAGS in monitor.checks:
        worker.install(monitor)
    engine.install(monitor)
    # An API server has imported its app by now. The other processes are spared that.
    if "vllm.entrypoints.launchers.app" in sys.modules:
        from kvfence.guard.vllm import server

        server.install(monitor)
