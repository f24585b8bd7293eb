"""What each engine says of itself in /server_info."""

import re
from typing import Any

from kvfence.catalog import engines
from kvfence.check.facts import ROLES, Fact, Node, Origin, Program, Role
from kvfence.check.sources.json_reply import Member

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


def from_python(text: str) -> str | bool | None:
    return {"True": True, "False": False, "None": None}.get(text, text)


def sglang_server(name: str, info: Member) -> Node:
    node = _sglang(name, info, Origin.SERVER_INFO)
    node.flags = {k: Fact(m.value, m.at) for k, m in info.members.items() if k not in _NOT_FLAGS}
    node.all_flags = node.flags.keys() >= _ALWAYS and len(node.flags) >= _FEWEST_FLAGS
    node.version, node.device = release(info.string("version")), info.string("device")
    states = info.items("internal_states")
    contexts = (
        part.size(key)
        for part in (info, *states)
        for key in ("context_length", "context_len", "max_context_length")
    )
    node.context_length = next(filter(None, contexts), None)

    first = info.size("max_total_num_tokens")
    ranks = [s.size("memory_usage", "token_capacity") for s in states]
    node.pool_tokens = min(filter(None, [first, *ranks]), key=lambda f: f.value, default=None)
    limit = info.size("max_req_input_len")
    # The limit is the first data-parallel rank's, and overstates a rank with a smaller pool.
    if not (first and node.pool_tokens and node.pool_tokens.value < first.value):
        node.max_input_tokens = limit
    return node


def sglang_model(name: str, info: Member) -> Node:
    node = _sglang(name, info, Origin.MODELS)
    if path := info.string("model_path"):
        node.flags["model_path"] = path
    return node


def _sglang(name: str, info: Member, origin: Origin) -> Node:
    model = info.string("served_model_name") or info.string("model_path")
    mode = info.string("disaggregation_mode")
    role = Fact(ROLES[mode.value], mode.at) if mode and mode.value in ROLES else None
    at = next((fact.at for fact in (mode, model) if fact), info.opening)
    return Node(name, at, {origin}, Program.SGLANG, role, model=model)


def vllm_server(name: str, info: Member) -> Node:
    """The front end's own arguments, such as its keys, are not in it: no flag is known unset."""
    config = info.members["vllm_config"]
    node = Node(name, config.opening, {Origin.SERVER_INFO}, Program.VLLM)
    node.version = release(info.string("system_env", "vllm_version"))
    found = _printed(config) if isinstance(config.value, str) else _sections(config)
    node.flags = {VLLM_FLAG_NAMES.get(key, key): fact for key, fact in found.items()}
    node.pool_tokens = config.size("cache_config", "kv_cache_size_tokens")
    node.device = _text(node.flags.pop("device_config", None)) or config.string(
        "device_config", "device"
    )
    node.model = _text(node.flags.get("served_model_name")) or _text(node.flags.get("model"))
    if (length := node.flags.get("max_model_len")) and re.fullmatch(
        r"[1-9][0-9]{0,17}", str(length.value)
    ):
        node.context_length = Fact(int(length.value), length.at)
    if transfer := config.find("kv_transfer_config"):
        node.flags["kv_transfer_config"] = Fact(transfer.value, transfer.at)
        role = transfer.string("kv_role")
        if transfer.value is None:
            node.role = Fact(Role.SINGLE, transfer.at)
        elif role and role.value in ROLES:
            node.role = Fact(ROLES[role.value], role.at)
    variables = info.find("vllm_env")
    for variable, member in variables.members.items() if variables else ():
        value = member.value
        if isinstance(value, str | int | float):
            node.env[variable] = Fact(
                str(int(value) if isinstance(value, bool) else value), member.at
            )
    node.shown_env = frozenset(node.env)
    return node


def _sections(config: Member) -> dict[str, Fact[Any]]:
    sections = filter(None, map(config.find, _VLLM_SECTIONS))
    return {k: Fact(m.value, m.at) for section in sections for k, m in section.members.items()}


def _printed(config: Member) -> dict[str, Fact[Any]]:
    """The default form, `str()` of the configuration, without what its inner objects say."""
    source, found = config.source, {}
    depth, counted = 0, config.value_start
    for match in _VLLM_PRINTED.finditer(source.text, config.value_start, config.end):
        passed, counted = source.text[counted : match.start()], match.start()
        depth += passed.count("(") - passed.count(")")
        if depth == 0:
            found[match[1]] = Fact(from_python(match[2].strip("'")), source.position(*match.span()))
    return found


def _text(fact: Fact[Any] | None) -> Fact[str] | None:
    return fact if fact and isinstance(fact.value, str) else None
