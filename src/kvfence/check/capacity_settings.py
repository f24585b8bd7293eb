"""The settings that decide a node's capacity, spelt one way for every engine and source."""

import re
from typing import Any

from kvfence.check.facts import Fact, Node, Program, Unresolved

POOL = "pool"
WEIGHTS = "weights"
# No flag sets it, and the engine works the value out from the model or the device.
DERIVED = "the engine's choice"

# By name: SGLang's flags and default, then vLLM's. None is no default.
_SETTINGS: dict[str, tuple[tuple[str, str | None], tuple[str, str | None]]] = {
    WEIGHTS: (("model_path model", None), ("model model_tag", None)),
    "revision": (("revision", "main"), ("revision", "main")),
    "quantisation": (("quantization", "none"), ("quantization", "none")),
    "dtype": (("dtype", "auto"), ("dtype", "auto")),
    "KV dtype": (("kv_cache_dtype", "auto"), ("kv_cache_dtype", "auto")),
    "tensor parallelism": (("tp_size", "1"), ("tensor_parallel_size", "1")),
    "pipeline parallelism": (("pp_size", "1"), ("pipeline_parallel_size", "1")),
    "data parallelism": (("dp_size", "1"), ("data_parallel_size", "1")),
    "expert parallelism": (("ep_size", "1"), ("enable_expert_parallel", "false")),
    "context parallelism": (("dcp_size", "1"), ("decode_context_parallel_size", "1")),
    "attention data parallelism": (("enable_dp_attention", "false"), ("", None)),
    "memory fraction": (("mem_fraction_static", DERIVED), ("gpu_memory_utilization", DERIVED)),
    "pool limit": (("max_total_tokens", "none"), ("num_gpu_blocks_override", "none")),
    "KV memory": (("", None), ("kv_cache_memory_bytes", "none")),
    "page size": (("page_size", "1"), ("block_size", "16")),
    "context": (("context_length", DERIVED), ("max_model_len", DERIVED)),
}
_SYNONYMS = {"half": "float16", "float": "float32", "bf16": "bfloat16"}
_SCALES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_NUMBER = re.compile(r"(\d{1,18}(?:\.\d{0,18})?|\.\d{1,18})([kKmMgG]?)", re.ASCII)
# Weights may be named by a URL that is signed or has a password.
_CREDENTIALS = re.compile(r"(?<=://)[^/]*@|\?.*", re.DOTALL)


def capacity(node: Node) -> dict[str, Fact[str]]:
    """Only what is known: a flag that may be set somewhere unseen is left out."""
    facts: dict[str, Fact[str]] = {}
    for name, (sglang, vllm) in _SETTINGS.items():
        flags, default = vllm if node.program is Program.VLLM else sglang
        given = next((node.flags[flag] for flag in flags.split() if flag in node.flags), None)
        if given and given.value is not None:
            if not isinstance(given.value, Unresolved):
                facts[name] = Fact(_spelling(name, given.value), given.at)
        elif default and node.program and (given or node.all_flags):
            facts[name] = Fact(default, given.at if given else node.at)
    for name, reported in ((POOL, node.pool_tokens), ("context", node.context_length)):
        if reported:
            facts[name] = Fact(str(reported.value), reported.at)
    return facts


def model_name(text: str) -> str:
    return _CREDENTIALS.sub("", text.strip()).rstrip("/")


def _spelling(name: str, value: Any) -> str:
    text = str(value).strip()
    if name in (WEIGHTS, "revision"):
        return model_name(text)
    if match := _NUMBER.fullmatch(text):
        return f"{float(match[1]) * _SCALES[match[2]]:.15g}"
    text = text.lower().removeprefix("torch.")
    return _SYNONYMS.get(text, text)
