"""Moves a request's salt from its first block to the first that is not public."""

from typing import Any

from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.core import block_pool, kv_cache_utils
from vllm.v1.engine import core

from kvfence.guard.errors import GuardError
from kvfence.guard.monitor import Monitor, say
from kvfence.guard.patching import Original, around
from kvfence.guard.public.declared import Declared

DECLARE = "kvfence_declare_chats"  # the engine's method that an API server calls

# In the hash of a public block, so that nothing else has it: not even a block that an unsalted
# request filled with the same tokens as it decoded.
_PUBLIC_KEY = ("kvfence_public", "1")


def public_blocks(request: Any) -> int:
    """The first answer stands. More input for a session must not change what its tags say."""
    count: int = vars(request).setdefault("kvfence_public_blocks", 0)
    return count


def share_public_prefixes(monitor: Monitor, config: Any, block_size: int) -> int:
    """Returns how many blocks all tenants may share."""
    if (path := monitor.settings.public_prefixes) is None:
        return 0
    tokenizer = cached_tokenizer_from_config(config.model_config)
    lookahead = config.num_prefill_lookahead_tokens  # with a connector, the hashes leave it out
    declared = Declared(monitor, path, tokenizer, block_size, lookahead)

    def declare(_: Any, chats: Any) -> None:
        monitor.hook(declared.replace)(dict(chats))

    def extra_keys(original: Original, request: Any, start: int, end: int, *rest: Any) -> Any:
        keys, media_index = original(request, start, end, *rest)
        if start == 0 and not hasattr(request, "kvfence_public_blocks"):
            request.kvfence_public_blocks = declared.public_pages(_leading_text(request))
        boundary = public_blocks(request) * block_size
        if not boundary or start > boundary:
            return keys, media_index
        salt = ("cache_salt", request.cache_salt)
        kept = [key for key in keys or () if key != salt]
        if start == 0 and request.cache_salt and len(kept) == len(keys or ()):
            monitor.fail(GuardError("the hooks do not fit this engine version: its salt has moved"))
        if start < boundary:
            kept.append(_PUBLIC_KEY)
        elif request.cache_salt:
            kept.append(salt)
        return tuple(kept) or None, media_index

    setattr(core.EngineCore, DECLARE, declare)
    for module in (kv_cache_utils, block_pool):  # the second only for the cache's events
        around(
            module,
            "generate_block_hash_extra_keys",
            extra_keys,
            *("request", "start_token_idx", "end_token_idx"),
        )
    if hasattr(core, "frontend_block_hashes"):  # those have the salt in their first block
        around(core, "frontend_block_hashes", lambda *_: None, "request")
    if not config.cache_config.enable_prefix_caching:  # vLLM turns it off for some models
        say("warning: public prefixes are declared, but the prefix cache is off")
        return 0
    return declared.prefixes.pages if monitor.enforcing else 0


def _leading_text(request: Any) -> Any:
    """Only the prompt's text can be public. Tokens do not tell what media or embeddings hold."""
    if request.prompt_embeds is not None:
        return ()
    media = min((item.mm_position.offset for item in request.mm_features), default=None)
    return request.prompt_token_ids[:media]
