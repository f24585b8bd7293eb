"""Builds a vLLM environment from its makers' source release."""

import os
import shutil
import sys
import sysconfig
from dataclasses import asdict
from functools import partial
from pathlib import Path

from lab import system
from lab.errors import LabError
from lab.supervisor import run_step
from lab.venv import Venv, add_on, cached_venv
from lab.vllm import kernels
from lab.vllm.recipe import BUILD_LIBRARIES, LIBRARIES, TRITON, Recipe, recipe_for


def install(version: str) -> Path:
    """Return the virtual environment of vLLM `version`, installing whatever is missing."""
    recipe = recipe_for(version)
    command = f"python -m lab install vllm {version}"
    if sys.platform != "linux":
        raise LabError("vLLM's CPU kernels need Linux")
    # Checked every time: a cache can be restored on a machine that lacks them.
    system.provide(LIBRARIES, command)
    build = partial(_build, recipe, command)
    folder = cached_venv(f"vllm-{version}", asdict(recipe), build, command)
    kernels.alias(Venv(folder))
    return folder


def install_with_extras(version: str) -> Path:
    """As `install`, and also what the V2 model runner needs, while there is a network."""
    folder = install(version)
    install_triton(version)
    return folder


def install_triton(version: str) -> Path:
    return add_on("triton", TRITON, f"python -m lab install vllm {version}")


def _build(recipe: Recipe, command: str, venv: Venv) -> None:
    _require_toolchain()
    system.provide(BUILD_LIBRARIES, command)
    venv.create(recipe.through_pip)
    env = {
        **os.environ,
        "PATH": f"{venv.python.parent}:/usr/bin:/bin",
        # Install the Python package alone: no kernels, and not the optional Rust front end.
        "VLLM_TARGET_DEVICE": "empty",
        "VLLM_VERSION_OVERRIDE": recipe.version,
        "CARGO": "/bin/false",
        "RUSTC": "/bin/false",
    }
    source = _fetch(recipe.version, venv, env)
    overrides = source.with_name("overrides.txt")
    overrides.write_text("\n".join(recipe.overrides))
    declared = [f"--override={overrides}", "-r", str(source / "requirements/common.txt")]
    venv.add("dependencies", [*declared, *recipe.with_dependencies], env)
    venv.add("vllm", ["--no-deps", "--no-build-isolation", str(source)], env)
    venv.add("nixl", ["--no-deps", *recipe.without_dependencies], env)
    venv.add("router", [recipe.router], env)
    kernels.build(recipe, venv, source)
    shutil.rmtree(source.parent)


def _require_toolchain() -> None:
    if shutil.which("g++") is None or not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise LabError(
            "building vLLM needs g++ and Python's headers. On Debian or Ubuntu: "
            "sudo apt-get install g++ python3-dev"
        )


def _fetch(version: str, venv: Venv, env: dict[str, str]) -> Path:
    folder, name = venv.folder / "source", f"vllm-{version}"
    download = [str(venv.python), "-m", "pip", "download", "--no-deps", "--no-build-isolation"]
    download += ["--no-binary=vllm", f"--dest={folder}", f"vllm=={version}"]
    run_step("download", download, venv.folder, env)
    run_step("unpack", ["tar", "-xzf", folder / f"{name}.tar.gz", "-C", folder], venv.folder)
    return folder / name
