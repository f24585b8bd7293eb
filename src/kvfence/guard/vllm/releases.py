"""What vLLM 0.31, 0.33 and 0.36 keep in different places.

In 0.33 a cache group has one spec, whose class tells how its blocks are kept. In 0.36 it names its
manager, and has a spec for each layer that tells only the shape. 0.31 is as 0.33, but its
engine core cannot send an error's text, and its scheduler has no `has_request`.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from kvfence.guard.errors import GuardError, Reason
from kvfence.guard.patching import Original, around, require

# By 0.36's manager and spec: the spec that stood for both in 0.33.
_SPECS = {
    ("FullAttentionManager", "AttentionSpec"): "FullAttentionSpec",
    ("FullAttentionManager", "MLAAttentionSpec"): "MLAAttentionSpec",
    ("FullAttentionManager", "AttentionSpec", "MLAAttentionSpec"): "MLAAttentionSpec",
    ("SlidingWindowManager", "AttentionSpec"): "SlidingWindowSpec",
    ("ChunkedLocalAttentionManager", "AttentionSpec"): "ChunkedLocalAttentionSpec",
    ("MambaManager", "MambaSpec"): "MambaSpec",
}


def _request_error() -> Any:
    return getattr(import_module("vllm.outputs"), "RequestError", None)


def require_recent() -> None:
    if not (_request_error() or import_module("vllm").__version__.startswith(("0.31.", "0.32."))):
        raise GuardError("the hooks do not fit this engine version: use vLLM 0.31.0 or later")


def refusal_fields(message: str) -> dict[str, Any]:
    """Those of an `EngineCoreOutput` that say why its request ended in an error."""
    if error := _request_error():
        return {"error": error(code="validation_error", message=message)}
    return {"stop_reason": message}


def raise_refusals() -> None:
    """Have 0.31's front end raise a refusal to the request's caller, as later ones do."""
    if _request_error():
        return
    from vllm.exceptions import VLLMValidationError
    from vllm.v1.engine import FinishReason
    from vllm.v1.engine.output_processor import OutputProcessor

    messages = {reason.message for reason in Reason}
    finish = require(OutputProcessor, "_finish_request", "req_state")

    def process(
        original: Original, processor: Any, engine_core_outputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        others, refusals = list[Any](), list[Any]()
        for each in engine_core_outputs:
            is_refusal = each.finish_reason == FinishReason.ERROR and each.stop_reason in messages
            state = is_refusal and processor.request_states.get(each.request_id)
            (refusals if state and state.queue is not None else others).append(each)
        processed = original(processor, others, *args, **kwargs)
        for each in refusals:
            if state := processor.request_states.get(each.request_id):  # or a stop string ended it
                state.queue.put(VLLMValidationError(each.stop_reason))
                finish(processor, state)
                if state.streaming_input:  # input that was sent since would start it again
                    processed.reqs_to_abort.append(each.request_id)
        return processed

    around(OutputProcessor, "process_outputs", process, "engine_core_outputs")


def has_request(scheduler: Any) -> Callable[[str], bool]:
    from vllm.v1.core.sched.interface import SchedulerInterface

    if hasattr(SchedulerInterface, "has_request"):
        method: Callable[[str], bool] = require(scheduler, "has_request")
        return method
    require(scheduler, "requests")  # 0.31's interface cannot tell
    return lambda request_id: request_id in scheduler.requests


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
