"""What each engine says of itself in /server_info."""

import re
from typing import Any

from kvfence.catalog import engines
from kvfence.check.facts import Fact, Node, Origin, Program, Role, as_text, role_of
from kvfence.check.sources.json_reply import member, members, opening, size, string
from kvfence.check.sources.yaml_tree import Tree

_NOT_FLAGS = {
    *("status", "version", "frontend", "startup_time", "launch_command", "internal_states"),
    *("max_total_num_tokens", "max_req_len", "max_req_input_len", "kv_events"),
    "hicache_object_layout",
}
# Every release has these. A reply that was filtered, say by jq, leaves an absent flag open.
_ALWAYS = {"model_path", "tokenizer_path", "allow_auto_truncate", "disable_radix_cache", "api_key"}
_FEWEST_FLAGS = 80
# Attributes of vLLM's configuration that its flags call something else.
VLLM_FLAG_NAMES = {"cache_dtype": "kv_cache_dtype", "max_seq_len": "max_model_len"}
_VLLM_SECTIONS = ("model_config", "cache_config", "parallel_config", "scheduler_config")
_VLLM_PRINTED = re.compile(
    r"(?:(?<=, )|(?<=\"))(model|dtype|max_seq_len|(?:tensor|pipeline|data)_parallel_size"
    r"|quantization|kv_cache_dtype|device_config|served_model_name|enable_prefix_caching)"
    r"=([^,\"\s]+)"
)


def release(fact: Fact[str] | None) -> Fact[str] | None:
    """The version in a reply, if it names a release in full."""
    if not fact:
        return None
    number = fact.value.partition(" ")[0]
    version = engines.release(number[:100])
    return Fact(number, fact.at) if version and len(version.release) >= 3 else None


def as_size(fact: Fact[Any] | None) -> Fact[int] | None:
    usable = fact and re.fullmatch(r"[1-9][0-9]{0,17}", str(fact.value))
    return Fact(int(fact.value), fact.at) if fact and usable else None


def from_python(text: str) -> str | bool | None:
    return {"True": True, "False": False, "None": None}.get(text, text)


def sglang_server(name: str, info: Tree) -> Node:
    node = _sglang(name, info, Origin.SERVER_INFO)
    node.flags = {
        name: member(tree) for name, tree in info.fields.items() if name not in _NOT_FLAGS
    }
    node.all_flags = node.flags.keys() >= _ALWAYS and len(node.flags) >= _FEWEST_FLAGS
    node.version, node.device = release(string(info, "version")), string(info, "device")
    states = info.get("internal_states").items
    contexts = (
        size(part, key)
        for part in (info, *states)
        for key in ("context_length", "context_len", "max_context_length")
    )
    node.context_length = next(filter(None, contexts), None)

    first = size(info, "max_total_num_tokens")
    ranks = [size(s, "memory_usage", "token_capacity") for s in states]
    node.pool_tokens = min(filter(None, [first, *ranks]), key=lambda f: f.value, default=None)
    limit = size(info, "max_req_input_len")
    # The limit is the first data-parallel rank's, and overstates a rank with a smaller pool.
    if not (first and node.pool_tokens and node.pool_tokens.value < first.value):
        node.max_input_tokens = limit
    return node


def sglang_model(name: str, info: Tree) -> Node:
    node = _sglang(name, info, Origin.MODELS)
    if path := string(info, "model_path"):
        node.flags["model_path"] = path
    return node


def _sglang(name: str, info: Tree, origin: Origin) -> Node:
    model = string(info, "served_model_name") or string(info, "model_path")
    mode = string(info, "disaggregation_mode")
    at = next((fact.at for fact in (mode, model) if fact), opening(info))
    return Node(name, at, {origin}, Program.SGLANG, role_of(mode), model=model)


def vllm_server(name: str, info: Tree) -> Node:
    """The front end's own arguments, such as its keys, are not in it: no flag is known unset."""
    config = info.get("vllm_config")
    node = Node(name, opening(config), {Origin.SERVER_INFO}, Program.VLLM)
    node.version = release(string(info, "system_env", "vllm_version"))
    found = _printed(config) if config.text else _sections(config)
    node.flags = {VLLM_FLAG_NAMES.get(key, key): fact for key, fact in found.items()}
    node.pool_tokens = size(config, "cache_config", "kv_cache_size_tokens")
    node.device = as_text(node.flags.pop("device_config", None))
    node.device = node.device or string(config, "device_config", "device")
    node.model = as_text(node.flags.get("served_model_name")) or as_text(node.flags.get("model"))
    node.context_length = as_size(node.flags.get("max_model_len"))
    if "kv_transfer_config" in config:
        transfer = node.flags["kv_transfer_config"] = member(config.get("kv_transfer_config"))
        node.role = role_of(string(config, "kv_transfer_config", "kv_role"))
        if transfer.value is None:
            node.role = Fact(Role.SINGLE, transfer.at)
    for variable, fact in members(info.get("vllm_env")).items():
        if isinstance(value := fact.value, str | int | float):
            text = str(int(value) if isinstance(value, bool) else value)
            node.env[variable] = Fact(text, fact.at)
    node.shown_env = frozenset(node.env)
    return node


def _sections(config: Tree) -> dict[str, Fact[Any]]:
    return {k: fact for name in _VLLM_SECTIONS for k, fact in members(config.get(name)).items()}


def _printed(config: Tree) -> dict[str, Fact[Any]]:
    """The default form, `str()` of the configuration, without what its inner objects say."""
    source, found = config.source, {}
    depth, counted = 0, config.start
    for match in _VLLM_PRINTED.finditer(source.text, config.start, config.end):
        passed, counted = source.text[counted : match.start()], match.start()
        depth += passed.count("(") - passed.count(")")
        if depth == 0:
            found[match[1]] = Fact(from_python(match[2].strip("'")), source.position(*match.span()))
    return found
