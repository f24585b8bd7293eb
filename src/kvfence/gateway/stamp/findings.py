"""What screening a body found, and what it does about fields that may not pass."""

import re

from msgspec import Struct

from kvfence.catalog.routes import Policy

Path = tuple[str | int, ...]
Scoped = list[tuple[Path, Policy]]  # values that `bind` must replace or verify

MAX_NAMES = 8
_MAX_TRIES = 1024  # naming a field costs more than dropping it
_MAX_LENGTH = 120
_IDENTIFIER = re.compile(r"[A-Za-z_]\w{0,39}", re.ASCII).fullmatch


class Findings(Struct):
    drop_unknown: bool = False
    observe: bool = False  # a field that would be refused is removed, where the rest can stand
    scoped: Scoped = []
    dropped: list[str] = []
    would_refuse: list[tuple[str, str]] = []  # a refusal's code, and the field
    _tries: int = 0

    def drop(self, path: Path) -> None:
        self._tries += 1
        if self._tries > _MAX_TRIES or len(self.dropped) >= MAX_NAMES:
            return
        if (name := safe_name(path)) not in self.dropped:
            self.dropped.append(name)

    def excuse(self, path: Path, code: str) -> None:
        self.drop(path)
        noted = self.would_refuse
        if len(noted) < MAX_NAMES and (pair := (code, safe_name(path))) not in noted:
            noted.append(pair)


def safe_name(path: Path) -> str:
    """A field's name for a header or the log. A key that could be a caller's text becomes `?`."""
    steps = (
        "[]" if isinstance(step, int) else f".{step}" if _IDENTIFIER(step) else ".?"
        for step in path
    )
    return "".join(steps)[1:][-_MAX_LENGTH:]
