"""The entry points that SGLang and vLLM call in each of their processes."""

import functools
from importlib import import_module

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
        monitor = Monitor(read_settings())
    except Exception as error:  # an engine would log it, and serve unguarded
        give_up(mode, error)
        return
    try:
        import_module(f"kvfence.guard.{engine}").install(monitor)
    except Exception as error:
        monitor.fail(error)
