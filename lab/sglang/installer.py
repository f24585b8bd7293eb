"""Builds an SGLang environment from its recipe."""

import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path

from lab import system
from lab.errors import LabError
from lab.sglang.modes import SHIMMED_VERSION
from lab.sglang.recipe import LIBRARIES, NIXL, Recipe, recipe_for
from lab.venv import Venv, add_on, cached_venv


def install(version: str) -> Path:
    """Return the virtual environment of SGLang `version`, installing whatever is missing."""
    recipe = recipe_for(version)
    command = f"python -m lab install sglang {version}"
    if sys.platform != "linux":
        raise LabError("SGLang's wheels need Linux")
    # Checked every time: a cache can be restored on a machine that lacks them.
    system.provide(LIBRARIES, command)
    return cached_venv(f"sglang-{version}", asdict(recipe), partial(_build, recipe), command)


def install_with_extras(version: str) -> Path:
    """As `install`, and also what that release's modes need, while there is a network."""
    folder = install(version)
    if version == SHIMMED_VERSION:
        install_nixl()
    return folder


def install_nixl() -> Path:
    """Return a folder for PYTHONPATH that holds NIXL."""
    return add_on("nixl", NIXL, f"python -m lab install sglang {SHIMMED_VERSION}")


def _build(recipe: Recipe, venv: Venv) -> None:
    venv.create(recipe.through_pip)
    venv.add("dependencies", recipe.with_dependencies)
    venv.add("sglang", ["--no-deps", *recipe.without_dependencies])
    for name, text in recipe.shims.items():
        (venv.site / name).parent.mkdir(exist_ok=True)
        (venv.site / name).write_text(text)
