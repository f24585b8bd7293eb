"""The matrix as Markdown, and its place in the docs."""

from collections.abc import Mapping
from enum import StrEnum

from benchmarks.matrix.cases import CASES, Cell, Result
from docgen.markdown import section
from lab.errors import LabError

_PLACE = section("make matrix")


class Defence(StrEnum):
    BARE = "Bare"
    GATEWAY = "Gateway"
    GUARD = "Guard"
    BOTH = "Both"


Column = Mapping[str, Cell]  # by case
Matrix = Mapping[str, Mapping[Defence, Column]]  # by engine


def render(matrix: Matrix) -> str:
    rows = [["Case", "Engine", *Defence, "Chat, with both"], ["---"] * (3 + len(Defence))]
    for case in sorted(CASES):
        for engine, columns in sorted(matrix.items()):
            chat = "Served" if columns[Defence.BOTH][case].chat else "**Not served**"
            rows.append([case, engine, *(_word(columns[each][case]) for each in Defence), chat])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def place(page: str, table: str) -> str:
    """Put the table in the page. Rows of engines that it lacks are kept."""
    if len(places := _PLACE.findall(page)) != 1:
        raise LabError("the page needs one `<!-- make matrix -->` line, and an `<!-- end -->`")
    old, new = (text.splitlines(keepends=True) for text in (places[0][1], table))
    rows = {tuple(row.split("|")[1:3]): row for row in old[2:] + new[2:]}
    filled = "".join([*new[:2], *sorted(rows.values())])
    return _PLACE.sub(lambda match: match["start"] + filled, page)


def holds(matrix: Matrix) -> bool:
    """Whether every case had an answer, and both defences together were safe and served chat."""
    return all(
        cell.result is Result.SAFE and cell.chat
        if defence is Defence.BOTH
        else cell.result is not Result.UNKNOWN
        for columns in matrix.values()
        for defence, column in columns.items()
        for cell in column.values()
    )


def _word(cell: Cell) -> str:
    mark = {Result.EXPOSED: "**", Result.CLOSED: "*"}.get(cell.result, "")
    return f"{mark}{cell.word}{mark}"
