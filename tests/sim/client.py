"""A small HTTP client for the simulator's tests, with one body for each route."""

import json
from contextlib import asynccontextmanager

import aiohttp

from kvfence.sim import Route, SimConfig, running
from tests.sim.helpers import recall_prompt

PROMPT = recall_prompt(40)
TEXT_ROUTES = [route for route in Route if route is not Route.EMBEDDINGS]


def body(route, prompt=PROMPT, **fields):
    if route == "completions":
        return {"prompt": prompt, "max_tokens": 2, **fields}
    if route == "embeddings":
        return {"input": prompt, **fields}
    if route == "responses":
        return {"input": prompt, "max_output_tokens": 2, **fields}
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return {"messages": turns, "max_tokens": 2, **fields}


def text(reply):
    if "choices" in reply:
        [choice] = reply["choices"]
        return choice["message"]["content"] if "message" in choice else choice["text"]
    return reply.get("output", [reply])[0]["content"][0]["text"]


def cached(reply):
    usage = reply["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


class Client:
    def __init__(self, sim, session):
        self.engine, self.url, self.session = sim.engine, sim.url, session

    async def send(self, route, content, key="a", headers=None):
        """Return the status and the reply, or a stream's events. A str goes as it is."""
        data = content if isinstance(content, str) else json.dumps(content)
        headers = {**({"Authorization": f"Bearer {key}"} if key else {}), **(headers or {})}
        url = self.url + Route(route).path
        async with self.session.post(url, data=data, headers=headers) as response:
            self.headers, reply = response.headers, await response.text()
        if response.content_type == "application/json":
            return response.status, json.loads(reply)
        lines = [line for line in reply.splitlines() if line.startswith("data: {")]
        return response.status, [json.loads(line.removeprefix("data: ")) for line in lines]

    async def ask(self, route, prompt=PROMPT, key="a", **fields):
        status, reply = await self.send(route, body(route, prompt, **fields), key)
        assert status == 200, reply
        return reply


@asynccontextmanager
async def serving(*faults, **settings):
    """A simulator with the accounts a, b and c, each named after its key."""
    settings = {"keys": {name: name for name in "abc"}, "prefill_seconds_per_token": 0, **settings}
    config = SimConfig(faults=frozenset(filter(None, faults)), **settings)
    async with running(config) as sim, aiohttp.ClientSession() as session:
        yield Client(sim, session)


def prefill_work(client, monkeypatch):
    """A list that gains, for each prompt, the tokens that prefill sleeps for at a second each."""
    work = []

    class Clock:
        @staticmethod
        async def sleep(seconds):
            work.append(seconds)

    assert client.engine.config.prefill_seconds_per_token == 1
    monkeypatch.setattr("kvfence.sim.prefill.asyncio", Clock)
    return work
