"""Loads a format's template. Every value in it goes through the format's `finalize`."""

from collections.abc import Callable
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from kvfence import __version__
from kvfence.report.documents.controls import CREDIT
from kvfence.report.merged import describe, ids_by_label

_SHARED = {
    "describe": describe,
    "ids_by_label": ids_by_label,
    "credit": CREDIT,
    "version": __version__,
    "max_locations": 4,
}


@cache
def template(name: str, finalize: Callable[[object], str]) -> Template:
    environment = Environment(
        loader=PackageLoader("kvfence.report"),
        autoescape=name.endswith(".html"),
        finalize=finalize,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(name, globals=_SHARED)
