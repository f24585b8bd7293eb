"""Counting with the model's own tokenizer and chat template, from a folder."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import msgspec
from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from kvfence.errors import InputError
from kvfence.gateway.admission.node import Json
from kvfence.gateway.admission.prompts import ChatPrompt, UncountableError, joined
from kvfence.gateway.fair_queue import to_its_end

_GENERATION = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")
_MOST_VALUES = 2**16  # decoding keeps the interpreter's lock
_PER_PART = 4  # engines join parts with a space or a newline
_PER_TOOL = 32  # and give a tool the members that it left out


class LocalCounter:
    at_once = 3

    def __init__(self, folder: str) -> None:
        try:
            # The file can ask for truncation, and a cut prompt would seem to fit.
            whole = json.loads(Path(folder, "tokenizer.json").read_bytes())
            whole |= {"truncation": None, "padding": None}
            loaded: Any = Tokenizer.from_str(json.dumps(whole))
            # From tokenizers 1.0, only a compiled tokenizer encodes.
            self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
            path = Path(folder, "tokenizer_config.json")
            config = json.loads(path.read_bytes()) if path.exists() else {}
            self._templates = _templates(Path(folder), config)
            self._marks = {
                name: value["content"] if isinstance(value, dict) else value
                for name, value in config.items()
                if name.endswith("_token") and isinstance(value, str | dict)
            }
        except Exception as error:  # tokenizers raises nothing more specific
            cause = str(error).replace(f"{Path(folder)}/", "")
            raise InputError(f"the `tokenizer` folder cannot be loaded: {cause}") from None
        self._threads = ThreadPoolExecutor(self.at_once, "kvfence-count")

    async def count(self, model: str | None, prompt: str | ChatPrompt) -> int:
        loop = asyncio.get_running_loop()
        return await to_its_end(loop.run_in_executor(self._threads, self._count, prompt))

    def _count(self, prompt: str | ChatPrompt) -> int:
        try:
            if isinstance(prompt, str):
                return self._length(prompt, special=True)
            return self._count_chat(prompt)
        except UncountableError:
            raise
        except Exception:  # a template can raise anything, and its message can quote the prompt
            raise UncountableError("the tokenizer or its chat template does not take it") from None

    def _length(self, text: str, *, special: bool) -> int:
        # Before 1.0, `encode` keeps the interpreter's lock and this does not.
        return len(self._tokenizer.encode_batch([text], add_special_tokens=special)[0])

    def _count_chat(self, chat: ChatPrompt) -> int:
        template = self._templates.get("default")
        if chat.tools:
            template = self._templates.get("tool_use", template)
        if template is None or chat.options.get("chat_template"):
            raise UncountableError("the gateway's `tokenizer` does not have its chat template")
        # A dense body's schemas and arguments are still encoded.
        given = chat.messages, chat.tools, chat.options
        chat = ChatPrompt(*msgspec.json.decode(msgspec.json.encode(given)))
        options = chat.options
        variables = options.pop("chat_template_kwargs", None) or {}
        text = template.render(
            {"add_generation_prompt": True, **self._marks, **options, **variables}
            | {"messages": [_plain(message) for message in chat.messages]}
            | {"tools": chat.tools or variables.get("tools")}
        )
        parts = sum(len(m["content"]) for m in chat.messages if isinstance(m.get("content"), list))
        margin = _PER_PART * parts + _PER_TOOL * len(chat.tools)
        if chat.messages[-1].get("role") == "assistant":
            margin += _PER_PART  # SGLang makes a last assistant's turn the user's
        return self._length(text, special=bool(options.get("add_special_tokens"))) + margin


def _plain(message: Json) -> Json:
    """A message as engines hand it to a template: text joined, and arguments parsed."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = joined(content)
    plain = {**message, "content": content}
    if message.get("tool_calls"):
        plain["tool_calls"] = [_parsed(call) for call in message["tool_calls"]]
    return plain


def _parsed(call: Json) -> Json:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        if sum(map(arguments.count, "[{,")) > _MOST_VALUES:
            raise UncountableError("a tool call's arguments hold too many values")
        arguments = json.loads(arguments)
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _templates(folder: Path, config: Json) -> dict[str, Template]:
    sources = config.get("chat_template") or []
    if (folder / "chat_template.jinja").exists():
        sources = (folder / "chat_template.jinja").read_text(encoding="utf-8")
    if isinstance(sources, str):
        sources = [{"name": "default", "template": sources}]
    # The same dialect as the transformers library, which the engines render with.
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = _to_json
    jinja.globals["raise_exception"] = _raise
    jinja.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return {entry["name"]: jinja.from_string(_unmarked(entry["template"])) for entry in sources}


def _unmarked(source: str) -> str:
    """`generation` blocks mark text for training, and print what they hold."""
    return _GENERATION.sub(lambda m: m[1] + ("endif" if m[2] else "if true") + m[3], source)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
