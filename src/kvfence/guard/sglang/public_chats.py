"""Has SGLang's HTTP server render the public prefixes that are chats, and tell the schedulers.

The message goes as a change of internal state, which reaches every rank between the same two
requests. A caller can send such a change too, so it is signed.
"""

import asyncio
import hmac
import json
from typing import Any

from sglang.srt.managers.io_struct import SetInternalStateReq

from kvfence.guard.errors import GuardError
from kvfence.guard.monitor import Monitor
from kvfence.guard.patching import Original, around, require
from kvfence.guard.public.rendering import Chats, declare_chats
from kvfence.guard.settings import Settings
from kvfence.guard.sglang.salts import secret


def install(monitor: Monitor, http_server: Any) -> None:
    tasks: list[asyncio.Task[Any]] = []  # the loop keeps only a weak reference
    chat_request = require(http_server, "ChatCompletionRequest")

    async def declare(manager: Any) -> Any:
        async def render(fields: dict[str, Any]) -> Any:
            request = chat_request(model=manager.served_model_name, **fields)
            chat = http_server.app.state.openai_serving_chat
            prompt, _ = await asyncio.to_thread(chat._convert_to_internal_request, request)
            return prompt.input_ids or (await manager._tokenize_texts(prompt.text))[0]

        async def send(chats: Chats) -> None:
            if not all(await manager.set_internal_state(signed(monitor.settings, chats))):
                raise GuardError("a scheduler did not take the public prefixes")

        return await declare_chats(monitor, render, send)

    def starting(original: Original, serving: Any, manager: Any, *args: Any, **kw: Any) -> None:
        """The server builds its handlers together, so the task will find the one for chats."""
        original(serving, manager, *args, **kw)
        if not tasks:
            tasks.append(asyncio.ensure_future(declare(manager)))

    handler = require(http_server, "OpenAIServingCompletion")
    around(handler, "__init__", starting, "tokenizer_manager")


def signed(settings: Settings, chats: Chats) -> Any:
    """Its values must be numbers, so the message is the name of its one setting."""
    text = json.dumps(list(chats.items()))
    return SetInternalStateReq(server_args={f"{_signature(settings, text)} {text}": 0})


def opened(settings: Settings, message: Any) -> Chats | None:
    """None for any change of state but the server's own message."""
    signature, _, text = next(iter(message.server_args), "").partition(" ")
    if not hmac.compare_digest(ascii(signature), ascii(_signature(settings, text))):
        return None
    return dict(json.loads(text))


def _signature(settings: Settings, text: str) -> str:
    return hmac.new(secret(settings), f"kvfence chats 1 {text!a}".encode(), "sha256").hexdigest()
