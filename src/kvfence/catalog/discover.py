"""Finds the rules and the probes, so that neither needs a list kept by hand."""

from importlib import import_module
from pkgutil import iter_modules
from typing import TypeVar

T = TypeVar("T")


def discover(package: str, kind: type[T]) -> dict[str, T]:
    """The `RULE` (for the kind `Rule`) of each module in a package, by its `id`.

    Subpackages and modules named `_*` are helpers. Any other module without one is an error,
    since a check that is silently left out would read as a clean result.
    """
    found: dict[str, T] = {}
    name = kind.__name__.upper()
    for module in iter_modules(import_module(package).__path__):
        if module.ispkg or module.name.startswith("_"):
            continue
        members = vars(import_module(f"{package}.{module.name}"))
        if kind.__module__ == members["__name__"]:
            continue
        if name not in members or members[name].id in found:
            raise ValueError(f"{package}.{module.name} needs a {name} with an id of its own")
        found[members[name].id] = members[name]
    return found
