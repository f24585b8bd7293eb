"""POST /v1/responses."""

from itertools import count
from typing import Annotated, Literal

import msgspec

from kvfence.sim.api.base import (
    MODEL_NAME,
    Json,
    TextApi,
    TextBody,
    TokenLimit,
    named_event,
    parse,
    preamble,
)
from kvfence.sim.request import (
    RESPONSE_PREFIX,
    ChatMessage,
    RequestError,
    Role,
    Route,
    Sequence,
    SimRequest,
)


class _Part(msgspec.Struct):
    type: Literal["input_text", "output_text"]
    text: str


class _Item(msgspec.Struct):
    """An input item of any kind, since a message may leave its type out."""

    type: Literal["message", "function_call", "function_call_output"] = "message"
    role: Role | None = None
    content: str | list[_Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[_Part] | None = None

    def turn(self) -> ChatMessage:
        if self.type == "message" and self.role and self.content is not None:
            return ChatMessage(self.role, _join(self.content))
        if self.type == "function_call" and self.call_id and self.name:
            return ChatMessage("assistant", "", f"{self.name}({self.arguments or ''})")
        if self.type == "function_call_output" and self.call_id and self.output is not None:
            return ChatMessage("tool", _join(self.output))
        raise RequestError(f"An input item of type {self.type} lacks a field.", param="input")


class _Body(TextBody):
    input: str | Annotated[list[_Item], msgspec.Meta(min_length=1)]
    instructions: str | None = None
    tools: list[Json] | None = None
    max_output_tokens: TokenLimit | None = None
    store: bool | None = None
    previous_response_id: str | None = None


def _join(content: str | list[_Part]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


class ResponsesApi(TextApi):
    """The Responses API. With no stop strings or end-of-text token, each ends `incomplete`."""

    def _parse(self, body: bytes) -> tuple[TextBody, SimRequest]:
        self._numbers = count()
        self._fields = fields = parse(body, _Body)
        items = fields.input
        if isinstance(items, str):
            items = [_Item(role="user", content=items)]
        return fields, fields.to_request(
            Route.RESPONSES,
            tuple(item.turn() for item in items),
            fields.max_output_tokens,
            preamble=preamble(fields.tools, fields.instructions),
            store=fields.store is not False,
            previous_response_id=fields.previous_response_id,
        )

    def reply(self, text: str, sequence: Sequence) -> bytes:
        return msgspec.json.encode(self._finished(text, sequence))

    def opening_events(self, sequence: Sequence) -> bytes:
        response, item = self._started(sequence), _item(sequence, "in_progress", [])
        return (
            self._event("created", response=response)
            + self._event("in_progress", response=response)
            + self._event("output_item.added", item=item, output_index=0)
            + self._event("content_part.added", part=_part(""), **_place(sequence))
        )

    def event(self, text: str, sequence: Sequence) -> bytes:
        return self._event("output_text.delta", delta=text, logprobs=[], **_place(sequence))

    def closing_events(self, text: str, sequence: Sequence) -> bytes:
        item = _item(sequence, "incomplete", [_part(text)])
        return (
            self._event("output_text.done", text=text, logprobs=[], **_place(sequence))
            + self._event("content_part.done", part=_part(text), **_place(sequence))
            + self._event("output_item.done", item=item, output_index=0)
            + self._event("incomplete", response=self._finished(text, sequence))
        )

    def _event(self, name: str, **fields: object) -> bytes:
        return named_event(f"response.{name}", sequence_number=next(self._numbers), **fields)

    def _started(self, sequence: Sequence) -> Json:
        return {
            "id": sequence.reply_id(RESPONSE_PREFIX),
            "object": "response",
            "created_at": self._created,
            "model": MODEL_NAME,
            "status": "in_progress",
            "incomplete_details": None,
            "instructions": self._fields.instructions,
            "max_output_tokens": sequence.max_tokens,
            "previous_response_id": self._fields.previous_response_id,
            "temperature": sequence.temperature,
            "parallel_tool_calls": True,
            "tool_choice": "none",
            "tools": self._fields.tools or [],
            "output": [],
            "usage": None,
        }

    def _finished(self, text: str, sequence: Sequence) -> Json:
        details = {"cached_tokens": sequence.cached_tokens}
        return self._started(sequence) | {
            "status": "incomplete",
            "incomplete_details": {"reason": "max_output_tokens"},
            "output": [_item(sequence, "incomplete", [_part(text)])],
            "usage": {
                "input_tokens": sequence.prompt_tokens,
                "input_tokens_details": details if self._report_cached else None,
                "output_tokens": sequence.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": sequence.prompt_tokens + sequence.completion_tokens,
            },
        }


def _part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": None}


def _item(sequence: Sequence, status: str, content: list[Json]) -> Json:
    header = {"id": sequence.reply_id("msg_"), "type": "message", "role": "assistant"}
    return {**header, "status": status, "content": content}


def _place(sequence: Sequence) -> Json:
    return {"item_id": sequence.reply_id("msg_"), "output_index": 0, "content_index": 0}
