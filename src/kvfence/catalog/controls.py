"""The security controls that findings bear on. The list is in controls.toml."""

import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files


@dataclass(frozen=True)
class Control:
    id: str
    title: str
    checks: tuple[str, ...]  # ids of probes, rules and claims


@dataclass(frozen=True)
class Matrix:
    name: str  # with its version
    publisher: str
    controls: tuple[Control, ...]


@cache
def matrix() -> Matrix:
    text = files("kvfence.catalog").joinpath("controls.toml").read_text(encoding="utf-8")
    data = tomllib.loads(text)
    controls = tuple(Control(c["id"], c["title"], tuple(c["checks"])) for c in data["control"])
    return Matrix(data["matrix"], data["publisher"], controls)
