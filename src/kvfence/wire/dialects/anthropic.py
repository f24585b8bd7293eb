"""Anthropic's messages."""

from typing import Any

from kvfence.wire.dialects import base
from kvfence.wire.dialects.base import MalformedReplyError, count, dig, text_of
from kvfence.wire.messages import Reply, Request, Turn

_PROMPT_PARTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
}


class MessagesDialect:
    def body(self, request: Request) -> dict[str, Any]:
        return {
            "model": request.model,
            **self._input(request),
            "max_tokens": request.max_tokens,
            "temperature": request.extras.temperature,
            "stream": request.stream or None,
        }

    def read(self, document: dict[str, Any], reply: Reply) -> None:
        content = document.get("content")
        if not isinstance(content, list):
            raise MalformedReplyError("the reply has no content")
        reply.text += base.lines(*map(_block_text, content))
        reply.response_id = text_of(document.get("id")) or None
        _read_usage(document.get("usage"), reply)
        _read_stop(document, reply)

    def read_event(self, event: dict[str, Any], reply: Reply) -> None:
        match event.get("type"):
            case "message_start":
                reply.response_id = text_of(dig(event, "message", "id")) or None
                _read_usage(dig(event, "message", "usage"), reply)
            case "content_block_start" | "content_block_delta":
                reply.text += _block_text(event.get("delta") or event.get("content_block"))
            case "message_delta":
                _read_usage(event.get("usage"), reply)
                _read_stop(event.get("delta"), reply)
            case "message_stop" if reply.text:
                reply.finish_reason = reply.finish_reason or "stop"

    def _input(self, request: Request) -> dict[str, Any]:
        turns, blocks = base.opening(request.extras.shape), base.marked_blocks(request)
        if request.extras.shape is not Turn.TOOL_RESULT:
            return {"messages": [*turns, {"role": "user", "content": blocks or request.prompt}]}
        call = {"type": "tool_use", "id": base.TOOL_CALL_ID, "name": base.TOOL["name"], "input": {}}
        result = {"type": "tool_result", "tool_use_id": base.TOOL_CALL_ID}
        # The marker goes on the result itself, so what is not marked has to follow the result.
        marked = {"content": blocks[0]["text"], **base.CACHE_CONTROL} if blocks else None
        said = {"type": "text", "text": base.TOOL_PREAMBLE}
        content = [{**result, **(marked or {"content": request.prompt})}, *blocks[1:]]
        return {
            "messages": [
                *turns,
                {"role": "assistant", "content": [said, call]},
                {"role": "user", "content": content},
            ],
            "tools": [{**base.TOOL, "input_schema": base.TOOL_SCHEMA}],
            "tool_choice": {"type": "none"},
        }


def _block_text(block: object) -> str:
    return text_of(dig(block, "text") or dig(block, "thinking"))


def _read_stop(holder: object, reply: Reply) -> None:
    if reason := text_of(dig(holder, "stop_reason")):
        reply.finish_reason = _FINISH_REASONS.get(reason, reason)


def _read_usage(usage: object, reply: Reply) -> None:
    """A stream's first and last events may each give some of the parts, or zeros in their place."""
    parts = {name: n for name in _PROMPT_PARTS if (n := count(dig(usage, name))) is not None}
    if any(parts.values()):
        reply.prompt_parts |= parts
        reply.prompt_tokens = sum(reply.prompt_parts.values())
    if (output := count(dig(usage, "output_tokens"))) is not None:
        reply.completion_tokens = output
