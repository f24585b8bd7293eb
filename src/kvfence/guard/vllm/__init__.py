"""The guard's adapter for vLLM. Importing it loads neither vLLM nor torch."""

import sys
from importlib import import_module

from kvfence.guard.checks import Check
from kvfence.guard.errors import GuardError
from kvfence.guard.monitor import Monitor


def install(monitor: Monitor) -> None:
    if not hasattr(import_module("vllm.outputs"), "RequestError"):
        raise GuardError("this vLLM cannot give a refusal its reason: use 0.33.0 or later")
    from kvfence.guard.vllm import engine, worker

    if Check.TAGS in monitor.checks:
        worker.install(monitor)
    engine.install(monitor)
    # An API server has imported its app by now. The other processes are spared that.
    if "vllm.entrypoints.launchers.app" in sys.modules:
        from kvfence.guard.vllm import server

        server.install(monitor)
