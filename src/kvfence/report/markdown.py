"""Merged results as Markdown, for a ticket or a pull request."""

from collections.abc import Sequence

from kvfence.report.markup import escape
from kvfence.report.merged import Merged
from kvfence.report.saved import Run
from kvfence.report.template import template


def page(runs: Sequence[Run]) -> str:
    return template("report.md", escape).render(merged=Merged(runs))
