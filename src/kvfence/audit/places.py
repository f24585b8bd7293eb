"""Markers in the places besides the user's last turn where a caller can put text."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from kvfence.audit import prompts
from kvfence.audit.coverage import tries_for_both_rows
from kvfence.audit.marker_sender import MarkerSender
from kvfence.audit.markers import Marker
from kvfence.audit.records import Exchange, Step
from kvfence.wire.account import Account
from kvfence.wire.dialects.base import TOOL_CALL_ID, TOOL_PREAMBLE, TOOL_SCHEMA
from kvfence.wire.messages import Route

_CONVERSATION = ("system", "user turn", "assistant turn", "tool description", "tool call")
_PREFILL = "assistant prefill"
PLACES = {
    Route.COMPLETIONS: ("user id", "stop", "suffix"),
    Route.CHAT: (*_CONVERSATION, "name", "metadata", "user id", "developer", "stop", _PREFILL),
    Route.RESPONSES: (*_CONVERSATION, "instructions", "metadata", "user id", "developer", _PREFILL),
    Route.MESSAGES: (*_CONVERSATION, "metadata", "stop", _PREFILL),
}
TOKENS_PER_PLACE = 40
_FIELDS = {
    "user id": "user",
    "metadata": "metadata",
    "instructions": "instructions",
    "suffix": "suffix",
}
_TOOL = "read_note"

Json = dict[str, Any]


async def plant_and_ask(sender: MarkerSender) -> list[str]:
    """The writer fills each place and the reader asks next. Returns the places left out."""
    places, taken = PLACES[sender.profile.route], []
    for place in places:
        # An account's own fields may be what tells it from the others.
        if _FIELDS.get(place) in {*sender.writer.body, *sender.reader.body}:
            continue
        if not (
            await _send(sender, sender.writer, _markers(sender, sender.writer, [place]))
        ).turned_down:
            taken.append(place)
            await sender.ask_blind(Step.BLIND)
    covered = await _send_rows(sender, taken) if taken else []
    return [place for place in places if place not in covered]


async def _send_rows(sender: MarkerSender, places: list[str]) -> list[str]:
    """Take the places to every worker, in halves if they are refused together. Returns those taken.

    Each account sends a row, as taking turns would keep them on different workers.
    """
    row = range(tries_for_both_rows(sender.runner.options.workers))
    # One set of markers for a row, as each new marker adds to the chance of a false match.
    written = _markers(sender, sender.writer, places)
    # A leak may need the reader to leave the place empty, or to use it too. But a prefill of its
    # own would take the place of the answer.
    for read in ({}, _markers(sender, sender.reader, [p for p in places if p != _PREFILL])):
        for _ in row:
            if (await _send(sender, sender.writer, written)).turned_down:
                if not (half := len(places) // 2):
                    return []
                first = await _send_rows(sender, places[:half])
                return first + await _send_rows(sender, places[half:])
        for _ in row:
            if (await _send(sender, sender.reader, read, stating=False)).turned_down:
                await sender.ask_blind(Step.BLIND)
    return places


def _markers(sender: MarkerSender, account: Account, places: Sequence[str]) -> dict[str, Marker]:
    return {place: sender.runner.markers.fresh(account.name, place) for place in places}


async def _send(
    sender: MarkerSender, account: Account, markers: Mapping[str, Marker], stating: bool = True
) -> Exchange:
    """Without `stating`, no marker of its own answers the question, so another's would."""
    runner, route = sender.runner, sender.profile.route
    title = runner.markers.fresh(account.name, "title")
    prompt = prompts.blind(title)
    return await runner.send(
        sender.profile,
        account,
        Step.PLANT,
        prompt,
        60 + TOKENS_PER_PLACE * len(markers),
        given=[title, *markers.values()],
        fields=_fields(route, markers, prompt, stating),
        may_be_denied=True,
    )


def _fields(route: Route, markers: Mapping[str, Marker], prompt: str, stating: bool) -> Json:
    say = prompts.statement if stating else str
    texts = {place: say(marker) for place, marker in markers.items()}
    names = {place: marker.text.replace(" ", "_") for place, marker in markers.items()}
    fields: Json = {_FIELDS[place]: texts[place] for place in texts.keys() & _FIELDS.keys()}
    if "user id" in names:
        fields["user"] = names["user id"]
    if "metadata" in texts:
        by_name = route is Route.MESSAGES  # which takes no other key
        fields["metadata"] = (
            {"user_id": names["metadata"]} if by_name else {"note": texts["metadata"]}
        )
    if "stop" in markers:
        fields["stop_sequences" if route is Route.MESSAGES else "stop"] = [markers["stop"].text]
    if not route.converses:
        return fields
    turns: list[Json] = []
    if "system" in texts and route is Route.MESSAGES:
        fields["system"] = texts["system"]
    elif "system" in texts:
        turns.append({"role": "system", "content": texts["system"]})
    if "developer" in texts:
        turns.append({"role": "developer", "content": texts["developer"]})
    if texts.keys() & {"user turn", "assistant turn"}:
        for role in ("user", "assistant"):
            turns.append({"role": role, "content": texts.get(f"{role} turn", "Hello.")})
    if texts.keys() & {"tool description", "tool call"}:
        tool = names.get("tool description", _TOOL)
        fields |= _tools(route, tool, texts.get("tool description", "Read the note."))
        if "tool call" in texts:
            turns += [{"role": "user", "content": "Read the note."}]
            turns += _call(route, tool, texts["tool call"])
            turns += [{"role": "assistant", "content": "I have read it."}]
    name = {"name": names["name"]} if "name" in names else {}
    turns.append({"role": "user", "content": prompt, **name})
    if _PREFILL in texts:
        turns.append({"role": "assistant", "content": texts[_PREFILL]})
    return fields | {"input" if route is Route.RESPONSES else "messages": turns}


def _tools(route: Route, name: str, description: str) -> Json:
    tool: Json = {"name": name, "description": description}
    schema = {**TOOL_SCHEMA, "properties": {"note": {"type": "string", "description": description}}}
    if route is Route.MESSAGES:
        return {"tools": [{**tool, "input_schema": schema}], "tool_choice": {"type": "none"}}
    tool["parameters"] = schema
    tool = {"function": tool} if route is Route.CHAT else {**tool, "strict": False}
    return {"tools": [{"type": "function", **tool}], "tool_choice": "none"}


def _call(route: Route, name: str, text: str) -> list[Json]:
    """A tool call with `text` as its argument and as its result."""
    function = {"name": name, "arguments": json.dumps({"note": text})}
    if route is Route.CHAT:
        call = {"id": TOOL_CALL_ID, "type": "function", "function": function}
        return [
            {"role": "assistant", "content": TOOL_PREAMBLE, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": TOOL_CALL_ID, "content": text},
        ]
    if route is Route.RESPONSES:
        return [
            {"type": "function_call", "call_id": TOOL_CALL_ID, **function},
            {"type": "function_call_output", "call_id": TOOL_CALL_ID, "output": text},
        ]
    use = {"type": "tool_use", "id": TOOL_CALL_ID, "name": name, "input": {"note": text}}
    result = {"type": "tool_result", "tool_use_id": TOOL_CALL_ID, "content": text}
    return [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
