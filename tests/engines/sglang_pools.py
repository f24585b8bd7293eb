"""Run by SGLang's own Python: the guard on the pool classes and ranks that the lab cannot serve."""

import itertools
import sys

import torch
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from torch import distributed

from kvfence.guard import selftest
from kvfence.guard.digest import Pool
from kvfence.guard.errors import GuardError
from kvfence.guard.monitor import Monitor
from kvfence.guard.readback import Readback
from kvfence.guard.seal import Binding, Sealer, as_bytes
from kvfence.guard.settings import Mode, Settings
from kvfence.guard.sglang import coverage
from kvfence.guard.sglang.pages import Pages
from kvfence.guard.sglang.ranks import Ranks

KEY, SLOTS, PROMPT = b"a key for this test", 128, 32
SHAPES = {
    MHATokenToKVPool: {"head_num": 2, "head_dim": 16, "enable_alt_stream": False},
    MLATokenToKVPool: {"kv_lora_rank": 32, "qk_rope_head_dim": 8},
}


def cache_of(kind, dtype, page_size, shape):
    common = {"layer_num": 2, "device": "cpu", "enable_memory_saver": False}
    return kind(SLOTS, page_size, dtype, **common, **shape)


def check_pool(kind, dtype, page_size):
    source, cache = (cache_of(kind, dtype, page_size, SHAPES[kind]) for _ in range(2))
    if page_size == 1:
        allocator = TokenToKVPoolAllocator(SLOTS, dtype, "cpu", cache, True)
    else:
        allocator = PagedTokenToKVPoolAllocator(SLOTS, page_size, dtype, "cpu", cache, True)
    prefill, decode = (Sealer(Pool(coverage.buffers(c), KEY), KEY) for c in (source, cache))
    selftest.check_seals(decode)
    pages = Pages(Monitor(Settings(Mode.ENFORCE, wipe=True)), allocator, decode.pool, lambda: None)
    sent, slots = torch.arange(PROMPT) + 64, allocator.alloc(PROMPT)
    pages.tags.expect("request", "", pages.of(slots))

    def matches():
        binding = Binding("7", range(PROMPT), "salt")
        seal = prefill.seal(binding, as_bytes(prefill.read(sent).digests))
        return decode.matches(binding, as_bytes(decode.read(slots).digests), seal)

    def stale():
        readback, found = Readback(), []
        pages.tags.check(readback, found.append)
        readback.flush()
        return found

    for ours, theirs in zip(coverage.buffers(source), coverage.buffers(cache), strict=True):
        ours.view(torch.uint8).random_(1, 100)
        assert not matches()
        theirs.view(torch.uint8)[slots] = ours.view(torch.uint8)[sent]
    assert matches()
    assert stale() == []
    theirs.view(torch.uint8)[slots[5], 0, 3] ^= 1
    assert not matches()

    pages.hold(pages.of(slots))
    allocator.free(slots)
    allocator.clear()
    assert allocator.available_size() == SLOTS - PROMPT
    assert stale() == []
    assert theirs.view(torch.uint8)[slots].any()
    pages.let_go(pages.of(slots))
    assert (allocator.available_size(), stale()) == (SLOTS, ["request"])
    assert not theirs.view(torch.uint8).any()


def check_subclass_is_refused():
    other = type("ScaledPool", (MLATokenToKVPool,), {})
    try:
        coverage.buffers(cache_of(other, torch.float32, 1, SHAPES[MLATokenToKVPool]))
    except GuardError as error:
        print(error)


def check_rank(rank, meeting):
    distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    ranks = Ranks(distributed.group.WORLD)
    assert ranks.gather([]) == []
    assert ranks.gather(["stale"] * rank) == ["stale"]
    assert ranks.gather([rank]) == [0, 1]


if __name__ == "__main__":
    torch.multiprocessing.start_processes(check_rank, (sys.argv[1],), 2, start_method="fork")
    print("2 ranks agree")
    dtypes = (torch.float32, torch.bfloat16, torch.float8_e4m3fn)
    cases = list(itertools.product(SHAPES, dtypes, (1, 16)))
    for case in cases:
        check_pool(*case)
    print(len(cases), "pools pass")
    check_subclass_is_refused()
