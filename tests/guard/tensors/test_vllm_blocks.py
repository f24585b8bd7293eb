"""The guard's tags on vLLM's own cache manager, under seeded requests and with no model."""

import json
import random
from collections import Counter
from types import SimpleNamespace

import pytest

pytest.importorskip("vllm", reason="needs vLLM's Python: make test-guard")

import torch
from vllm import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import block_pool, kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request, RequestStatus

from kvfence.guard.monitor import Monitor
from kvfence.guard.settings import Mode, Settings
from kvfence.guard.vllm import hooks, sharing
from kvfence.guard.vllm.scheduler import SchedulerGuard

HASHED, CONTEXT = 4, 128
SHAPE = {"num_kv_heads": 1, "head_size": 4, "dtype": torch.float32}
ONE_SPEC = hasattr(interface, "KVCacheGroupSpec")  # in 0.36 a group names its manager instead


def attention(kind, size=HASHED, **policy):
    if ONE_SPEC:
        return getattr(interface, f"{kind}Spec")(block_size=size, **policy, **SHAPE), None
    manager = getattr(managers, f"{kind}Manager").config(**policy)
    return interface.AttentionSpec(block_size=size, **SHAPE), manager


def full(size=HASHED):
    return attention("FullAttention", size)


def window(size=HASHED):
    return attention("SlidingWindow", size, sliding_window=10)


def state(size=HASHED, **policy):
    shape = size, ((1,),), (torch.float32,)
    if ONE_SPEC:
        return interface.MambaSpec(*shape, mamba_cache_mode="align", **policy), None
    manager = managers.MambaManager.config(enable_prefix_caching=True, **policy)
    return interface.MambaSpec(*shape), manager


def group(name, spec, manager):
    if ONE_SPEC:
        return interface.KVCacheGroupSpec([name], spec)
    return interface.KVCacheGroup({name: spec}, manager, spec.block_size)


CHUNKS = attention("ChunkedLocalAttention", attention_chunk_size=16)
LAYOUTS = {
    "window alone": [window()],
    "windows": [full(), window(), window()],
    "two block sizes": [full(8), window()],
    "local chunks": [full(), CHUNKS],
    "state": [full(), state()],
    "state with speculation": [full(), state(num_speculative_blocks=2)],
    "state with hits on part of a block": [full(8), state(8)],
}
CHECKPOINTS = "state with checkpoints in mid-step"
if not ONE_SPEC:
    LAYOUTS[CHECKPOINTS] = [
        full(),
        state(num_prefill_checkpoint_blocks=1, prefill_checkpoint_alignment=1),
    ]


class Node:
    """What vLLM's scheduler does with its cache manager."""

    def __init__(self, specs, **settings):
        groups = [group(str(at), *spec) for at, spec in enumerate(specs)]
        self.block_size = max(spec.block_size for spec, _ in specs)
        self.kv_cache_config = interface.KVCacheConfig(48, [], groups)
        self.kv_cache_manager = self.manager = KVCacheManager(
            self.kv_cache_config,
            max_model_len=CONTEXT,
            scheduler_block_size=self.block_size,
            hash_block_size=HASHED,
        )
        self.vllm_config = SimpleNamespace(num_prefill_lookahead_tokens=0)
        self.checkpoints = specs is LAYOUTS.get(CHECKPOINTS)
        self.requests, self.deferred_frees, self.connector = {}, [], None
        self.max_model_len, self.seen = CONTEXT, Counter()
        monitor = Monitor(Settings(Mode.ENFORCE, **settings))
        self.guard = SchedulerGuard(monitor, self, None, None)
        hooks._attach_blocks(monitor, self.guard, self.manager)
        kv_cache_utils.init_none_hash(sha256)

    def finish_requests(self, request_ids, finished_status):
        raise AssertionError("only the tags are asked")

    def add(self, name, tokens, salt):
        request = self.requests[name] = Request(
            name,
            tokens,
            SamplingParams(max_tokens=CONTEXT),
            None,
            cache_salt=salt,
            block_hasher=kv_cache_utils.get_request_block_hasher(HASHED, sha256),
        )
        return request

    def step(self, request, chunk=8, hit=None):
        """Computes a chunk or a token. With no room, the request is preempted."""
        blocks, cached = None, 0
        if request.status is not RequestStatus.RUNNING:
            blocks, cached, *_ = self.manager.get_computed_blocks(hit or request)
        done = request.num_computed_tokens + cached
        # Recurrent state is cached only where a chunk ends.
        tail = (request.num_prompt_tokens - 1) // HASHED * HASHED
        end = min(request.num_tokens, (done // chunk + 1) * chunk, tail if done < tail else CONTEXT)
        if self.checkpoints:
            end = min(request.num_tokens, done + 4 * chunk)
        given = self.manager.allocate_slots(
            request, end - done, num_new_computed_tokens=cached, new_computed_blocks=blocks
        )
        if given is None:
            self.manager.free(request)
            request.status, request.num_computed_tokens = RequestStatus.PREEMPTED, 0
        else:
            request.status, request.num_computed_tokens = RequestStatus.RUNNING, end
            if end == request.num_tokens:
                request.append_output_token_ids(7)
        copies, retained = self.manager.take_kv_cache_block_copies()
        if not ONE_SPEC:
            retained += self.manager.take_mamba_prefill_checkpoints()[1]
        self.manager.block_pool.free_blocks(retained)
        self.manager.new_step_starts()
        self.seen.update(hits=bool(cached), preemptions=given is None, copies=len(copies))

    def run(self, request, tokens):
        while request.num_output_tokens < tokens:
            self.step(request)

    def end(self, request):
        self.manager.free(self.requests.pop(request.request_id))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sound_bookkeeping_raises_no_alarm(layout):
    node, chance = Node(LAYOUTS[layout]), random.Random(0)
    for turn in range(3000):
        if len(node.requests) < (3 if turn % 1000 < 500 else 16):
            tokens = [*range(chance.choice([5, 13, 24, 37])), *[turn] * chance.randrange(3)]
            node.add(str(turn), tokens, chance.choice("ab"))
        request = chance.choice(list(node.requests.values()))
        node.step(request, chance.choice([8, 24]))
        if request.num_output_tokens > 20 or chance.random() < 0.04:
            node.end(request)
        assert not node.guard.blocks.stale()
    assert node.seen["hits"]
    assert node.seen["preemptions"]
    assert bool(node.seen["copies"]) == ("part" in layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_public_prefix_raises_no_alarm_and_is_all_that_salts_share(layout, tmp_path, monkeypatch):
    monkeypatch.setenv("_KVFENCE_COUNTERS", str(tmp_path))
    monkeypatch.setattr(sharing, "cached_tokenizer_from_config", lambda _: None)
    for module in (kv_cache_utils, block_pool):
        name = "generate_block_hash_extra_keys"
        monkeypatch.setattr(module, name, getattr(module, name))
    declared, path = 26, tmp_path / "public.json"
    path.write_text(json.dumps({"version": 1, "prefixes": [{"token_ids": [*range(declared)]}]}))
    node, chance, shared = Node(LAYOUTS[layout]), random.Random(0), []
    config = SimpleNamespace(model_config=None, **vars(node.vllm_config))
    config.cache_config = SimpleNamespace(enable_prefix_caching=True)
    monitor = Monitor(Settings(Mode.ENFORCE, public_prefixes=path))
    sharing.share_public_prefixes(monitor, config, node.block_size)
    for turn in range(2000):
        if len(node.requests) < (3 if turn % 1000 < 500 else 16):
            kept, salt = chance.choice([5, 8, 13, 24, 25, 37]), chance.choice(["a", None, turn])
            tokens = [*range(kept), *[7] * chance.choice([0, 1, 9])]
            request = node.add(str(turn), tokens, salt and str(salt))
            if salt == turn:  # a tenant's first request
                shared.append(node.manager.get_computed_blocks(request)[1])
                assert shared[-1] <= min(kept, declared)
            request.skip_reading_prefix_cache = chance.random() < 0.2  # as for prompt_logprobs
        request = chance.choice(list(node.requests.values()))
        node.step(request, chance.choice([8, 24]))
        if request.num_output_tokens > 20 or chance.random() < 0.08:
            node.end(request)
        assert not node.guard.blocks.stale()
    assert max(shared) >= 16
    assert node.seen["preemptions"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_block_that_is_freed_in_any_group_is_stale(layout):
    for index in range(len(LAYOUTS[layout])):
        node = Node(LAYOUTS[layout])
        node.run(node.add("victim", [*range(30)], "a"), 3)
        pool = node.manager.block_pool
        pool.free_blocks([pool.blocks[node.guard.groups[index].ids("victim")[-1]]])
        assert node.guard.blocks.stale() == ["victim"]


@pytest.mark.parametrize("layout", ["windows", "state"])
def test_a_block_that_leaves_too_early_is_stale(layout):
    node = Node(LAYOUTS[layout])
    node.run(victim := node.add("victim", [*range(30)], "a"), 3)
    node.manager.remove_skipped_blocks("victim", victim.num_computed_tokens)
    assert not node.guard.blocks.stale()
    node.manager.remove_skipped_blocks("victim", victim.num_computed_tokens + HASHED)
    assert node.guard.blocks.stale() == ["victim"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("salt", ["a", "b"])
def test_a_hit_on_another_tenants_blocks_is_stale(layout, salt):
    node = Node(LAYOUTS[layout])
    node.run(owner := node.add("owner", [*range(30)], "a"), 2)
    node.end(owner)
    node.step(node.add("reader", [*range(30)], salt), hit=node.add("same", [*range(30)], "a"))
    assert node.seen["hits"]
    assert node.guard.blocks.stale() == ["reader"] * (salt == "b")


@pytest.mark.parametrize("scheduled", [False, True])
def test_a_refused_requests_blocks_are_wiped_after_any_step_that_still_writes_them(scheduled):
    node = Node([full()], wipe=True)
    node.guard.refusals.end = lambda request, _: node.end(request)
    node.step(node.add("victim", [*range(8)], "a"))
    pool, blocks = node.manager.block_pool, sorted(node.guard.blocks.table("victim"))
    pool.free_blocks([pool.blocks[blocks[0]]])
    node.guard.check_tags(scheduled)
    before, after = node.guard.wipes.take(), node.guard.wipes.take()
    assert (before, after) == (([], blocks) if scheduled else (blocks, []))
