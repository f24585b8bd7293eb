"""Isolation without a salt: a secret at the start of the prompt, where every prefix begins."""

import re
from typing import Any

from msgspec import Raw

from kvfence.catalog.routes import field_table
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.stamp.allow_list import refuse
from kvfence.salt import keyed_digest
from kvfence.wire.messages import Route

_CONVERSATIONS = ("plain", "system", "tools", "tools+system")
SHAPES: dict[Route, tuple[str, ...]] = {
    Route.COMPLETIONS: ("plain",),
    Route.CHAT: _CONVERSATIONS,
    Route.RESPONSES: _CONVERSATIONS,
    Route.MESSAGES: _CONVERSATIONS,
    Route.EMBEDDINGS: (),
}

_Object = dict[str, Any]
_CODE = "marker_unsupported"
_ECHOES = ("echo", "prompt_logprobs", "return_token_ids")
_INSTRUCTING = ("system", "developer")
# A template may put these before the marker. Each names a shape that is never proven.
_UNPROVEN = {
    "previous_response_id": "follow-up",
    "documents": "documents",
    "functions": "functions",
    "suffix": "suffix",
}
# A tool's name precedes its marker, so it must have no room to spell out another's marker.
_TOOL_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)


def marker_of(salt: str) -> str:
    return f"[{keyed_digest(salt.encode(), 'kvfence/marker/v1')[:24]}]\n"


def mark(route: Route, fields: _Object, marker: str) -> str:
    """Put the marker in `fields`, copying what is nested in it, and return the shape."""
    if route is Route.EMBEDDINGS:
        message = "Embeddings are not served for this model."
        raise Refusal(400, _CODE, message)
    for name in _ECHOES:
        if fields.get(name) is not None and fields[name] is not False:
            raise refuse((name,), "is not supported for this model", _CODE)
    fields.pop("truncation", None)  # vLLM would cut from the front, where the marker is
    unproven = _unproven(route, fields)
    if route is Route.COMPLETIONS:
        fields["prompt"] = _mark_prompt(fields["prompt"], marker)
        return unproven or "plain"
    system = _mark_system(route, fields, marker)
    if tools := fields.get("tools"):
        # An engine may show the model only the chosen tool, or only those that are not deferred.
        chosen = _may_name_a_tool(fields.get("tool_choice"))
        first = tools[0].get("function", tools[0])
        count = len(tools) if chosen or "defer_loading" in tools[0] | first else 1
        fields["tools"] = [_mark_tool(tool, marker) for tool in tools[:count]] + tools[count:]
        return unproven or ("tools+system" if system else "tools")
    return unproven or ("system" if system else "plain")


def _may_name_a_tool(choice: Any) -> bool:
    if isinstance(choice, Raw):  # a dense body leaves it encoded
        return True
    return isinstance(choice, dict) and choice.get("type") not in ("auto", "any", "none")


def _unproven(route: Route, fields: _Object) -> str | None:
    for name, shape in _UNPROVEN.items():
        if fields.get(name):
            return shape
    formats = (
        fields.get("response_format"),
        _member(fields.get("text"), "format"),
        _member(fields.get("output_config"), "format"),
    )
    if any(form and form not in ({"type": "text"}, {"type": "json_object"}) for form in formats):
        return "schema"
    ordinary = (None, "custom" if route is Route.MESSAGES else "function")
    if route.converses and any(t.get("type") not in ordinary for t in fields.get("tools") or ()):
        return "other-tools"
    turns = fields["messages"] if route is Route.CHAT else ()
    if any(turn.get("tools") for turn in turns):
        return "other-tools"
    if any(turn.get("name") for turn in turns if turn["role"] in _INSTRUCTING):
        return "named-system"
    extras = fields.keys() - field_table(route).fields.keys()
    return "extra-fields" if any(not isinstance(fields[k], int | float) for k in extras) else None


def _member(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else value


def _mark_prompt(prompt: str | list[Any], marker: str) -> str | list[str]:
    if isinstance(prompt, str):
        return marker + prompt
    if not (isinstance(prompt, list) and isinstance(prompt[0], str)):
        raise refuse(("prompt",), "must be text for this model", _CODE)
    return [marker + text for text in prompt]


def _mark_system(route: Route, fields: _Object, marker: str) -> bool:
    """Mark every system text, as some templates keep only one. Say if the caller sent any."""
    key, part = ("input", "input_text") if route is Route.RESPONSES else ("messages", "text")
    found = False
    if isinstance(fields.get(key), list):
        turns = fields[key] = list(fields[key])
        for index, turn in enumerate(turns):
            if turn.get("role") in _INSTRUCTING:
                turns[index] = turn | {"content": _mark_text(turn.get("content"), marker, part)}
                found = True
    if route is Route.CHAT:
        if not fields[key] or fields[key][0]["role"] != "system":
            fields[key].insert(0, {"role": "system", "content": marker})
        return found
    key = "instructions" if route is Route.RESPONSES else "system"
    found = found or bool(fields.get(key))
    fields[key] = _mark_text(fields.get(key), marker, part)
    return found


def _mark_text(content: str | list[_Object] | None, marker: str, part: str) -> Any:
    if not content:
        return marker
    if isinstance(content, str):
        return marker + content
    if content[0]["type"] == part:
        return [content[0] | {"text": marker + (content[0].get("text") or "")}, *content[1:]]
    return [{"type": part, "text": marker}, *content]


def _mark_tool(tool: _Object, marker: str) -> _Object:
    """A template may print a tool as it was sent, so the marked member is moved to the front."""
    for key in ("function", "custom"):
        if key in tool:
            inner = {key: _mark_tool(tool[key], marker)}
            return {"type": key} | inner | tool | inner
    if not _TOOL_NAME.fullmatch(tool.get("name", "")):
        raise refuse(("tools",), "needs names of 1 to 128 letters, digits, `_`, `.` or `-`", _CODE)
    marked = {"description": marker + (tool.get("description") or "")}
    return {"name": tool["name"]} | marked | tool | marked
