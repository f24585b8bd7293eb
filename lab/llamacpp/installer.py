"""Installs conda-forge's llama.cpp, and converts models for it."""

import hashlib
import shutil
from pathlib import Path

from lab import namespace
from lab.cache import cached
from lab.errors import LabError
from lab.supervisor import run_step
from lab.venv import Venv, cached_venv

COMMAND = "python -m lab install llamacpp"
PACKAGE = "llama.cpp=9222=cpu*"

CONVERTER = Path(__file__).with_name("convert.py")
CONVERTER_NEEDS = ("gguf", "ml-dtypes", "safetensors")


def install() -> Path:
    """Return the prefix that holds `bin/llama-server`, installing whatever is missing."""
    prefix = cached("llamacpp", PACKAGE, _create) / "prefix"
    _converter_tools()  # now, so that converting a model needs no network
    return prefix


def to_gguf(model: Path) -> Path:
    """Return the Llama model in that folder as a GGUF file."""

    def convert(folder: Path) -> None:
        argv = (_converter_tools().python, "-I", CONVERTER, model, folder / "model.gguf")
        run_step("convert", argv, folder)

    # A user's folder can change in place.
    files = {str(path): path.stat().st_mtime_ns for path in model.iterdir() if path.is_file()}
    recipe = [files, CONVERTER_NEEDS, hashlib.sha256(CONVERTER.read_bytes()).hexdigest()]
    return cached("gguf", recipe, convert) / "model.gguf"


def _create(folder: Path) -> None:
    namespace.require_network(COMMAND)
    if shutil.which("micromamba") is None:
        raise LabError("llama.cpp comes from conda-forge: install micromamba and put it on PATH")
    argv = ["micromamba", "create", "--yes", f"--prefix={folder / 'prefix'}"]
    run_step("create", [*argv, "--override-channels", "--channel=conda-forge", PACKAGE], folder)


def _converter_tools() -> Venv:
    def build(venv: Venv) -> None:
        venv.create(CONVERTER_NEEDS)

    return Venv(cached_venv("gguf-tools", CONVERTER_NEEDS, build, COMMAND))
