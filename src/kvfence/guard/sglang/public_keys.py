"""Moves a request's salt from the root of SGLang's radix tree to the end of its public prefix.

The tree, in Python or in Rust, keeps whole keys apart by their salt. So the keys of a request with
a public prefix all get one salt, and in place of their first private token they get a mark: a keyed
hash of that token and the request's own salt. Paths fork there, and never meet again. The model
sees the real tokens.
"""

import hmac
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from sglang.srt.mem_cache.radix_cache import RadixKey

from kvfence.guard.errors import GuardError
from kvfence.guard.patching import Original, around

_MARK = 1 << 62  # above any token, and 62 bits are left for the hash


class SplitSalt(str):
    """A request's own salt, which also says what its keys begin with.

    Anything but a `RadixKey` takes it for the salt alone, and so shares nothing.
    """

    public: "array[int]"  # the prompt's tokens that the keys of its public pages hold
    pages: int
    hasher: hmac.HMAC


def public_pages(req: Any) -> int:
    """How many of the request's first pages belong to all salts."""
    salt = req.cache_salt
    if type(salt) is not SplitSalt:
        return 0
    # The engine swaps an aborted request's prompt for a placeholder.
    return salt.pages if array("q", req.origin_input_ids[: len(salt.public)]) == salt.public else 0


class PublicKeys:
    """Both the shared salt and the marks come from `secret`, so a caller can name neither."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._shared_salt = hmac.new(secret, b"kvfence public salt 1", "sha256").hexdigest()

    def attach(self) -> None:
        names = "token_ids", "extra_key", "is_bigram", "limit", "cache_salt"
        around(RadixKey, "__init__", self._new_key, *names)
        ours, theirs = (
            RadixKey(array("q", [1, 2, 3]), cache_salt=self.split(salt, [1], 1)) for salt in "ab"
        )
        if ours.match(theirs) != 1:
            raise GuardError("the self-test failed: keys do not fork where a public prefix ends")

    def split(self, salt: str | None, public: Sequence[int], pages: int) -> SplitSalt:
        split = SplitSalt(salt or "")
        split.public, split.pages = array("q", public), pages
        split.hasher = hmac.new(self._secret, f"kvfence mark 1 {salt or ''!a} ".encode(), "sha256")
        return split

    def is_public(self, key: Any) -> bool:
        """Whether a key that starts at the root ends before any mark."""
        if key.cache_salt != self._shared_salt or not len(key):
            return False
        return bool(np.asarray(key.raw_token_ids()).max() < _MARK)

    def _new_key(
        self,
        original: Original,
        key: Any,
        token_ids: Any,
        extra_key: str | None = None,
        is_bigram: bool = False,
        limit: int | None = None,
        cache_salt: str | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if type(cache_salt) is SplitSalt:
            token_ids, cache_salt = self._marked(token_ids, cache_salt)
        original(key, token_ids, extra_key, is_bigram, limit, cache_salt, *args, **kwargs)

    def _marked(self, token_ids: Any, salt: SplitSalt) -> tuple[Any, str]:
        tokens, end = array("q", token_ids), len(salt.public)
        if tokens[:end] != salt.public[: len(tokens)]:  # not the start of that prompt
            return token_ids, str(salt)
        if len(tokens) > end:
            hasher = salt.hasher.copy()
            hasher.update(b"%d" % tokens[end])
            tokens[end] = _MARK | int.from_bytes(hasher.digest()[:8]) >> 2
        return tokens, self._shared_salt
