"""Counting, scoring and stored responses through the gateway, on SGLang."""

import openai
import pytest

from lab import plugins, sglang
from tests.clients.mock import packed
from tests.engines.setups import running
from tests.engines.sglang_rig import TINY
from tests.engines.test_gateway_router import client, hit, new_prompt
from tests.gateway.rig import KEYS, configuration
from tests.gateway.running import call, gateway_process

pytestmark = pytest.mark.engine

SETTINGS = 'verify_salt = false\nunproven_routes = ["score"]'


class TestRoutes:
    cluster = running(
        sglang.single,
        "1.0.1",
        model=TINY,
        fork=True,
        flags=("--enable-response-store",),
        env=plugins.environment("enforce", checks="salt_header"),
    )

    @pytest.fixture(scope="class")
    @classmethod
    def url(cls, cluster, tmp_path_factory):
        path = tmp_path_factory.mktemp("gateway") / "kvfence.toml"
        path.write_text(configuration({cluster.url: SETTINGS}))
        with gateway_process(path) as (_, address):
            yield address

    def test_counts_and_tokens_are_the_engines_own(self, cluster, url):
        prompt = new_prompt()
        for path, fields in {
            "/v1/messages/count_tokens": {"messages": [{"role": "user", "content": prompt}]},
            "/tokenize": {"prompt": prompt},
            "/v1/detokenize": {"tokens": [30, 31]},
        }.items():
            body = {"model": TINY, **fields}
            assert call(url + path, body) == (200, call(cluster.url + path, body)[1])

    def test_a_score_fills_only_its_tenants_cache(self, url):
        prompt = new_prompt()
        body = {"model": TINY, "query": prompt, "items": [" a"], "label_token_ids": [30]}
        assert call(f"{url}/v1/score", body)[1]["scores"]
        replies = (
            client(url, KEYS[name]).completions.create(model=TINY, prompt=prompt, max_tokens=1)
            for name in ("globex", "acme")
        )
        assert [hit(reply.usage) for reply in replies] == [False, True]

    def test_a_streamed_response_is_only_its_owners(self, url):
        own, other = (client(url, key).responses for key in KEYS.values())
        thought = {"type": "reasoning", "id": "rs_1", "summary": []}
        thought["encrypted_content"] = packed("Hm.")
        tools = [{"type": "function", "name": "f", "parameters": {"type": "object"}}]
        events = own.create(
            model=TINY,
            input=[thought, {"role": "user", "content": new_prompt()}],
            tools=[{"type": "namespace", "name": "n", "description": "d", "tools": tools}],
            truncation="auto",
            max_output_tokens=16,
            stream=True,
        )
        name = list(events)[-1].response.id
        assert own.retrieve(name).id == own.cancel(name).id == name
        follow_up = {"model": TINY, "input": "hi", "max_output_tokens": 16}
        assert own.create(previous_response_id=name, **follow_up).previous_response_id == name
        for act in (other.retrieve, other.cancel, other.delete):
            with pytest.raises(openai.NotFoundError):
                act(name)
