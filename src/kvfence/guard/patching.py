"""Wraps an engine's functions, having checked that they are the ones that the guard expects."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

from kvfence.guard.errors import GuardError

Original: TypeAlias = Callable[..., Any]  # a wrapper's first argument


def require(owner: Any, name: str, *parameters: str) -> Any:
    """The attribute, if it is there and its parameters after `self` begin with these."""
    found = getattr(owner, name, None)
    where = f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
    if found is None:
        raise GuardError(f"the hooks do not fit this engine version: it has no {where}")
    if parameters:
        actual = [each for each in inspect.signature(found).parameters if each != "self"]
        if tuple(actual[: len(parameters)]) != parameters:
            raise GuardError(
                f"the hooks do not fit this engine version: {where} takes "
                f"({', '.join(actual)}), not ({', '.join(parameters)})"
            )
    return found


def around(owner: Any, name: str, wrapper: Callable[..., Any], *parameters: str) -> None:
    """Replace a class's, module's or object's function by `wrapper(original, *its arguments)`."""
    original = require(owner, name, *parameters)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    # A class would otherwise pass its instance to what was a static or class method.
    unbound = isinstance(inspect.getattr_static(owner, name, None), staticmethod | classmethod)
    setattr(owner, name, staticmethod(wrapped) if unbound and inspect.isclass(owner) else wrapped)
