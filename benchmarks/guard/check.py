"""Host time of the guard's hooks on SGLang, in an engine's Python: -m benchmarks.guard.check

The peer is the same loop with no guard, and the guard's time is the difference. The digests are a
device's work, so a backend that reads nothing takes their place.
"""

import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator

from benchmarks.guard.stand_in import PLAIN, Request, Scheduler
from kvfence.guard.digest import Digester
from kvfence.guard.settings import Mode, Settings

REQUESTS, TOKENS, ROUNDS, STEPS, TURNOVER = 256, 1 << 16, 5, 256, 4
STEP_TARGET, REQUEST_TARGET = 200e-6, 1e-3
LAYERS, TOKEN_BYTES = 78, 1152  # GLM-5's


class NoDevice:
    def __init__(self, matrix: np.ndarray, device: torch.device) -> None:
        self.prepare = self.wipe = lambda *_: True

    def start(self, reads: list[tuple[Any, np.ndarray]], after: Any) -> tuple[np.ndarray, None]:
        return np.zeros(sum(len(items) for _, items in reads), np.int64), None


class NoStore:
    """17 million tokens of real KV would not fit in memory."""

    def __init__(self, slots: int, page_size: int) -> None:
        page, whole = page_size * TOKEN_BYTES, (slots + page_size) * TOKEN_BYTES
        self._infos = (
            [(1 + each) << 40 for each in range(LAYERS)],
            [whole] * LAYERS,
            [page] * LAYERS,
        )

    def get_contiguous_buf_infos(self) -> tuple[list[int], list[int], list[int]]:
        return self._infos


class Load:
    """Requests that decode together, with overlap, on runs of 64 slots anywhere in the pool."""

    def __init__(self, page_size: int, guarded: bool) -> None:
        longest = TOKENS + ROUNDS * STEPS + 128
        slots = (REQUESTS + 2) * longest
        rest = torch.float32, "cpu", NoStore(slots, page_size), True
        if page_size == 1:
            allocator = TokenToKVPoolAllocator(slots, *rest)
        else:
            allocator = PagedTokenToKVPoolAllocator(slots, page_size, *rest)
        runs = allocator.free_pages.view(slots // 64, -1)
        allocator.free_pages = runs[torch.randperm(len(runs))].view(-1)
        self._allocator, self.scheduler = allocator, Scheduler(allocator, REQUESTS, longest)
        if guarded:
            backend: Any = NoDevice
            self.scheduler.guard(
                Settings(Mode.ENFORCE), Digester(b"key", torch.device("cpu"), backend)
            )
        self._seconds = 0.0
        for name in ("alloc", "free_segment"):
            setattr(allocator, name, self._timed(getattr(allocator, name)))
        self._reqs = [self._prefill(number) for number in range(REQUESTS)]
        self._last = self.scheduler.launch(self._reqs)

    def seconds_a_step(self) -> float:
        self._seconds = 0
        for _ in range(STEPS):
            self.scheduler.grow(self._reqs, 1)
            tokens = torch.tensor([req.kv.kv_allocated_len for req in self._reqs])
            self._timed(self._step)(tokens)
        return self._seconds / STEPS

    def seconds_a_request(self) -> float:
        """From its allocation to its free, with its prefill step and its entry into the cache."""
        self._seconds = 0
        for number in range(TURNOVER):
            self._timed(self.scheduler.tree_cache.checkpoint)(self._reqs[0])
            self._timed(self.scheduler.release)(self._reqs[0])
            self._reqs = [*self._reqs[1:], self._prefill(number)]
            # So that no allocation has to sort the pool.
            self._allocator.free_pages = self._allocator.get_all_free_pages()
            self._allocator.staged_pages, self._allocator.num_staged_pages = [], 0
            self._allocator.release_pages = self._allocator.free_pages[:0]
        return self._seconds / TURNOVER

    def _prefill(self, number: int) -> Request:
        scheduler = self.scheduler
        req = scheduler.admit(str(number), TOKENS - number % 64, f"tenant {number}")
        self._timed(lambda: scheduler.finish(scheduler.launch([req], decode=False)))()
        return req

    def _step(self, tokens: torch.Tensor) -> None:
        batch = self._last
        self._last = self.scheduler.launch(self._reqs, spec_algorithm=PLAIN, seq_lens_cpu=tokens)
        self.scheduler.finish(batch)

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            before, start = self._seconds, time.thread_time()
            result = function(*args, **kwargs)
            self._seconds = before + time.thread_time() - start
            return result

        return timed


def main() -> int:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    missed = False
    for page_size in (64, 1):
        loads = [Load(page_size, guarded) for guarded in (False, True)]
        for what, measure, target in (
            ("step", Load.seconds_a_step, STEP_TARGET),
            ("request", Load.seconds_a_request, REQUEST_TARGET),
        ):
            rounds = [[measure(load) for load in loads] for _ in range(ROUNDS)]
            peer, guarded = map(median, zip(*rounds, strict=True))
            missed |= guarded - peer > target
            print(
                f"pages of {page_size}, {REQUESTS} requests of {TOKENS:,} tokens: the guard adds "
                f"{(guarded - peer) * 1e6:.0f} µs a {what} to the peer's {peer * 1e6:.0f} "
                f"(target: at most {target * 1e6:.0f})"
            )
        if loads[1].scheduler.refused:
            sys.exit("a false alarm")
        del loads
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
