"""Stop strings, for text that leaves in pieces."""


class StopFilter:
    """Holds back text that may turn out to begin a stop string."""

    def __init__(self, stop: tuple[str, ...]) -> None:
        self._stop = stop
        self._reach = max(map(len, stop), default=1) - 1
        self.held = ""
        self.stopped_by: str | None = None

    def feed(self, piece: str) -> str:
        """Return the text that is now safe to send."""
        if not self._stop:
            return piece
        text = self.held + piece
        if hits := [(at, stop) for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.held = ""
            at, self.stopped_by = min(hits)
            return text[:at]
        safe = max(0, len(text) - self._reach)
        self.held = text[safe:]
        return text[:safe]
