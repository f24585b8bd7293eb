"""Every string in a response, wherever it stands, since leaked text can surface in any field."""

from collections.abc import Iterator

MAX_CHARACTERS = 2**21  # a responses stream gives its text five times
_SHORTEST_CONSTANT = 12  # longer than a token, which a stream may well repeat


class Strings:
    """Strings by their place in a document, so that the pieces of a streamed field join up."""

    def __init__(self) -> None:
        self._pieces: dict[int, list[str]] = {}  # by a hash of the path
        self._size = 0

    @property
    def full(self) -> bool:
        return self._size >= MAX_CHARACTERS

    def add(self, document: object) -> None:
        pending: list[tuple[int, object]] = [(0, document)]
        while pending and not self.full:
            path, value = pending.pop()
            if isinstance(value, str):
                pieces = self._pieces.setdefault(path, [])
                # Each event repeats the reply's id and model.
                if len(value) < _SHORTEST_CONSTANT or pieces[-1:] != [value]:
                    pieces.append(value[: MAX_CHARACTERS - self._size])
                    self._size += len(value) + 1
            elif isinstance(value, dict):
                pending += [(hash((path, k)), v) for k, v in reversed(value.items()) if v]
            elif isinstance(value, list):
                pending += [(path, item) for item in reversed(value) if item]

    def besides(self, text: str) -> Iterator[str]:
        """Each field's text, unless `text` starts or ends with it."""
        for joined in dict.fromkeys(map("".join, self._pieces.values())):
            if not (text.startswith(joined) or text.endswith(joined)):
                yield joined
