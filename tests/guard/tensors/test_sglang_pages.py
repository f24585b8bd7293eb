"""The hooks on SGLang's own allocators, under a stand-in for its scheduler."""

from types import SimpleNamespace
from unittest import mock

import pytest

pytest.importorskip("sglang", reason="needs SGLang's Python: make test-guard")

import sglang
import torch
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator
from sglang.srt.runtime_context import get_parallel
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.guard.stand_in import Scheduler, Store
from kvfence.guard.digest import Digester
from kvfence.guard.errors import Reason
from kvfence.guard.settings import Mode, Settings
from kvfence.guard.sglang import page_log, pools
from kvfence.guard.sglang.pools import Kind
from kvfence.guard.sweep import PASS_STEPS

SLOTS, PROMPT, WINDOW, STATES = 512, 48, 8, 8
STALE = {"a": Reason.STALE_TAG}
new_pools = pytest.mark.skipif(sglang.__version__.startswith("0."), reason="needs SGLang 1.0")


def guarded(scheduler, **settings):
    digester = Digester(b"key", torch.device("cpu"))
    scheduler.ownership = scheduler.guard(Settings(Mode.ENFORCE, **settings), digester)
    return scheduler


def plain(size=16):
    rest = torch.float32, "cpu", Store(SLOTS // size + 1, 32), True
    if size == 1:
        return Scheduler(TokenToKVPoolAllocator(SLOTS, *rest), 24, 256)
    return Scheduler(PagedTokenToKVPoolAllocator(SLOTS, size, *rest), 24, 256)


def hybrid(size=1):
    """With a window pool and recurrent state, as no one model has."""
    from sglang.srt.mem_cache.allocator.mamba import MambaSlotAllocator
    from sglang.srt.mem_cache.allocator.swa import BaseSWAKVPool, SWATokenToKVPoolAllocator

    stores = {name: Store(SLOTS + 1, 32) for name in ("full_kv_pool", "swa_kv_pool")}
    cache = mock.Mock(BaseSWAKVPool, swa_req_ring_size=None, **stores)
    allocator = SWATokenToKVPoolAllocator(SLOTS, SLOTS, size, torch.float32, "cpu", cache, False)
    scheduler = Scheduler(allocator, 8, 256)
    scheduler.sliding_window_size, table = WINDOW, scheduler.req_to_token_pool
    table.mamba_allocator = MambaSlotAllocator(STATES, "cpu")
    table.mamba_pool = Store(STATES + 1, 32)
    return scheduler


def start(node, rid="a", salt="", prefix=(), **fields):
    req = node.admit(rid, PROMPT, salt, prefix)
    if states := getattr(node.req_to_token_pool, "mamba_allocator", None):
        req.kv.mamba_pool_idx = states.alloc(1)[0]
        fields["mamba_cow_dst_indices"] = req.kv.mamba_pool_idx.view(1)
    node.finish(node.launch([req], decode=False, **fields))
    return req


def step(node, *reqs, tokens=1):
    node.grow(reqs, tokens)
    node.finish(node.launch(list(reqs)))
    return node.refused


@pytest.fixture(params=[1, 16], ids="page size {}".format)
def node(request):
    return guarded(plain(request.param), wipe=True)


@pytest.mark.parametrize("tokens", [1, 5, 40], ids="{} reserved".format)
def test_a_page_gained_in_decoding_is_stale_once_freed(node, tokens):
    reqs = start(node), start(node, "b")
    for _ in range(3):
        assert not step(node, *reqs, tokens=tokens)
    node.token_to_kv_pool_allocator.free(node.slots(reqs[0])[-1:])
    node.finish(node.launch(list(reqs)))
    assert node.refused == STALE


def test_a_finding_waits_for_its_own_batch(node):
    """However early a rank reads it, and however many batches are in flight."""
    req = start(node)
    sound = [node.launch([req]), node.launch([req])]
    node.token_to_kv_pool_allocator.free(node.slots(req)[:1])
    harmed = node.launch([req])
    assert node.ownership.in_doubt(req)
    for batch in sound:
        node.finish(batch)
    assert not node.refused
    node.finish(harmed)
    assert node.refused == STALE


@pytest.mark.parametrize(("salt", "refused"), [("mine", {}), ("other", STALE)])
def test_the_cache_may_swap_in_only_the_same_scopes_pages(node, salt, refused):
    twin, req = start(node, "twin", salt), start(node, salt="mine")

    def swap():
        node.token_to_kv_pool_allocator.free(node.slots(req))
        node.table[req.kv.req_pool_idx] = node.table[twin.kv.req_pool_idx]
        req.kv.cache_protected_len = PROMPT

    node.tree_cache.checkpoint(req, swap)
    assert step(node, req, twin) == refused


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("token", "refused"), [(0, {"a": Reason.OVERWRITTEN}), (-1, {})])
def test_the_sweep_covers_a_prompt_but_for_its_last_page(strict, token, refused):
    node = guarded(plain(), strict=strict)
    reqs = start(node), start(node, "b")
    node.token_to_kv_pool_allocator.get_kvcache().data[node.slots(reqs[0])[token] // 16] = 7
    for _ in range(1 if strict else PASS_STEPS):
        step(node, *reqs)
    assert node.refused == refused


def test_a_pool_that_lists_more_bytes_than_it_has_is_uncovered():
    node = plain()
    store = node.token_to_kv_pool_allocator.get_kvcache()
    assert not pools.uncovered(node)
    addresses, (length,), (item,) = store.get_contiguous_buf_infos()
    store.get_contiguous_buf_infos = lambda: (addresses, [2 * length], [2 * item])
    assert "lists more bytes" in pools.uncovered(node)["seals"]


def test_the_sweep_covers_the_drafts_pages():
    node, draft = plain(), Store(SLOTS // 16 + 1, 32)
    runner = SimpleNamespace(token_to_kv_pool=draft, runner_ids=mock.Mock(is_fused_draft=False))
    node.draft_worker = SimpleNamespace(_draft_model_runners=lambda: [runner])
    req = start(guarded(node))
    assert not step(node, req)
    draft.data[node.slots(req)[0] // 16] = 7
    assert step(node, req) == {"a": Reason.OVERWRITTEN}


@pytest.mark.parametrize("freed", [True, False])
def test_prefill_knows_of_a_stale_page_before_a_batch_can_overwrite_it(freed):
    """Its transfer threads seal whatever is not in doubt, and do not wait for a batch's result."""
    node, in_doubt = plain(), []

    def forward(batch):
        Scheduler.run_batch(node, batch)
        in_doubt.append([req.rid for req in node.ownership.suspects])

    node.run_batch = forward
    guarded(node).guards_node.role = "prefill"
    sending = start(node)
    if freed:
        node.token_to_kv_pool_allocator.free(node.slots(sending))
    node.launch([node.admit("b", PROMPT)], decode=False)
    assert in_doubt[-1] == (["a"] if freed else [])


def test_strict_mode_does_not_wait_to_hear_of_what_the_sweep_found():
    """An announcement can take turns to come round, and the page is no longer read meanwhile."""
    node = guarded(plain(), strict=True)
    node.guards_node.ranks.announce = mock.Mock()
    waiting, running = start(node), start(node, "b")
    node.token_to_kv_pool_allocator.get_kvcache().data[node.slots(waiting)[0] // 16] = 0
    for _ in range(PASS_STEPS):
        step(node, running)
    assert step(node, waiting) == {"a": Reason.OVERWRITTEN}


def test_a_cached_page_that_changed_is_no_prefix():
    node = guarded(plain())
    author, bystander = start(node, "author"), start(node, "b")
    prefix = node.slots(author)[:16]
    node.release(author, cache=True)
    node.token_to_kv_pool_allocator.get_kvcache().data[prefix[0] // 16] = 7
    assert not step(node, bystander)
    start(node, prefix=prefix)
    assert node.refused == STALE


def test_a_page_reused_while_a_step_is_in_flight_has_not_changed(node):
    ended, req = start(node, "ended"), start(node)
    batch = node.launch([ended, req])
    node.release(ended)  # which wipes its pages
    node.finish(batch)
    assert not step(node, req)


def test_held_pages_outlast_a_free_and_a_flush(node):
    allocator, req = node.token_to_kv_pool_allocator, start(node)
    slots, hold = node.slots(req), node.ownership.hold(req, 0)
    data = allocator.get_kvcache().data[1:]
    node.release(req)
    assert (hold.slots, allocator.available_size()) == (PROMPT, SLOTS - PROMPT)
    node.flush_cache()
    assert node.invariant_checker._check_pool_invariant("full", SLOTS - PROMPT) == SLOTS
    assert not torch.isin(allocator.alloc(SLOTS - PROMPT), slots).any()
    assert (allocator.available_size(), data.any(1).sum()) == (0, PROMPT // node.page_size)

    node.ownership.release(hold)
    assert (allocator.available_size(), data.any()) == (PROMPT, False)
    assert node.invariant_checker._check_pool_invariant("full", PROMPT) == PROMPT


def test_a_hold_that_ends_before_the_engines_free_frees_nothing(node):
    req = start(node)
    node.ownership.release(node.ownership.hold(req, 0))
    assert not step(node, req)
    node.release(req)
    assert node.token_to_kv_pool_allocator.available_size() == SLOTS


@pytest.mark.parametrize("together", [False, True])
def test_a_stale_page_and_its_new_owner_free_it_once(node, together):
    allocator, req = node.token_to_kv_pool_allocator, start(node)
    allocator.free(node.slots(req))
    taken = allocator.alloc(SLOTS)
    node.ownership.disown(req)
    if together:
        allocator.free_group_begin()
    node.release(req)
    allocator.free_segment(taken, start_pos=0)
    if together:
        allocator.free_group_end()
    assert allocator.available_size() == SLOTS


def test_whoever_took_a_page_that_is_still_written_is_refused_too():
    node = guarded(plain())
    req, allocator = start(node), node.token_to_kv_pool_allocator
    step(node, req)
    allocator.free(node.slots(req)[-1:])
    allocator.merge_and_sort_free()
    start(node, "taker")
    assert node.refused == {**STALE, "taker": Reason.STALE_TAG}


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.append(operation.overloadpacket.__name__)
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("requests", [2, 9])
def test_a_step_is_one_gather_and_one_copy_that_only_its_result_waits_for(requests, monkeypatch):
    node = guarded(plain(1), sweep_bytes=0)
    reqs = [start(node, str(number)) for number in range(requests)]
    copies, download = [], page_log._download

    def slowly(tensors):
        copies.append(mock.Mock(query=bool))
        return download(tensors)[0], copies[-1]

    monkeypatch.setattr(page_log, "_download", slowly)
    node.grow(reqs, 1)
    with Operations() as operations:
        first = node.launch(reqs)
    assert [each for each in operations.names if each not in ("lift_fresh", "detach")] == [
        "take",
        "cat",
    ]
    node.grow(reqs, 1)
    node.launch(reqs)
    assert [each.synchronize.called for each in copies] == [False, False]
    node.finish(first)
    assert [each.synchronize.called for each in copies] == [True, False]


@new_pools
class TestWindowAndState:
    @pytest.fixture
    def node(self):
        return guarded(hybrid(), wipe=True)

    @pytest.mark.parametrize("steps", [0, 20])
    @pytest.mark.parametrize(("behind", "refused"), [(WINDOW, {}), (WINDOW - 1, STALE)])
    def test_a_window_page_may_leave_only_behind_the_window(self, node, steps, behind, refused):
        req = start(node)
        for _ in range(steps):
            step(node, req)
        node.token_to_kv_pool_allocator.free_swa(node.slots(req)[:-behind])
        assert step(node, req) == refused

    @pytest.mark.parametrize(("salt", "refused"), [("mine", {}), ("other", STALE)])
    def test_a_prefixes_window_pages_are_checked(self, node, salt, refused):
        author, other = start(node, "author", "mine"), start(node, "other", salt)
        mapping = node.token_to_kv_pool_allocator.full_to_swa_index_mapping
        mapping[node.slots(author)[31]] = int(mapping[node.slots(other)[31]])
        start(node, salt="mine", prefix=node.slots(author)[:32])
        assert node.refused == refused

    def test_a_refused_requests_end_frees_no_page_behind_its_window_again(self, node):
        """The engine asserts that its pool has no more free slots than slots."""
        allocator, req = node.token_to_kv_pool_allocator, start(node)
        window = allocator.swa_attn_allocator
        window.free(allocator.full_to_swa_index_mapping[node.slots(req)[-2 * WINDOW :]])
        assert step(node, req) == STALE
        node.ownership.disown(req)
        node.release(req)
        assert window.available_size() == SLOTS

    def test_the_fused_allocation_takes_window_pages_too(self):
        node = guarded(hybrid(16))
        allocator = node.token_to_kv_pool_allocator
        window, lengths = allocator.swa_attn_allocator, torch.tensor([1])
        page = int(window.free_pages[0])
        allocator.full_attn_allocator.alloc_decode(lengths, lengths, -lengths, swa=(window, None))
        node.ownership.log.replay_all()
        assert node.ownership.pools[Kind.WINDOW].tags.labels.nonzero()[0].tolist() == [page]

    def test_state_is_stale_once_freed(self, node):
        reqs = start(node), start(node, "b")
        assert not step(node, *reqs)
        node.req_to_token_pool.mamba_allocator.free(reqs[0].kv.mamba_pool_idx.view(1))
        assert step(node, *reqs) == STALE

    @pytest.mark.parametrize(
        ("salt", "freed", "refused"), [("a", False, {}), ("b", False, STALE), ("a", True, STALE)]
    )
    def test_cached_state_is_copied_only_within_its_scope(self, node, salt, freed, refused):
        states, author = node.req_to_token_pool.mamba_allocator, start(node, "author", "a")
        checkpoint = node.tree_cache.checkpoint(author, lambda: states.alloc(1))
        if freed:
            states.free(checkpoint)
        start(node, salt=salt, mamba_cow_src_indices=checkpoint)
        assert node.refused == refused

    def test_holds_and_wipes_cover_every_pool(self, node):
        allocator, table = node.token_to_kv_pool_allocator, node.req_to_token_pool
        req, count = start(node), node.invariant_checker._check_pool_invariant
        hold = node.ownership.hold(req, 0)
        node.release(req)
        table.mamba_allocator.free(req.kv.mamba_pool_idx.view(1))
        node.flush_cache()
        table.mamba_allocator.clear()
        for name, leaf, store, size, held in (
            (
                "swa",
                allocator.swa_attn_allocator,
                allocator.get_kvcache().swa_kv_pool,
                SLOTS,
                PROMPT,
            ),
            ("mamba", table.mamba_allocator, table.mamba_pool, STATES, 1),
        ):
            assert (leaf.available_size(), store.data[1:].any(1).sum()) == (size - held, held)
            assert count(name, leaf.available_size()) == size
        node.ownership.release(hold)
        assert (allocator.available_size(), table.mamba_allocator.available_size()) == (
            SLOTS,
            STATES,
        )
        assert not table.mamba_pool.data[1:].any()


@new_pools
@pytest.mark.parametrize("kind", list(Kind))
@pytest.mark.parametrize(
    ("source", "storage", "sound"),
    [
        ("a", False, True),
        ("b", False, False),
        ("b", True, False),
        (None, False, False),
        (None, True, True),
    ],
)
def test_a_page_comes_back_from_the_host_with_its_label(kind, source, storage, sound):
    """With no `source`, nothing on this node wrote the host's page."""
    node = hybrid()
    host = SimpleNamespace(size=SLOTS, alloc=lambda need_size: torch.arange(need_size))
    entries = {each: SimpleNamespace(host_pool=SimpleNamespace(**vars(host))) for each in Kind}
    controller = node.tree_cache.cache_controller = SimpleNamespace(
        mem_pool_host=SimpleNamespace(entry_map=entries),
        enable_storage=storage,
        start_writing=int,
        start_loading=int,
    )
    node.enable_hierarchical_cache = True
    guarded(node)

    def copying(req):
        ids = node.ownership.expectations.slots(req, 0)[kind].long()
        copy = SimpleNamespace(name=kind, host_indices=torch.arange(len(ids)), device_indices=ids)
        if kind is Kind.MAIN:
            return [SimpleNamespace(**vars(copy), pool_transfers=None)]
        return [SimpleNamespace(host_indices=None, pool_transfers=[copy])]

    entries[kind].host_pool.alloc(PROMPT)
    if source:
        controller.write_queue = copying(start(node, "author", source))
        controller.start_writing()
    req = node.admit("a", PROMPT, "a")
    req.kv.mamba_pool_idx = node.req_to_token_pool.mamba_allocator.alloc(1)[0]
    controller.load_queue = copying(req)
    controller.start_loading()
    node.finish(node.launch([req], decode=False))
    assert node.refused == ({} if sound else STALE)


def test_what_is_not_understood_is_uncovered():
    node = plain()
    store = node.token_to_kv_pool_allocator.get_kvcache()
    assert pools.uncovered(node) == {}
    store.scales = [torch.zeros(SLOTS, 2)]
    assert set(pools.uncovered(node)) == {"seals", "sweep", "strict", "wipe"}
    del store.scales
    store.__class__ = type("Ring", (Store,), {"get_ring_buf_infos": Store.get_contiguous_buf_infos})
    assert set(pools.uncovered(node)) == {"quarantine", "wipe"}
    node.pp_group = SimpleNamespace(world_size=2)
    assert "strict" in pools.uncovered(node)
    allocator = node.token_to_kv_pool_allocator
    allocator.__class__ = type("Other", (type(allocator),), {})
    assert "the allocator Other is not covered" in pools.uncovered(node)["tags"]


MHA = {"head_num": 2, "head_dim": 32}
MLA = {"kv_lora_rank": 32, "qk_rope_head_dim": 16}


@new_pools
@pytest.mark.parametrize(
    ("name", "dtype", "shape", "buffers"),
    [
        ("MHATokenToKVPool", torch.float8_e4m3fn, MHA, 4),
        ("MLATokenToKVPool", torch.bfloat16, MLA, 2),
        ("DSATokenToKVPool", torch.bfloat16, MLA | {"index_head_dim": 128, "kv_cache_dim": 48}, 4),
        ("MHATokenToKVPoolFP4", torch.float4_e2m1fn_x2, MHA, None),
        ("MLATokenToKVPoolFP4", torch.float4_e2m1fn_x2, MLA, None),
    ],
)
def test_a_pools_bytes_are_all_listed_or_it_is_uncovered(name, dtype, shape, buffers):
    rest = {"layer_num": 2, "device": "cpu", "enable_memory_saver": False}
    with get_parallel().override(dcp_enabled=False, attn_dcp_size=1):
        store = getattr(memory_pool, name)(SLOTS, 64, dtype=dtype, **shape, **rest)
        node = Scheduler(PagedTokenToKVPoolAllocator(SLOTS, 64, dtype, "cpu", store, False), 1, 64)
        stopped = set() if buffers else {"seals", "sweep", "strict", "wipe"}
        assert set(pools.uncovered(node)) == stopped
        if buffers:
            assert len(pools.find(node)[Kind.MAIN].buffers()) == buffers
