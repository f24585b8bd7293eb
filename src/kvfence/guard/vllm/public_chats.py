"""Has vLLM's API server render the public prefixes that are chats, and tell the engines."""

from typing import Any

from vllm.entrypoints.launchers.api_server import entry
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

from kvfence.guard.monitor import Monitor
from kvfence.guard.patching import Original, around
from kvfence.guard.public.declarations import bad_file
from kvfence.guard.public.rendering import Chats, declare_chats
from kvfence.guard.vllm.sharing import DECLARE


def install(monitor: Monitor) -> None:
    async def starting(original: Original, client: Any, state: Any, *args: Any, **kw: Any) -> None:
        await original(client, state, *args, **kw)

        async def render(fields: dict[str, Any]) -> Any:
            renderer = state.online_renderer
            if "tools" in fields and not renderer.enable_auto_tools:
                fields["tool_choice"] = "none"  # the only choice that needs no flag
            _, (prompt,) = await renderer.render_chat(ChatCompletionRequest(**fields))
            return prompt["prompt_token_ids"]

        async def send(chats: Chats) -> None:
            try:
                await client.engine_core.call_utility_async(DECLARE, list(chats.items()))
            except Exception:
                raise bad_file("an engine core did not take them. Set it on every node") from None

        state.kvfence_chats = await declare_chats(monitor, render, send)

    around(entry, "init_app_state", starting, "engine_client", "state")
