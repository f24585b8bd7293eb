"""Which checks the guard can give in each of SGLang's modes. It refuses to start without them."""

import os
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import sglang

from kvfence.guard.checks import ON_PAGES, ON_TRANSFERS, Check
from kvfence.guard.errors import GuardError
from kvfence.guard.settings import PREFIX, Mode, Settings

TESTED = ("0.5.19", "0.5.23", "1.0.1")

_ALL = frozenset(Check)
_OFF, _ONE = (None, False, 0), (None, 1)
# A server argument, the values that are covered, and the checks that any other value stops.
# A release may lack the argument.
_ARGUMENTS: dict[str, tuple[tuple[object, ...], frozenset[Check]]] = {
    # These front ends bypass the hooks that tell a health check from a caller's request.
    "grpc_mode": (_OFF, _ALL),
    "smg_grpc_mode": (_OFF, _ALL),
    "grpc_port": (_OFF, _ALL),
    "enable_pd_role_switch": (_OFF, _ALL),
    "enable_prefill_cp": (_OFF, ON_PAGES),
    "dcp_size": (_ONE, ON_PAGES),
    "attn_cp_size": (_ONE, ON_PAGES),
    "speculative_algorithm": (_OFF, ON_TRANSFERS),
    "dllm_algorithm": (_OFF, ON_PAGES),
    "enable_pdmux": (_OFF, ON_PAGES),
    "elastic_ep_backend": (_OFF, ON_PAGES),
    "enable_kv_cache_sharding": (_OFF, ON_PAGES),
    "enable_unified_memory": (_OFF, ON_PAGES),
    "enable_memory_saver": (_OFF, ON_PAGES),
    "enable_hisparse": (_OFF, ON_PAGES),
    "enable_lmcache": (_OFF, ON_PAGES),
    "enable_flexkv": (_OFF, ON_PAGES),
    "enable_unified_cache_external_linker": (_OFF, ON_PAGES),
    "radix_cache_backend": (_OFF, ON_PAGES),
    "enable_streaming_session": (_OFF, ON_PAGES),
    "disaggregation_decode_enable_offload_kvcache": (_OFF, ON_PAGES),
    "disaggregation_decode_host_receive_threshold": (_ONE, ON_PAGES),
    "disaggregation_decode_allocation_policy": ((None, "early"), ON_PAGES),
}
_VARIABLES = {"SGLANG_RUST_SERVER": _ALL, "SGLANG_DISAGG_STAGING_BUFFER": ON_TRANSFERS}
_ALLOCATORS = ("TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator")
_BUFFERS = {"MHATokenToKVPool": ("k_buffer", "v_buffer"), "MLATokenToKVPool": ("kv_buffer",)}
_SINCE_1_0 = {"tokenizer_worker_num": _ALL, "pp_size": ON_PAGES}


def resolved(server_args: Any) -> Any:
    """The arguments that the engine acts on. Its own record keeps them as they were typed."""
    return SimpleNamespace(**server_args.resolved_dict())


def role(arguments: Any) -> str:
    mode: str = arguments.disaggregation_mode
    return mode if mode in ("prefill", "decode") else "single"


def in_force(arguments: Any, settings: Settings) -> frozenset[Check]:
    """The checks asked for that apply to this node, so that one setting serves a whole fleet."""
    checks = settings.wanted - {
        "single": {*ON_TRANSFERS, Check.PREFILL_HOSTS},
        "prefill": {Check.SWEEP, Check.STRICT, Check.PREFILL_HOSTS},
        "decode": set(),
    }[role(arguments)]  # fmt: skip
    return checks if settings.mode is Mode.ENFORCE else checks - {Check.QUARANTINE, Check.WIPE}


def check_settings(arguments: Any, settings: Settings) -> None:
    if settings.public_prefixes:
        raise GuardError(f"{PREFIX}_PUBLIC_PREFIXES is for vLLM only")
    seals = Check.SEALS in in_force(arguments, settings)
    if (seals or arguments.nnodes > 1) and not settings.key:
        raise GuardError(f"nodes that work together need the same {PREFIX}_KEY")


def by_arguments(arguments: Any) -> dict[str, str]:
    """Each check that the arguments and the engine's variables stop, with why."""
    causes = [
        (f"--{name.replace('_', '-')} is not covered with this value", stopped)
        for name, (covered, stopped) in _ARGUMENTS.items()
        if getattr(arguments, name, None) not in covered
    ]
    causes += [
        (f"{name} is not covered", stopped)
        for name, stopped in _VARIABLES.items()
        if os.environ.get(name, "").lower() in ("1", "true", "yes", "y")
    ]
    causes += [
        (f"--{name.replace('_', '-')} is covered only from SGLang 1.0 on", stopped)
        for name, stopped in _SINCE_1_0.items()
        if getattr(arguments, name) > 1 and sglang.__version__.startswith("0.")
    ]
    if (backend := arguments.disaggregation_transfer_backend) not in ("mooncake", "mooncake_tcp"):
        why = f"the transfer backend {backend!a} is not covered, only Mooncake is"
        causes.append((why, ON_TRANSFERS))
    return merged(dict.fromkeys(stopped, why) for why, stopped in causes)


def by_scheduler(arguments: Any, scheduler: Any, checks: frozenset[Check]) -> dict[str, str]:
    """Each check that the model, its pools or the transport stop, with why."""
    found: list[dict[Any, str]] = []
    if not scheduler.is_generation:
        why = "a salt cannot be required of an embedding server's requests"
        found.append({Check.REQUIRE_SALT: why})
    if Check.TAGS in checks:
        if scheduler.model_config.is_encoder_decoder:
            found.append(dict.fromkeys(ON_PAGES, "an encoder-decoder model is not covered"))
        from kvfence.guard.sglang import pools

        found += [pools.uncovered(scheduler), _by_pools(scheduler)]
    return merged(found)


def merged(findings: Iterable[dict[Any, str]]) -> dict[str, str]:
    causes: dict[str, dict[str, None]] = {}
    for finding in findings:
        for check, why in finding.items():
            causes.setdefault(check, {})[why] = None
    return {check: ", and ".join(whys) for check, whys in causes.items()}


def _by_pools(scheduler: Any) -> dict[Any, str]:
    allocator = scheduler.token_to_kv_pool_allocator
    try:
        if (kind := type(allocator).__name__) not in _ALLOCATORS:
            raise GuardError(f"the allocator {kind} is not covered")
        buffers(allocator.get_kvcache())
    except GuardError as error:
        return dict.fromkeys(ON_TRANSFERS, str(error))
    return {}


def layout(pool: Any) -> str:
    """By its exact class: a subclass keeps scales or indexes in further buffers."""
    if (kind := type(pool).__name__) not in _BUFFERS:
        raise GuardError(f"the cache layout {kind} is not covered")
    return kind[:3].lower()


def buffers(pool: Any) -> list[Any]:
    """The pool's buffers, each with a row for every token slot."""
    layout(pool)
    found = [each for name in _BUFFERS[type(pool).__name__] for each in getattr(pool, name)]
    if getattr(pool, "is_quantized_kv_cache", False):
        raise GuardError("a KV cache with scales in buffers of their own is not covered")
    if any(len(each) != pool.size + pool.page_size for each in found):
        raise GuardError("a KV cache that is not stored token by token is not covered")
    return found
