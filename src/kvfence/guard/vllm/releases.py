"""What vLLM 0.33 and 0.36 keep in different places.

In 0.33 a cache group has one spec, whose class tells how its blocks are kept. In 0.36 it names its
manager, and has a spec for each layer that tells only the shape.
"""

from collections.abc import Callable
from typing import Any

from kvfence.guard.patching import require

# By 0.36's manager and spec: the spec that stood for both in 0.33.
_SPECS = {
    ("FullAttentionManager", "AttentionSpec"): "FullAttentionSpec",
    ("FullAttentionManager", "MLAAttentionSpec"): "MLAAttentionSpec",
    ("FullAttentionManager", "AttentionSpec", "MLAAttentionSpec"): "MLAAttentionSpec",
    ("SlidingWindowManager", "AttentionSpec"): "SlidingWindowSpec",
    ("ChunkedLocalAttentionManager", "AttentionSpec"): "ChunkedLocalAttentionSpec",
    ("MambaManager", "MambaSpec"): "MambaSpec",
}


def specs_of(group: Any) -> list[Any]:
    if hasattr(group, "kv_cache_spec"):
        return [group.kv_cache_spec]
    return list(require(group, "kv_cache_specs").values())


def spec_name(group: Any) -> str:
    """The name of the group's spec in 0.33, or a description if it had none that we know."""
    names = sorted({type(spec).__name__ for spec in specs_of(group)})
    if hasattr(group, "kv_cache_spec"):
        return names[0]
    manager = require(group, "manager_cls").__name__
    return _SPECS.get((manager, *names), f"{manager} with {' and '.join(names) or 'no layer'}")


def replays_prefix(group: Any) -> bool:
    return bool(require(getattr(group, "kv_cache_spec", group), "prefix_replay_tokens"))


def sliding_window(manager: Any) -> int | None:
    config = getattr(manager, "manager_config", None)
    return getattr(config.params if config else manager, "sliding_window", None)


def tokens_to_pull(nixl: Any) -> Callable[[Any], int]:
    """Counts the tokens of a request's prompt that decode would pull, given NIXL's scheduler."""
    from vllm.v1.request import Request

    name = "_get_remote_prefill_token_count"
    if not hasattr(Request, "skip_reading_external_kv"):
        count = require(nixl, name, "num_prompt_tokens")
        return lambda each: 0 if each.skip_reading_prefix_cache else count(each.num_prompt_tokens)
    count = require(nixl, name, "request")

    def from_fields(request: Any) -> int:
        """vLLM computes with a field that a caller can set. Any seal is for a whole number."""
        params = request.kv_transfer_params
        is_number = isinstance(params, dict) and isinstance(params.get("remote_num_tokens"), int)
        return count(request) if is_number and not request.skip_reading_external_kv else 0

    return from_fields


def conv_split(spec: Any, ranks: int) -> Any:
    """How NIXL divides a layer's recurrent state."""
    from vllm.distributed.kv_transfer.kv_connector.v1 import ssm_conv_transfer_utils as nixl

    return nixl.derive_mamba_conv_split(spec, *([] if hasattr(spec, "components") else [ranks]))
