"""Fields with no rule are dropped and reported, and observe mode shows what would be refused."""

import json

import pytest

from kvfence.gateway import stamp
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.stamp.findings import MAX_NAMES
from kvfence.wire.messages import Route
from tests.gateway.rig import CHAT, SECRET, UNPROVEN, gateway
from tests.gateway.sockets import until

TURN = {"role": "user", "content": "hi"}
PLAIN = ({}, f"{UNPROVEN}\nmax_input_tokens = 505")


@pytest.fixture(autouse=True)
def _secret(monkeypatch):
    monkeypatch.setenv("KVFENCE_SECRET", SECRET)


def parse(fields, **options):
    return stamp.parse(Route.CHAT, json.dumps({"messages": [TURN]} | fields).encode(), **options)


def test_an_unknown_field_is_dropped_at_any_depth_but_not_by_default():
    part = {"type": "text", "text": "hi"}
    given = {"novel": 1, "messages": [{**TURN, "mood": 1, "content": [part | {"hue": {}}]}] * 2}
    parsed = parse(given, drop_unknown=True)
    assert parsed.fields == {"messages": [{**TURN, "content": [part]}] * 2}
    assert set(parsed.findings.dropped) == {"novel", "messages[].mood", "messages[].content[].hue"}
    with pytest.raises(Refusal):
        parse(given)


@pytest.mark.parametrize("name", ["rid", "bootstrap_room", "cacheSalt", "Bootstrap-Host"])
def test_a_field_that_can_cross_tenants_is_refused_or_in_observe_mode_removed(name):
    with pytest.raises(Refusal):
        parse({name: "x"}, drop_unknown=True)
    observed = parse({name: "x"}, observe=True)
    assert observed.fields == {"messages": [TURN]}
    assert [code for code, _ in observed.findings.would_refuse] == ["field_not_allowed"]


def test_reported_names_are_few_and_hold_no_text():
    fields = dict.fromkeys(["a\r\nb: c", "é", "x" * 41, *(f"k{n}" for n in range(99))], 1)
    dropped = parse(fields, drop_unknown=True).findings.dropped
    assert dropped == ["?", *(f"k{n}" for n in range(MAX_NAMES - 1))]


def test_one_upstreams_extra_field_is_dropped_for_another():
    parsed = parse({"novel": 1, "seed": 2}, extra_fields=["novel", "seed"], drop_unknown=True)
    other = stamp.without_extras(parsed, ["novel", "seed"])
    assert (other.fields.keys(), other.findings.dropped) == ({"messages", "seed"}, ["novel"])
    assert (parsed.fields["novel"], parsed.findings.dropped) == (1, [])


async def test_the_caller_and_the_log_are_told_and_a_setting_refuses(tmp_path):
    async with gateway(tmp_path, PLAIN) as rig:
        async with rig.post(CHAT) as reply:
            assert "x-kvfence-dropped" not in reply.headers
        async with rig.post(CHAT, novel=1, stream=True) as reply:
            assert (reply.status, reply.headers["x-kvfence-dropped"]) == (200, "novel")
            await reply.read()
        assert "novel" not in rig.seen[0][-1][1]
        assert [e.get("dropped") for e in await rig.log("request", 2)] == [None, ["novel"]]
        await rig.reload(lambda text: f'unknown_fields = "refuse"\n{text}')
        assert (await rig.ask(CHAT, novel=1))[1]["error"]["param"] == "novel"


async def test_observe_mode_serves_salted_and_records(tmp_path):
    async with gateway(tmp_path, PLAIN, head="observe = true") as rig:
        assert (await rig.ask())[0] == 200
        assert (await rig.ask(prompt="word " * 600, bootstrap_room=7))[0] == 200
        (_, plain), (_, sent) = rig.seen[0]
        assert "bootstrap_room" not in sent
        assert sent["cache_salt"] == plain["cache_salt"]
        first, second = await rig.log("request", 2)
        assert "would_refuse" not in first
        assert second["would_refuse"] == [
            {"code": "field_not_allowed", "field": "bootstrap_room"},
            {"code": "context_length_exceeded"},
        ]
        _, metrics = await rig.get(rig.metrics_url + "/metrics")
        assert 'would_refuse_total{code="context_length_exceeded",route="completions"} 1' in metrics
        assert (await rig.ask(lora_path="theirs"))[0] == 400
        assert (await rig.ask(tenant="nobody"))[0] == 401


async def test_observe_mode_serves_a_closed_route(tmp_path):
    leaky = (
        {"faults": {"salt-dropped"}, "salt_dropped_on": {"completions"}},
        'routes = ["completions"]\nmax_input_tokens = 4000',
    )
    async with gateway(tmp_path, leaky, ready=False) as rig:
        prover = rig.worker.pipeline.snapshot.fleet.backends[0].prover
        await until(lambda: any(state == "leaking" for *_, state in prover.states()))
        assert (await rig.ask())[0] == 403
        await rig.reload(lambda text: f"observe = true\n{text}")
        assert (await rig.ask(prompt="Observed."))[0] == 200
        assert next(b for _, b in rig.seen[0] if b["prompt"] == "Observed.")["cache_salt"]
        assert (await rig.log("request", 2))[1]["would_refuse"] == [{"code": "route_closed"}]
