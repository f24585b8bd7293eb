"""Turns declarations into tokens. A chat's are those that every way of going on begins with."""

import asyncio
import copy
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import takewhile
from typing import Any, TypeAlias

from kvfence.guard.monitor import Monitor, say
from kvfence.guard.public.declarations import (
    Declaration,
    bad_file,
    chat_fields,
    labels,
    read_declarations,
)

Chats: TypeAlias = dict[int, list[int]]  # tokens, by the index of their declaration
Render: TypeAlias = Callable[[dict[str, Any]], Awaitable[Sequence[int]]]  # of a request's fields

_CLOCK_SECONDS = 60


def by_tokenizer(declarations: list[Declaration], tokenizer: Any) -> list[list[int]]:
    """For an engine with no HTTP server, and until a server has said how it renders chats."""
    rendered = []
    for label, declared in zip(labels(declarations), declarations, strict=True):
        if "messages" in declared:
            if not (tokens := _by_own_template(declared, tokenizer)):
                say(f"public prefix {label} needs a server: the tokenizer cannot render it")
        elif "token_ids" in declared:
            tokens = declared["token_ids"]
        elif tokenizer is None:
            raise bad_file(f"the engine has no tokenizer, so give prefix {label} as token_ids")
        else:
            tokens = tokenizer.encode(declared["text"], add_special_tokens=True)
        rendered.append(list(tokens))
    return rendered


async def by_server(declarations: list[Declaration], render: Render) -> Chats:
    chats = {}
    for index, label in enumerate(labels(declarations)):
        if "messages" not in declarations[index]:
            continue
        prompts, cause = [], ""
        for request in _requests(declarations[index]):
            try:
                prompts.append(list(await render(request)))
            except Exception as error:  # a template may raise anything, and may quote the text
                cause = type(error).__name__
        if len(prompts) < 2:
            raise bad_file(
                f"the server cannot render prefix {label} ({cause}). To see why, send its messages "
                "and tools in a chat request with the guard off"
            )
        chats[index] = _common(prompts)
    return chats


async def declare_chats(
    monitor: Monitor, render: Render, send: Callable[[Chats], Awaitable[object]]
) -> "asyncio.Task[None] | None":
    """Tell the schedulers how this server renders the declared chats.

    Some templates write today's date, so the task that is returned does it again each day.
    """

    async def declare(known: Chats) -> Chats:
        try:
            if (chats := await by_server(declarations, render)) != known:
                await send(chats)
        except Exception as error:
            monitor.fail(error)
            return known
        return chats

    async def each_day(day: object, known: Chats) -> None:
        while not monitor.broken:
            await asyncio.sleep(_CLOCK_SECONDS)
            if day != (day := _today()):
                known = await declare(known)

    path, day = monitor.settings.public_prefixes, _today()
    declarations = (path and monitor.hook(read_declarations)(path)) or []
    known = await declare({})
    return asyncio.create_task(each_day(day, known)) if known else None


def _today() -> tuple[int, int]:
    return time.localtime().tm_yday, time.gmtime().tm_yday


def _requests(declared: Declaration) -> Iterator[dict[str, Any]]:
    """The declared chat, continued in ways that differ at once. A template may reject some."""
    user, other_user = ({"role": "user", "content": text} for text in ("Alpha", "0 beta"))
    reply, other_reply = ({"role": "assistant", "content": text} for text in ("Gamma", "1 delta"))
    ways = [[user], [other_user], [user, reply, other_user], [reply, user], [other_reply, user]]
    messages = declared["messages"]
    if messages and messages[-1]["role"] in ("user", "tool"):
        ways.append([])
    for way in ways:  # copies, since an engine may change a request as it renders it
        yield copy.deepcopy({"messages": messages + way, **chat_fields(declared)})


def _by_own_template(declared: Declaration, tokenizer: Any) -> list[int]:
    prompts = []
    for request in _requests(declared):
        options = {"tools": request.get("tools"), **request.get("chat_template_kwargs", {})}
        try:
            text = tokenizer.apply_chat_template(
                request["messages"], tokenize=False, add_generation_prompt=True, **options
            )
        except Exception:
            continue
        prompts.append(list(tokenizer.encode(text, add_special_tokens=False)))
    return _common(prompts) if len(prompts) > 1 else []


def _common(prompts: list[list[int]]) -> list[int]:
    places = zip(*prompts, strict=False)
    return [tokens[0] for tokens in takewhile(lambda tokens: len(set(tokens)) == 1, places)]
