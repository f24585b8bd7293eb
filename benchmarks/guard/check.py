"""A step's tag work at two request lengths, in an engine's Python: -m benchmarks.guard.check"""

import sys
import time
from collections.abc import Hashable

import torch

from kvfence.guard.digest import Pool
from kvfence.guard.old_sweep import Sweep
from kvfence.guard.readback import Readback
from kvfence.guard.seal import PageSealer
from kvfence.guard.settings import Settings
from kvfence.guard.tags import PageTags

REQUESTS, SHORT, LONG, TARGET = 256, 8_000, 80_000, 2.0
# A round is long enough for every request to close a tail of generated pages at page size 1.
ROUNDS, STEPS = 7, 256
KEY, CPU = b"benchmark", torch.device("cpu")
KV_ROWS, KV_WORDS = 1 << 17, 256


class Batch:
    """Requests that decode together, on pages that lie anywhere in the pool."""

    def __init__(self, tokens: int, page_size: int, sealer: PageSealer) -> None:
        self.page_size, self.steps = page_size, 0
        prompt, generated = tokens // page_size, ROUNDS * STEPS // page_size
        pages = torch.randperm(REQUESTS * (prompt + generated))
        self.free = iter(pages[REQUESTS * prompt :].split(REQUESTS // page_size))
        self.tags, self.readback = PageTags(len(pages), CPU), Readback()
        self.sweep = Sweep(sealer, Settings().sweep_bytes)
        self.alarms: list[Hashable] = []
        # 20 million tokens of real KV would not fit in memory, so the prompts share their rows.
        reading = sealer.read(torch.randperm(KV_ROWS)[:tokens])
        for request, own in enumerate(pages[: REQUESTS * prompt].split(prompt)):
            self.tags.allocated(own)
            self.tags.expect(request, f"tenant {request}", own)
            self.sweep.watch(request, reading)
        self.tags.check(self.readback, self.alarms.append)
        self.readback.flush()

    def step(self) -> None:
        pages = next(self.free)
        self.tags.allocated(pages)
        self.tags.expect_each(range(self.steps % self.page_size, REQUESTS, self.page_size), pages)
        self.tags.check(self.readback, self.alarms.append)
        self.sweep.step(self.readback, self.alarms.append)
        self.readback.flush()
        self.steps += 1

    def seconds_a_step(self) -> float:
        start = time.thread_time()
        for _ in range(STEPS):
            self.step()
        return (time.thread_time() - start) / STEPS


def main() -> int:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    sealer, missed = (
        PageSealer(Pool([torch.randint(1 << 62, (KV_ROWS, KV_WORDS))], KEY), KEY),
        False,
    )
    for page_size in (1, 16):
        batches = [Batch(tokens, page_size, sealer) for tokens in (SHORT, LONG)]
        rounds = [[batch.seconds_a_step() for batch in batches] for _ in range(ROUNDS)]
        if any(batch.alarms for batch in batches):
            sys.exit("a false alarm")
        short, long = map(min, zip(*rounds, strict=True))
        missed |= long / short > TARGET
        print(
            f"page size {page_size}, {REQUESTS} requests: {short * 1e6:.0f} µs a step at "
            f"{SHORT:,} tokens, {long * 1e6:.0f} µs at {LONG:,}, {long / short:.2f} times "
            f"(target: at most {TARGET:g})"
        )
        del batches
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
