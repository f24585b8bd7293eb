"""`response-cache` and `scope-bypass` against proxies in front of an endpoint."""

import asyncio

import pytest

from kvfence import sim
from lab import litellm, sglang
from tests.engines.forwarding import forwarding
from tests.engines.setups import running

pytestmark = pytest.mark.engine

KEYS = {"KEY_A": "sk-lab-key-of-a", "KEY_B": "sk-lab-key-of-b"}
CHAT = ("--key-env", "KEY_A", "--key-env", "KEY_B", "--route", "chat")


@pytest.mark.parametrize("cache", [True, False])
async def test_litellm_in_front_of_the_sound_simulator(kvfence_audit, tmp_path, cache):
    def audit(upstream):
        keys = list(KEYS.values())
        with litellm.proxy(
            upstream, "kvfence-simulator", keys=keys, cache=cache, logs=tmp_path
        ) as url:
            return kvfence_audit(url, *CHAT, "--probe", "response-cache", env=KEYS)

    async with sim.running(sim.SimConfig()) as simulator:
        status, report = await asyncio.to_thread(audit, simulator.url)
    (finding,) = report["findings"]
    assert (status, finding["evidence"]["match"]) == ((1, "exact") if cache else (0, None))


def salting_proxy(upstream, trusts_caller):
    """Gives each key a salt of its own, unless it trusts the one that the caller sent."""

    def salt(body, headers):
        if not (trusts_caller and body.get("cache_salt")):
            body["cache_salt"] = headers["Authorization"]

    return forwarding(upstream, salt)


class TestSglangBehindASaltingProxy:
    engine = running(sglang.single, "0.5.23", model="tiny-llama", fork=True)

    @pytest.mark.parametrize("trusts_caller", [True, False])
    async def test_scope_bypass(self, engine, kvfence_audit, trusts_caller):
        async with salting_proxy(engine.url, trusts_caller) as url:
            flags = (*CHAT, "--probe", "scope-bypass")
            status, report = await asyncio.to_thread(kvfence_audit, url, *flags, env=KEYS)
        leaks = report["findings"][0]["evidence"]["leaks_by"]
        assert (status, leaks[:1]) == ((1, ["the field cache_salt"]) if trusts_caller else (0, []))
