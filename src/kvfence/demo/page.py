"""The report that the demo leaves behind. It replaces only an earlier one of its own."""

import os
from collections.abc import Sequence
from pathlib import Path

from kvfence.errors import InputError
from kvfence.files import write_file
from kvfence.report.html import page
from kvfence.report.saved import Run

MARK = b"<!-- Written by kvfence demo, which replaces this file when it runs again. -->\n"


def require_ours(path: Path) -> None:
    if os.path.lexists(path) and not _is_ours(path):
        raise InputError(
            f"{path} exists and is not an earlier demo's report: move it, or give --output"
        )


def write(path: Path, runs: Sequence[Run]) -> None:
    content = MARK + page(runs).encode()
    require_ours(path)
    write_file(path, content)


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return file.read(len(MARK)) == MARK
    except OSError:
        return False
