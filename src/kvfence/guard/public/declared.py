"""A scheduler's public prefixes: their tokens as they now stand, and each one's hits."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvfence.guard.counters import PrefixHits
from kvfence.guard.monitor import Monitor, say
from kvfence.guard.public.declarations import labels, read_declarations
from kvfence.guard.public.matching import PublicPrefixes
from kvfence.guard.public.rendering import by_tokenizer


class Declared:
    """A request keeps the count that it was given, so `prefixes` may change while it runs."""

    def __init__(
        self, monitor: Monitor, path: Path, tokenizer: Any, page: int, lookahead: int
    ) -> None:
        declarations = read_declarations(path)
        self._monitor, self._labels = monitor, labels(declarations)
        self._tokens = by_tokenizer(declarations, tokenizer)
        self._hits = PrefixHits(self._labels)
        self.prefixes = PublicPrefixes(self._tokens, page, lookahead)
        for index, declared in enumerate(declarations):
            if self._tokens[index] or "messages" not in declared:
                self._describe(index, "")

    def replace(self, chats: Mapping[int, list[int]]) -> None:
        """Take the server's own rendering of the prefixes that were given as messages."""
        self._tokens = [chats.get(index, each) for index, each in enumerate(self._tokens)]
        self.prefixes = PublicPrefixes(self._tokens, self.prefixes.page, self.prefixes.lookahead)
        for index in chats:
            self._describe(index, ", as the server renders it,")

    def public_pages(self, prompt: Sequence[int]) -> int:
        """Ask once for each request. In `observe` the hits are counted, but nothing is shared."""
        prefixes = self.prefixes
        if self._monitor.counts:
            for index in prefixes.hits(prompt):
                self._hits.count(index)
        return prefixes.leading_pages(prompt) if self._monitor.enforcing else 0

    def _describe(self, index: int, how: str) -> None:
        if self._monitor.counts:
            page = self.prefixes.page
            shared = self.prefixes.lengths[index] * page
            say(
                f"public prefix {self._labels[index]}{how} has {len(self._tokens[index])} tokens: "
                f"{shared or 'none'} can be shared, in pages of {page}"
            )
