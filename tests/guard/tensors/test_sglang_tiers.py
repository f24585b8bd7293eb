"""SGLang's own code for storage keys, on the paths of a decode node, which the lab cannot serve."""

from array import array
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

pytest.importorskip("sglang", reason="needs SGLang's Python: make test-guard")

import sglang

from kvfence.guard.errors import GuardError
from kvfence.guard.settings import read_settings
from kvfence.guard.sglang import storage_keys, tiers
from kvfence.guard.tiers import Salt

EARLY = sglang.__version__ == "0.5.19"
TOKENS, PAGE = array("q", range(1, 9)), 2
early = pytest.mark.skipif(not EARLY, reason="later releases salt these keys themselves")


@pytest.mark.parametrize(
    ("given", "on_early", "on_later"),
    [
        ({}, None, None),
        ({"enable_hierarchical_cache": True}, Salt.ADDED, None),
        ({"disaggregation_decode_enable_offload_kvcache": True}, Salt.ADDED, None),
        ({"enable_lmcache": True}, Salt.LOST, None),
        ({"enable_flexkv": True}, Salt.LOST, Salt.LOST),
        ({"radix_cache_backend": "flexkv"}, Salt.LOST, Salt.LOST),
        ({"radix_cache_backend": "ours"}, Salt.UNKNOWN, Salt.UNKNOWN),
    ],
)
def test_each_tier_is_judged_by_the_release(given, on_early, on_later):
    salt = on_early if EARLY else on_later
    assert [tier.salt for tier in tiers.found(SimpleNamespace(**given))] == [salt] * bool(salt)


@pytest.fixture(scope="module")
def salted():
    """The guard's start on a node with a back end. Until then, the self-test sees the fault."""
    try:
        unsalted = written(None)
    except RuntimeError:
        pytest.skip("SGLang compiles its hash, which needs g++, ninja and OpenSSL's headers")
    with pytest.raises(GuardError, match="do not depend on the salt"):
        storage_keys.check_itself()
    settings = read_settings({"KVFENCE_GUARD": "enforce"})
    monitor = SimpleNamespace(settings=settings, checks=settings.wanted)
    tiers.prepare(monitor, SimpleNamespace(hicache_storage_backend="file"))
    assert written(None) == unsalted


def written(salt, extra_key=None):
    """The keys under which a prefill node stores TOKENS."""
    key = storage_keys.RadixKey(TOKENS, extra_key, cache_salt=salt)
    return storage_keys.utils.compute_node_hash_values(SimpleNamespace(parent=None, key=key), PAGE)


def request(salt):
    return MagicMock(cache_salt=salt, extra_key=None, origin_input_ids=TOKENS)


@early
def test_no_two_scopes_share_a_key(salted):
    scopes = [(None, None), ("a", None), ("a", ""), ("a", "b"), ("ab", None), ("\ud800", None)]
    assert len({key for scope in scopes for key in written(*scope)}) == 4 * len(scopes)


@early
@pytest.mark.parametrize("salt", ["a", None])
@pytest.mark.parametrize("prompt", [1, 4], ids=["under a page", "whole pages"])
def test_decode_offloads_under_the_keys_that_prefill_looks_up(salted, salt, prompt):
    manager = object.__new__(storage_keys.DecodeKVCacheOffloadManager)
    controller = MagicMock(get_hash_str=storage_keys.utils.get_hash_str)
    vars(manager).update(
        dict.fromkeys(("page_size", "offload_stride"), PAGE),
        **{name: MagicMock() for name in ("decode_host_mem_pool", "req_to_token_pool")},
        **{name: {} for name in ("offloaded_state", "offload_inflight", "ongoing_offload")},
        cache_controller=controller,
        ongoing_backup={},
        request_counter=0,
    )
    req = request(salt)
    req.origin_input_ids, req.output_ids = TOKENS[:prompt], TOKENS[prompt:] + array("q", [9])
    assert manager.offload_kv_cache(req)
    manager._trigger_backup(*manager.ongoing_offload[1], manager.offloaded_state[req].last_hash)
    keys = controller.write_storage.call_args.kwargs["hash_value"]
    assert keys == written(salt)[prompt // PAGE :]


@early
@pytest.mark.parametrize(("stored", "hit"), [("a", len(TOKENS)), ("b", 0), (None, 0)])
def test_decode_counts_only_its_own_salts_pages_as_stored(salted, stored, hit):
    from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

    controller = MagicMock(page_size=PAGE, get_hash_str=storage_keys.utils.get_hash_str)
    controller.prefetch_rate_limited.return_value = False
    present = set(written(stored))
    controller.storage_backend.batch_exists = lambda keys, _: len(present.intersection(keys))
    controller._storage_hit_query = HybridCacheController._storage_hit_query.__get__(controller)
    cache = MagicMock(page_size=PAGE, prefetch_threshold=0, cache_controller=controller)
    cache.tree_core = SimpleNamespace(is_eagle=False, prefetch_anchor_info=lambda _: (None, None))
    cache.get_last_hash_value.return_value = None
    cache.query_storage_hit_length = UnifiedRadixCache.query_storage_hit_length.__get__(cache)
    queue = storage_keys.DecodeHiCachePreallocMixin()
    queue.scheduler, queue.tree_cache = MagicMock(), cache
    at_root = MagicMock(device_indices=[], host_hit_length=0)
    assert queue._build_decode_prefix_match(request("a"), at_root).l3_storage_hit_length == hit
