"""docs/recipes/dynamo.md on Dynamo's real front end and vLLM workers."""

import json
import random
import shlex
from contextlib import contextmanager
from dataclasses import replace

import pytest

from lab import dynamo, loopback, models, plugins
from lab.workload import WORDS
from tests.engines.calls import call, figure, until
from tests.engines.recipes.rig import Recipe, assert_chat_is_served
from tests.engines.setups import running

pytestmark = pytest.mark.engine

MODEL = "tiny-llama-copy"
GATEWAY, FRONT_END = 8080, 8000
CONTEXT = 512  # the lab builds vLLM 0.31.0 unoptimised, so long prompts are slow
SERVING = {"model": MODEL, "fork": True, "context": CONTEXT}
ROUTES = ("completions", "chat/completions", "responses", "messages")
AUDITED = ["--route=chat", "--workers=1"]
AT_THE_GATEWAY = "kvfence audit http"


def new_request(route="chat/completions", words=300):
    """One whose prompt no cache has seen, and is several of vLLM's blocks long."""
    text = " ".join(random.choices(WORDS, k=words))
    if route == "completions":
        return {"model": MODEL, "prompt": text, "max_tokens": 1}
    if route == "responses":
        return {"model": MODEL, "input": text, "max_output_tokens": 16}
    return {"model": MODEL, "messages": [{"role": "user", "content": text}], "max_tokens": 1}


def post(url, route, body, headers):
    return call(f"{url}/v1/{route}", body, headers=headers)


def hit(reply):
    assert reply.status == 200, reply.text
    usage = reply.json["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    return (details.get("cached_tokens") or usage.get("cache_read_input_tokens") or 0) > 200


def hit_directly(url, route, body, *, field=None, nvext=None, header=None):
    fields = {"cache_salt": field, "nvext": nvext and {"cache_salt": nvext}}
    body = body | {name: value for name, value in fields.items() if value}
    return hit(post(url, route, body, {"x-tenant-id": header} if header else {}))


@contextmanager
def gateway(folder, front_end):
    (folder / "model").symlink_to(models.fetch(MODEL).folder)
    with Recipe("dynamo.md", folder, {FRONT_END: front_end, GATEWAY: None}, MODEL) as recipe:
        recipe.run("kvfence gateway init")
        recipe.edit("kvfence.toml", f':{GATEWAY}"', f':{recipe.ports[GATEWAY]}"')
        recipe.edit("kvfence.toml", "http://prefill:30000", "")  # a comment's examples
        recipe.edit("kvfence.toml", "http://decode:30000", "")
        recipe.edit("kvfence.toml", "= 32767", f"= {CONTEXT - 1}")
        recipe.start("kvfence gateway --config", GATEWAY, "/readyz")
        recipe.run("export KEY_A")
        yield recipe


def as_tenant(recipe, key, body, route="chat/completions", headers=None):
    headers = {"Authorization": f"Bearer {recipe.env[key]}", **(headers or {})}
    return post(recipe.url(GATEWAY), route, body, headers)


@pytest.fixture(scope="class")
def recipe(engine, tmp_path_factory):
    with gateway(tmp_path_factory.mktemp("gateway"), engine.url) as running:
        yield running


class TestOneWorker:
    engine = running(dynamo.single, frontend_flags=["--enable-anthropic-api"], **SERVING)

    @pytest.mark.parametrize("route", ROUTES)
    @pytest.mark.parametrize("place", ["field", "nvext", "header"])
    def test_which_salts_reach_the_engine(self, engine, route, place):
        body = new_request(route)
        hits = [hit_directly(engine.url, route, body, **{place: salt}) for salt in "aab"]
        dropped = place == "field" and route in ("responses", "messages")
        assert hits == [False, True, dropped]

    @pytest.mark.parametrize(
        ("winner", "loser"), [("header", "nvext"), ("header", "field"), ("nvext", "field")]
    )
    @pytest.mark.parametrize("route", ROUTES)
    def test_which_salt_wins(self, engine, route, winner, loser):
        body = new_request(route)
        hit_directly(engine.url, route, body, **{winner: "won", loser: "lost"})
        hits = [hit_directly(engine.url, route, body, header=salt) for salt in ("won", "lost")]
        assert hits == [True, False]

    def test_chat_is_served(self, recipe):
        assert_chat_is_served(recipe.url(GATEWAY), recipe.env["KEY_A"], MODEL)

    @pytest.mark.parametrize("route", ROUTES)
    def test_a_callers_header_chooses_no_cache(self, recipe, route):
        body, header = new_request(route), {"x-tenant-id": "globex"}
        until(lambda: as_tenant(recipe, "KEY_B", body, route, header).status != 503, "the proof")
        keys = ("KEY_B", "KEY_A")
        assert [hit(as_tenant(recipe, key, body, route, header)) for key in keys] == [True, False]
        assert hit(as_tenant(recipe, "KEY_A", body, route))

    @pytest.mark.parametrize("route", ROUTES)
    def test_a_callers_nvext_is_refused(self, recipe, route):
        body = new_request(route) | {"nvext": {"cache_salt": "globex"}}
        reply = as_tenant(recipe, "KEY_A", body, route)
        assert (reply.status, "`nvext` is refused" in reply.text) == (400, True)

    def test_a_long_prompt_is_counted(self, recipe):
        fitting = new_request(words=400)
        assert len(json.dumps(fitting)) > CONTEXT
        assert as_tenant(recipe, "KEY_A", fitting).status == 200
        refused = as_tenant(recipe, "KEY_A", new_request(words=CONTEXT))
        assert refused.json["error"]["code"] == "context_length_exceeded"

    def test_the_audit_passes(self, recipe):
        assert recipe.audit(*AUDITED, start=AT_THE_GATEWAY).status == 0

    def test_without_the_gateway_the_audit_fails(self, engine, recipe):
        audit = recipe.audit(*AUDITED, start=AT_THE_GATEWAY, url=engine.url)
        assert (audit.status, "prefix-sharing" in audit.failed) == (1, True)

    def test_a_salt_in_the_body_alone_is_bypassed(self, engine, recipe):
        audit = recipe.audit(
            *AUDITED,
            "--probe=prefix-sharing",
            "--probe=scope-bypass",
            start="kvfence audit --salted",
        )
        assert audit.failed == {"scope-bypass"}
        assert "x-tenant-id" in json.dumps(audit.report["findings"])


class TestGuardedPair:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, tmp_path_factory):
        """Each worker has the page's settings, and its own port for the guard's metrics."""
        folder = tmp_path_factory.mktemp("logs")
        line = Recipe("dynamo.md", folder, {GATEWAY: None}, MODEL).command("export KVFENCE_GUARD=")
        env = plugins.environment("enforce") | dict(w.split("=") for w in shlex.split(line)[1:])
        ports = dict(zip(("prefill", "decode"), loopback.free_ports(2), strict=True))
        own = {
            f"{role}_env": {"KVFENCE_GUARD_METRICS_ADDRESS": f"{loopback.HOST}:{port}"}
            for role, port in ports.items()
        }
        routing = ["--router-mode=kv", "--no-router-kv-events"]
        with dynamo.pair(env=env, frontend_flags=routing, logs=folder, **own, **SERVING) as pair:
            yield replace(pair, nodes={role: loopback.url(port) for role, port in ports.items()})

    def test_chat_is_served_from_sealed_pages(self, engine, recipe):
        assert_chat_is_served(recipe.url(GATEWAY), recipe.env["KEY_A"], MODEL)
        for node in engine.nodes.values():
            assert figure(node, 'kvfence_guard_check{check="seals"}') == 1
            assert figure(node, 'kvfence_guard_requests_total{outcome="verified"}') > 0
            assert figure(node, "kvfence_guard_violations_total") == 0

    def test_a_request_with_no_salt_is_refused(self, engine):
        reply = call(f"{engine.url}/v1/chat/completions", new_request())
        assert (reply.status, reply.json["message"]) == (400, "Invalid request")
        counter = 'kvfence_guard_rejections_total{reason="no_salt"}'
        until(lambda: figure(engine.nodes["prefill"], counter), "the refusal to be counted", 10)

    def test_the_audit_passes(self, recipe):
        assert recipe.audit(*AUDITED, start=AT_THE_GATEWAY).status == 0
