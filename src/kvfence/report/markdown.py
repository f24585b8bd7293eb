"""Merged results as Markdown, for a ticket or a pull request."""

import re
from collections.abc import Sequence

from kvfence.report.merged import Merged
from kvfence.report.merged.template import fill
from kvfence.report.saved import Run
from kvfence.text import printable

# Inline markup, what starts a block, and what GitHub would link.
_MARKUP = re.compile(r"[\\`*_\[\]<>#|~&$@]|^[-+=]|(?<=\d)[.)](?= |$)|:(?=//)|(?<=www)\.", re.I)


def page(runs: Sequence[Run]) -> str:
    return fill("report.md", Merged(runs), _escaped)


def _escaped(value: object) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(str(value)).strip())
