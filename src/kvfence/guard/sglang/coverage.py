"""Which of SGLang's layouts and modes the guard can follow. It refuses to start on the others."""

import os
from typing import Any

import torch

from kvfence.guard.errors import GuardError
from kvfence.guard.settings import PREFIX, Settings

TESTED = ("0.5.19", "0.5.23", "1.0.1")

# Each server argument, with the values that are covered. A release may lack the argument.
_OFF = (None, False, 0)
_ARGUMENTS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("pp_size", "dcp_size", "attn_cp_size", "tokenizer_worker_num"), (None, 1)),
    **dict.fromkeys(
        (
            "speculative_algorithm",
            "dllm_algorithm",
            "enable_pdmux",
            "enable_pd_role_switch",
            "elastic_ep_backend",
            "enable_kv_cache_sharding",
            "enable_unified_memory",
            "enable_memory_saver",
            "enable_hisparse",
            "enable_hierarchical_cache",
            "enable_lmcache",
            "enable_flexkv",
            "enable_unified_cache_external_linker",
            "radix_cache_backend",
            "enable_streaming_session",
            "disaggregation_decode_enable_offload_kvcache",
            "grpc_mode",
            "smg_grpc_mode",
            "grpc_port",
        ),
        _OFF,
    ),
    "disaggregation_decode_host_receive_threshold": (None, 1),
    "disaggregation_decode_allocation_policy": (None, "early"),
}
_VARIABLES = ("SGLANG_DISAGG_STAGING_BUFFER", "SGLANG_RUST_SERVER")
_ALLOCATORS = ("TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator")
_BUFFERS = {"MHATokenToKVPool": ("k_buffer", "v_buffer"), "MLATokenToKVPool": ("kv_buffer",)}


def check_arguments(arguments: Any, settings: Settings) -> None:
    for name, covered in _ARGUMENTS.items():
        if getattr(arguments, name, None) not in covered:
            raise GuardError(f"--{name.replace('_', '-')} is not covered with this value")
    for name in _VARIABLES:
        if os.environ.get(name, "").lower() in ("1", "true", "yes", "y"):
            raise GuardError(f"{name} is not covered")
    if settings.public_prefixes:
        raise GuardError(f"{PREFIX}_PUBLIC_PREFIXES is for vLLM only")
    paired = arguments.disaggregation_mode in ("prefill", "decode")
    backend = arguments.disaggregation_transfer_backend
    if paired and backend not in ("mooncake", "mooncake_tcp"):
        raise GuardError(f"the transfer backend {backend!a} is not covered, only Mooncake is")
    if (paired or arguments.nnodes > 1) and not settings.key:
        raise GuardError(f"nodes that work together need the same {PREFIX}_KEY")


def check_scheduler(scheduler: Any, settings: Settings) -> None:
    if (kind := type(scheduler.token_to_kv_pool_allocator).__name__) not in _ALLOCATORS:
        raise GuardError(f"the allocator {kind} is not covered")
    if scheduler.model_config.is_encoder_decoder:
        raise GuardError("an encoder-decoder model is not covered")
    if settings.require_salt and not scheduler.is_generation:
        raise GuardError("a salt cannot be required of an embedding server's requests")


def layout(pool: Any) -> str:
    """By its exact class: a subclass keeps scales or indexes in further buffers."""
    if (kind := type(pool).__name__) not in _BUFFERS:
        raise GuardError(f"the cache layout {kind} is not covered")
    return kind[:3].lower()


def buffers(pool: Any) -> list[torch.Tensor]:
    """The pool's buffers, each with a row for every token slot."""
    layout(pool)
    found = [each for name in _BUFFERS[type(pool).__name__] for each in getattr(pool, name)]
    if getattr(pool, "is_quantized_kv_cache", False):
        raise GuardError("a KV cache with scales in buffers of their own is not covered")
    if any(len(each) != pool.size + pool.page_size for each in found):
        raise GuardError("a KV cache that is not stored token by token is not covered")
    return found
