"""POST /v1/completions, which chat builds on, and OpenAI's model list and errors."""

from http.client import responses
from typing import Annotated, Literal

import msgspec

from kvfence.sim.api.base import (
    MODEL_NAME,
    Json,
    Stop,
    Stops,
    TextApi,
    TextBody,
    TokenLimit,
    parse,
)
from kvfence.sim.config import SimConfig
from kvfence.sim.request import Prompt, RequestError, Route, Sequence, SimRequest


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Body(TextBody, kw_only=True):
    max_tokens: TokenLimit | None = None
    stop: Stop | Stops | None = None
    n: Literal[1] | None = None
    stream_options: StreamOptions | None = None


class _Body(Body):
    prompt: str | Annotated[list[str], msgspec.Meta(min_length=1, max_length=1)]


class CompletionsApi(TextApi):
    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"

    def _parse(self, body: bytes) -> tuple[Body, SimRequest]:
        fields = parse(body, _Body)
        prompt = fields.prompt if isinstance(fields.prompt, str) else fields.prompt[0]
        return fields, self._request(fields, Route.COMPLETIONS, prompt)

    def _request(self, fields: Body, route: Route, prompt: Prompt) -> SimRequest:
        self._include_usage = bool(fields.stream_options and fields.stream_options.include_usage)
        stop = (fields.stop,) if isinstance(fields.stop, str) else tuple(fields.stop or ())
        return fields.to_request(route, prompt, fields.max_tokens, stop=stop)

    def _whole(self, text: str) -> Json:
        """The fields of a choice that carry a whole reply."""
        return {"text": text}

    def _delta(self, text: str) -> Json:
        """The fields of a choice that carry one piece of a stream."""
        return {"text": text}

    def reply(self, text: str, sequence: Sequence) -> bytes:
        choice = _choice(self._whole(text), sequence.finish_reason)
        usage = self._usage(sequence)
        return self._encode(self.reply_object, sequence, choices=[choice], usage=usage)

    def opening_events(self, sequence: Sequence) -> bytes:
        return b""

    def event(self, text: str, sequence: Sequence) -> bytes:
        return self._chunk(sequence, choices=[_choice(self._delta(text), None)])

    def closing_events(self, text: str, sequence: Sequence) -> bytes:
        events = self._chunk(sequence, choices=[_choice(self._delta(""), sequence.finish_reason)])
        if self._include_usage:
            events += self._chunk(sequence, choices=[], usage=self._usage(sequence))
        return events + b"data: [DONE]\n\n"

    def _encode(self, kind: str, sequence: Sequence, **fields: object) -> bytes:
        header = {"id": sequence.reply_id(f"{self.id_prefix}-"), "created": self._created}
        return msgspec.json.encode({**header, "model": MODEL_NAME, "object": kind, **fields})

    def _chunk(self, sequence: Sequence, **fields: object) -> bytes:
        return b"data: %b\n\n" % self._encode(self.chunk_object, sequence, **fields)

    def _usage(self, sequence: Sequence) -> Json:
        details = {"cached_tokens": sequence.cached_tokens}
        return {
            "prompt_tokens": sequence.prompt_tokens,
            "completion_tokens": sequence.completion_tokens,
            "total_tokens": sequence.prompt_tokens + sequence.completion_tokens,
            "prompt_tokens_details": details if self._report_cached else None,
        }


def _choice(content: Json, finish_reason: str | None) -> Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def render_models(config: SimConfig, name: str) -> bytes:
    model: Json = {"id": name, "object": "model", "created": 0, "owned_by": "kvfence"}
    if config.advertise_context:
        model["max_model_len"] = config.context_length
    return msgspec.json.encode({"object": "list", "data": [model]})


def render_error(error: RequestError) -> bytes:
    kind = responses.get(error.status, "Overloaded").replace(" ", "") + "Error"
    fields = {"message": str(error), "type": kind, "param": error.param, "code": error.status}
    return msgspec.json.encode({"error": fields})
