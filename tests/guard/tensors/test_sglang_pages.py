"""The adapter on SGLang's own allocators, and across two ranks."""

from types import SimpleNamespace

import pytest

pytest.importorskip("sglang", reason="needs SGLang's Python: make test-guard")

import torch
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator
from torch import distributed

from kvfence.guard.digest import Pool
from kvfence.guard.monitor import Monitor
from kvfence.guard.settings import Mode, Settings
from kvfence.guard.sglang.pages import Pages
from kvfence.guard.sglang.ranks import Ranks
from tests.guard.tensors.support import reported

SLOTS, PROMPT = 128, 32


@pytest.fixture(params=[1, 16], ids="page size {}".format)
def node(request):
    """A pool of ones that wipes, with one request in it."""
    size, rest = request.param, (torch.float32, "cpu", None, True)
    if size == 1:
        allocator = TokenToKVPoolAllocator(SLOTS, *rest)
    else:
        allocator = PagedTokenToKVPoolAllocator(SLOTS, size, *rest)
    buffer, monitor = torch.ones(SLOTS + size, 4), Monitor(Settings(Mode.ENFORCE, wipe=True))
    pages = Pages(monitor, allocator, Pool([buffer], b"key"), lambda: None)
    slots = allocator.alloc(PROMPT)
    pages.tags.expect("request", "", pages.of(slots))
    return SimpleNamespace(allocator=allocator, pages=pages, slots=slots, buffer=buffer)


def test_held_pages_outlast_a_free_and_a_flush(node):
    allocator, pages = node.allocator, node.pages
    pages.hold(pages.of(node.slots))
    allocator.free(node.slots)
    assert allocator.available_size() == SLOTS - PROMPT
    allocator.clear()
    assert not torch.isin(allocator.alloc(SLOTS - PROMPT), node.slots).any()
    assert (allocator.available_size(), reported(pages.tags.check)) == (0, set())
    assert node.buffer[node.slots].all()

    pages.let_go(pages.of(node.slots))
    assert (allocator.available_size(), reported(pages.tags.check)) == (PROMPT, {"request"})
    assert not node.buffer[node.slots].any()


@pytest.mark.parametrize("together", [False, True])
def test_a_stale_page_and_its_new_owner_free_it_once(node, together):
    allocator = node.allocator
    allocator.free(node.slots)
    taken = allocator.alloc(SLOTS)
    node.pages.disown(node.pages.of(node.slots))
    if together:
        allocator.free_group_begin()
    allocator.free_segment(node.slots, start_pos=0)
    allocator.free_segment(taken, start_pos=0)
    if together:
        allocator.free_group_end()
    assert allocator.available_size() == SLOTS


def as_rank(rank, meeting):
    distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    ranks = Ranks(distributed.group.WORLD)
    assert ranks.gather([]) == []
    assert ranks.gather(["stale"] * rank) == ["stale"]
    assert ranks.gather([rank]) == [0, 1]


def test_ranks_agree(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.start_processes(as_rank, (tmp_path / "meeting",), 2, start_method="fork")
