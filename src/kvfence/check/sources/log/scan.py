"""Pick the few lines of a log that are worth parsing, at close to the speed of grep."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from kvfence.check.sources.log import wrappers
from kvfence.check.sources.log.emitters import Emitter, of_label
from kvfence.check.sources.log.encoded import find_encoded
from kvfence.check.sources.log.header import Line
from kvfence.check.sources.log.wrappers import MAX_LINE, Unwrapper

BLOCK = 1 << 18  # stays in the CPU's cache while it is searched many times

# Each needle is listed under a byte, in it or before it on its line, that is rare in a busy log.
# Looking for one byte is far faster than looking for a string, and spares most blocks the search.
# No needle has a character that JSON escapes. Under a common byte, a longer one is found faster.
_STARTS = {
    b"=": (b"server_args=",),
    b"{": (b"non-default args: {",),
    b"y": (b" version ", b"args: Namespace("),  # vLLM's prefix names a .py file
    b"|": (b"Starting router on ",),
}
_FACTS = {
    b"x": (b"maximum", b" exceeds", b"max_total_num_tokens=", b"Using max model len "),
    b"U": (b"Use a shorter input",),
    b"(": (b"Input length (", b"init engine (profile, create kv cache, warmup model) took "),
    b"R": (b"Request length is longer",),
    b"=": (b"swa_layer_tokens=", b"len(req.origin_input_ids)=", b"install_canary: disagg"),
    b"V": (
        b"KV pool holds ",
        b"KV cache pool size",
        b"Deferred KV release for room ",
        b"KV checksum skipped",
        b" KV cache size: ",
        b" LLM engine (v",
    ),
    b"v": (b"kvfence guard ",),
    b"!": (b"ready to roll!",),
    b"W": (b"SECURITY WARNING: Development endpoints",),
}
# These fill a log, so only a few are read, and only while a node's role is unknown.
_TRAFFIC = (b"Prefill batch", b"Decode batch", b"Avg prompt throughput: ", b"POST /")
_TRAFFIC_LINES = 8
_TRAFFIC_BLOCKS = 64
_LOOK_BACK = 500

# Records that no needle can judge: pieces of a split line, and messages that are not text.
_OPAQUE = {
    "cri": re.compile(rb" std(?:out|err) P "),
    "docker": re.compile(rb'", ?"stream"(?<![^\\]\\n","stream")(?<![^\\]\\n", "stream")'),
    "journal": re.compile(rb'"MESSAGE" ?: ?[\[n]'),
}
_DOCKER_FRAME = re.compile(rb"[\1\2]\0{4}...", re.S)
_GZIP = b"\x1f\x8b\x08"
_COLOUR = re.compile(wrappers.COLOUR.encode())
_ESCAPED_EQUALS = re.compile(rb"\\{1,8}u003d")
_LABEL = re.compile(wrappers.LABEL.encode())
_LABELS = re.compile(rb"\n(%b)" % wrappers.LABEL.encode())
_STAMP = re.compile(
    rb"\[\d{4}-\d\d-\d\d \d\d:|[A-Z] \d\d-\d\d \d\d:|:\d\d  ?[A-Z]{4,5} \w+::"
    rb'|\dZ  ?[A-Z]{4,5} |"target": ?"'
)


class Scanner:
    def __init__(self, unwrapper: Unwrapper, has_role: Callable[[Emitter], bool]) -> None:
        self._unwrapper = unwrapper
        self._has_role = has_role
        self._searches: Counter[bytes] = Counter()

    def lines(self, data: Iterator[bytes]) -> Iterator[Line]:
        """Every line that may matter, and some that do not, in order."""
        unwrapper = self._unwrapper
        number = 1
        escapes = None
        for block in _blocks(map(_without_nuls, data)):
            if b"\x1f" in block and (at := block.find(_GZIP)) >= 0:
                unwrapper.lost.setdefault("gzip", number + _count_lines(block[:at]))
            if "encoded" not in unwrapper.lost and (found := find_encoded(block)) is not None:
                unwrapper.lost["encoded"] = number + _count_lines(block[:found])
            if escapes is None:
                escapes = b"\\u003d" in block  # as Google's tools write "="
            if escapes:
                block = _ESCAPED_EQUALS.sub(b"=", block)
            if b"\x1b" in block:
                block = _COLOUR.sub(b"", block)
            if b"\xc2" in block:  # a log that was copied from a web page has no-break spaces
                block = block.replace("\xa0".encode(), b" ")
            unwrapper.survey(block)
            done = 0  # `number` is that of the line that starts here
            for start in [*sorted(self._starts(block)), len(block)]:
                while done < len(block) and done <= start:
                    if not unwrapper.pending and done < start:
                        number += _count_lines(block[done:start])
                        done = start
                        continue
                    end = _end(block, done)
                    yield from unwrapper.feed(number, block[done:end], end < len(block))
                    number, done = number + 1, end + 1
        yield from unwrapper.flush()

    def _starts(self, block: bytes) -> set[int]:
        """The offsets of the lines to read."""
        starts = {0, _start(block, len(block) - 1), *_hits(block, _FACTS)}
        for start in set(_hits(block, _STARTS)):
            starts.add(start)
            if _STAMP.search(block, start, _end(block, start)):
                starts.update(_last_stamped(block, start, _label(block, start)))
        if first := _STAMP.search(block, 0, 1 << 14):
            starts.add(_start(block, first.start()))

        trial = _tried(block, starts)
        formats = trial.formats | self._unwrapper.formats
        for name in formats & _OPAQUE.keys():
            starts.update(_start(block, m.start()) for m in _OPAQUE[name].finditer(block))
        labels = {_label(block, 0)}
        if "label" in formats and not _all_labelled(block, _label(block, 0)):
            labels.update(_LABELS.findall(block))
        for label in labels:
            starts.update(_last_stamped(block, len(block), label))
        for pod in {*self._unwrapper.pods, *trial.pods}:
            starts.update(_last_naming(block, pod.encode(errors="replace")))
        starts.update(self._traffic(block, labels))
        return starts

    def _traffic(self, block: bytes, labels: set[bytes]) -> Iterator[int]:
        wanted = {
            label
            for label in labels
            if self._searches[label] < _TRAFFIC_BLOCKS
            and not self._has_role(of_label(label.decode(errors="replace")))
        }
        if not wanted:
            return
        self._searches.update(wanted)
        for needle in _TRAFFIC:
            left = dict.fromkeys(wanted, _TRAFFIC_LINES)
            for start in _find(block, needle, 0):
                if (label := _label(block, start)) in left:
                    yield start
                    left[label] -= 1
                    if not left[label]:
                        del left[label]
                        if not left:
                            break


def _tried(block: bytes, starts: set[int]) -> Unwrapper:
    """One that has seen how the lines are wrapped, which must be known before they are chosen."""
    trial = Unwrapper()
    ordered = sorted(starts)
    for start in {*ordered[:3], *ordered[-2:], _end(block, 0) + 1}:
        list(trial.feed(0, block[start : _end(block, start)], True))
    return trial


def _without_nuls(data: bytes) -> bytes:
    """Docker's API frames each line with them, and PowerShell's `>>` appends in UTF-16."""
    return _DOCKER_FRAME.sub(b"", data).replace(b"\0", b"") if b"\0" in data else data


def _blocks(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Whole lines, but for the file's last. An enormous line loses its middle."""
    rest = b""
    for data in pieces:
        if end := data.rfind(b"\n") + 1:
            yield b"".join((rest, memoryview(data)[:end]))
            rest = data[end:]
        else:
            rest += data
            if len(rest) > MAX_LINE:
                rest = rest[: MAX_LINE // 2] + wrappers.ELISION.encode() + rest[-MAX_LINE // 4 :]
    if rest:
        yield rest


def _count_lines(data: bytes) -> int:
    # Faster than `count`, which looks at one byte at a time where `replace` uses memchr.
    return len(data) - len(data.replace(b"\n", b""))


def _start(block: bytes, at: int) -> int:
    return block.rfind(b"\n", 0, at) + 1


def _end(block: bytes, at: int) -> int:
    end = block.find(b"\n", at)
    return len(block) if end < 0 else end


def _label(block: bytes, start: int) -> bytes:
    found = _LABEL.match(block, start)
    return found[0] if found else b""


def _all_labelled(block: bytes, label: bytes) -> bool:
    return bool(label) and block.count(b"\n" + label) + block.endswith(b"\n") == _count_lines(block)


def _find(block: bytes, needle: bytes, at: int) -> Iterator[int]:
    while (at := block.find(needle, at)) >= 0:
        yield _start(block, at)
        at = _end(block, at)


def _hits(block: bytes, needles: Mapping[bytes, tuple[bytes, ...]]) -> Iterator[int]:
    for rare, group in needles.items():
        if (first := block.find(rare)) >= 0:
            for needle in group:
                yield from _find(block, needle, max(0, first - len(needle)))


def _last_naming(block: bytes, pod: bytes) -> Iterator[int]:
    """The last line that has this pod's name anywhere, and a time."""
    end = len(block)
    for _ in range(_LOOK_BACK):
        if (at := block.rfind(pod, 0, end)) < 0:
            return
        end = _start(block, at)
        if _STAMP.search(block, end, _end(block, end)):
            yield end
            return


def _last_stamped(block: bytes, end: int, label: bytes) -> Iterator[int]:
    """The last line before `end` that has this label and a time: when a run was last seen."""
    for _ in range(_LOOK_BACK):
        if end <= 0:
            return
        start = block.rfind(b"\n" + label, 0, end - 1 + bool(label)) + 1
        if _STAMP.search(block, start, _end(block, start)):
            yield start
            return
        end = start
