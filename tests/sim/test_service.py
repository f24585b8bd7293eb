import aiohttp
import pytest

from kvfence.sim import MODEL_NAME, SimConfig, running
from tests.sim.helpers import ask, make_engine, recall_prompt

KEYS = {"a": "A", "b": "B"}


async def post(http, sim, key="a", **body):
    headers = {"Authorization": f"Bearer {key}"}
    try:
        url, body = f"{sim.url}/v1/completions", {"prompt": "Hi", "max_tokens": 2, **body}
        async with http.post(url, json=body, headers=headers) as reply:
            return "event" if "event: error" in await reply.text() else reply.status
    except aiohttp.ClientError:
        return "dropped"


async def test_errors_are_of_several_kinds():
    async with running(SimConfig(error_rate=0.8)) as sim, aiohttp.ClientSession() as http:
        seen = {await post(http, sim, stream=True) for _ in range(80)}
    assert seen >= {200, 500, 502, 529, "event", "dropped"}


async def test_an_account_has_only_its_own_model():
    config = SimConfig(keys=KEYS, own_models=True)
    async with running(config) as sim, aiohttp.ClientSession() as http:
        assert [await post(http, sim, key, model=f"{MODEL_NAME}-A") for key in KEYS] == [200, 404]


async def test_each_account_has_its_tokens_a_minute():
    config = SimConfig(keys=KEYS, tokens_per_minute=100)
    async with running(config) as sim, aiohttp.ClientSession() as http:
        sends = [("a", 101), ("a", 60), ("a", 60), ("b", 60)]
        statuses = [await post(http, sim, key, prompt=" w" * n) for key, n in sends]
    assert statuses == [429, 200, 429, 200]


@pytest.mark.parametrize(("max_tokens", "answers"), [(20, False), (100, False), (102, True)])
async def test_a_reasoner_answers_only_after_its_reasoning(max_tokens, answers):
    text, sequence = await ask(
        make_engine(reasoning_tokens=100), recall_prompt(40), max_tokens=max_tokens
    )
    assert (text.endswith(" green otter"), sequence.completion_tokens) == (answers, max_tokens)
