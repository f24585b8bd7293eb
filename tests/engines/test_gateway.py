"""The gateway in front of real engines. A class is one set-up."""

import json
import uuid
from contextlib import contextmanager

import anthropic
import openai
import pytest

from lab import models, sglang, vllm
from tests.engines import calls
from tests.engines.setups import needs_training, running
from tests.gateway.rig import CHAT, COMPLETIONS, KEYS, UNPROVEN, configuration
from tests.gateway.running import call, gateway_process

pytestmark = pytest.mark.engine

MODEL = models.default()
ENV = {name.upper(): key for name, key in KEYS.items()}
TENANTS = [word for name in ENV for word in ("--key-env", name)]
PROBES = [f"--probe={name}" for name in ("cross-canary", "length-boundary", "prefix-sharing")]
LIMIT = 505  # SGLang's prefill refuses from six tokens under its pool of 512
SCHEMA = {
    "type": "object",
    "properties": {"big": {"type": "boolean"}},
    "required": ["big"],
    "additionalProperties": False,
}


@pytest.fixture
def gateway(tmp_path):
    @contextmanager
    def start(url, settings=""):
        path = tmp_path / "kvfence.toml"
        path.write_text(configuration({url: settings}))
        with gateway_process(path, seconds=600) as (_, address):
            yield address

    return start


def complete(url, prompt, tenant="acme"):
    return call(
        url + COMPLETIONS, {"model": MODEL, "prompt": prompt, "max_tokens": 1}, KEYS[tenant]
    )


def chat(url, prompt, tenant="acme"):
    body = {"model": MODEL, "messages": [{"role": "user", "content": prompt}], "max_tokens": 1}
    return call(url + CHAT, body, KEYS[tenant])


def assert_the_limit_is_exact(url, send=complete):
    frame = send(url, " a")[1]["usage"]["prompt_tokens"] - 1
    status, reply = send(url, " a" * (LIMIT - frame))
    assert (status, reply.get("usage", reply)["prompt_tokens"]) == (200, LIMIT)
    status, reply = send(url, " a" * (LIMIT - frame + 1))
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")


def assert_only_its_own_hits(url, send):
    prompt = uuid.uuid4().hex + " seven" * 140  # two must fit in the prefill pool
    usages = [send(url, prompt, tenant)[1]["usage"] for tenant in ("acme", "globex", "acme")]
    hits = [(u.get("prompt_tokens_details") or {}).get("cached_tokens", 0) > 100 for u in usages]
    assert hits == [False, False, True]


class TestLeakingPair:
    pair = running(sglang.pair, "0.5.19", context=2048, prefill_pool=512, decode_pool=2048)

    @needs_training
    def test_the_gateway_stops_the_leak(self, pair, gateway, kvfence_audit):
        with gateway(pair.url, f"max_input_tokens = {LIMIT}") as url:
            assert chat(url, "Hello")[1]["error"]["code"] == "route_closed"
            assert_the_limit_is_exact(url)
            assert_only_its_own_hits(url, complete)
            status, report = kvfence_audit(url, *TENANTS, env=ENV)
        assert (status, report["by"]["cross-canary", COMPLETIONS]["verdict"]) == (0, "pass")

    @needs_training
    def test_a_marker_opens_chat(self, pair, gateway, kvfence_audit):
        nodes = json.dumps(list(pair.nodes.values()))
        with gateway(pair.url, f'nodes = {nodes}\nisolation = "marker"\nroutes = ["chat"]') as url:
            assert_the_limit_is_exact(url, chat)
            assert_only_its_own_hits(url, chat)
            assert kvfence_audit(url, *TENANTS, *PROBES, env=ENV)[0] == 0


class TestHangingPair:
    pair = running(sglang.pair, "0.5.23", context=2048, prefill_pool=512, decode_pool=2048)

    def test_the_hang_becomes_a_refusal(self, pair, gateway):
        with gateway(
            pair.url, f"nodes = {json.dumps(list(pair.nodes.values()))}\n{UNPROVEN}"
        ) as url:
            assert complete(url, " a" * 600)[0] == 400
            assert_the_limit_is_exact(url)
            assert_the_limit_is_exact(url, chat)


class TestNewestPair:
    pair = running(sglang.pair, "1.0.1", context=512, prefill_pool=128, decode_pool=1024)

    def test_a_reply_that_prefill_would_refuse_is_refused_first(self, pair, gateway):
        def ask(url, reply, **options):
            body = {"model": MODEL, "prompt": " a" * 100, "max_tokens": reply}
            return calls.call(url + COMPLETIONS, body, **options).status

        nodes = json.dumps(list(pair.nodes.values()))
        with gateway(pair.url, f"nodes = {nodes}\n{UNPROVEN}") as url:
            assert [ask(url, reply, key=KEYS["acme"]) for reply in (28, 29)] == [200, 400]
        with pytest.raises(TimeoutError):
            ask(pair.url, 29, timeout=15)


class TestOfficialClients:
    flags = ("--enable-auto-tool-choice", "--tool-call-parser=hermes")
    engine = running(
        vllm.single, "0.33.0", flags=flags, env={"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    )

    def test_streams_and_tool_calls(self, engine, gateway):
        with gateway(engine.url) as url:
            self.use_openai(openai.OpenAI(base_url=f"{url}/v1", api_key=KEYS["acme"]))
            self.use_anthropic(anthropic.Anthropic(base_url=url, api_key=KEYS["acme"]))
            assert_only_its_own_hits(url, chat)

    def use_openai(self, client):
        ask = {"model": client.models.list().data[0].id, "max_tokens": 50, "temperature": 0}
        turn = [{"role": "user", "content": "Is Paris big?"}]
        assert client.completions.create(prompt="One, two,", **ask).choices[0].text
        chunks = client.chat.completions.create(messages=turn, stream=True, **ask)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        # Strict, because so small a model does not keep to a schema by itself.
        tools = [
            {"type": "function", "function": {"name": "size", "parameters": SCHEMA, "strict": True}}
        ]
        choice = {"type": "function", "function": {"name": "size"}}
        reply = client.chat.completions.create(
            messages=turn, tools=tools, tool_choice=choice, **ask
        )
        (use,) = reply.choices[0].message.tool_calls
        assert use.function.name == "size"
        turn += [
            reply.choices[0].message,
            {"role": "tool", "tool_call_id": use.id, "content": "Yes"},
        ]
        assert client.chat.completions.create(messages=turn, tools=tools, **ask).choices
        ask = {"model": MODEL, "input": "Say hello.", "max_output_tokens": 16}
        last = list(client.responses.create(stream=True, **ask))[-1].response
        assert client.responses.create(previous_response_id=last.id, **ask).output_text
        other = client.with_options(api_key=KEYS["globex"])
        with pytest.raises(openai.NotFoundError):
            other.responses.create(previous_response_id=last.id, **ask)
        with pytest.raises(openai.BadRequestError):
            client.completions.create(model=MODEL, prompt=" a" * 3000)

    def use_anthropic(self, client):
        turn = [{"role": "user", "content": "Is Paris big?"}]
        with client.messages.stream(model=MODEL, max_tokens=12, messages=turn) as stream:
            assert "".join(stream.text_stream)
        ask = {
            "model": MODEL,
            "max_tokens": 50,
            "tools": [{"name": "size", "input_schema": SCHEMA, "strict": True}],
        }
        reply = client.messages.create(
            messages=turn, tool_choice={"type": "tool", "name": "size"}, **ask
        )
        use = reply.content[-1]
        assert use.name == "size"
        result = {"type": "tool_result", "tool_use_id": use.id, "content": "Yes"}
        turn += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": [result]},
        ]
        assert client.messages.create(messages=turn, **ask).stop_reason
