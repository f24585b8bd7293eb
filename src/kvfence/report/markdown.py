"""Merged results as Markdown, for a ticket or a pull request."""

import re
from collections.abc import Sequence

from kvfence.report.merged import Merged
from kvfence.report.merged.template import template
from kvfence.report.saved import Run
from kvfence.text import printable

# Inline markup, what starts a block, and what GitHub would link.
_MARKUP = re.compile(r"[\\`*_\[\]<>#|~&$@]|^[-+=]|:(?=//)|(?<=www)\.", re.IGNORECASE)
_LIST_NUMBER = re.compile(r"^(\d+)([.)])(?= |$)")


def page(runs: Sequence[Run]) -> str:
    return template("report.md", _escaped).render(merged=Merged(runs))


def _escaped(value: object) -> str:
    text = _MARKUP.sub(r"\\\g<0>", printable(str(value)).strip())
    return _LIST_NUMBER.sub(r"\1\\\2", text)
