"""Compiles vLLM's AVX2 kernels.

vLLM's own CPU build clones oneDNN from GitHub. A float32 model needs none of it, so the lab calls
the compiler itself and leaves oneDNN's operators unregistered.
"""

import os
import sysconfig
from pathlib import Path

from lab.errors import LabError
from lab.supervisor import run_step
from lab.venv import Venv
from lab.vllm.recipe import EXTENSION, PRECOMPILED, Recipe

ONEDNN_OPERATOR = 'ops.def("release_dnnl_matmul_handler'

# The library registers its operators as it loads, then fails as a module. vLLM ignores that too.
_ALIAS = f"""\
import contextlib

with contextlib.suppress(ImportError):
    import vllm.{EXTENSION}
"""


def build(recipe: Recipe, venv: Venv, source: Path) -> None:
    cpu, torch = source / "csrc/cpu", venv.site / "torch"

    def step(name: str, *argv: str | Path) -> None:
        run_step(name, ["env", "-C", cpu, *argv], venv.folder)

    step("dispatch", venv.python, "generate_cpu_attn_dispatch.py")
    (cpu / "bindings.cpp").write_text(without_onednn((cpu / "torch_bindings.cpp").read_text()))
    (cpu / "units.txt").write_text("".join(f"{unit}.cpp\n" for unit in recipe.units))
    headers = (
        source / "csrc",
        torch / "include",
        torch / "include/torch/csrc/api/include",
        sysconfig.get_path("include"),
    )
    each_unit = ("xargs", "-a", "units.txt", "-n1", f"-P{len(os.sched_getaffinity(0))}")
    compiler = ("g++", "-c", *recipe.compile_flags, *(f"-I{each}" for each in headers))
    if PRECOMPILED in compiler:
        (cpu / PRECOMPILED).write_text("#include <torch/all.h>\n")
        step("precompile", *(each for each in compiler if each != "-include"))
    step("compile", *each_unit, *compiler)
    objects = [f"{Path(unit).name}.o" for unit in recipe.units]
    library = venv.site / f"vllm/{EXTENSION}.abi3.so"
    step("link", "g++", "-shared", "-o", library, *objects, f"-L{torch}/lib", *recipe.link_flags)


def without_onednn(bindings: str) -> str:
    """Cut out the `#if` block that registers oneDNN's operators."""
    before, found, after = bindings.partition(ONEDNN_OPERATOR)
    head, opened, _ = before.rpartition("\n#if ")
    _, closed, tail = after.partition("\n#endif")
    if not (found and opened and closed):
        raise LabError("cannot find the oneDNN block in vLLM's torch_bindings.cpp")
    return head + tail


def alias(venv: Venv) -> None:
    """On a CPU with AVX-512, vLLM imports its kernels by other names. Lead those to this build."""
    for name in ("_C", "_C_AVX512"):
        if not (module := venv.site / f"vllm/{name}.py").exists():
            module.write_text(_ALIAS)
