"""Undo what kubectl, Docker, CRI runtimes, journald and launchers do to a program's lines."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

MAX_LINE = 1 << 20
# Stands for the middle of a longer line. Both ends are kept, as a caller chooses a rid's length.
ELISION = "\0...\0"

COLOUR = r"\x1b\[[0-9;?]{0,40}[A-Za-z]"
LABEL = r"\[pod/[^/\]\s]{1,253}/[^\]\s]{1,253}\] |[A-Za-z0-9][\w.-]{0,200}+ {1,200}+\| "
_ISO = r"\d{4}-\d\d-\d\dT[\d:.,]{8,18}(?:Z|[+-]\d\d:?\d\d)?"
_JOURNAL_TIME = (
    rf"[^\W\d]{{3,5}}\.? [ \d]\d [\d:.]{{8,15}}|{_ISO}|\w{{3}} [\d-]{{10}} [\d:]{{8}} \S{{1,6}}"
    r"|\[ *\d+\.\d{6}\]|\d{10}\.\d{6}"
)
_COLOUR = re.compile(COLOUR)
_PREFIX = re.compile(
    rf"(?P<label>{LABEL})?"
    rf"(?:{_ISO} (?P<stream>stdout|stderr) (?P<tag>[PF])(?: |$)"
    rf"|(?:{_JOURNAL_TIME}) (?P<host>[\w.-]+) [\w.@/-]+(?:\[\d+\])?: "
    rf"|{_ISO} )?"
)
_CUT_JSON = re.compile(r'"(?:log|MESSAGE)" ?: ?"((?:[^"\\]++|\\u[0-9a-fA-F]{4}|\\[^u])*+)')


class Emitter(NamedTuple):
    """Whose line it is, as far as its prefix says."""

    pod: str = ""
    part: str = ""  # the container, or journald's host


class Line(NamedTuple):
    emitter: Emitter
    number: int
    text: str
    whole: bool  # False if its end may be missing


def emitter_of(label: str) -> Emitter:
    if label.startswith("[pod/"):
        return Emitter(*label[5:-2].split("/", 1))
    return Emitter(label.rstrip("| "))


class Unwrapper:
    """Strips collectors' framing from lines, in order. While `pending`, it needs every one."""

    def __init__(self) -> None:
        self.pending: dict[tuple[Emitter, str], Line] = {}
        self.formats: set[str] = set()
        self.withheld = 0  # the first line whose message journalctl left out

    def feed(self, number: int, raw: bytes, whole: bool) -> Line | None:
        text = raw.decode(errors="replace").rstrip("\r").removeprefix("\ufeff")
        prefix = _PREFIX.match(text)
        assert prefix  # every part is optional
        emitter, stream, partial = Emitter(), "", False
        if prefix.end():
            text = text[prefix.end() :]
            if prefix["label"]:
                self.formats.add("label")
                emitter = emitter_of(prefix["label"])
            elif prefix["host"]:
                emitter = Emitter("", prefix["host"])
            if prefix["stream"]:
                self.formats.add("cri")
                stream, partial = prefix["stream"], prefix["tag"] == "P"
        elif text.startswith("{"):
            try:
                record = json.loads(text)
            except (ValueError, RecursionError):
                return self._salvage(number, text)
            if isinstance(record.get("log"), str):
                self.formats.add("docker")
                text, stream = record["log"], str(record.get("stream"))
                whole, partial = True, not text.endswith("\n")
            elif "MESSAGE" in record:
                self.formats.add("journal")
                emitter = Emitter("", str(record.get("_HOSTNAME", "")))
                text, whole = self._journal_text(number, record["MESSAGE"]), True
        if self.pending and (head := self.pending.pop((emitter, stream), None)):
            number, text = head.number, head.text + text
            if len(text) > MAX_LINE:
                text = text[: MAX_LINE // 2] + ELISION + text[-MAX_LINE // 4 :]
        if partial:
            self.pending[emitter, stream] = Line(emitter, number, text, False)
            return None
        return Line(emitter, number, _plain(text), whole)

    def flush(self) -> Iterator[Line]:
        """The split lines whose last piece never came."""
        for line in self.pending.values():
            yield line._replace(text=_plain(line.text))

    def _journal_text(self, number: int, message: object) -> str:
        if isinstance(message, str):
            return message
        # journalctl writes text that has control characters as bytes, and a long one as null.
        if isinstance(message, list) and all(type(b) is int and 0 <= b < 256 for b in message):
            return bytes(message).decode(errors="replace")
        self.withheld = self.withheld or number
        return ""

    def _salvage(self, number: int, record: str) -> Line | None:
        """What there is of a JSON record that was cut."""
        if not (found := _CUT_JSON.search(record)):
            return None
        try:
            text = json.loads(f'"{found[1]}"', strict=False)
        except ValueError:
            return None
        host = re.search(r'"_HOSTNAME" ?: ?"([\w.-]+)"', record)
        emitter = Emitter("", host[1] if host else "")
        if self.pending:
            _, head = self.pending.popitem()
            number, text = head.number, head.text + text
        return Line(emitter, number, _plain(text), text.endswith("\n"))


def _plain(text: str) -> str:
    return (_COLOUR.sub("", text) if "\x1b" in text else text).rstrip("\r\n")
