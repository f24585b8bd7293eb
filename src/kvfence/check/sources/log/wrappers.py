"""Take the engine's line out of whatever wraps it, layer by layer."""

import json
import re
from collections.abc import Iterator

from kvfence.check.sources.log import emitters, records
from kvfence.check.sources.log.emitters import Emitter
from kvfence.check.sources.log.header import MESSAGE, REJECTION, Line, may_hold_message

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
    rf"(?:(?={_ISO} +[A-Z]{{4,5}} [\w.:<>]+: )"  # Dynamo's own
    rf"|{_ISO} (?P<stream>stdout|stderr) (?P<tag>[PF])(?: |$)"
    rf"|(?:{_JOURNAL_TIME}) (?P<host>[\w.-]+ [\w.@/-]+)(?:\[\d+\])?: "
    rf"|{_ISO} )?"
)
_MAX_LAYERS = 6
_MAX_PREFIX = 2000
_DOCKER_PIECE = 16384
_DOCKER_KEYS = re.compile(r"log|stream|time|attrs\..*")
_QUOTED_CELL = re.compile(r'(?:^|([,;\t]))"(?:[^"]|"")*+$')
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_BAR = re.compile(r"(?:/s|s/it)[^\]\r]{0,80}\] *$")
_COMMENT = re.compile(r"\s*(?:#(?!\d+ \d)|//|echo |printf )")
# What follows these may be a caller's words.
_QUOTING = re.compile(r'INFO: +\S+ - "|(?<![\w.])[\w.]+(?:Error|Exception): ')


class Unwrapper:
    """Strips collectors' framing from lines, in order. While `pending`, it needs every one."""

    def __init__(self, *, any_prefix: bool = True) -> None:
        self.pending: dict[tuple[Emitter, str], Line] = {}
        self.formats: set[str] = set()
        self.pods: dict[str, None] = {}  # those that no label at a line's start names
        self.lost: dict[str, int] = {}  # why a message is missing, and the first such line
        self._any_prefix = any_prefix
        self._columns: tuple[str, list[str]] | None = None

    def survey(self, block: bytes) -> None:
        """Learn from the lines ahead what one line alone does not show."""
        if "docker" not in self.formats and block.startswith(b"{") and b'\\n"' in block:
            self.formats.add("docker")  # records end with a line feed, so one without is a piece
        if "surveyed" not in self.formats:
            self.formats.add("surveyed")
            rows = block[: 1 << 14].decode(errors="replace").splitlines()[:10]
            self._columns = next(filter(None, map(records.headings, rows)), None)

    def feed(self, number: int, raw: bytes, whole: bool) -> Iterator[Line]:
        text = raw.decode(errors="replace").rstrip("\r").removeprefix("\ufeff")
        return self._peel(Line(Emitter(), number, text, whole), 0)

    def flush(self) -> Iterator[Line]:
        """The split lines whose last piece never came."""
        while self.pending:
            yield from self._peel(self.pending.pop(next(iter(self.pending))), 1)

    def _peel(self, line: Line, depth: int) -> Iterator[Line]:
        line = line._replace(text=_plain(line.text))
        text, prefix = line.text, _PREFIX.match(line.text)
        assert prefix  # every part is optional
        if depth >= _MAX_LAYERS:
            yield line
        elif prefix.end():
            emitter = Emitter(scope=prefix["host"] or "")
            if prefix["label"]:
                self.formats.add("label")
                emitter = emitters.of_label(prefix["label"])
            line = _inside(line, emitter, text[prefix.end() :], prefix[0])
            if prefix["stream"]:
                self.formats.add("cri")
                yield from self._joined(line, prefix["stream"], prefix["tag"] == "P", depth)
            else:
                yield from self._peel(line, depth + 1)
        elif text.startswith("{") and not text.startswith("{}") and '"' in text[:3]:
            yield from self._json(line, depth)
        elif not depth and _STRING.fullmatch(text) and MESSAGE.search(text):
            yield from self._json(line, depth)  # what jq prints without -r
        elif (found := MESSAGE.search(text)) and found.start() and self._any_prefix:
            yield from self._unknown(line, found.start(), depth)
        else:
            yield line

    def _unknown(self, line: Line, start: int, depth: int) -> Iterator[Line]:
        """A line whose message starts at `start`, after something of no fixed form."""
        text, prefix = line.text, line.text[:start]
        cell = _QUOTED_CELL.search(prefix[-_MAX_PREFIX:]) if "{" not in prefix else None
        if _COMMENT.match(prefix):
            yield line
        elif not depth and self._columns and (row := records.row(text, *self._columns)):
            yield from self._record(line, row, depth)
        elif (brace := prefix.find('{"')) >= 0 and prefix[brace + 2 : brace + 3] != '"':
            inner = _inside(line, emitters.of_prefix(prefix[:brace]), text[brace:], prefix)
            yield from self._json(inner, depth)
        elif re.search(r'\w="(?:[^"\\]|\\.)*+$', prefix):
            cut = not line.whole or text.replace("\\\\", "").replace('\\"', "").count('"') % 2
            yield from self._record(line._replace(whole=not cut), records.pairs(text), depth)
        elif cell or '{""' in prefix or prefix.endswith("\t"):
            delimiter = "\t" if "\t" in prefix else ";" if cell and cell[1] == ";" else ","
            others = records.cells(text, delimiter) or [text[start:]]
            inner_text = next(filter(MESSAGE.search, others), text[start:])
            rest = " ".join(other for other in others if other != inner_text)
            inner = _inside(line, emitters.of_prefix(rest), inner_text, rest)
            yield from self._peel(inner, depth + 1)
        elif len(prefix.partition("\r")[0]) > _MAX_PREFIX:
            yield line
        else:
            if quoting := _QUOTING.search(prefix, 0, _MAX_PREFIX):
                start, prefix = quoting.start(), prefix[: quoting.start()]
            # A progress bar leaves its line open, so the next message follows it directly.
            prefix = "" if "\r" not in prefix and _BAR.search(prefix) else prefix.partition("\r")[0]
            yield self._noted(_inside(line, emitters.of_prefix(prefix), text[start:], prefix))

    def _json(self, line: Line, depth: int) -> Iterator[Line]:
        if len(line.text) > 1 << 16 and not self.pending and not may_hold_message(line.text):
            return  # large JSON of another kind, which is costly to walk
        try:
            value, _ = json.JSONDecoder(strict=False).raw_decode(line.text)
        except (ValueError, RecursionError):
            if ELISION in line.text:
                self.lost.setdefault("long", line.number)
            if self.pending:
                _, head = self.pending.popitem()
                rest = records.pairs(line.text).get("log", "")
                yield from self._peel(head._replace(text=head.text + rest), depth + 1)
            else:
                fields = records.pairs(line.text)
                yield from self._record(line._replace(whole=False), fields, depth)
            return
        for fields in records.flattened(value):
            yield from self._record(line._replace(whole=True), fields, depth)

    def _record(self, line: Line, fields: records.Fields, depth: int) -> Iterator[Line]:
        entry = records.entry(fields)
        if "MESSAGE" in fields:
            self.formats.add("journal")
        if not (entry and REJECTION.search(entry.text or "")) and not line.whole:
            # The record was cut, and a rejection must not vanish with what was misread.
            yield from [line] if REJECTION.search(line.text) else []
        if entry is None:
            return
        if entry.text is None:
            self.lost.setdefault("withheld", line.number)
            return
        line = self._noted(_inside(line, entry.emitter, entry.text, entry.time or ""))
        piece = "P" in (fields.get("logtag"), fields.get("_p"))
        piece |= fields.get("CONTAINER_PARTIAL_MESSAGE") == "true"
        if "log" in fields and line.whole and not entry.text.endswith("\n"):
            docker = "docker" in self.formats and all(map(_DOCKER_KEYS.fullmatch, fields))
            piece |= docker or len(entry.text.encode(errors="replace")) == _DOCKER_PIECE
        yield from self._joined(line, str(fields.get("stream")), piece, depth)

    def _joined(self, line: Line, stream: str, piece: bool, depth: int) -> Iterator[Line]:
        if head := self.pending.pop((line.emitter, stream), None):
            text = head.text + line.text
            if len(text) > MAX_LINE:
                if REJECTION.search(text, MAX_LINE // 2):
                    self.lost.setdefault("long", head.number)
                text = text[: MAX_LINE // 2] + ELISION + text[-MAX_LINE // 4 :]
            line = line._replace(number=head.number, text=text)
        if piece:
            self.pending[line.emitter, stream] = line._replace(whole=False)
            return
        for text in line.text.rstrip("\n").split("\n"):
            yield from self._peel(line._replace(text=text), depth + 1)

    def _noted(self, line: Line) -> Line:
        if line.emitter.pod and len(self.pods) < 32:
            self.pods[line.emitter.pod] = None
        return line


def _inside(line: Line, emitter: Emitter, text: str, wrapping: str) -> Line:
    time = emitters.TIME.search(wrapping)
    when = f"{time[1]} {time[2]}" if time else line.time
    return Line(emitter.within(line.emitter), line.number, text, line.whole, when)


def _plain(text: str) -> str:
    return (_COLOUR.sub("", text) if "\x1b" in text else text).rstrip("\r\n")
