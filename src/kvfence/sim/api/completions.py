"""POST /v1/completions."""

from typing import Annotated

import msgspec

from kvfence.sim.api.base import Json, parse
from kvfence.sim.api.openai import Body, OpenAiApi
from kvfence.sim.request import Route, SimRequest


class _Body(Body):
    prompt: str | Annotated[list[str], msgspec.Meta(min_length=1, max_length=1)]


class CompletionsApi(OpenAiApi):
    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"

    def _parse(self, body: bytes) -> tuple[Body, SimRequest]:
        fields = parse(body, _Body)
        prompt = fields.prompt if isinstance(fields.prompt, str) else fields.prompt[0]
        return fields, fields.to_request(Route.COMPLETIONS, prompt)

    def _whole(self, text: str) -> Json:
        return {"text": text}

    def _delta(self, text: str) -> Json:
        return {"text": text}
