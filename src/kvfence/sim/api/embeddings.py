"""POST /v1/embeddings."""

import struct
import time
from base64 import b64encode
from typing import Annotated, Literal

import msgspec

from kvfence.sim.api.base import MODEL_NAME, Api, parse
from kvfence.sim.config import SimConfig
from kvfence.sim.request import Route, Sequence, SimRequest


class _Body(msgspec.Struct):
    input: str | Annotated[list[str], msgspec.Meta(min_length=1, max_length=1)]
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    cache_salt: str | None = None


class EmbeddingsApi(Api):
    def __init__(self, body: bytes, config: SimConfig) -> None:
        fields = parse(body, _Body)
        self.model = fields.model
        prompt = fields.input if isinstance(fields.input, str) else fields.input[0]
        self.request = SimRequest(Route.EMBEDDINGS, prompt, cache_salt=fields.cache_salt)
        self._packed = fields.encoding_format == "base64"

    def reply(self, text: str, sequence: Sequence) -> bytes:
        vector, tokens = sequence.embedding, sequence.prompt_tokens
        packed = b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
        item = {"index": 0, "object": "embedding", "embedding": packed if self._packed else vector}
        return msgspec.json.encode(
            {
                "id": sequence.reply_id("embd-"),
                "object": "list",
                "created": int(time.time()),
                "model": MODEL_NAME,
                "data": [item],
                "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            }
        )
