"""Tell a log that was saved as Markdown or HTML from a page that quotes a few lines of one."""

import html
import re
from collections.abc import Iterable

from kvfence.check.sources.log.encoded import find_encoded
from kvfence.check.sources.log.header import MESSAGE, REJECTION, may_hold_message

MANY_LINES = 10

_NO_TEXT = re.compile(r"<(style|script)\b[^<>]*+>[^<]*+", re.I)
_BREAK = re.compile(r"<(?:br|/p|/div|/li|/tr)\b[^<>]*+>", re.I)
_TAG = re.compile(r"</?[A-Za-z!][^<>]*+>")
_ESCAPE = re.compile(r"\\(?=[\[\]()_*#.=-])")  # Markdown's
_WORDS = (b"exceeds", b"longer", b"shorter")


def is_saved_log(blocks: Iterable[bytes], *, named_like_one: bool) -> bool:
    """Whether a page has a rejected prompt, or a log's name, and more of a log than a quotation.

    That is a start-up line, many lines, or most of the text.
    """
    suspect, started = named_like_one, False
    lines = logged = total = 0
    for block in blocks:
        if find_encoded(block) is not None:
            return True
        if not suspect and not any(word in block for word in _WORDS):
            continue
        text = _plain(block.decode(errors="replace"))
        rejects = bool(REJECTION.search(text))
        suspect |= rejects
        for line in map(str.strip, text.split("\n") if suspect else ()):
            total += len(line)
            if may_hold_message(start := line[:2000]) and (found := MESSAGE.search(start)):
                lines += 1
                logged += 0 if found["bare"] else len(line)
                started |= rejects and line.startswith("server_args=", found.end())
        if started or lines >= MANY_LINES:
            return True
    return 2 * logged > total


def _plain(page: str) -> str:
    text = _TAG.sub("", _BREAK.sub("\n", _NO_TEXT.sub("", page)))
    return _ESCAPE.sub("", html.unescape(text)).replace("\xa0", " ")
