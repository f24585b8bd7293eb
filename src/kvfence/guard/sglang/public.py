"""Public prefixes in SGLang's scheduler: where they can be had, and which requests get one."""

from pathlib import Path
from typing import Any

from sglang.srt.managers.io_struct import SetInternalStateReqOutput
from sglang.srt.managers.scheduler import Scheduler

from kvfence.guard.monitor import Monitor
from kvfence.guard.patching import Original, around
from kvfence.guard.public.declarations import bad_file, read_declarations
from kvfence.guard.public.declared import Declared
from kvfence.guard.sglang import public_chats
from kvfence.guard.sglang.node import Node
from kvfence.guard.sglang.public_keys import PublicKeys, SplitSalt
from kvfence.guard.sglang.salts import secret

# These look a prompt up only by whole `RadixKey`s.
_CACHES = ("UnifiedRadixCache", "RadixCache", "PureSWARadixCache")
_STORAGE = "a storage tier builds its own keys, which would not fork where a public prefix ends"
# A server argument that must be off, and why.
_ARGUMENTS = {
    "hicache_storage_backend": _STORAGE,
    "enable_lmcache": _STORAGE,
    "enable_flexkv": _STORAGE,
    "enable_unified_cache_external_linker": _STORAGE,
    "kv_events_config": "the events would give a router keys that it cannot work out from a prompt",
    "dllm_algorithm": "a diffusion model's KV depends on later tokens",
}
# With any of these, a request's KV depends on more than its tokens. An adapter is in `extra_key`.
_PRIVATE_IF = (
    "extra_key",
    "lora_id",
    "multimodal_inputs",
    "input_embeds",
    "positional_embed_overrides",
    "token_type_ids",
    "multi_item_delimiter_indices",
    "decision_layout",
    "session",
    "beam_group",
)


class Public:
    """Made before the scheduler, which takes hold of its handlers as it is built."""

    def __init__(self, monitor: Monitor, path: Path, arguments: Any) -> None:
        read_declarations(path)  # so as not to load the model first
        self._monitor, self._path = monitor, path
        self._keys = PublicKeys(secret(monitor.settings))
        self._declared: Declared | None = None
        self._bigrams = 0  # 1 if a key's last unit also holds the next token, as with EAGLE
        # Decode computes no prompt, and its own cache stays under each salt.
        self._shares = arguments.disaggregation_mode != "decode"
        for name, why in _ARGUMENTS.items():
            if self._shares and getattr(arguments, name, None):
                raise bad_file(f"not covered with --{name.replace('_', '-')}: {why}")
        around(Scheduler, "set_internal_state", self._set_state, "recv_req")

    def attach(self, node: Node) -> int:
        """Returns how many pages all salts may share."""
        scheduler, cache = node.scheduler, node.scheduler.tree_cache
        if not self._shares:
            return 0
        if cache.disable:
            raise bad_file("the prefix cache is off, so nothing could be shared")
        if (kind := type(cache).__name__) not in _CACHES:
            raise bad_file(f"not covered with the prefix cache {kind}")
        if scheduler.model_config.is_encoder_decoder or not scheduler.is_generation:
            raise bad_file("not covered with an encoder-decoder or embedding model")
        self._bigrams = int(getattr(cache, "tree_core", cache).is_eagle)
        ahead = max(self._bigrams, _lookahead(node.arguments))
        self._declared = Declared(
            self._monitor, self._path, scheduler.tokenizer, cache.page_size, ahead
        )
        if not self._monitor.enforcing:
            return 0
        self._keys.attach()
        if hasattr(cache, "attach_storage_backend"):
            around(cache, "attach_storage_backend", _refuse_storage, "storage_backend")
        if node.ownership:
            node.ownership.expectations.share_states(cache, self._keys.is_public)
        return self._declared.prefixes.pages

    def admitted(self, req: Any) -> None:
        """The prompt alone sets the boundary, so no token that is decoded later is public."""
        if not self._declared or type(req.cache_salt) is SplitSalt or not _is_plain_text(req):
            return
        prompt = req.origin_input_ids
        if pages := self._declared.public_pages(prompt):
            public = prompt[: pages * self._declared.prefixes.page + self._bigrams]
            req.cache_salt = self._keys.split(req.cache_salt, public, pages)

    def _set_state(self, original: Original, scheduler: Any, message: Any) -> Any:
        if (chats := public_chats.opened(self._monitor.settings, message)) is None:
            return original(scheduler, message)
        if self._declared:
            self._monitor.hook(self._declared.replace)(chats)
        return SetInternalStateReqOutput(updated=True)


def _is_plain_text(req: Any) -> bool:
    inherits = getattr(req, "inherits_session_context", False)
    return not inherits and all(getattr(req, name, None) is None for name in _PRIVATE_IF)


def _lookahead(arguments: Any) -> int:
    """A draft model reads the prompt shifted by a token, or by one more in each of its layers."""
    if getattr(arguments, "enable_multi_layer_eagle", False):
        return int(arguments.speculative_num_steps)
    return int(bool(arguments.speculative_algorithm))


def _refuse_storage(*_: Any, **__: Any) -> tuple[bool, str]:
    return False, f"kvfence guard: public prefixes are declared, and {_STORAGE}"
