"""`python -m benchmarks.matrix`, in the lab's namespace. `make matrix` does the set-up."""

import argparse
import sys
from pathlib import Path

from benchmarks.matrix import table
from benchmarks.matrix.run import measure
from benchmarks.matrix.setups import SETUPS
from kvfence.errors import InputError
from kvfence.findings import ExitStatus
from lab import LabError
from lab.deployment import log_folder


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.matrix")
    parser.add_argument("--only", action="append", choices=SETUPS, help="run just this engine")
    parser.add_argument("--write", type=Path, metavar="PAGE", help="put the table in this page")
    options = parser.parse_args()
    if options.write:
        table.place(options.write.read_text(encoding="utf-8"), "")  # fail before the long part
    folder = log_folder(None)
    print(f"Engines' logs and audits' histories go to {folder}", file=sys.stderr)
    names = dict.fromkeys(options.only or SETUPS)
    matrix = {SETUPS[name].title: measure(SETUPS[name], folder / name) for name in names}
    print(drawn := table.render(matrix), end="")
    if options.write:
        page = table.place(options.write.read_text(encoding="utf-8"), drawn)
        options.write.write_text(page, encoding="utf-8")
    return ExitStatus.CLEAN if table.holds(matrix) else ExitStatus.FAILED


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (InputError, LabError, OSError) as error:
        print(error, file=sys.stderr)
        sys.exit(ExitStatus.BAD_INPUT)
