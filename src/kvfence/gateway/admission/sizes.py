"""Upper bounds on a prompt's tokens from its size alone. A token is at least one byte."""

from typing import Any

import msgspec

from kvfence.gateway.admission.prompts import ChatPrompt, Prompt
from kvfence.gateway.stamp.long_texts import LongTexts

TEMPLATE = 2048  # a chat template's own text, with its hidden system prompt
SPECIAL = 8  # around a plain prompt: the start and end marks, and a leading space
_PER_MESSAGE = 64
_PER_TOOL = 128
# NFKC turns U+FDFA, of three bytes, into 33. That also covers a character written as \uXXXX.
_PER_EXTRA_BYTE = 16
_WORST_CHARACTER = 49
# A template may write JSON twice, as XML, or with 1e15 spelt out.
_REWRITTEN = 5
_SCANNED = 1 << 18  # past this many characters, assume the worst rather than look
_MOST_ARRAYS = 1 << 13  # indenting deep ones takes a hundred times their bytes
_PLAIN_ROLES = ("user", "assistant", "system")
_ASCII = bytes(range(128))


def small_template(limit: int) -> int:
    return min(TEMPLATE, max(64, limit // 4))


def of_text(text: str) -> int:
    size = len(text)
    if text.isascii():  # a flag, not a scan
        return size
    if size > _SCANNED:
        return _WORST_CHARACTER * size
    return size + _PER_EXTRA_BYTE * (len(text.encode(errors="surrogatepass")) - size)


def of_kept(texts: LongTexts) -> int:
    """For texts that were not decoded. A byte of JSON is at most a byte of text."""
    return (1 + _PER_EXTRA_BYTE) * (texts.size + _REWRITTEN * texts.nested_size)


def of_json(value: object) -> int:
    """For what a template serialises again, perhaps with an indent."""
    compact = msgspec.json.encode(value)
    if len(compact) > _SCANNED or compact.count(b"[") > _MOST_ARRAYS:
        return 2048 * len(compact)  # the deepest indent that the settings allow
    indent = len(msgspec.json.format(compact, indent=4)) - len(compact)
    wide = 0 if compact.isascii() else len(compact.translate(None, _ASCII))
    return _REWRITTEN * len(compact) + indent + _PER_EXTRA_BYTE * wide


def of_tools(tools: Any) -> int:
    return of_json(tools) + _PER_TOOL * len(tools) if tools else 0


def of_prompt(prompt: Prompt, template: int) -> int:
    if isinstance(prompt, str):
        return of_text(prompt) + SPECIAL
    if isinstance(prompt, ChatPrompt):
        return template + prompt.margin + _of_chat(prompt)
    return prompt


def of_plain_turns(messages: list[Any]) -> int | None:
    """The usual conversation, with no `ChatPrompt` to build. None if it has more than texts."""
    size = 0
    for message in messages:
        role, text = message.get("role"), message.get("content")
        if len(message) != 2 or type(text) is not str or role not in _PLAIN_ROLES:
            return None
        size += _PER_MESSAGE + len(role) + (len(text) if text.isascii() else of_text(text))
    return size


def _of_chat(chat: ChatPrompt) -> int:
    size = of_tools(chat.tools) + (of_json(chat.options) if chat.options else 0)
    for message in chat.messages:
        size += _PER_MESSAGE
        for name, value in message.items():
            if isinstance(value, str):
                size += of_text(value)
                if name == "content" and message.get("role") == "tool":
                    size += _REWRITTEN * of_text(value)  # some templates pass it through tojson
            elif name == "tool_calls" and isinstance(value, list):
                size += of_tools(value)
            elif name == "tool_calls" and isinstance(value, msgspec.Raw):
                size += of_json(value) + _PER_TOOL * bytes(value).count(b"{")
            elif value is not None:
                size += _of_parts(value) if message.get("role") != "tool" else of_json(value)
    return size


def _of_parts(parts: Any) -> int:
    if not isinstance(parts, list):
        return of_json(parts)
    return sum(
        of_text(part["text"]) + _PER_MESSAGE
        if isinstance(part, dict) and len(part) == 2 and isinstance(part.get("text"), str)
        else of_json(part)
        for part in parts
    )
