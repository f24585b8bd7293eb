"""Find where a line's message starts. Only there can the words be trusted to be the program's."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from kvfence.check.facts import Fact, Position, Program
from kvfence.check.sources.log.emitters import Emitter

# Ray's and vLLM's process names, torchrun's and mpirun's ranks and srun's task numbers.
_LAUNCHER = (
    r"(?:\((?:[^()]{0,120} )?pid=\d+[^()]{0,80}\) +|\[(?:rank|default)\d+\]: ?| {0,4}\d{1,5}: "
    r"|\[\d+,\d+\]<std(?:out|err)>: ?|\[\d{1,5}\] )"
)
_DATE = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:[.,]\d{1,9})?"
_OWN = (
    rf"\[(?P<sglang>{_DATE})(?P<rank>(?: [A-Z_]{{2,12}} ?\d{{1,5}}){{0,8}})\] "
    r"|(?:DEBUG|INFO|WARNING|ERROR|CRITICAL) (?P<vllm>\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d{1,6})?)"
    r" \[?[^\s\]]{1,200}:\d+\] "
    rf"|(?P<router>{_DATE}) +[A-Z]{{4,5}} (?P<crate>\w+)::[\w:]+ (?:(?P<path>\S+):\d+: )?"
    r"|(?P<dynamo>\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)[\d.]{0,10}Z +[A-Z]{4,5} [\w.:<>]{1,200}: "
)
_HEADER = re.compile(rf"(?P<launcher>{_LAUNCHER}{{0,4}})(?:{_OWN})?")
# A progress bar leaves its line open, so the next message follows it directly.
_AFTER_BAR = re.compile(rf"(?:\r|(?:/s|s/it)[^\]\r]{{0,80}}\] *)(?={_LAUNCHER}{{0,4}}(?:{_OWN}))")
# How the messages that matter begin, for a log in a format of the operator's own.
_BARE = (
    r"server_args=(?:\{'|ServerArgs\()|non-default args: \{|args: Namespace\("
    r"|max_total_num_tokens=\d+, chunked|(?:Prefill|Decode) batch[,.] #|vLLM API server version \d"
    r"|Initializing an? (?:V\d )?LLM engine \(v|Input length \(\d+ tokens\) exceeds"
    r"|Request \S{1,256} exceeds the maximum number|Request length is longer than the KV"
    r"|The input \(\d+ tokens\) is longer than the maximum|KV pool holds \d"
    r"|Deferred KV release for room |KV checksum skipped|kvfence guard (?:failed|refused|would)"
)
# Where an engine's line starts, in whatever wraps it.
MESSAGE = re.compile(rf"(?:(?!(?<=[\w:.\[-])[\d ]){_LAUNCHER}{{1,4}})?(?:{_OWN}|(?P<bare>{_BARE}))")
_WORDS = (
    '"MESSAGE"',
    "server_args",
    "maximum",
    "Input length (",
    "max_total_num_tokens",
    " batch, #",
    "KV ",
    "kvfence guard",
)
_CLOCK = re.compile(r":\d\d:\d\d(?:[.,]\d+)?(?:\]|Z? +[A-Z\[])")
_GAP = r"(?:[\s+]|&nbsp;|%20){1,9}"
# Any part of a rejection that no other message has, so that a cut or folded one still shows.
REJECTION = re.compile(
    rf"exceeds{_GAP}the{_GAP}maximum{_GAP}(?:allowed|number{_GAP}of{_GAP}tokens(?::|%3A))"
    r"|longer than the KV cache pool size|longer than the maximum allowed length .{0,80}Truncating"
    r"|Input length \(\d+ tokens\) ex|Input length \([\d tokens)]{0,30}(?:e|…|\.\.\.)?$"
    r"|Use a shorter input|Request length is longer|Request \S{1,256} exceeds[ the]{0,5}$"
)


def may_hold_message(text: str) -> bool:
    """A quick test before `MESSAGE`, which is slow on long text."""
    return any(word in text for word in _WORDS) or bool(_CLOCK.search(text))


class Line(NamedTuple):
    emitter: Emitter
    number: int
    text: str
    whole: bool  # False if its end may be missing
    time: str | None = None  # a collector's


@dataclass(slots=True)
class LogMessage:
    file: str
    line: Line
    header: re.Match[str]
    text: str
    time: str | None

    @property
    def rank(self) -> str:
        return self.header["launcher"] + (self.header["rank"] or "")

    @property
    def program(self) -> Program | None:
        """The engine whose prefix the line has."""
        if self.header["sglang"]:
            return Program.SGLANG
        return Program.VLLM if self.header["vllm"] else None

    def place(self, found: re.Match[str], group: int | str = 0) -> Position:
        return self.at(*found.span(group))

    def fact(self, found: re.Match[str], group: int | str) -> Fact[str]:
        return Fact(found[group], self.place(found, group))

    def at(self, start: int, end: int) -> Position:
        """A span of the message, shown on the line as the program itself wrote it."""
        first = self.header.start() if self.header["vllm"] else self.header.end("launcher")
        shift = self.header.end() - first
        text = self.line.text[first:]
        return Position(self.file, self.line.number, text, shift + start, shift + end)


def split(file: str, line: Line) -> LogMessage:
    header = _HEADER.match(line.text)
    assert header  # every part is optional
    if header.end() == header.end("launcher") and (bar := _AFTER_BAR.search(line.text)):
        header = _HEADER.match(line.text, bar.end()) or header
    time = header["sglang"] or header["vllm"] or header["router"]
    time = time or (header["dynamo"] and header["dynamo"].replace("T", " "))
    return LogMessage(file, line, header, line.text[header.end() :], time)
