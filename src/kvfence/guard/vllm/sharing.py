"""Moves a request's salt from its first block to the first that is not public."""

from typing import Any

from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.core import block_pool, kv_cache_utils
from vllm.v1.engine import core

from kvfence.guard.errors import GuardError
from kvfence.guard.monitor import Monitor, say
from kvfence.guard.patching import Original, around
from kvfence.guard.vllm.prefixes import PublicPrefixes, read_declarations, render

# In the hash of a public block, so that nothing else has it: not even a block that an unsalted
# request filled with the same tokens as it decoded.
_PUBLIC_KEY = ("kvfence_public", "1")


def public_blocks(request: Any) -> int:
    count: int = getattr(request, "kvfence_public_blocks", 0)
    return count


def share_public_prefixes(monitor: Monitor, config: Any, block_size: int) -> int:
    """Returns how many blocks all tenants may share."""
    if (path := monitor.settings.public_prefixes) is None:
        return 0
    rendered = render(read_declarations(path), cached_tokenizer_from_config(config.model_config))
    for number, tokens in enumerate(rendered, 1):
        if len(tokens) < block_size:
            say(f"public prefix {number} shares nothing: it is under a block, {block_size} tokens")
    prefixes = PublicPrefixes(rendered, block_size)
    if not monitor.enforcing or not prefixes.blocks:
        return 0

    def extra_keys(original: Original, request: Any, start: int, end: int, *rest: Any) -> Any:
        keys, media_index = original(request, start, end, *rest)
        if start == 0:
            request.kvfence_public_blocks = _count(prefixes, request, block_size)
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

    for module in (kv_cache_utils, block_pool):  # the second only for the cache's events
        around(
            module,
            "generate_block_hash_extra_keys",
            extra_keys,
            *("request", "start_token_idx", "end_token_idx"),
        )
    if hasattr(core, "frontend_block_hashes"):  # those have the salt in their first block
        around(core, "frontend_block_hashes", lambda *_: None, "request")
    return prefixes.blocks


def _count(prefixes: PublicPrefixes, request: Any, block_size: int) -> int:
    """Only the prompt's text can be public. Tokens do not tell what media or embeddings hold."""
    if request.prompt_embeds is not None:
        return 0
    before_media = (item.mm_position.offset // block_size for item in request.mm_features)
    return min((prefixes.leading_blocks(request.prompt_token_ids), *before_media))
