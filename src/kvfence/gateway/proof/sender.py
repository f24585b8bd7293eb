"""Sends a proof's requests by the way that tenants' requests take, and reads the replies."""

import asyncio
import secrets
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import msgspec
from multidict import CIMultiDict, CIMultiDictProxy

from kvfence.gateway import stamp
from kvfence.gateway.admission import Admitter
from kvfence.gateway.http import HttpPool
from kvfence.gateway.proof.prompts import PromptSpec
from kvfence.gateway.proof.samples import Sample
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.settings import Upstream
from kvfence.wire import usage
from kvfence.wire.body import decode
from kvfence.wire.dialects import DIALECTS, MalformedReplyError
from kvfence.wire.messages import Ending, Reply
from kvfence.wire.outgoing import ANTHROPIC_VERSION
from kvfence.wire.refusals import ending_of

# Long, since giving up is an abort, and an abort during a transfer causes late writes.
TIMEOUT_SECONDS = 360
_FEWEST_WORDS = 24
_ROOMY_PROMPTS = 6
_SPARE_WORDS = 16  # markers and words differ a little in their tokens


class ProofError(Exception):
    """A request got no usable answer. Tenants see the message: it holds no upstream's words."""

    def __init__(self, message: str, ending: Ending = Ending.BROKEN) -> None:
        super().__init__(message)
        self.ending = ending


def fresh_salt() -> str:
    return secrets.token_hex(32)


@dataclass
class ProofSender:
    upstream: Upstream
    pool: HttpPool
    admission: Admitter

    def small_pool(self, spec: PromptSpec) -> bool:
        """A small limit is most often a small pool's."""
        return (self.admission.limit or 0) < _ROOMY_PROMPTS * spec.words

    async def fit(self, spec: PromptSpec, random: Random) -> PromptSpec:
        """`spec`, with as many of its words as admission lets through."""
        words = min(spec.words, self.admission.limit or spec.words)
        while words >= _FEWEST_WORDS:
            roomy = replace(spec, words=words + _SPARE_WORDS)
            try:
                await self.admission.admit(self._bind(spec, roomy.fields(random), fresh_salt()))
            except Refusal as refusal:
                if refusal.status != 400:
                    raise
                words = words * 9 // 10
            else:
                return replace(spec, words=words)
        raise ProofError("no test prompt fits the upstream's limit; give it a `tokenizer`")

    async def send(self, spec: PromptSpec, fields: dict[str, Any], salt: str) -> Sample:
        route, clock = spec.route, asyncio.get_running_loop().time
        bound = self._bind(spec, fields, salt)
        await self.admission.admit(bound)
        headers = stamp.upstream_headers(bound, {"anthropic-version": ANTHROPIC_VERSION})
        start = clock()
        fetched = await self.pool.fetch(
            "POST", route.path, bound.body, headers=headers, timeout=TIMEOUT_SECONDS
        )
        seconds = clock() - start
        if fetched.status != 200:
            message = f"the upstream answered a test request with HTTP {fetched.status}"
            raise ProofError(message, ending_of(fetched.status))
        reply = Reply()
        try:
            document = decode(fetched.body)
            if not isinstance(document, dict):
                raise MalformedReplyError("the reply is not a JSON object")
            DIALECTS[route].read(document, reply)
        except MalformedReplyError as error:
            raise ProofError(f"a test request failed: {error}") from None
        usage.read_document(document, reply)
        usage.read_headers(CIMultiDictProxy(CIMultiDict(fetched.headers)), reply)
        return Sample(seconds, reply.cached_tokens, reply.prompt_tokens)

    def _bind(self, spec: PromptSpec, fields: dict[str, Any], salt: str) -> stamp.Bound:
        upstream = self.upstream
        binding = stamp.Binding(
            salt, (salt,), marker=upstream.isolation == "marker", place=upstream.name or ""
        )
        try:
            bound = stamp.bind(stamp.parse(spec.route, msgspec.json.encode(fields)), binding)
        except Refusal as refusal:
            raise ProofError(f"the gateway refuses such requests ({refusal.code})") from None
        if bound.shape != spec.shape:
            raise ProofError("there is no test request of this shape")
        return bound
