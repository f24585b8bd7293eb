"""A fake page pool, and the oracle that judges a read by what the pages really hold."""

from collections.abc import Sequence
from typing import TypeAlias

from kvfence.protocol.messages import PUBLIC, Page, Pages, Scope, Ticket
from kvfence.verify.stress.loop import Violation

Stamp: TypeAlias = tuple[Ticket, int, Scope]  # whose data, from which position, of which scope
Shard: TypeAlias = list[Stamp | None]  # one rank's part of each page


class FakePool:
    """An allocator that invites races: it wipes no page, and reuses the last one freed first."""

    def __init__(self, name: str, size: int, shards: int) -> None:
        self.name = name
        self.shards: list[Shard] = [[None] * size for _ in range(shards)]
        self._free = list(range(size))
        self._taken: set[Page] = set()

    def take(self, count: int) -> Pages:
        """That many pages, or none."""
        if count > len(self._free):
            return ()
        pages = tuple(self._free[-count:])
        del self._free[-count:]
        self._taken.update(pages)
        return pages

    def give(self, pages: Pages) -> None:
        for page in pages:
            if page not in self._taken:
                raise Violation(f"Page {page} of {self.name} was freed twice.")
            self._taken.remove(page)
        self._free += pages

    def require_full(self) -> None:
        if self._taken:
            raise Violation(f"Page {min(self._taken)} of {self.name} never came back.")

    def read(self, ticket: Ticket, scope: Scope, pages: Pages, expected: Sequence[Stamp]) -> None:
        """Require every shard of each page to hold the expected data, which `scope` may read."""
        for page, stamp in zip(pages, expected, strict=True):
            for shard in self.shards:
                if shard[page] != stamp:
                    raise Violation(
                        f"Request {ticket} read page {page}, which held {_describe(shard[page])} "
                        f"instead of {_describe(stamp)}."
                    )
            if stamp[2] != scope and stamp[2] is not PUBLIC:
                reader = "the public scope" if scope is PUBLIC else scope
                raise Violation(
                    f"Request {ticket} of {reader} read page {page}, "
                    f"which held {_describe(stamp)} of {stamp[2]}."
                )


def _describe(stamp: Stamp | None) -> str:
    return f"position {stamp[1]} of request {stamp[0]}" if stamp else "unwritten memory"
