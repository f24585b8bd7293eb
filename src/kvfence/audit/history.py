"""A history: the records of one audit, in memory and as JSON Lines.

Each line's `crc` covers its values and those of every line before it, so that a lost or damaged
record cannot turn a failure into a pass. It guards against accidents, not against forgery.
"""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from kvfence.audit.records import (
    FORMAT,
    VERSION,
    Done,
    Exchange,
    Header,
    Load,
    Omitted,
    Record,
    Served,
    Step,
    Stopped,
    Unserved,
)
from kvfence.errors import InputError
from kvfence.files import WriteError, free_name, is_stream, keep_copy, write_file
from kvfence.findings import Cost
from kvfence.text import open_text
from kvfence.wire.messages import Route

MAX_LINE_CHARACTERS = 32 * 2**20
_NOT_JSON = (msgspec.DecodeError, ValueError, RecursionError)


class History:
    def __init__(self, header: Header) -> None:
        self.header = header
        self.records: list[Record] = [header]
        self.served: dict[Route, Served] = {}
        self.unserved: dict[Route, Unserved] = {}
        self.done: set[tuple[str, Route]] = set()
        self.loads: dict[Route, Load] = {}
        self.stopped: str | None = None
        self.cost = Cost()
        self.unsaved: InputError | None = None  # why its file is not whole
        self._exchanges: defaultdict[Route, list[Exchange]] = defaultdict(list)
        self._places: defaultdict[tuple[Route, Step], list[int]] = defaultdict(list)  # in those
        self._trials: dict[tuple[Route, str], dict[str, dict[int, list[Exchange]]]] = {}
        self._omitted: defaultdict[tuple[str, Route], list[str]] = defaultdict(list)

    def add(self, record: Record) -> None:
        self.records.append(record)
        match record:
            case Exchange():
                if label := record.label:
                    cases = self._trials.setdefault((record.route, label.probe), {})
                    cases.setdefault(label.case, {}).setdefault(label.trial, []).append(record)
                else:
                    exchanges = self._exchanges[record.route]
                    self._places[record.route, record.step].append(len(exchanges))
                    exchanges.append(record)
                self.cost = Cost(
                    self.cost.requests + record.attempts,
                    self.cost.prompt_tokens + record.sent_tokens * (1 + record.lost_attempts),
                    self.cost.completion_tokens + (record.completion_tokens or 0),
                )
            case Served():
                self.served[record.route] = record
            case Unserved():
                self.unserved[record.route] = record
            case Done():
                self.done.add((record.probe, record.route))
            case Load():
                self.loads[record.route] = record
            case Omitted():
                self._omitted[record.probe, record.route].append(record.what)
            case Stopped():
                self.stopped = record.reason

    def exchanges(self, route: Route, *steps: Step) -> list[Exchange]:
        """Those of discovery and the sweep."""
        exchanges = self._exchanges[route]
        if not steps:
            return list(exchanges)
        places = sorted(chain.from_iterable(self._places[route, step] for step in set(steps)))
        return [exchanges[at] for at in places]

    def cases(self, route: Route, probe: str) -> list[str]:
        return list(self._trials.get((route, probe), {}))

    def trials(self, route: Route, probe: str, case: str) -> list[list[Exchange]]:
        """The exchanges of each trial of a case, in the order sent."""
        return list(self._trials.get((route, probe), {}).get(case, {}).values())

    def sent(self, route: Route, probe: str, *cases: str) -> list[Exchange]:
        """The exchanges of all these cases' trials."""
        return [e for case in cases for trial in self.trials(route, probe, case) for e in trial]

    def omitted(self, probe: str, route: Route) -> list[str]:
        return list(self._omitted[probe, route])

    def unfinished(self, probe: str, route: Route) -> str | None:
        """Why the probe did not finish on this route, or None if it did."""
        if (probe, route) in self.done:
            return None
        return self.stopped or "the history ends before the probe did"


class HistoryFile:
    """A history on disk. Each record is flushed, so a killed audit loses at most its last.

    If the path holds an earlier history, this one grows beside it, until `finish`.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._draft: Path | None = None
        self._file: BinaryIO | None = None
        self._written = 0
        self._crc = 0
        self.replaces = not is_stream(path) and path.is_file() and path.stat().st_size > 0
        if self.replaces:
            with open_text(path) as text:
                if FORMAT not in text.read(256):
                    raise InputError(f"{path} exists and is not a history: choose another name")

    def sync(self, history: History) -> None:
        """Write the new records. A failure goes to `history.unsaved`, and the audit goes on."""
        if history.unsaved:
            return
        try:
            # Opened late, so that a mistyped URL leaves no file.
            self._file = self._file or self._open()
            self._file.writelines(map(self._line, history.records[self._written :]))
            self._file.flush()
        except OSError as error:
            history.unsaved = WriteError(self._draft or self._path, error)
        self._written = len(history.records)

    def finish(self, history: History, keep_earlier: bool = False) -> None:
        """Write the rest, and take the place of any earlier history."""
        self.sync(history)
        self.close()
        if not self._draft or history.unsaved:
            return
        try:
            if keep_earlier:
                keep_copy(self._path)
            write_file(self._path, self._draft.read_bytes())
            self._draft.unlink()
        except (WriteError, OSError) as error:
            history.unsaved = InputError(f"{error}. This run's history is in {self._draft}")

    def _open(self) -> BinaryIO:
        if not self.replaces:
            return self._path.open("wb")
        self._draft = free_name(self._path.with_name(f"{self._path.name}.partial"))
        self._draft.touch(self._path.stat().st_mode & 0o777, exist_ok=False)
        return self._draft.open("wb")

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # only what `sync` failed to write, and reported, is left
                self._file.close()

    def _line(self, record: Record) -> bytes:
        fields = msgspec.to_builtins(record)
        self._crc = _crc(json.dumps(fields), self._crc)[0]
        # ASCII, so that a cut never falls inside a character.
        return (
            json.dumps({**fields, "crc": f"{self._crc:08x}"}, separators=(",", ":")).encode()
            + b"\n"
        )


def _crc(line: str, before: int) -> tuple[int, Any]:
    """The line's checksum, and the one that it states. Spacing and key order do not count."""
    fields = json.loads(line, parse_int=float)
    stated = fields.pop("crc", None)
    fields.pop("text", None)  # replies may be taken out before a history is handed on
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode(), before), stated


def read_history(path: Path) -> History:
    lines = _lines(path)
    number, line = next(lines, (0, ""))
    history = History(_header(path, line))
    # A history that another program wrote need not have checksums.
    crc = _checked(f"{path}:{number}", line, 0 if _crc(line, 0)[1] is not None else None)
    decoder = msgspec.json.Decoder(Record)
    next_id = 1
    for number, line in lines:
        try:
            record = decoder.decode(line)
        except _NOT_JSON as error:
            whole = line.endswith("\n") and line.rstrip().endswith("}")
            cut = not (whole or isinstance(error, msgspec.ValidationError))
            if cut and next(lines, None) is None:
                break  # the audit was killed in the middle of its last record
            raise InputError(f"{path}:{number}: damaged record: {error}") from None
        if isinstance(record, Header):
            raise InputError(f"{path}:{number}: a second history starts here: split the file")
        if isinstance(record, Exchange):
            # A lost line could be the very one that showed the leak.
            if record.id != next_id:
                raise InputError(f"{path}:{number}: expected request {next_id}, not {record.id}")
            next_id += 1
        crc = _checked(f"{path}:{number}", line, crc)
        history.add(record)
    return history


def _checked(where: str, line: str, before: int | None) -> int | None:
    """The checksum so far, or None in a history that has none."""
    with suppress(*_NOT_JSON):
        crc, stated = _crc(line, before or 0)
        if stated == (None if before is None else f"{crc:08x}"):
            return None if before is None else crc
    raise InputError(f"{where}: wrong checksum: this record was changed, or one before it is lost")


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with open_text(path) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), 1):
            if len(line) == MAX_LINE_CHARACTERS:
                raise InputError(f"{path}:{number}: the line is over {len(line) >> 20} MiB")
            if line.strip():
                yield number, line


def _header(path: Path, line: str) -> Header:
    try:
        first = msgspec.json.decode(line)
    except _NOT_JSON:
        first = None
    if not isinstance(first, dict) or first.get("format") != FORMAT:
        raise InputError(f"{path} is not a history written by `kvfence audit --history`")
    if isinstance(version := first.get("version"), int) and version != VERSION:
        raise InputError(
            f"{path} has history format {version}, and this kvfence reads"
            f" format {VERSION}: upgrade kvfence"
        )
    try:
        header = msgspec.convert(first, Header)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: damaged header: {error}") from None
    if not (header.probes and header.routes and header.accounts):
        raise InputError(f"{path}: damaged header: it names no probe, route or account")
    return header
