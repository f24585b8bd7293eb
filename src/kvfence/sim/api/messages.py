"""POST /v1/messages: Anthropic's API."""

from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec

from kvfence.sim.api.base import (
    MODEL_NAME,
    Json,
    Stops,
    TextApi,
    TextBody,
    TokenLimit,
    as_text,
    named_event,
    parse,
    preamble,
)
from kvfence.sim.request import ChatMessage, RequestError, Route, Sequence, SimRequest

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class _Text(msgspec.Struct, tag="text"):
    text: str


class _ToolUse(msgspec.Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class _ToolResult(msgspec.Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text] = ""


class _Message(msgspec.Struct):
    role: Literal["user", "assistant"]
    content: str | list[_Text | _ToolUse | _ToolResult]

    def turns(self) -> Iterator[ChatMessage]:
        blocks = [_Text(self.content)] if isinstance(self.content, str) else self.content
        results = [block for block in blocks if isinstance(block, _ToolResult)]
        yield from (ChatMessage("tool", _join(result.content)) for result in results)
        if not results or len(results) < len(blocks):
            text = _join([block for block in blocks if isinstance(block, _Text)])
            calls = (f"{b.name}({as_text(b.input)})" for b in blocks if isinstance(b, _ToolUse))
            yield ChatMessage(self.role, text, "".join(calls))


class _Body(TextBody):
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    max_tokens: TokenLimit
    system: str | list[_Text] | None = None
    tools: list[Json] | None = None
    stop_sequences: Stops | None = None


def _join(content: str | list[_Text]) -> str:
    # With nothing between them, a block split off to carry cache_control changes no token.
    return content if isinstance(content, str) else "".join(block.text for block in content)


class MessagesApi(TextApi):
    def _parse(self, body: bytes) -> tuple[TextBody, SimRequest]:
        fields = parse(body, _Body)
        return fields, fields.to_request(
            Route.MESSAGES,
            tuple(turn for message in fields.messages for turn in message.turns()),
            fields.max_tokens,
            stop=tuple(fields.stop_sequences or ()),
            preamble=preamble(fields.tools, _join(fields.system or "")),
        )

    def reply(self, text: str, sequence: Sequence) -> bytes:
        content = [{"type": "text", "text": text}]
        fields = {"content": content, **_ending(sequence), "usage": self._usage(sequence)}
        return msgspec.json.encode(_header(sequence) | fields)

    def opening_events(self, sequence: Sequence) -> bytes:
        usage = {"input_tokens": sequence.prompt_tokens, "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return named_event("message_start", message=_header(sequence) | empty) + named_event(
            "content_block_start", content_block={"type": "text", "text": ""}, index=0
        )

    def event(self, text: str, sequence: Sequence) -> bytes:
        delta = {"type": "text_delta", "text": text}
        return named_event("content_block_delta", delta=delta, index=0)

    def closing_events(self, text: str, sequence: Sequence) -> bytes:
        return (
            named_event("content_block_stop", index=0)
            + named_event("message_delta", delta=_ending(sequence), usage=self._usage(sequence))
            + named_event("message_stop")
        )

    def _usage(self, sequence: Sequence) -> Json:
        usage: Json = {
            "input_tokens": sequence.prompt_tokens,
            "output_tokens": sequence.completion_tokens,
        }
        if self._report_cached:
            # In this API the cached tokens are not among the input tokens.
            usage["input_tokens"] = sequence.prompt_tokens - sequence.cached_tokens
            usage["cache_creation_input_tokens"] = 0
            usage["cache_read_input_tokens"] = sequence.cached_tokens
        return usage


def _header(sequence: Sequence) -> Json:
    identity = sequence.reply_id("msg_")
    return {"id": identity, "type": "message", "role": "assistant", "model": MODEL_NAME}


def _ending(sequence: Sequence) -> Json:
    reason = "stop_sequence" if sequence.finish_reason == "stop" else "max_tokens"
    return {"stop_reason": reason, "stop_sequence": sequence.stopped_by}


def render_error(error: RequestError) -> bytes:
    # In a stream the type is all that tells the server's fault from the caller's.
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return msgspec.json.encode({"type": "error", "error": {"type": kind, "message": str(error)}})
