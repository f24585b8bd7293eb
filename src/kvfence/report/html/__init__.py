"""Results as one HTML page, which has no script and loads nothing."""

from base64 import b64encode
from collections.abc import Sequence
from hashlib import sha256
from importlib.resources import files

from markupsafe import Markup

from kvfence.findings import Report
from kvfence.report.html.charts import charts_of
from kvfence.report.html.svg import SIGNS, WIDTH
from kvfence.report.merged import Merged
from kvfence.report.saved import Run
from kvfence.report.template import template
from kvfence.text import printable


def page(runs: Sequence[Run]) -> str:
    style = files("kvfence.report").joinpath("templates/report.css").read_text("utf-8")
    html = template("report.html", _shown).render(
        merged=Merged(runs),
        charts_of=charts_of,
        width=WIDTH,
        signs=SIGNS,
        style=Markup(style),
        style_hash=b64encode(sha256(style.encode()).digest()).decode(),
    )
    # As ASCII, the page survives any terminal's or shell's encoding.
    return html.encode("ascii", "xmlcharrefreplace").decode()


def render(report: Report) -> str:
    return page([Run(report.command, report)])


def _shown(value: object) -> str:
    return value if isinstance(value, Markup) else printable(str(value))
