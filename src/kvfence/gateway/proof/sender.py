"""Sends a proof's requests by the way that tenants' requests take, and reads the replies."""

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
from kvfence.gateway.proof.turns import Turn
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
    """A request got no usable answer. The message is logged, so it holds no upstream's words."""

    def __init__(
        self, message: str, ending: Ending = Ending.BROKEN, *, permanent: bool = False
    ) -> None:
        super().__init__(message)
        self.ending = ending
        self.permanent = permanent  # the same request would fail again


def fresh_salt() -> str:
    return secrets.token_hex(32)


def unpooled(upstream: Upstream, key: str | None) -> HttpPool:
    """A pool that uses each connection once, since a balancer may pick a replica by connection."""
    pool = HttpPool(upstream.url, key=key, ca_file=upstream.ca_file)
    pool.retire()
    return pool


@dataclass
class ProofSender:
    """The sender of one attempt's requests."""

    upstream: Upstream
    pool: HttpPool
    admission: Admitter
    turn: Turn
    answered: int = 0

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
        route = spec.route
        bound = self._bind(spec, fields, salt)
        await self.admission.admit(bound)
        given = {"anthropic-version": ANTHROPIC_VERSION}
        headers = stamp.upstream_headers(bound, given, self.upstream.salt_header)
        fetched, seconds = await self.turn.timed(
            self.pool.fetch(
                "POST", route.path, bound.body, headers=headers, timeout=TIMEOUT_SECONDS
            )
        )
        if fetched.status != 200:
            message = f"the upstream answered a test request with HTTP {fetched.status}"
            raise ProofError(
                message, ending_of(fetched.status), permanent=fetched.status in (400, 413, 422)
            )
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
        self.answered += 1
        return Sample(seconds, reply.cached_tokens, reply.prompt_tokens)

    def _bind(self, spec: PromptSpec, fields: dict[str, Any], salt: str) -> stamp.Bound:
        upstream = self.upstream
        binding = stamp.Binding(
            salt, (salt,), marker=upstream.isolation == "marker", place=upstream.name or ""
        )
        try:
            bound = stamp.bind(stamp.parse(spec.route, msgspec.json.encode(fields)), binding)
        except Refusal as refusal:
            raise ProofError(
                f"the gateway refuses such requests ({refusal.code})", permanent=True
            ) from None
        if bound.shape != spec.shape:
            raise ProofError("there is no test request of this shape", permanent=True)
        return bound
