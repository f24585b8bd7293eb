"""The random requests of a proof, as a tenant would write them. Pure."""

from dataclasses import dataclass, field
from enum import Enum, auto
from random import Random
from typing import Any

from kvfence.wire.dialects import DIALECTS
from kvfence.wire.dialects.base import TOOL_SCHEMA
from kvfence.wire.messages import Extras, Request, Route

# Short, so that many fit where admission has only bytes to go by. Each is about one token.
_VOCABULARY = """
    act add age air arm art bad bag bar bed big bit box boy bus buy car cat cup cut day dog dry
    ear eat egg end eye far fat few fit fly fun gap gas get gun guy hat hit hot ice ill job joy
    key kid law lay leg lie lip lot low man map mix mud net new nut odd oil old one own pan pay
    pen pet pie pin pot put raw red row run sad say sea see set sit six sky son sum sun tax tea
    ten tie tip top toy try two use van war way web wet win yes
"""
_WORDS = tuple(_VOCABULARY.split())
_SHORT_WORDS = 12
_LAST_WORDS = 4
_TOOLS = 2
_NAME_WORDS = 15  # a name has at most 64 characters


class Place(Enum):
    """Where a request holds text. A template may put any of them before the marker."""

    TOOLS = auto()
    SYSTEM = auto()
    USER = auto()


def places(shape: str) -> tuple[Place, ...]:
    named = (place for place in (Place.TOOLS, Place.SYSTEM) if place.name.lower() in shape)
    return (*named, Place.USER)


@dataclass(frozen=True)
class PromptSpec:
    """All of a request but its random words, of which `words` go in `place`."""

    model: str
    route: Route
    shape: str
    place: Place
    words: int
    # For OpenAI's own API, which wants a longer reply, no temperature and another field.
    openai: bool = field(default=False, kw_only=True)

    def fields(self, random: Random) -> dict[str, Any]:
        def text(place: Place) -> str:
            size = self.words if place is self.place else _SHORT_WORDS
            return " ".join(random.choices(_WORDS, k=size))

        route, prompt, earlier = self.route, text(Place.USER), ""
        if self.shape and route.converses:
            # A template may move the system text and the tools, with their markers, to the last
            # turn. So the user's text goes in an earlier one.
            prompt, earlier = " ".join(random.choices(_WORDS, k=_LAST_WORDS)), prompt
        request = Request(
            route,
            self.model,
            prompt,
            16 if self.openai else 3 if route is Route.RESPONSES else 1,
            max_tokens_field=(
                "max_completion_tokens" if self.openai and route is Route.CHAT else "max_tokens"
            ),
            extras=Extras(cache_through=len(prompt) if route is Route.MESSAGES else 0),
        )
        fields = {k: v for k, v in DIALECTS[route].body(request).items() if v is not None}
        if self.openai:
            fields.pop("temperature", None)
        if earlier:
            _add_exchange(route, fields, earlier)
        if Place.SYSTEM in places(self.shape):
            _add_system(route, fields, text(Place.SYSTEM))
        if Place.TOOLS in places(self.shape):
            # The names are random too: a template may list them all before any description.
            names = ["-".join(random.choices(_WORDS, k=_NAME_WORDS)) for _ in range(_TOOLS)]
            fields["tools"] = [_tool(route, names[0], text(Place.TOOLS))]
            fields["tools"] += [_tool(route, name, "Read the note.") for name in names[1:]]
        return fields


def _add_exchange(route: Route, fields: dict[str, Any], text: str) -> None:
    key = "input" if route is Route.RESPONSES else "messages"
    last = fields[key]
    fields[key] = [
        {"role": "user", "content": text},
        {"role": "assistant", "content": "Yes."},
        *([{"role": "user", "content": last}] if isinstance(last, str) else last),
    ]


def _add_system(route: Route, fields: dict[str, Any], text: str) -> None:
    if route is Route.CHAT:
        fields["messages"].insert(0, {"role": "system", "content": text})
    else:
        fields["system" if route is Route.MESSAGES else "instructions"] = text


def _tool(route: Route, name: str, description: str) -> dict[str, Any]:
    tool = {"name": name, "description": description}
    if route is Route.MESSAGES:
        return {**tool, "input_schema": TOOL_SCHEMA}
    if route is Route.CHAT:
        return {"type": "function", "function": {**tool, "parameters": TOOL_SCHEMA}}
    return {"type": "function", **tool, "parameters": TOOL_SCHEMA, "strict": False}
