"""Prompts bounded by their size, or counted by the simulator or a tokenizer."""

import json
import unicodedata

import aiohttp
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kvfence.gateway.admission import sizes
from kvfence.wire.messages import Route
from kvfence.wire.refusals import context_length_in
from tests.gateway.admission.examples import (
    VLLM,
    Bound,
    chat,
    listing,
    refusal,
    sglang,
    text,
    user,
    write_tokenizer,
)

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
TOOL = {"type": "function", "function": {"name": "look", "description": "word " * 40}}


@pytest.mark.parametrize(
    "build",
    [
        lambda n: text(" a" * n),
        lambda n: text([7] * n),
        lambda n: text([[7], [7] * n]),
        lambda n: text(["a", " a" * 400, " a" * n]),
        lambda n: chat(" a" * (n - 4)),
        lambda n: Bound(Route.EMBEDDINGS, {"input": " a" * n}),
        lambda n: Bound(Route.COMPLETIONS, {"prompt": " a" * 300}, history_tokens=n - 300),
    ],
)
async def test_the_limit_is_exact(sim, learn, build):
    admission = await learn(await sim(prefill_pool=505))
    assert await admission.admit(build(505)) == 505
    refused = await refusal(admission, build(506))
    assert (refused.code, context_length_in(refused.message)) == ("context_length_exceeded", 505)


CALL = {"type": "function_call", "call_id": "1", "name": "look", "arguments": '{"at": "x"}'}
RESULT = {"type": "function_call_output", "call_id": "1", "output": "word " * 90}
USE = {"type": "tool_use", "id": "1", "name": "look", "input": {"at": "word " * 90}}


@pytest.mark.parametrize(
    "bound",
    [
        chat("hello", tools=[TOOL]),
        Bound(Route.RESPONSES, {"input": "hello", "instructions": "word " * 90}),
        Bound(Route.RESPONSES, {"input": [*user("hi"), CALL, RESULT], "tools": [TOOL["function"]]}),
        Bound(
            Route.MESSAGES,
            {"system": "word " * 90, "max_tokens": 1, "tools": [TOOL["function"]]}
            | {"messages": [*user("hi"), {"role": "assistant", "content": [USE]}]},
        ),
    ],
)
async def test_no_count_is_below_the_simulators(sim, learn, bound):
    url = await sim()
    admission = await learn(url)
    async with aiohttp.request("POST", url + bound.route.path, json=bound.fields) as reply:
        usage = (await reply.json())["usage"]
    true = usage.get("prompt_tokens") or usage["input_tokens"]
    margin = 0 if bound.route is Route.CHAT else 150
    assert true <= await admission.admit(bound) <= true + margin
    assert admission.upper_bound(bound) >= true


async def test_with_no_way_to_count_only_size_admits(sim, learn):
    admission = await learn(await sim(tokenize=False, prefill_pool=505))
    assert admission.fits_by_size(text("a" * 400))
    assert (await refusal(admission, text("a" * 600))).code == "length_unknown"
    assert await admission.admit(chat("a" * 300)) <= 505
    assert (await refusal(admission, chat("a" * 350))).code == "length_unknown"
    assert (await refusal(admission, text("a" * 99_000))).code == "context_length_exceeded"
    assert (await refusal(admission, text({"a": 1}))).code == "length_unknown"


async def test_a_tokenize_route_is_not_trusted_with_what_it_ignores(mock, learn):
    routes = {"/v1/tokenize": lambda body: {"count": 1 + len(body.get("prompt", "").split())}}
    admission = await learn(await mock(routes), max_input_tokens=505)
    assert await admission.admit(text("a b")) == 3
    assert "messages" in (await refusal(admission, chat("hello"))).detail
    routes["/v1/tokenize"] = lambda b: {"count": len(str(b.get("messages", b)).split())}
    assert await admission.admit(chat("hello")) == 4
    await refusal(admission, chat("hello", tools=[TOOL]))
    routes["/v1/tokenize"] = 500
    assert "HTTP 500" in (await refusal(admission, chat("hello"), 503)).detail


async def test_media_and_unknown_history_need_a_setting_or_a_single_node(sim, mock, learn):
    url = await sim(prefill_pool=505)
    follow_up = Bound(Route.RESPONSES, {"input": "hi"}, history_tokens=None)
    assert "media_tokens" in (await refusal(await learn(url), chat([IMAGE]))).detail
    assert "previous" in (await refusal(await learn(url), follow_up)).message
    assert await (await learn(url, media_tokens=300)).admit(chat([IMAGE])) == 304
    await refusal(await learn(url, media_tokens=300), chat([IMAGE, IMAGE]))
    routes = sglang("null", 506) | {"/tokenize": lambda body: {"count": len(str(body))}}
    single = await learn(await mock(routes))
    assert await single.admit(chat([IMAGE])) < 505
    assert await single.admit(follow_up) < 505


TURNS = "{% for m in messages %}{% generation %} {{ m.content }}{% endgeneration %}{% endfor %}"


async def test_a_local_tokenizer_counts_and_never_truncates(mock, learn, tmp_path):
    folder = write_tokenizer(tmp_path, "{{ bos_token }}" + TURNS)
    admission = await learn(await mock({}), max_input_tokens=50, tokenizer=folder)
    assert await admission.admit(chat("a " * 49)) == 50
    await refusal(admission, chat("a " * 50))
    await refusal(admission, text("a " * 51))


async def test_a_local_tokenizer_does_not_decode_a_swarm_of_arguments(mock, learn, tmp_path):
    folder = write_tokenizer(tmp_path, TURNS)
    admission = await learn(await mock({}), max_input_tokens=10**5, tokenizer=folder)

    def called(values):
        call = {"function": {"name": "f", "arguments": str([[]] * values)}}
        return Bound(Route.CHAT, {"messages": [*user("hi"), user("a")[0] | {"tool_calls": [call]}]})

    assert await admission.admit(called(10)) > 0
    assert (await refusal(admission, called(10**5))).code == "length_unknown"


async def test_a_long_hidden_prompt_is_allowed_for(mock, learn, tmp_path):
    folder = write_tokenizer(tmp_path, "rule " * 3000 + TURNS)
    admission = await learn(await mock(listing("x")), max_input_tokens=2900, tokenizer=folder)
    assert (await refusal(admission, chat("hi"))).code == "context_length_exceeded"


async def test_a_bad_tokenizer_or_template_fails_closed(mock, learn, tmp_path):
    url = await mock({})
    missing = await learn(url, max_input_tokens=50, tokenizer=str(tmp_path))
    assert "cannot be loaded" in missing.not_ready
    folder = write_tokenizer(tmp_path, "{{ messages.__class__.__name__ }}")
    unsafe = await learn(url, max_input_tokens=50, tokenizer=folder)
    assert (await refusal(unsafe, chat("hi"))).code == "length_unknown"


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.text())
@example("\ufdfa" * 9)
def test_size_bounds_every_spelling_of_text(sample):
    for form in ("NFC", "NFKC", "NFKD"):
        assert sizes.of_text(sample) >= len(unicodedata.normalize(form, sample).encode())


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.recursive(
        st.text() | st.floats(allow_nan=False, allow_infinity=False),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=12,
    )
)
def test_size_bounds_json_written_again(value):
    assert sizes.of_json(value) >= len(json.dumps(value, indent=4))


async def test_every_text_of_a_part_or_item_is_counted(sim, learn):
    admission = await learn(await sim(prefill_pool=505))
    for words, fits in [(9, True), (600, False)]:
        thought = {"type": "thinking", "text": "a", "thinking": " a" * words}
        custom = {"type": "custom_tool_call", "name": "run", "input": " a" * words}
        for bound in [
            Bound(Route.MESSAGES, {"messages": user([thought])}),
            Bound(Route.RESPONSES, {"input": [custom]}),
        ]:
            if fits:
                assert await admission.admit(bound) > words
            else:
                assert (await refusal(admission, bound)).code == "context_length_exceeded"
    assert (await refusal(admission, chat([{"type": "file"}]))).code == "length_unknown"


@pytest.mark.parametrize(("version", "trusted"), [("0.33.0", True), ("0.6.0", False)])
async def test_tools_that_a_known_engines_template_drops_cost_nothing(
    mock, learn, version, trusted
):
    count = {"/tokenize": lambda b: {"count": len(str(b.get("messages", b)).split())}}
    admission = await learn(await mock(VLLM | count | {"/version": {"version": version}}))
    assert (await admission.admit(chat("hello", tools=[{"type": "function"}])) < 100) is trusted


async def test_only_the_log_learns_what_the_operator_left_out(mock, learn):
    admission = await learn(await mock(listing("router")), max_input_tokens=500)
    for bound, setting in (text("a" * 600), "tokenizer"), (chat([IMAGE]), "media_tokens"):
        refused = await refusal(admission, bound)
        assert (setting in refused.message, setting in refused.detail) == (False, True)
