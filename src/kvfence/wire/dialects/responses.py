"""OpenAI's responses."""

from typing import Any

from kvfence.wire.dialects import base
from kvfence.wire.dialects.base import MalformedReplyError, count, dig, text_of
from kvfence.wire.messages import Reply, Request, Turn

_TEXT_EVENTS = tuple(
    f"response.{kind}.delta" for kind in ("output_text", "reasoning_text", "reasoning_summary_text")
)
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_FINISH_REASONS = {"completed": "stop", "failed": "error", "cancelled": "abort"}


class ResponsesDialect:
    def body(self, request: Request) -> dict[str, Any]:
        extras = request.extras
        return {
            "model": request.model,
            **self._input(request),
            "max_output_tokens": request.max_tokens,
            "temperature": extras.temperature,
            "store": extras.store or extras.previous_response_id is not None,
            "previous_response_id": extras.previous_response_id,
            "stream": request.stream,  # sglang-router turns an absent one into a null
        }

    def read(self, document: dict[str, Any], reply: Reply) -> None:
        if not isinstance(document.get("output"), list):
            raise MalformedReplyError("the reply has no output")
        self._finish(document, text_of(document.get("status")) or "completed", reply)

    def read_event(self, event: dict[str, Any], reply: Reply) -> None:
        kind, response = event.get("type"), event.get("response")
        reply.response_id = text_of(dig(response, "id")) or reply.response_id
        if kind in _TEXT_EVENTS:
            reply.text += text_of(event.get("delta"))
        elif kind in _LAST_EVENTS:
            status = text_of(kind).removeprefix("response.")
            # SGLang can close with response.completed whatever the response's own status.
            if status == "completed":
                status = text_of(dig(response, "status")) or status
            self._finish(response, status, reply)

    def _input(self, request: Request) -> dict[str, Any]:
        shape = request.extras.shape
        if shape is Turn.PLAIN:
            return {"input": request.prompt}
        if shape is Turn.LATER_TURN:
            return {"input": [*base.opening(shape), {"role": "user", "content": request.prompt}]}
        call = {"call_id": base.TOOL_CALL_ID}
        return {
            "input": [
                *base.opening(shape),
                {"type": "function_call", **call, "name": base.TOOL["name"], "arguments": "{}"},
                {"type": "function_call_output", **call, "output": request.prompt},
            ],
            "tools": [
                {"type": "function", **base.TOOL, "parameters": base.TOOL_SCHEMA, "strict": False}
            ],
            "tool_choice": "none",
        }

    def _finish(self, response: object, status: str, reply: Reply) -> None:
        output = dig(response, "output")
        if not reply.text and isinstance(output, list):
            parts = (text_of(dig(item, key)) for item in output for key in ("summary", "content"))
            reply.text = base.lines(*parts)
        reply.response_id = text_of(dig(response, "id")) or reply.response_id
        reply.prompt_tokens = count(dig(response, "usage", "input_tokens")) or None
        reply.completion_tokens = count(dig(response, "usage", "output_tokens"))
        if status == "incomplete":
            reason = text_of(dig(response, "incomplete_details", "reason"))
            reply.finish_reason = "length" if reason in ("", "max_output_tokens") else reason
        elif status in _FINISH_REASONS:
            reply.finish_reason = _FINISH_REASONS[status]
        else:
            raise MalformedReplyError("the response is not finished")
