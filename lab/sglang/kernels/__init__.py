"""Stands in for the package `sgl_kernel`, which has no AVX2 build, on SGLang's path.

The kernels that the tiny families and speculation call are plain torch here, written from their
call sites and never compared with the real ones. Any other kernel raises if it is called.
"""

import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import torch

from . import attention, copies, delta_rule, speculation

_KERNELS: dict[str, Callable[..., Any]] = {
    name: getattr(module, name)
    for module in (attention, copies, delta_rule, speculation)
    for name in module.__all__
}


def _without_scales(kernel: Callable[..., Any], at: int) -> Callable[..., Any]:
    return lambda *args: kernel(*args[:at], 1.0, 1.0, *args[at:])


if version("sglang") == "0.5.19":  # it passes no scales for keys and values
    for _name, _at in ("extend_attention_cpu", 6), ("decode_attention_cpu", 3):
        _KERNELS[_name] = _without_scales(_KERNELS[_name], _at)

# SGLang reaches a kernel as an operator, or by importing it from here or from a submodule.
for _name, _kernel in _KERNELS.items():
    setattr(torch.ops.sgl_kernel, _name, _kernel)
for _name in ("kvcacheio", "mamba", "speculative"):
    sys.modules[f"{__name__}.{_name}"] = sys.modules[__name__]


def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_args: object, **_kwargs: object) -> None:
        raise NotImplementedError(f"the lab has no CPU build of sgl_kernel.{name}")

    return _KERNELS.get(name, missing)
