"""POST /v1/chat/completions."""

from base64 import b64decode
from dataclasses import replace
from typing import Annotated

import msgspec

from kvfence.sim.api.base import Json, TokenLimit, parse, preamble
from kvfence.sim.api.openai import Body, CompletionsApi
from kvfence.sim.request import (
    ChatMessage,
    ImagePart,
    RequestError,
    Role,
    Route,
    Sequence,
    SimRequest,
)


class _Text(msgspec.Struct, tag="text"):
    text: str


class _Url(msgspec.Struct):
    url: str | None = None


class _Image(msgspec.Struct, tag="image_url"):
    image_url: _Url | None = None
    uuid: Annotated[str, msgspec.Meta(max_length=1024)] | None = None

    def read(self) -> ImagePart:
        url = self.image_url.url if self.image_url else None
        return ImagePart(self.uuid, _decode_data_url(url) if url else None)


class _Function(msgspec.Struct):
    name: str
    arguments: str = ""


class _ToolCall(msgspec.Struct):
    function: _Function


class _Message(msgspec.Struct):
    role: Role
    content: str | list[_Text | _Image] | None = None
    tool_calls: list[_ToolCall] | None = None

    def turn(self) -> ChatMessage:
        calls = "".join(f"{c.function.name}({c.function.arguments})" for c in self.tool_calls or ())
        if not isinstance(self.content, list):
            return ChatMessage(self.role, self.content or "", calls)
        parts = tuple(p.text if isinstance(p, _Text) else p.read() for p in self.content)
        texts = [part for part in parts if isinstance(part, str)]
        if len(texts) < len(parts):
            return ChatMessage(self.role, "", calls, parts)
        return ChatMessage(self.role, "\n".join(texts), calls)


def _decode_data_url(url: str) -> bytes:
    kind, _, data = url.partition(";base64,")
    if not (kind.startswith("data:") and data):
        raise RequestError("An image must be a base64 data URL.", param="messages")
    try:
        return b64decode(data, validate=True)
    except ValueError:
        raise RequestError("An image's data is not valid base64.", param="messages") from None


class _Body(Body):
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    max_completion_tokens: TokenLimit | None = None
    tools: list[Json] | None = None


class ChatApi(CompletionsApi):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    _role_sent = False

    def event(self, text: str, sequence: Sequence) -> bytes:
        # As on vLLM, a stream opens with a chunk that has the role and no text.
        opening = b"" if self._role_sent else super().event("", sequence)
        return opening + super().event(text, sequence)

    def _parse(self, body: bytes) -> tuple[Body, SimRequest]:
        fields = parse(body, _Body)
        fields.max_tokens = fields.max_completion_tokens or fields.max_tokens
        request = self._request(fields, Route.CHAT, tuple(m.turn() for m in fields.messages))
        return fields, replace(request, preamble=preamble(fields.tools))

    def _whole(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _delta(self, text: str) -> Json:
        role = {} if self._role_sent else {"role": "assistant"}
        self._role_sent = True
        return {"delta": {**role, "content": text}}
