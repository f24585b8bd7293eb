"""Puts the prompts' pages under the sweep, and tells all ranks of a page that has changed."""

from collections import deque
from typing import Any

import numpy as np

from kvfence.guard.sglang.pages import Pages
from kvfence.guard.sweep import PASS_STEPS, Sweep
from kvfence.guard.tags import Ids

_IN_FLIGHT = 4  # sweeps that a slow device may be behind, before a step skips its own
_PAGES_A_STEP = 20_000  # on average. A pool of very many small pages takes longer to go round


class Watch:
    """A page is watched from its prompt's end until it is freed, so also while it is only cached.

    The host hears of a free a step or two late. So a change counts only if no free is on its way.
    """

    def __init__(self, pages: Pages, sweep: Sweep) -> None:
        self.sweep, self._pages = sweep, pages
        self._started: deque[Any] = deque()
        self._every = -(-len(pages.tags.labels) // (PASS_STEPS * _PAGES_A_STEP))
        self._steps = 0
        pages.on_freed = sweep.forget

    def prompt(self, row: int, tokens: int) -> None:
        """All but the prompt's last page, which decoding goes on to write."""
        self.sweep.watch(self._pages.tags.pages(row, (tokens - 1) // self._pages.size))

    def step(self) -> list[Ids]:
        """Begin a step's sweep, and return what those that have finished found. It never waits."""
        self._steps += 1
        if self._steps % self._every == 0 and len(self._started) < _IN_FLIGHT:
            self._started.append(self.sweep.step())
        found = []
        while self._started and self._started[0].ready():
            if len(changed := self._confirmed(self._started.popleft().result())):
                found.append(changed)
        return found

    def everything(self, rows: list[int]) -> Ids:
        """Strict mode: the changed pages of these requests, read whole. It waits for them."""
        pages = np.unique(np.concatenate([self._pages.tags.pages(row) for row in rows]))
        return self._confirmed(self.sweep.check(pages).result())

    def _confirmed(self, changed: Ids) -> Ids:
        if len(changed):
            for freed in self._pages.unreplayed_frees():
                changed = np.setdiff1d(changed, freed)
            self.sweep.forget(changed)  # so that it is reported once
        return changed
