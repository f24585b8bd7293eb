"""The seal that prefill adds to `kv_transfer_params`, all of which a caller can set.

Its parts are HMACs, each over the one before:

- the claim: where the blocks lie, and whose they are;
- the binding: the prompt, and all else that decides what the blocks hold;
- a mark for each block: its position, and its digest on every rank.

Decode checks the first two before it contacts prefill, and the marks of the blocks that it pulled.
The digests are linear in the key's weights, so they never leave a node.
"""

import base64
import hashlib
import hmac
import json
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from kvfence.guard.errors import GuardError

FIELD = "kvfence_seal"
SCOPE_FIELD = "kvfence_scope"  # stands for the salt, in vLLM's notice of a rejected request
_VERSION = "1."
_MAC, _MARK = 32, 12

# What decode's connector acts on. Routers may add fields, and may round a time.
_ADDRESS = """
    remote_engine_id remote_request_id remote_host remote_port remote_block_ids remote_block_size
    remote_num_tokens remote_registration_generation tp_size dcp_size pp_size transfer_mode
    mrope_position_delta
"""


@dataclass(frozen=True)
class Seal:
    claim: bytes
    binding: bytes
    marks: bytes

    @classmethod
    def parse(cls, text: object) -> "Seal | None":
        if not isinstance(text, str) or not text.startswith(_VERSION):
            return None
        try:
            data = base64.b64decode(text.removeprefix(_VERSION), validate=True)
        except ValueError:
            return None
        marks = data[2 * _MAC :]
        if not marks or len(marks) % _MARK:
            return None
        return cls(data[:_MAC], data[_MAC : 2 * _MAC], marks)

    @property
    def blocks(self) -> int:
        return len(self.marks) // _MARK

    def __str__(self) -> str:
        return _VERSION + base64.b64encode(self.claim + self.binding + self.marks).decode()


def scope_of(salt: str | None) -> str:
    return hashlib.sha256(ascii(salt or "").encode()).hexdigest()


class Sealer:
    """`layout` names the cache's shape, which both halves must have."""

    def __init__(self, key: bytes, layout: str) -> None:
        self._key, self._layout = key, layout

    def seal(self, request: Any, params: Mapping[str, Any], digests: Sequence[bytes]) -> Seal:
        claim = self._claim(params, scope_of(request.cache_salt))
        binding = self._binding(claim, request)
        return Seal(claim, binding, self._marks(binding, digests, 0))

    def is_claimed_by(self, seal: Seal, params: Mapping[str, Any], scope: object) -> bool:
        try:
            return hmac.compare_digest(seal.claim, self._claim(params, scope))
        except RecursionError:  # a caller's nesting, which the server read with more stack to spare
            return False

    def is_for(self, seal: Seal, params: Mapping[str, Any], request: Any) -> bool:
        return self.is_claimed_by(
            seal, params, scope_of(request.cache_salt)
        ) and hmac.compare_digest(seal.binding, self._binding(seal.claim, request))

    def matches(self, seal: Seal, digests: Sequence[bytes], first: int) -> bool:
        """Whether these are the digests of all the blocks from position `first` on."""
        marks = self._marks(seal.binding, digests, first)
        return bool(marks) and hmac.compare_digest(seal.marks[first * _MARK :], marks)

    def check_itself(self) -> None:
        def request(salt: str, token: int) -> SimpleNamespace:
            absent = dict.fromkeys(("lora_request", "prompt_embeds", "prompt_is_token_ids"))
            return SimpleNamespace(
                cache_salt=salt, prompt_token_ids=[token], mm_features=[], **absent
            )

        seal = self.seal(request("a", 1), {}, [b"first", b"second"])
        bound = [self.is_for(seal, {}, request(*each)) for each in (("a", 1), ("b", 1), ("a", 2))]
        marked = [self.matches(seal, [digest], 1) for digest in (b"second", b"first")]
        if (bound, marked) != ([True, False, False], [True, False]):
            raise GuardError("the self-test of the seal's binding failed")

    def _claim(self, params: Mapping[str, Any], scope: object) -> bytes:
        address = json.dumps([scope, *map(params.get, _ADDRESS.split())], default=repr)
        return self._mac(b"claim", address.encode())

    def _binding(self, claim: bytes, request: Any) -> bytes:
        adapter = request.lora_request and request.lora_request.lora_name
        media = [
            (item.identifier, item.mm_position.offset, item.mm_position.length)
            for item in request.mm_features
        ]
        embeddings = request.prompt_embeds
        return self._mac(
            b"binding",
            claim,
            ascii((self._layout, adapter, media, request.prompt_is_token_ids)).encode(),
            array("q", request.prompt_token_ids or ()).tobytes(),
            b"" if embeddings is None else embeddings.float().numpy(force=True).tobytes(),
        )

    def _marks(self, binding: bytes, digests: Sequence[bytes], first: int) -> bytes:
        key = self._mac(b"marks", binding)
        return b"".join(
            hmac.digest(key, position.to_bytes(8) + digest, "sha256")[:_MARK]
            for position, digest in enumerate(digests, first)
        )

    def _mac(self, *parts: bytes) -> bytes:
        framed = b"".join(len(part).to_bytes(8) + part for part in parts)
        return hmac.digest(self._key, b"kvfence vllm seal 1" + framed, "sha256")
