"""Tables and marked sections in Markdown."""

import re
from collections.abc import Iterable, Sequence


def section(marker: str) -> re.Pattern[str]:
    """Matches, as `body`, the text between the comment `marker` and the next `<!-- end -->`."""
    return re.compile(rf"(?P<start><!-- {marker} -->\n)(?P<body>.*?)(?=<!-- end -->)", re.DOTALL)


def table(heads: Sequence[str], rows: Iterable[Iterable[object]]) -> list[str]:
    return [_row(heads), "|---" * len(heads) + "|", *map(_row, rows)]


def _row(cells: Iterable[object]) -> str:
    texts = (" ".join(str(cell).split()).replace("|", "\\|") for cell in cells)
    return f"| {' | '.join(texts)} |"
