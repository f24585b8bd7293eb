"""Tells the engine's own requests, its warm-up and health checks, from a caller's."""

import hmac
import os
import secrets
from typing import Any

from kvfence.guard.settings import Settings

_SEED = "_KVFENCE_SEED"  # set by the first process, and inherited by those that it starts


def secret(settings: Settings) -> bytes:
    """The nodes' key, or on a single node without one, a key that lasts until it stops."""
    return settings.key or os.environ.setdefault(_SEED, secrets.token_hex(32)).encode()


def salt_of(req: Any) -> str:
    """As the request came with it. From 1.0 on, media give even an unsalted one a `cache_salt`."""
    return getattr(req, "_user_cache_salt", req.cache_salt) or ""


def own_salt(settings: Settings) -> str:
    """The HTTP server gives it to the engine's own requests. A caller cannot work it out."""
    return hmac.new(secret(settings), b"kvfence own request 1", "sha256").hexdigest()
