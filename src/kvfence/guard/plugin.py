"""The entry points that SGLang and vLLM call in each of their processes."""

import functools
from importlib import import_module

from kvfence.guard import counters
from kvfence.guard.monitor import Monitor, give_up
from kvfence.guard.settings import Mode, read_mode, read_settings


def sglang() -> None:
    _load("sglang")


def vllm() -> None:
    _load("vllm")


@functools.cache
def _load(engine: str) -> None:
    mode = Mode.ENFORCE  # what a misspelt mode is taken for
    try:
        if (mode := read_mode()) is Mode.OFF:
            return
        is_first = counters.is_first_process()
        monitor = Monitor(read_settings())
    except Exception as error:  # an engine would log it, and serve unguarded
        give_up(mode, error)
        return
    try:
        if is_first and (address := monitor.settings.metrics_address):
            import_module("kvfence.guard.exporter").serve(address, mode)
        import_module(f"kvfence.guard.{engine}").install(monitor)
    except Exception as error:
        monitor.fail(error)
