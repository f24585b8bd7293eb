"""Real clients finish a tool-calling turn through the gateway (make test-clients).

With RECORD_SHAPES=1 each also talks to the mock directly, to renew its file in shapes/.
"""

import asyncio
import json
import os
import socket
from pathlib import Path

import pytest

from tests.clients.mock import MODEL, RESULT
from tests.gateway.rig import KEYS

pytestmark = pytest.mark.client

HERE = Path(__file__).parent
KEY = KEYS["acme"]
SDKS = ("openai_chat", "openai_responses", "anthropic_messages", "agents_runner")
# Values that a rule reads. Every other text is the client's own, and is not kept.
KEPT = {"type", "role", "effort", "summary", "display", "truncation", "tool_choice", "include"}
SCHEMAS = {"parameters", "input_schema", "schema", "input", "client_metadata"}


def command(client, url):
    """A client's arguments, and its own environment variables."""
    tools = Path(os.environ["CLIENT_TOOLS"])
    if client in SDKS:
        return [tools / "python/bin/python", HERE / "sdk_turns.py", client, url, KEY], {}
    if client == "codex":
        provider = f'{{name="mock",base_url="{url}/v1",env_key="KEY",wire_api="responses"}}'
        settings = (
            f"model_providers.mock={provider}",
            "model_provider=mock",
            "web_search=disabled",
        )
        options = ["--skip-git-repo-check", "--sandbox", "read-only", "--model", MODEL]
        options += (f"--config={setting}" for setting in settings)
        return [tools / "node_modules/.bin/codex", "exec", *options, "Run it."], {"KEY": KEY}
    claude = min(tools.glob("node_modules/@anthropic-ai/claude-code-*/claude"))
    environment = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": KEY}
    environment["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
    options = ["--model", MODEL, "--allowedTools", "Bash(echo:*)"]
    return [claude, "--print", "Run it.", *options], environment


async def run(client, url, home):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "use `python -m lab isolated`"
    arguments, environment = command(client, url)
    home.mkdir()
    process = await asyncio.create_subprocess_exec(
        *arguments,
        cwd=home,
        env={"HOME": str(home), "PATH": os.environ["PATH"], **environment},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        output, errors = await asyncio.wait_for(process.communicate(), 120)
    finally:
        if process.returncode is None:
            process.kill()
    assert process.returncode == 0, (output + errors).decode()
    return output.decode()


def shape(value, key=""):
    """`value` with no text or schema of its own, and no element twice."""
    if isinstance(value, dict):
        return {} if key in SCHEMAS else {k: shape(v, k) for k, v in value.items()}
    if isinstance(value, list):
        shapes = [shape(item, "" if isinstance(item, dict) else key) for item in value]
        return [each for index, each in enumerate(shapes) if each not in shapes[:index]]
    return "x" if isinstance(value, str) and key not in KEPT else value


@pytest.mark.parametrize("client", ["codex", "claude_code", *SDKS])
async def test_a_tool_calling_turn(gateway, tmp_path, client):
    async with gateway() as g:
        if os.environ.get("RECORD_SHAPES"):
            g.mock.seen.clear()
            await run(client, g.upstream, tmp_path / "direct")
            posts = [each for each in g.mock.seen if each.body and each.path != "/tokenize"]
            lines = dict.fromkeys(json.dumps([each.path, shape(each.body)]) for each in posts)
            (HERE / "shapes" / f"{client}.jsonl").write_text("\n".join(lines) + "\n")
        g.mock.seen.clear()
        assert f"The tool said {RESULT}." in await run(client, g.url, tmp_path / "home")
    turns = [each.body for each in g.mock.seen if each.body and each.body.get("stream")]
    assert len(turns) >= 2
    assert len({turn["cache_salt"] for turn in turns}) == 1
