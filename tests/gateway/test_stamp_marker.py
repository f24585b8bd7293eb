import copy
import json

import pytest

from benchmarks.fuzz_stamp import SEEDS
from kvfence.gateway import stamp
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.stamp import dense
from kvfence.gateway.stamp.marker import marker_of
from kvfence.wire.messages import Route

BINDING = stamp.Binding("aa", ("key",), marker=True)
MARK = marker_of("aa")
USER = {"role": "user", "content": "hi"}
SYSTEM = {"role": "system", "content": "rules"}


def bind(route, **fields):
    parsed = stamp.parse(route, json.dumps(fields).encode(), extra_fields=("preamble",))
    before = copy.deepcopy(parsed.fields)
    bound = stamp.bind(parsed, BINDING)
    assert parsed.fields == before
    assert "cache_salt" not in bound.fields
    return bound


def tool(name):
    return {"type": "function", "function": {"parameters": {}, "name": name}}


def test_each_prompt_of_a_batch_is_marked():
    bound = bind(Route.COMPLETIONS, prompt=["a", "b"])
    assert (bound.fields["prompt"], bound.shape) == ([MARK + "a", MARK + "b"], "plain")
    assert marker_of("bb") != MARK


@pytest.mark.parametrize("route", [Route.CHAT, Route.RESPONSES, Route.MESSAGES])
def test_shapes(route):
    turns = "input" if route is Route.RESPONSES else "messages"
    tools = SEEDS[route]["tools"]
    shapes = [
        bind(route, **{turns: messages}, tools=offered).shape
        for offered in (None, tools)
        for messages in ([USER], [SYSTEM, USER])
    ]
    assert tuple(shapes) == stamp.SHAPES[route]


def test_every_system_text_is_marked_and_one_comes_first():
    developer = {"role": "developer", "content": [{"type": "text", "text": "d"}]}
    first, second, user, last = bind(Route.CHAT, messages=[developer, USER, SYSTEM]).fields[
        "messages"
    ]
    assert first == {"role": "system", "content": MARK}
    assert (second["content"][0]["text"], user, last["content"]) == (
        MARK + "d",
        USER,
        MARK + "rules",
    )


def test_the_marker_precedes_parameters_in_any_tool_that_may_come_first():
    tools = [tool("a"), tool("b")]
    first, second = bind(Route.CHAT, messages=[USER], tools=tools).fields["tools"]
    assert list(first["function"].items())[:2] == [("name", "a"), ("description", MARK)]
    assert second == tool("b")
    chosen = bind(Route.CHAT, messages=[USER], tools=tools, tool_choice=tool("b")).fields["tools"]
    assert chosen[1]["function"]["description"] == MARK


def test_a_chosen_tool_is_marked_in_a_dense_body():
    choice = tool("b") | {"padding": [[]] * 30_000}
    fields = {"messages": [USER], "tools": [tool("a"), tool("b")], "tool_choice": choice}
    packed = dense.pack(stamp.parse(Route.CHAT, json.dumps(fields).encode()))
    sent = json.loads(stamp.bind(packed, BINDING).body)
    assert [each["function"].get("description") for each in sent["tools"]] == [MARK, MARK]


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {}}},
        {"documents": [{"text": "x"}]},
        {"functions": [{"name": "f"}]},
        {"tools": [{"type": "custom", "custom": {"name": "f"}}]},
        {"messages": [SYSTEM | {"name": "n"}]},
        {"preamble": "x"},
    ],
)
def test_what_a_template_could_put_first_is_never_proven(fields):
    assert bind(Route.CHAT, **{"messages": [USER]} | fields).shape not in stamp.SHAPES[Route.CHAT]


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (Route.COMPLETIONS, {"prompt": [1]}),
        (Route.COMPLETIONS, {"prompt": "x", "echo": True}),
        (Route.COMPLETIONS, {"prompt": "x", "prompt_logprobs": 0}),
        (Route.EMBEDDINGS, {"input": "x"}),
        (Route.CHAT, {"messages": [USER], "tools": [tool('f", "description": "[0')]}),
    ],
)
def test_what_a_marker_cannot_serve_is_refused(route, fields):
    with pytest.raises(Refusal) as caught:
        bind(route, **fields)
    assert caught.value.code == "marker_unsupported"


@pytest.mark.parametrize("instructions", [None, "rules"])
def test_the_echo_loses_the_marker(instructions):
    tools = SEEDS["responses"]["tools"]
    bound = bind(Route.RESPONSES, input="x", instructions=instructions, tools=tools)
    rewriter = bound.rewriter(0)
    reply = json.dumps(bound.fields | {"id": "resp_1", "output": [MARK]}).encode()
    echo = json.loads(rewriter.feed(reply) + rewriter.end())
    assert (echo["instructions"], echo["tools"], echo["output"]) == (instructions, tools, [MARK])
    assert bind(Route.RESPONSES, previous_response_id=echo["id"]).shape == "follow-up"
