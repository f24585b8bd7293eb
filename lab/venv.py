"""Virtual environments in the cache."""

import sys
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lab import namespace
from lab.cache import cached
from lab.supervisor import run_step


@dataclass(frozen=True)
class Venv:
    folder: Path

    @property
    def python(self) -> Path:
        return self.folder / "bin/python"

    @property
    def site(self) -> Path:
        return Path(sysconfig.get_path("purelib", "venv", {"base": str(self.folder)}))

    def create(self, through_pip: Sequence[str]) -> None:
        """pip finds a CPU build of torch where one is configured; uv reads none of its settings."""
        run_step("venv", [sys.executable, "-m", "venv", self.folder], self.folder)
        pip = [str(self.python), "-m", "pip", "install", "--no-compile"]
        run_step("pip", [*pip, *through_pip], self.folder)

    def add(self, step: str, words: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        """Install with uv, which `create` must have been given."""
        uv = [str(self.folder / "bin/uv"), "pip", "install", "--python", str(self.python)]
        run_step(step, [*uv, *words], self.folder, env)


def cached_venv(
    name: str, recipe: object, build: Callable[[Venv], None], install_command: str
) -> Path:
    def fill(folder: Path) -> None:
        namespace.require_network(install_command)
        build(Venv(folder))

    # An environment links to the interpreter that made it.
    interpreter = [sys.base_prefix, sysconfig.get_python_version(), sysconfig.get_platform()]
    return cached(name, [recipe, interpreter], fill)


def add_on(name: str, requirements: Sequence[str], install_command: str) -> Path:
    """Return a folder for PYTHONPATH that holds these packages, without their dependencies."""

    def build(folder: Path) -> None:
        namespace.require_network(install_command)
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", f"--target={folder}"]
        run_step("pip", [*pip, *requirements], folder)

    return cached(
        name, [requirements, sysconfig.get_python_version(), sysconfig.get_platform()], build
    )
