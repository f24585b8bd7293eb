"""Puts the salt into the keys of HiCache's storage, on releases that hash the tokens alone.

A page's key is a hash of its tokens and of the key before it. So a salt in the first link is in
every key. It depends on no secret, so nodes that share a store agree, also after a restart.
"""

import hashlib
import json
from array import array
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from sglang.srt.disaggregation.decode_hicache_mixin import DecodeHiCachePreallocMixin
from sglang.srt.disaggregation.decode_kvcache_offload_manager import DecodeKVCacheOffloadManager
from sglang.srt.mem_cache import utils
from sglang.srt.mem_cache.radix_cache import RadixKey

from kvfence.guard.errors import GuardError
from kvfence.guard.patching import Original, around, require

# Decode hashes bare tokens, or a key that has the root's lack of a salt, for this request.
_REQUEST: ContextVar[Any] = ContextVar("request", default=None)


def install() -> None:
    around(utils, "get_native_hash", _hash, "token_ids", "prior_digest", "page_size")
    around(DecodeHiCachePreallocMixin, "_build_decode_prefix_match", _for_request, "req")
    around(DecodeKVCacheOffloadManager, "offload_kv_cache", _for_request, "req")
    around(DecodeKVCacheOffloadManager, "_trigger_backup", _for_request, "req")


def check_itself() -> None:
    """The engine's own keys, or the hooked ones, must differ between salts and from no salt."""
    keys = require(utils, "compute_node_hash_values", "node", "page_size")
    nodes = (
        SimpleNamespace(parent=None, key=RadixKey(array("q", [1, 2]), cache_salt=salt))
        for salt in (None, "a", "b")
    )
    if len({key for node in nodes for key in keys(node, 1)}) != 6:
        raise GuardError("the self-test failed: HiCache's storage keys do not depend on the salt")


def _hash(original: Original, token_ids: Any, prior_digest: Any, page_size: Any = None) -> Any:
    if prior_digest is None:
        prior_digest = _first_link(token_ids) or _first_link(_REQUEST.get())
    return original(token_ids, prior_digest, page_size)


def _first_link(owner: Any) -> bytes | None:
    """Of a radix key or a request. What has no salt keeps the keys that it has with no guard."""
    if not getattr(owner, "cache_salt", None):
        return None
    scope = json.dumps(["kvfence storage key 1", owner.cache_salt, owner.extra_key])
    return hashlib.sha256(scope.encode()).digest()


def _for_request(original: Original, owner: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
    token = _REQUEST.set(req)
    try:
        return original(owner, req, *args, **kwargs)
    finally:
        _REQUEST.reset(token)
