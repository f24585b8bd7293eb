"""The seal that prefill adds to `kv_transfer_params`, all of which a caller can set.

Its parts are HMACs, each over the one before:

- the claim: where the blocks lie, and whose they are;
- the binding: the prompt, and all else that decides what the blocks hold;
- a mark for each block: its group, its place, and the digest of each of its shards.

Decode checks the first two before it contacts prefill, and the marks of the blocks that it pulled.
The digests are linear in the key's weights, so they never leave a node.
"""

import base64
import hashlib
import hmac
import json
import re
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from kvfence.guard.errors import GuardError

FIELD = "kvfence_seal"
SCOPE_FIELD = "kvfence_scope"  # stands for the salt, in vLLM's notice of a rejected request
_VERSION = "2"
_LAYOUT, _MAC, _MARK = 8, 32, 12

# What decode's connector acts on. Routers may add fields, and may round a time.
_ADDRESS = """
    remote_engine_id remote_request_id remote_host remote_port remote_block_ids remote_block_size
    remote_num_tokens remote_registration_generation tp_size dcp_size pp_size transfer_mode
    mrope_position_delta
"""


class Section(NamedTuple):
    """Consecutive blocks of a group, each as the digests of all its shards.

    A group has several if its layers are split in different ways, or if ranks' copies differ.
    """

    group: int
    first: int
    blocks: list[bytes]
    stage: int = 0  # of the pipeline


@dataclass(frozen=True)
class Seal:
    layout: bytes  # only to tell a mixed pair from a bad seal
    claim: bytes
    binding: bytes
    marks: tuple[bytes, ...]  # for each section

    @classmethod
    def parse(cls, text: object) -> "Seal | None":
        if not isinstance(text, str) or not text.startswith(f"{_VERSION}."):
            return None
        try:
            head, *marks = (base64.b64decode(each, validate=True) for each in text.split(".")[1:])
        except ValueError:
            return None
        whole = all(each and not len(each) % _MARK for each in marks)
        if len(head) != _LAYOUT + 2 * _MAC or not marks or not whole:
            return None
        return cls(head[:_LAYOUT], head[_LAYOUT:-_MAC], head[-_MAC:], tuple(marks))

    def __str__(self) -> str:
        parts = self.layout + self.claim + self.binding, *self.marks
        return ".".join([_VERSION, *(base64.b64encode(each).decode() for each in parts)])


def is_of_another_version(text: object) -> bool:
    found = isinstance(text, str) and re.match(r"([0-9]{1,3})\.", text)
    return bool(found and found[1] != _VERSION)


def prompt_of(request: Any) -> bytes:
    """A hash of all that decides what the blocks hold. Prefill may shorten the prompt later."""
    adapter = request.lora_request and request.lora_request.lora_name
    media = [
        (item.identifier, item.mm_position.offset, item.mm_position.length)
        for item in request.mm_features
    ]
    embeddings = request.prompt_embeds
    parts = (
        ascii((adapter, media, request.prompt_is_token_ids)).encode(),
        array("q", request.prompt_token_ids or ()).tobytes(),
        b"" if embeddings is None else embeddings.float().numpy(force=True).tobytes(),
    )
    return hashlib.sha256(_framed(parts)).digest()


def scope_of(salt: str | None) -> str:
    return hashlib.sha256(ascii(salt or "").encode()).hexdigest()


class Sealer:
    """`layout` names the cache's shape, which both halves must have."""

    def __init__(self, key: bytes, layout: str) -> None:
        self._key, self.layout = key, hashlib.sha256(layout.encode()).digest()[:_LAYOUT]

    def seal(
        self,
        salt: str | None,
        prompt: bytes,
        params: Mapping[str, Any],
        sections: Sequence[Section],
    ) -> Seal:
        claim = self._claim(params, scope_of(salt))
        binding = self._binding(claim, prompt)
        marks = [self._marks(binding, each) for each in sections if each.blocks]
        return Seal(self.layout, claim, binding, tuple(marks))

    def is_claimed_by(self, seal: Seal, params: Mapping[str, Any], scope: object) -> bool:
        try:
            return hmac.compare_digest(seal.claim, self._claim(params, scope))
        except RecursionError:  # a caller's nesting, which the server read with more stack to spare
            return False

    def is_for(self, seal: Seal, params: Mapping[str, Any], request: Any) -> bool:
        return self.is_claimed_by(
            seal, params, scope_of(request.cache_salt)
        ) and hmac.compare_digest(seal.binding, self._binding(seal.claim, prompt_of(request)))

    def matches(self, seal: Seal, sections: Sequence[Section]) -> bool:
        """Whether each of these is the end of one that was sealed. What comes before was cached."""
        wanted = [self._marks(seal.binding, each) for each in sections if each.blocks]
        return bool(wanted) and all(
            any(hmac.compare_digest(sealed[-len(marks) :], marks) for sealed in seal.marks)
            for marks in wanted
        )

    def check_itself(self) -> None:
        def request(salt: str, token: int) -> SimpleNamespace:
            absent = dict.fromkeys(("lora_request", "prompt_embeds", "prompt_is_token_ids"))
            return SimpleNamespace(
                cache_salt=salt, prompt_token_ids=[token], mm_features=[], **absent
            )

        seal = self.seal(
            "a", prompt_of(request("a", 1)), {}, [Section(0, 0, [b"first", b"second"])]
        )
        bound = [self.is_for(seal, {}, request(*each)) for each in (("a", 1), ("b", 1), ("a", 2))]
        marked = [self.matches(seal, [Section(0, 1, [each])]) for each in (b"second", b"first")]
        if (bound, marked) != ([True, False, False], [True, False]):
            raise GuardError("the self-test of the seal's binding failed")

    def _claim(self, params: Mapping[str, Any], scope: object) -> bytes:
        address = json.dumps([scope, *map(params.get, _ADDRESS.split())], default=repr)
        return self._mac(b"claim", address.encode())

    def _binding(self, claim: bytes, prompt: bytes) -> bytes:
        return self._mac(b"binding", claim, self.layout, prompt)

    def _marks(self, binding: bytes, section: Section) -> bytes:
        key = self._mac(b"marks", binding, section.group.to_bytes(8), section.stage.to_bytes(8))
        return b"".join(
            hmac.digest(key, place.to_bytes(8) + digests, "sha256")[:_MARK]
            for place, digests in enumerate(section.blocks, section.first)
        )

    def _mac(self, *parts: bytes) -> bytes:
        return hmac.digest(self._key, b"kvfence vllm seal 2" + _framed(parts), "sha256")


def _framed(parts: Sequence[bytes]) -> bytes:
    return b"".join(len(part).to_bytes(8) + part for part in parts)
