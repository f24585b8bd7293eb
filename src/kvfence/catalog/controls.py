"""The security controls that findings bear on. The list is in controls.toml."""

from dataclasses import dataclass
from functools import cache

from kvfence.catalog import read_data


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
    data = read_data("controls.toml")
    controls = tuple(Control(c["id"], c["title"], tuple(c["checks"])) for c in data["control"])
    return Matrix(data["matrix"], data["publisher"], controls)
