"""Reads back what `--format json` wrote."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kvfence.errors import InputError
from kvfence.findings import Report
from kvfence.report.json import SCHEMA
from kvfence.text import read_text

MAX_CHARACTERS = 1 << 28
_HINT = "Save one with --format json from audit, judge, check or verify"
_HISTORY = re.compile(r'\s*\{[^{}\n]*"format": ?"kvfence-history"')


@dataclass(frozen=True)
class Run:
    """One command's results, and what to call them."""

    name: str
    report: Report

    @property
    def command(self) -> str:
        return self.report.command


def load_all(files: Iterable[Path]) -> list[Run]:
    """Each file once. If two share a name, all go by their paths."""
    paths = list({os.path.realpath(path): path for path in files}.values())
    runs = [load(path) for path in paths]
    if len({run.name for run in runs}) < len(runs):
        return [Run(str(path), run.report) for path, run in zip(paths, runs, strict=True)]
    return runs


def load(path: Path) -> Run:
    text = read_text(path, MAX_CHARACTERS)
    if not text.strip():
        raise InputError(f"{path} is empty. {_HINT}")
    if _HISTORY.match(text):
        raise InputError(
            f"{path} is an audit's history, not its result."
            " Make one from it with `kvfence judge FILE --format json`"
        )
    try:
        document = json.loads(text)
        fields = document if isinstance(document, dict) else {}
        if "findings" not in fields and fields.get("schema", SCHEMA) == SCHEMA:
            raise InputError(f"{path} is not a kvfence result. {_HINT}")
        if fields.get("schema") != SCHEMA:
            raise InputError(f"{path}: this kvfence reads only results with schema {SCHEMA}")
        return Run(path.name, msgspec.convert(document, Report))
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not a kvfence result: {error}") from None
    except ValueError as error:
        raise InputError(f"{path} is not JSON: {error}. {_HINT}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
