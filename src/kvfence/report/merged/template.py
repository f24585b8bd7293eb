"""Fills the template of a format, which says how text is kept as text."""

from collections.abc import Callable

from jinja2 import Environment, PackageLoader, StrictUndefined

from kvfence import __version__
from kvfence.report.documents.controls import CREDIT
from kvfence.report.merged import Merged, describe

MAX_LOCATIONS = 4


def fill(name: str, merged: Merged, finalize: Callable[[object], str], **more: object) -> str:
    environment = Environment(
        loader=PackageLoader("kvfence.report"),
        autoescape=name.endswith(".html"),
        finalize=finalize,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(name).render(
        merged=merged,
        describe=describe,
        credit=CREDIT,
        version=__version__,
        max_locations=MAX_LOCATIONS,
        **more,
    )
