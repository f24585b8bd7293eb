"""Sealing against zlib.adler32, in an engine's Python: -m benchmarks.guard.seal"""

import hmac
import sys
import time
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from kvfence.guard.digest import Buffer, Digester
from kvfence.guard.sweep import Sweep

ROUNDS, TARGET, PAGE = 9, 2.0, 16
KEY = b"benchmark"


class Model(NamedTuple):
    layers: int
    heads: int
    head_size: int
    dtype: torch.dtype
    tokens: int


MODELS = {
    "Llama 3 8B, bf16": Model(32, 8, 128, torch.bfloat16, 1024),
    "SmolLM2 135M, float32": Model(30, 3, 64, torch.float32, 2048),
}


def placements(tokens: int, rows: int) -> dict[str, torch.Tensor]:
    pages = torch.randperm(rows // PAGE)[: tokens // PAGE]
    return {
        "contiguous": torch.arange(tokens),
        f"pages of {PAGE} rows": (pages[:, None] * PAGE + torch.arange(PAGE)).flatten(),
        "scattered": torch.randperm(rows)[:tokens],
    }


def seconds(work: Callable[[], object]) -> float:
    start = time.thread_time()
    work()
    return time.thread_time() - start


def best(*works: Callable[[], object]) -> list[float]:
    """In turns, so that a busy machine slows all alike."""
    rounds = [[seconds(work) for work in works] for _ in range(ROUNDS)]
    return [min(each) for each in zip(*rounds, strict=True)]


def measure(tensors: list[torch.Tensor], rows: np.ndarray) -> str:
    digester, buffers = Digester(KEY, torch.device("cpu")), [Buffer.of(each) for each in tensors]
    sweep = Sweep(digester, buffers, 0)
    sweep.watch(rows)
    # The peer is given the same bytes already gathered, which is the best case for it.
    gathered = [each[rows].numpy() for each in tensors]
    megabytes = sum(each.nbytes for each in gathered) / 1e6

    def seal() -> None:
        (digests,) = digester.start([(sweep.plan, rows)]).result()
        hmac.digest(KEY, rows.tobytes() + digests.tobytes(), "sha256")  # rows stand in for tokens

    def adler() -> None:
        checksum = 1
        for each in gathered:
            checksum = zlib.adler32(each, checksum)

    def strict() -> None:
        if len(sweep.check(rows).result()):
            sys.exit("a false alarm")

    ours, peer, checking = (each / megabytes * 1e6 for each in best(seal, adler, strict))
    wiping = best(lambda: digester.wipe(buffers, rows))[0] / megabytes * 1e6
    verdict = "meets" if peer / ours >= TARGET else "MISSES"
    return (
        f"seal {ours:.0f} µs/MB, adler32 {peer:.0f}, {peer / ours:.2f} times as fast "
        f"({verdict} {TARGET:g}); strict mode {checking:.0f} µs/MB, wiping {wiping:.0f}"
    )


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for name, model in MODELS.items():
        shape = (4 * model.tokens, model.heads, model.head_size)
        tensors = [torch.empty(shape, dtype=model.dtype) for _ in range(2 * model.layers)]
        tensors = [each.flatten(1).view(torch.int64) for each in tensors]
        size = model.tokens * sum(each[0].nbytes for each in tensors)
        print(f"{name}, {model.tokens:,} tokens, {size / 1e6:.0f} MB")
        for placement, rows in placements(model.tokens, shape[0]).items():
            for words in tensors:
                words[rows] = torch.randint(1 << 62, (len(rows), words.shape[1]))
            print(f"  {placement}: {measure(tensors, rows.numpy())}", flush=True)


if __name__ == "__main__":
    main()
