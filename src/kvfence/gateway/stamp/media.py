"""Ids that keep one tenant's media from another's in vLLM's caches, which take no salt."""

import secrets
from typing import Any

from kvfence.salt import keyed_digest

# vLLM reads a `uuid` on these parts. It makes Anthropic's image blocks into parts that have none.
_PARTS = ("image_url", "video_url", "audio_url", "input_audio", "input_image")


def is_inline(url: str) -> bool:
    return url.startswith("data:")


def identify(part: dict[str, Any], content: str, salt: str, *, fetched: bool) -> None:
    """Give the part an id for this content under this salt, in place of any that it has.

    The engine trusts an id over the bytes, and what a URL serves can change. So fetched content
    gets a new id each time, unless the caller's own id says that it is the same.
    """
    if (kind := part.get("type")) in _PARTS:
        version = (part.get("uuid") or secrets.token_hex(16)) if fetched else ""
        part["uuid"] = keyed_digest(salt.encode(), "kvfence/media/v1", kind, content, version)
