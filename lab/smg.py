"""smg, the router that succeeds sglang-router. It is not in any engine's environment."""

from pathlib import Path

from lab.venv import Venv, cached_venv

VERSION = "1.13.0"
_NEEDS = [f"smg=={VERSION}"]


def install() -> Path:
    def build(venv: Venv) -> None:
        venv.create(_NEEDS)

    return cached_venv(f"smg-{VERSION}", _NEEDS, build, "python -m lab install smg")
