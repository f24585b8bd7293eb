"""Tests and times the guard's device code: PYTHONPATH=src python -m benchmarks.guard.gpu

It needs torch, triton, numpy and a GPU with 20 GB free. With TRITON_INTERPRET=1 it needs no GPU and
runs small, and its times mean nothing.
"""

import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from kvfence.guard import selftest
from kvfence.guard.digest import Buffer, Digester, Region
from kvfence.guard.digest.device import TorchBackend
from kvfence.guard.digest.kernel import TritonBackend
from kvfence.guard.settings import Settings
from kvfence.guard.sweep import PASS_STEPS, Sweep

KEY, PAGE = b"benchmark", 64
LATENT, INDEX = 656, 132  # GLM-5's bytes for a token in a layer, with an fp8 cache
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")


class Load(NamedTuple):
    layers: int
    prompt_pages: int
    watched_pages: int
    rounds: int


LOAD = Load(2, 3, 24, 1) if INTERPRETED else Load(78, 65536 // PAGE, 256 * 65536 // PAGE, 32)


def noise(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.uint8, device=DEVICE).random_(256)


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """Median µs until `work` returns to the host, and until the device has finished."""
    times = []
    for _ in range(LOAD.rounds):
        finish()
        start = time.perf_counter()
        work()
        returned = time.perf_counter()
        finish()
        times.append((returned - start, time.perf_counter() - start))
    host, whole = np.median(times, 0) * 1e6
    return host, whole


def finish() -> None:
    torch.get_device_module(DEVICE).synchronize()


def require(holds: object, claim: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}")
    print(f"{claim}.")


def compare(kernel: Digester) -> None:
    """Whole pages, a head's slice, odd lengths and addresses, and a large state, in one launch."""
    tensors = [noise(5, PAGE * LATENT), noise(5, 3001), noise(2, LOAD.layers << 17)]

    def digests(digester: Digester) -> list[list[int]]:
        pages, odd, state = (Buffer.of(each.to(digester.device)) for each in tensors)
        reads = [
            ([Region(pages), Region(pages, 256, 128, PAGE, LATENT)], [4, 0]),
            ([Region(odd, 1), Region(odd, 2, 7, 300, 9)], [1, 3, 2]),
            ([Region(state)], [1]),
        ]
        planned = [(digester.plan(regions), np.array(ids)) for regions, ids in reads]
        launches = digester.start(planned), digester.start(planned[::2])  # narrow loads, and wide
        return [each.tolist() for pending in launches for each in pending.result()]

    others = Digester(KEY, torch.device("cpu")), Digester(KEY, DEVICE, TorchBackend)
    found = digests(kernel)
    require(
        all(digests(each) == found for each in others), "The kernel equals the CPU and torch paths"
    )


def seal(kernel: Digester) -> None:
    count = LOAD.prompt_pages
    tensors = [noise(count * 3 // 2, PAGE * n) for n in (LATENT, INDEX) for _ in range(LOAD.layers)]
    buffers = [Buffer.of(each) for each in tensors]
    selftest.check_digests(kernel, buffers)
    regions, pages = [Region(each) for each in buffers], np.random.permutation(len(tensors[0]))
    plain = Digester(KEY, DEVICE, TorchBackend)
    ours, theirs = ([(each.plan(regions), pages[:count])] for each in (kernel, plain))
    same = kernel.start(ours).result()[0] == plain.start(theirs).result()[0]
    require(same.all(), "The self-test passes, and a whole prompt's digests equal torch's")

    size = count * ours[0][0].item_bytes
    host, whole = timed(lambda: kernel.start(ours))
    _, in_torch = timed(lambda: plain.start(theirs))
    source, target = noise(size), noise(size)
    _, copy = timed(lambda: target.copy_(source))
    print(
        f"  Sealing {count * PAGE:,} tokens in scattered pages, {size / 1e6:,.0f} MB: "
        f"{whole:,.0f} µs, of which the host spends {host:,.0f}\n"
        f"  A plain copy: {copy:,.0f} µs, so a seal costs {whole / copy:.2f} copies. "
        f"Without the kernel: {in_torch:,.0f} µs"
    )


def sweep(kernel: Digester) -> None:
    """No GPU holds so many real pages. These are short, but their samples are of full size."""
    tensors = [noise(LOAD.watched_pages, 1024) for _ in range(8)]
    budget = 1 if INTERPRETED else Settings().sweep_bytes
    watcher = Sweep(kernel, [Buffer.of(each) for each in tensors], budget)
    watcher.watch(np.arange(LOAD.watched_pages))

    def changed() -> set[int]:
        steps = [watcher.step() for _ in range(PASS_STEPS)]
        return {page for step in steps for page in step.result().tolist()}

    require(not changed(), "The sweep raises no false alarm")
    steps: list[Any] = []
    host, whole = timed(lambda: steps.append(watcher.step()))
    judging, _ = timed(lambda: steps.pop().result())
    for tensor in tensors:
        tensor[7] = tensor[8]
    require(changed() == {7}, f"The sweep found the overwritten page within {PASS_STEPS} steps")
    print(
        f"  A step over {LOAD.watched_pages:,} pages: {whole:,.0f} µs. The host spends "
        f"{host:,.0f} to start it and {judging:,.0f} on its result"
    )


def main() -> None:
    if not INTERPRETED and not torch.cuda.is_available():
        sys.exit("torch finds no GPU. To run small on the CPU, set TRITON_INTERPRET=1.")
    torch.manual_seed(0)
    np.random.seed(0)
    print("Triton's interpreter" if INTERPRETED else torch.cuda.get_device_name())
    kernel = Digester(KEY, DEVICE, TritonBackend)
    for part in (compare, seal, sweep):
        part(kernel)


if __name__ == "__main__":
    main()
