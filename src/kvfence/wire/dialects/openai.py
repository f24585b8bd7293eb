"""OpenAI's completions, chat and embeddings."""

from typing import Any

from kvfence.wire.dialects import base
from kvfence.wire.dialects.base import MalformedReplyError, count, dig, text_of
from kvfence.wire.messages import Reply, Request, Turn


class CompletionsDialect:
    def body(self, request: Request) -> dict[str, Any]:
        body = {
            "model": request.model,
            **self._input(request),
            request.max_tokens_field: request.max_tokens,
            "temperature": request.extras.temperature,
        }
        if request.stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return body

    def read(self, document: dict[str, Any], reply: Reply) -> None:
        if not isinstance(dig(document, "choices", 0), dict):
            raise MalformedReplyError("the reply has no choices")
        self.read_event(document, reply)

    def read_event(self, event: dict[str, Any], reply: Reply) -> None:
        choice = dig(event, "choices", 0)
        reply.text += self._output(choice)
        reply.finish_reason = text_of(dig(choice, "finish_reason")) or reply.finish_reason
        reply.response_id = text_of(event.get("id")) or reply.response_id
        if usage := event.get("usage"):
            reply.prompt_tokens = count(dig(usage, "prompt_tokens")) or None
            reply.completion_tokens = count(dig(usage, "completion_tokens"))

    def _input(self, request: Request) -> dict[str, Any]:
        return {"prompt": request.prompt}

    def _output(self, choice: object) -> str:
        return text_of(dig(choice, "text"))


class ChatDialect(CompletionsDialect):
    def _input(self, request: Request) -> dict[str, Any]:
        turns, content = base.opening(request.extras.shape), self._content(request)
        if request.extras.shape is not Turn.TOOL_RESULT:
            return {"messages": [*turns, {"role": "user", "content": content}]}
        function = {"name": base.TOOL["name"], "arguments": "{}"}
        call = {"id": base.TOOL_CALL_ID, "type": "function", "function": function}
        tool = {**base.TOOL, "parameters": base.TOOL_SCHEMA}
        return {
            "messages": [
                *turns,
                {"role": "assistant", "content": base.TOOL_PREAMBLE, "tool_calls": [call]},
                {"role": "tool", "tool_call_id": base.TOOL_CALL_ID, "content": content},
            ],
            "tools": [{"type": "function", "function": tool}],
            "tool_choice": "none",  # any other choice needs a tool parser in the engine
        }

    def _content(self, request: Request) -> str | list[dict[str, Any]]:
        blocks, image = base.marked_blocks(request), request.extras.image
        if image is None:
            return blocks or request.prompt
        url = None if image.data_url is None else {"url": image.data_url}
        part = {"type": "image_url", "image_url": url, "uuid": image.uuid}
        return [part, *(blocks or [{"type": "text", "text": request.prompt}])]

    def _output(self, choice: object) -> str:
        message = dig(choice, "delta") or dig(choice, "message")
        # Leaked text can surface in a model's reasoning as well as in its answer.
        reasoning = text_of(dig(message, "reasoning_content") or dig(message, "reasoning"))
        return base.lines(reasoning, text_of(dig(message, "content")))


class EmbeddingsDialect:
    def body(self, request: Request) -> dict[str, Any]:
        return {"model": request.model, "input": request.prompt}

    def read(self, document: dict[str, Any], reply: Reply) -> None:
        vector = dig(document, "data", 0, "embedding")
        if not (vector and isinstance(vector, list | str)):
            raise MalformedReplyError("the reply has no embedding")
        reply.prompt_tokens = count(dig(document, "usage", "prompt_tokens")) or None
        reply.completion_tokens = 0

    def read_event(self, event: dict[str, Any], reply: Reply) -> None:
        raise MalformedReplyError("the reply is a stream, not an embedding")
