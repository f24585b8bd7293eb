"""What today's clients send is served, and counted, with no client installed."""

import json
from pathlib import Path

import pytest

from kvfence.gateway.admission.prompts import UncountableError, prompts_of
from kvfence.wire.messages import Route
from tests.clients.mock import MODEL, SETTINGS, packed

CHAT, RESPONSES, MESSAGES = (Route(name).path for name in ("chat", "responses", "messages"))
USER = {"role": "user", "content": "hi"}
TOOL = {"name": "f", "description": "word " * 50, "defer_loading": True}
IMAGE = "data:image/png;base64,AAAA"
RECORDED = sorted((Path(__file__).parent / "shapes").glob("*.jsonl"))


def said(*parts):
    return [{"role": "user", "content": list(parts)}]


def reasoning(blob, **plain):
    return {"type": "reasoning", "summary": [], "encrypted_content": blob, **plain}


@pytest.mark.parametrize("file", RECORDED, ids=lambda file: file.stem)
async def test_a_recorded_client(gateway, file):
    async with gateway("verify_salt = false\nmax_input_tokens = 2000") as g:
        _, stored = await g.ask(RESPONSES, {"model": MODEL, "input": "hi"})
        text = file.read_text()
        for key, value in {
            "model": MODEL,
            "encrypted_content": packed("Hm."),
            "previous_response_id": stored["id"],
        }.items():
            text = text.replace(f'"{key}": "x"', f'"{key}": "{value}"')
        for path, body in map(json.loads, text.splitlines()):
            status, reply = await g.ask(path, body)
            assert status == 200, reply


def test_each_client_is_recorded():
    assert len(RECORDED) == 6


async def test_fields_that_no_engine_reads_or_that_rank_tenants_stop_here(gateway):
    body = {"model": MODEL, "messages": [USER | {"reasoning_details": [{"text": "r"}]}]}
    body |= {"priority": -(10**6), "guided_json": {}, "client_metadata": {"a": "b"}}
    async with gateway() as g:
        assert (await g.ask(CHAT, body))[0] == 200
        sent = g.mock.sent(CHAT)
    assert sent == {"model": MODEL, "messages": [USER], "cache_salt": sent["cache_salt"]}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": [USER], "chat_template_kwargs": {"thinking_budget": 9}}),
        (CHAT, {"messages": said({"type": "tool_reference", "name": "f"})}),
        (RESPONSES, {"input": "hi", "truncation": "auto"}),
        (RESPONSES, {"input": "hi", "tools": [{"type": "tool_search", "execution": "client"}]}),
        (
            RESPONSES,
            {"input": [reasoning("other", summary=[{"type": "summary_text", "text": "s"}])]},
        ),
        (RESPONSES, {"input": [reasoning(packed("Hm.")), USER]}),
        (RESPONSES, {"input": "hi", "tools": [{"type": "namespace", "name": "n", "tools": []}]}),
        (MESSAGES, {"messages": [USER], "tools": [{"type": "bash_20250124", "name": "bash"}]}),
        (MESSAGES, {"messages": said({"type": "search_result", "title": "t", "content": []})}),
        (
            MESSAGES,
            {"messages": said({"type": "document", "source": {"type": "text", "data": "d"}})},
        ),
    ],
)
async def test_these_go_upstream_unchanged(gateway, path, fields):
    async with gateway("verify_salt = false\nmax_input_tokens = 2000") as g:
        status, reply = await g.ask(path, {"model": MODEL, **fields})
        assert status == 200, reply
        assert fields.items() <= g.mock.sent(path).items()


@pytest.mark.parametrize("how", [{}, {"execution": "server"}])
async def test_a_tool_search_that_the_server_would_run_is_refused(gateway, how):
    body = {"model": MODEL, "input": "hi", "tools": [{"type": "tool_search", **how}]}
    async with gateway() as g:
        status, reply = await g.ask(RESPONSES, body)
    assert (status, reply["error"]["param"]) == (400, "tools[0].execution")


async def test_an_image_url_may_be_a_string_and_is_checked_like_any(gateway):
    def body(url):
        return {"model": MODEL, "messages": said({"type": "image_url", "image_url": url})}

    async with gateway(f"{SETTINGS}\nmedia_tokens = 100") as g:
        assert (await g.ask(CHAT, body(IMAGE)))[0] == 200
        assert g.mock.sent(CHAT)["messages"][0]["content"][0]["image_url"] == {"url": IMAGE}
        for url in ("a.png", f"{g.upstream}/a.png"):
            assert (await g.ask(CHAT, body(url)))[0] == 400


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (RESPONSES, {"input": [reasoning(packed("word " * 3000))]}),
        (RESPONSES, {"input": "word " * 3000, "truncation": "auto"}),
        (
            RESPONSES,
            {
                "input": "hi",
                "tools": [
                    {"type": "namespace", "name": "n", "tools": [{"type": "function", **TOOL}] * 50}
                ],
            },
        ),
        (
            MESSAGES,
            {
                "tools": [TOOL],
                "messages": said(*[{"type": "tool_reference", "tool_name": "f"}] * 9),
            },
        ),
    ],
)
async def test_text_that_the_engine_expands_is_counted(gateway, path, fields):
    async with gateway("verify_salt = false\nmax_input_tokens = 2000") as g:
        status, reply = await g.ask(path, {"model": MODEL, **fields})
    assert status == 400
    assert "maximum context length" in reply["error"]["message"]


@pytest.mark.parametrize(
    "blob", [packed("a" * 2**20), "from another server"], ids=["bomb", "other"]
)
def test_reasoning_that_cannot_be_unpacked_has_no_length(blob):
    with pytest.raises(UncountableError):
        prompts_of(Route.RESPONSES, {"input": [reasoning(blob)] * 3})
