"""Tells whether a stream of server-sent events has given its last one."""

import re

_KEPT = 64
_ENDS = rb"(?:message_stop|response\.(?:completed|incomplete|failed|cancelled)|error)"
_LAST = re.compile(
    rb'\n(?:data: ?\[DONE\]|event: ?%b\s|data: ?\{"type": ?"%b"|data: ?\{"error":)' % (_ENDS, _ENDS)
).match


class LastEvent:
    """Keeps the start of the latest event, and enough of its end to see the next one begin."""

    _text = b"\n"

    def feed(self, piece: bytes) -> None:
        text = self._text + piece
        start = text.rfind(b"\nevent:")
        if start < 0:
            start = max(text.rfind(b"\ndata:"), 0)
        if len(text) - start > _KEPT + 8:
            self._text = text[start : start + _KEPT] + text[-8:]
        else:
            self._text = text[start:]

    @property
    def seen(self) -> bool:
        return _LAST(self._text) is not None
