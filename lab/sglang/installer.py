"""Builds an SGLang environment from its recipe."""

import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path

from lab import system
from lab.errors import LabError
from lab.sglang.recipe import LIBRARIES, Recipe, recipe_for
from lab.venv import Venv, cached_venv


def install(version: str) -> Path:
    """Return the virtual environment of SGLang `version`, installing whatever is missing."""
    recipe = recipe_for(version)
    command = f"python -m lab install sglang {version}"
    if sys.platform != "linux":
        raise LabError("SGLang's wheels need Linux")
    # Checked every time: a cache can be restored on a machine that lacks them.
    system.provide(LIBRARIES, command)
    return cached_venv(f"sglang-{version}", asdict(recipe), partial(_build, recipe), command)


def _build(recipe: Recipe, venv: Venv) -> None:
    venv.create(recipe.through_pip)
    venv.add("dependencies", recipe.with_dependencies)
    venv.add("sglang", ["--no-deps", *recipe.without_dependencies])
    for name, text in recipe.shims.items():
        (venv.site / name).parent.mkdir(exist_ok=True)
        (venv.site / name).write_text(text)
