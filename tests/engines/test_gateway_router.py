"""Chat through the gateway and sglang-router, which drops the salt in the body."""

import json
import random
import uuid
from contextlib import contextmanager

import openai
import pytest

from kvfence.gateway.stamp.headers import SALT_HEADER
from lab import plugins, sglang
from lab.tiny.tokenizer import TOKENS
from lab.workload import WORDS
from tests.cli.conftest import kvfence  # noqa: F401
from tests.engines.setups import running
from tests.engines.sglang_rig import TINY
from tests.engines.test_gateway import ENV, SCHEMA, TENANTS
from tests.gateway.rig import CHAT, KEYS, configuration
from tests.gateway.running import gateway_process

pytestmark = pytest.mark.engine

TOOL = {"type": "function", "function": {"name": "size", "parameters": SCHEMA, "strict": True}}
SHAPES = {
    "plain": {},
    "tools": {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "size"}}},
    "structured": {
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}
    },
}
# Random weights would fill the reply with the whitespace that a schema allows.
NO_WHITESPACE = {str(TOKENS.index(chr(0x100 + ord(blank)))): -100 for blank in " \t\n\r"}
FLAGS = (
    "--tool-call-parser=qwen",
    "--log-requests",
    "--log-requests-level=1",
)
NODE = {"model": TINY, "fork": True, "flags": FLAGS}


def new_prompt():
    return " " + " ".join(random.choices(WORDS, k=120))


def client(url, key="none"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=60)


def chat(url, tenant, prompt, **fields):
    turn = [{"role": "user", "content": prompt}]
    return client(url, KEYS[tenant]).chat.completions.create(
        model=TINY,
        messages=turn,
        max_tokens=90 if fields else 1,
        temperature=0,
        logit_bias=NO_WHITESPACE,
        **fields,
    )


def hit(usage):
    return bool(usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens > 100)


@contextmanager
def gateway(folder, cluster, routes):
    path = folder / "kvfence.toml"
    settings = f"nodes = {json.dumps(list(cluster.nodes.values()))}\nroutes = {json.dumps(routes)}"
    path.write_text(configuration({cluster.url: settings}))
    with gateway_process(path, seconds=300) as (_, url):
        yield url


class Served:
    @pytest.fixture(scope="class")
    @classmethod
    def url(cls, cluster, tmp_path_factory):
        with gateway(tmp_path_factory.mktemp("gateway"), cluster, ["chat"]) as address:
            yield address

    @pytest.mark.parametrize("shape", SHAPES)
    def test_each_tenant_hits_only_its_own_cache(self, url, shape):
        prompt = new_prompt()
        replies = [chat(url, name, prompt, **SHAPES[shape]) for name in 2 * ["acme", "globex"]]
        assert [hit(reply.usage) for reply in replies] == [False, False, True, True]
        message = replies[0].choices[0].message
        if shape == "tools":
            (call,) = message.tool_calls
            assert call.function.name == "size"
            assert json.loads(call.function.arguments).keys() == {"big"}
        elif shape == "structured":
            assert json.loads(message.content).keys() == {"big"}

    def test_prefix_sharing_passes(self, url, kvfence_audit):
        flags = "--probe=prefix-sharing", "--route=chat"
        status, report = kvfence_audit(url, *TENANTS, *flags, env=ENV)
        assert (status, report["by"]["prefix-sharing", CHAT]["verdict"]) == (0, "pass")

    def test_init_expects_chat_to_open(self, cluster, kvfence, tmp_path):  # noqa: F811
        assert "chat" in expected_open(cluster, kvfence, tmp_path)


def expected_open(cluster, kvfence, folder):  # noqa: F811
    said = kvfence("gateway", "init", "--config", folder / "a.toml", "--upstream", cluster.url).err
    print(said)
    return next(line for line in said.splitlines() if "should open" in line)


class TestOneNode(Served):
    cluster = running(
        sglang.routed, "1.0.1", env=plugins.environment("enforce", checks="salt_header"), **NODE
    )

    @pytest.mark.parametrize(
        "route", ["completions", "batch", "choices", "responses", "messages", "generate", "score"]
    )
    def test_the_header_outranks_the_body_on_every_route(self, cluster, route):
        prompt, (node,) = new_prompt(), cluster.nodes.values()
        turn, one = [{"role": "user", "content": prompt}], {"max_tokens": 1}
        path, body = {
            "completions": ("/v1/completions", {"prompt": prompt, **one}),
            "batch": ("/v1/completions", {"prompt": [new_prompt(), prompt], **one}),
            "choices": (CHAT, {"messages": turn, "n": 2, **one}),
            "responses": ("/v1/responses", {"input": prompt, "max_output_tokens": 16}),
            "messages": ("/v1/messages", {"messages": turn, **one}),
            "generate": ("/generate", {"text": prompt, "sampling_params": {"max_new_tokens": 1}}),
            "score": ("/v1/score", {"query": prompt, "items": [" a"], "label_token_ids": [30]}),
        }[route]
        ours, theirs, engine = uuid.uuid4().hex, uuid.uuid4().hex, client(node)
        body |= {"model": TINY, "cache_salt": theirs}
        engine.post(
            node + path, cast_to=object, body=body, options={"headers": {SALT_HEADER: ours}}
        )

        def cached(salt):
            ask = {"model": TINY, "extra_body": {"cache_salt": salt}, **one}
            if route in ("choices", "responses", "messages"):
                return hit(engine.chat.completions.create(messages=turn, **ask).usage)
            return hit(engine.completions.create(prompt=prompt, **ask).usage)

        assert [cached(salt) for salt in (theirs, None, ours)] == [False, False, True]
        logged = "".join(log.read_text() for log in cluster.logs.glob("*.log"))
        assert "Receive: obj=" in logged
        assert ours not in logged


class TestPair(Served):
    """With the default checks too: a seal covers the salt, so both halves must have the same."""

    cluster = running(
        sglang.pair,
        "1.0.1",
        prefill_pool=8192,
        decode_pool=8192,
        env=plugins.environment("enforce", salt_header=1, require_salt=1),
        **NODE,
    )


class TestWithoutTheCheck:
    cluster = running(sglang.routed, "1.0.1", **NODE)

    def test_chat_stays_closed(self, cluster, kvfence, tmp_path):  # noqa: F811
        assert "chat" not in expected_open(cluster, kvfence, tmp_path)
        with (
            gateway(tmp_path, cluster, ["chat", "completions"]) as url,
            pytest.raises(openai.PermissionDeniedError) as refusal,
        ):
            chat(url, "acme", new_prompt())
        assert refusal.value.code == "route_closed"
