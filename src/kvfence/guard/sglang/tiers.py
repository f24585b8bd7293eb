"""Which of SGLang's cache tiers lose the salt, by the server's arguments and the release."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sglang

from kvfence.guard.checks import Check
from kvfence.guard.monitor import Monitor
from kvfence.guard.tiers import Salt, Tier, warn

_TREE_CORE = "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND"
_USE_HICACHE = "use HiCache's storage instead"


def found(arguments: Any) -> Iterator[Tier]:
    """HiCache's back ends and the external linker take their keys from one chain of hashes."""
    if _uses_storage(arguments):
        seeded = _seeds_storage_keys()
        # Another tree computes the hashes where no hook reaches.
        core = os.environ.get(_TREE_CORE, "python")
        if core != "python" and not (seeded and core == "rust"):
            salt = Salt.LOST if core == "rust" else Salt.UNKNOWN
            yield Tier(f"HiCache's storage under the {core!a} tree", salt, f"unset {_TREE_CORE}")
        elif not seeded:
            yield Tier("HiCache's storage", Salt.ADDED)
    if getattr(arguments, "enable_lmcache", False) and not _salts_lmcache():
        yield Tier("LMCache", Salt.LOST, f"upgrade to SGLang 0.5.23, or {_USE_HICACHE}")
    backend = getattr(arguments, "radix_cache_backend", None)
    if getattr(arguments, "enable_flexkv", False) or backend == "flexkv":
        yield Tier("FlexKV", Salt.LOST, _USE_HICACHE)
    if backend and backend != "flexkv":
        yield Tier(f"the radix cache back end {backend!a}", Salt.UNKNOWN)


def prepare(monitor: Monitor, arguments: Any) -> None:
    """Before the scheduler is built, which starts the threads that look keys up."""
    tiers = list(found(arguments))
    warn(monitor, tiers)
    if Check.TIER_SALT in monitor.checks and _uses_storage(arguments):
        from kvfence.guard.sglang import storage_keys

        if any(tier.salt is Salt.ADDED for tier in tiers):
            storage_keys.install()
        # The first hash compiles an extension, which a node with no back end may never need.
        if arguments.hicache_storage_backend:
            storage_keys.check_itself()


def _uses_storage(arguments: Any) -> bool:
    """With HiCache on, a back end can be attached while the node runs."""
    names = (
        "enable_hierarchical_cache",
        "hicache_storage_backend",
        "disaggregation_decode_enable_offload_kvcache",
        "enable_unified_cache_external_linker",
    )
    return any(getattr(arguments, name, None) for name in names)


def _seeds_storage_keys() -> bool:
    from sglang.srt.mem_cache import utils

    return hasattr(utils, "storage_namespace_seed")


def _salts_lmcache() -> bool:
    """The later of SGLang's two integrations does. Importing either would import LMCache."""
    folder = Path(sglang.__file__).parent / "srt/mem_cache/storage/lmcache"
    return (folder / "lmcache_unified_radix_cache.py").exists()
