"""The prompts in a request, in the three forms that can be counted."""

import base64
import zlib
from dataclasses import dataclass, field
from typing import Any

import msgspec

from kvfence.gateway.admission.node import Json
from kvfence.wire.messages import Route

# Engines turn responses and messages into chat in slightly different ways.
_CONVERTED = 16
_PER_ITEM = 8
_PER_TOOL = 32
# Anthropic's tools that the caller runs. They come with no schema, which a server may add.
_CLIENT_TOOLS = ("bash_", "text_editor_", "memory_")
_PER_CLIENT_TOOL = 1024
_TEXT_PARTS = (
    *("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"),
    *("thinking", "redacted_thinking", "reasoning"),
)
_REFERENCES = ("tool_reference", "tool_addition", "tool_removal")
_SGLANG_REASONING = "sglang-reasoning-v1."  # then the text, under zlib and base64
_MOST_UNPACKED = 2**21  # bytes of it in one request, since zlib can expand a thousandfold
_TEXT_MEMBERS = ("text", "refusal", "thinking", "data")
_MEDIA_PARTS = (
    *("image", "image_url", "input_image", "image_embeds"),
    *("audio", "audio_url", "input_audio", "video", "video_url"),
)
# Fields that cannot change a prompt. Any other goes to whatever counts.
_INERT = frozenset(
    {
        *("model", "messages", "tools", "stream", "stream_options", "cache_salt", "n", "seed"),
        *("max_tokens", "max_completion_tokens", "min_tokens", "temperature", "top_p", "top_k"),
        *("min_p", "stop", "logprobs", "top_logprobs", "logit_bias", "ignore_eos", "user"),
        *("presence_penalty", "frequency_penalty", "repetition_penalty", "metadata", "store"),
    }
)


class UncountableError(Exception):
    """Why a prompt's length cannot be known. The text is shown to the caller."""


@dataclass(slots=True)
class ChatPrompt:
    """A conversation as the chat route takes it, with its media taken out."""

    messages: list[Json] = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)
    options: Json = field(default_factory=dict)
    media: int = 0  # parts
    margin: int = 0  # tokens that the engine may add
    turns: list[Json] = field(default_factory=list)  # as sent: each may declare more tools
    unpacked: int = 0  # bytes of replayed reasoning
    tool_sizes: dict[str, int] | None = None  # by name, once a part refers to a tool

    def body(self, model: str | None) -> Json:
        body = {**self.options, "model": model, "messages": self.messages, "tools": self.tools}
        return {name: value for name, value in body.items() if value not in (None, [])}


Prompt = str | int | ChatPrompt  # an int is the length of a list of token ids


def prompts_of(route: Route, fields: Json) -> list[Prompt]:
    try:
        if route is Route.CHAT or (route is Route.EMBEDDINGS and fields.get("messages")):
            return [_chat(fields)]
        if route is Route.RESPONSES:
            return [_responses(fields)]
        if route is Route.MESSAGES:
            return [_messages(fields)]
        return _plain(fields["prompt" if route is Route.COMPLETIONS else "input"])
    except (AttributeError, KeyError, TypeError):
        raise UncountableError("it is not in the form that this route takes") from None


def is_only_messages(route: Route, fields: Json) -> bool:
    """Whether this is a chat whose other fields cannot change its prompt."""
    return route is Route.CHAT and "tools" not in fields and _INERT.issuperset(fields)


def _plain(prompt: object) -> list[Prompt]:
    if isinstance(prompt, str):
        return [prompt]
    if isinstance(prompt, list) and prompt:
        kinds = set(map(type, prompt))
        if kinds == {int}:
            return [len(prompt)]
        if kinds == {str}:
            return list(prompt)
        if kinds == {list} and all(set(map(type, ids)) <= {int} for ids in prompt):
            return list(map(len, prompt))
    raise TypeError


def _list(value: object) -> list[Any]:
    if value is not None and not isinstance(value, list):
        raise TypeError
    return value or []


def _without_media(chat: ChatPrompt, parts: list[Any]) -> list[Any]:
    kept: list[Any] = []
    for part in parts:
        if isinstance(part, str):
            kept.append(part)
        # vLLM takes a part for media by its members, whatever its type.
        elif part.get("type") in _MEDIA_PARTS or not part.keys().isdisjoint(_MEDIA_PARTS):
            chat.media += 1
            if isinstance(part.get("text"), str):
                kept.append({"type": "text", "text": part["text"]})
        elif part.get("type") in _TEXT_PARTS:
            kept.append(part)
        elif part.get("type") in _REFERENCES:
            # A template may print the tool's whole definition at each reference.
            tool = part.get("tool") or part
            name = tool.get("tool_name") or tool.get("name") or ""
            chat.margin += _tool_size(chat, name) + _PER_TOOL
            kept.append({"type": "text", "text": name})
        else:
            labels = (part.get(name) for name in ("title", "context", "source"))
            kept += ({"type": "text", "text": text} for text in labels if isinstance(text, str))
            kept += _without_media(chat, _quoted(part))
    return kept


def _quoted(part: Json) -> list[Any]:
    """The parts inside a search result, or inside a document that is sent as text."""
    if part.get("type") == "search_result":
        return _list(part.get("content"))
    source = part.get("source") if part.get("type") == "document" else None
    if not source or source.get("type") not in ("text", "content"):
        raise UncountableError("it has a part that is neither text nor an image or clip")
    inner = source.get("data") or source.get("content")
    return [{"type": "text", "text": inner}] if isinstance(inner, str) else _list(inner)


def _tool_size(chat: ChatPrompt, name: str) -> int:
    if chat.tool_sizes is None:
        chat.tool_sizes = {}
        declared = (tool for turn in chat.turns for tool in _list(turn.get("tools")))
        for tool in (*chat.tools, *declared):
            own = (tool.get("function") or tool.get("custom") or tool).get("name")
            chat.tool_sizes[own] = chat.tool_sizes.get(own, 0) + _printed_size(tool)
    return chat.tool_sizes.get(name, 0)


def _printed_size(value: object) -> int:
    """The most tokens of `value` as JSON with spaces, where a template escapes all but ASCII."""
    printed = msgspec.json.format(msgspec.json.encode(value), indent=0)
    return len(printed) if printed.isascii() else 3 * len(printed)


def _chat(fields: Json) -> ChatPrompt:
    options = {name: value for name, value in fields.items() if name not in _INERT}
    chat = ChatPrompt([], _list(fields.get("tools")), options)
    chat.turns = _list(fields["messages"])
    for message in chat.turns:
        content = message.get("content")
        if isinstance(content, list):
            kept = _without_media(chat, content)
            message = {**message, "content": kept or ""}
        chat.messages.append(message)
    return chat


def _text(chat: ChatPrompt, content: object) -> str:
    if isinstance(content, str):
        return content
    parts = _without_media(chat, _list(content))
    chat.margin += _PER_ITEM * len(parts)
    return joined(parts)


def joined(parts: list[Any]) -> str:
    """All the text in `parts`, whichever member an engine would read."""
    texts = ([p] if isinstance(p, str) else map(p.get, _TEXT_MEMBERS) for p in parts)
    return "\n".join(text for members in texts for text in members if text)


def _converted(fields: Json, system: str, schema: str) -> ChatPrompt:
    chat = ChatPrompt(margin=_CONVERTED)
    _add_tools(chat, _list(fields.get("tools")), schema)
    if fields.get("chat_template_kwargs"):
        chat.options["chat_template_kwargs"] = fields["chat_template_kwargs"]
    if fields.get(system):
        _add(chat, "system", _text(chat, fields[system]))
    # Some templates print the schema of a structured reply, and more for a reasoning effort.
    for name in ("text", "output_config", "reasoning", "thinking"):
        if fields.get(name):
            chat.margin += len(msgspec.json.encode(fields[name])) + _PER_TOOL
    return chat


def _add_tools(chat: ChatPrompt, tools: list[Any], schema: str, prefix: int = 0) -> None:
    """`prefix` is the size of the namespaces around them, which an engine may repeat for each."""
    for tool in tools:
        kind = tool.get("type") or "function"
        if kind == "namespace":
            size = _printed_size([tool.get("name"), tool.get("description")])
            chat.margin += size + _PER_TOOL
            _add_tools(chat, _list(tool.get("tools")), schema, prefix + size)
            continue
        if kind not in ("function", "custom", "tool_search") and not kind.startswith(_CLIENT_TOOLS):
            raise UncountableError("it has a tool that the server describes itself")
        if kind.startswith(_CLIENT_TOOLS):
            chat.margin += _PER_CLIENT_TOOL
        own = {k: v for k, v in tool.items() if k not in ("type", "cache_control", schema)}
        if kind == "tool_search":
            own["name"] = kind
        function = tool.get("function") or {**own, "parameters": tool.get(schema) or {}}
        chat.tools.append({"type": "function", "function": function})
        chat.margin += _PER_TOOL + prefix


def _reasoning(chat: ChatPrompt, item: Json) -> str:
    """A replayed reasoning item's text. An engine may read the plain copy or the packed one."""
    parts = _list(item.get("content")) + _list(item.get("summary"))
    text, packed = joined(parts), item.get("encrypted_content")
    if not packed:
        return text
    if not packed.startswith(_SGLANG_REASONING):
        if not text:
            raise UncountableError("it has reasoning that another server has encrypted")
        chat.margin += len(packed)
        return text
    unpacker, room = zlib.decompressobj(), _MOST_UNPACKED - chat.unpacked
    try:
        raw = unpacker.decompress(
            base64.urlsafe_b64decode(packed[len(_SGLANG_REASONING) :]), room + 1
        )
    except (ValueError, zlib.error):
        return text  # nor can the engine read it
    if len(raw) > room:
        raise UncountableError("its replayed reasoning is too large")
    chat.unpacked += len(raw)
    unpacked = raw.decode(errors="replace")
    return text if any(part.get("text") == unpacked for part in parts) else f"{text}\n{unpacked}"


def _add(chat: ChatPrompt, role: str, content: str, **members: object) -> None:
    chat.margin += _PER_ITEM
    chat.messages.append({"role": role, "content": content, **members})


def _add_call(chat: ChatPrompt, id_: object, name: object, arguments: object) -> None:
    call = {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
    _add(chat, "assistant", "", tool_calls=[call])


def _responses(fields: Json) -> ChatPrompt:
    chat = _converted(fields, "instructions", "parameters")
    items = fields.get("input")
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else _list(items):
        kind = item.get("type") or "message"
        if kind == "message":
            role = "system" if item["role"] == "developer" else item["role"]
            _add(chat, role, _text(chat, item["content"]))
        elif kind == "function_call":
            _add_call(chat, item.get("call_id"), item["name"], item["arguments"])
        elif kind == "custom_tool_call":
            arguments = msgspec.json.encode({"input": item["input"]}).decode()
            _add_call(chat, item.get("call_id"), item["name"], arguments)
        elif kind in ("function_call_output", "custom_tool_call_output"):
            _add(chat, "tool", _text(chat, item["output"]), tool_call_id=item.get("call_id"))
        elif kind == "reasoning":
            _add(chat, "assistant", _reasoning(chat, item))
        else:
            raise UncountableError("it has an input item whose text is not in the request")
    return chat


def _messages(fields: Json) -> ChatPrompt:
    chat = _converted(fields, "system", "input_schema")
    for message in _list(fields["messages"]):
        content = message["content"]
        if isinstance(content, str):
            _add(chat, message["role"], content)
            continue
        tools = [b for b in _list(content) if b["type"] in ("tool_use", "tool_result")]
        rest = [b for b in content if b["type"] not in ("tool_use", "tool_result")]
        if rest or not tools:
            _add(chat, message["role"], _text(chat, rest))
        for block in tools:
            if block["type"] == "tool_use":
                arguments = msgspec.json.format(msgspec.json.encode(block["input"]), indent=0)
                _add_call(chat, block.get("id"), block["name"], arguments.decode())
            else:
                text = _text(chat, block.get("content"))
                _add(chat, "tool", text, tool_call_id=block.get("tool_use_id"))
    return chat
