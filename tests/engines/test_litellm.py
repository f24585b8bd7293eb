"""The callbacks on real LiteLLM, with the recipe's files and the simulator behind it."""

import asyncio
import json
import secrets
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
import yaml

from kvfence import sim
from kvfence.salt import derive_salt
from lab import litellm
from tests.docs.pages import ROOT, blocks
from tests.engines.forwarding import forwarding
from tests.gateway.rig import SECRET
from tests.gateway.running import gateway_process

pytestmark = pytest.mark.engine

A, B, USER, NOBODY = (f"sk-lab-key-of-{name}" for name in ("a", "b", "user", "nobody"))
OWNERS = {A: {"team_id": "team-a"}, B: {"team_id": "team-b"}, USER: {"user_id": "ada"}, NOBODY: {}}
HEADER_ONLY = "x-litellm-user_api_key_team_id"
MODEL = "kvfence-simulator"
ROUTES = ["chat/completions", "completions", "responses", "messages", "embeddings"]
RECIPE = list(blocks((ROOT / "docs/recipes/litellm.md").read_text()))


def sample(language):
    return next(text for kind, text in RECIPE if kind == language)


def salt_of(tenant):
    return derive_salt(SECRET.encode(), "cache", tenant, "tenant", "", "")


def gateway(upstream, folder, header):
    text = sample("toml").replace("http://127.0.0.1:30000", upstream).replace(":8080", ":0")
    path = folder / "kvfence.toml"
    path.write_text(text.replace("x-tenant-id", header))
    return gateway_process(path, seconds=60)


@contextmanager
def stack(folder, callback, *, header=None, **general):
    """LiteLLM, then the gateway if it has a `header`, then the simulator."""
    loop, seen = asyncio.new_event_loop(), []

    def wait(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result(90)

    def enter(manager):
        value = wait(manager.__aenter__())
        exits.callback(lambda: wait(manager.__aexit__(None, None, None)))
        return value

    with ExitStack() as exits:
        threading.Thread(target=loop.run_forever, daemon=True).start()
        exits.callback(loop.call_soon_threadsafe, loop.stop)
        simulator = enter(sim.running(sim.SimConfig(salt_dropped_on=frozenset())))
        url = enter(forwarding(simulator.url, lambda body, _: seen.append(body)))
        if header:
            _, url = exits.enter_context(gateway(url, folder, header))
        settings = yaml.safe_load(sample("yaml"))
        params = settings["model_list"][0]["litellm_params"] | {"api_base": f"{url}/v1"}
        settings["model_list"] = [
            {"model_name": name, "litellm_params": params | {"model": f"{name}/{MODEL}"}}
            for name in ("openai", "hosted_vllm", "anthropic")
        ]
        settings["litellm_settings"] |= {
            "callbacks": [f"kvfence.litellm.{callback}"] if callback else [],
            "add_user_information_to_llm_headers": header == HEADER_ONLY,
        }
        settings["general_settings"] = {"forward_client_headers_to_llm_api": True, **general}
        proxy = litellm.configured(settings, OWNERS, folder, {"KVFENCE_SECRET": SECRET})
        url, log = exits.enter_context(proxy), folder / "litellm.log"
        yield SimpleNamespace(url=url, log=log, seen=seen, alone=not header)


def post(stack, key, route, text=None, *, prefix="/v1/", **fields):
    """Return the status, the salts that reached the simulator, and the reply."""
    text = text or secrets.token_hex(8)
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 16}
    body = {
        "completions": {"prompt": text, "max_tokens": 16},
        "responses": {"input": text, "max_output_tokens": 16},
        "embeddings": {"input": [text]},
    }.get(route, chat)
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    headers |= {"x-tenant-id": "team-b", "x-request-id-kvfence": salt_of("team-b")}
    data = json.dumps({"model": "openai", **body, **fields}).encode()
    stack.seen.clear()
    try:
        reply = urlopen(Request(stack.url + prefix + route, data, headers), timeout=60)
    except HTTPError as error:
        reply = error
    with reply:
        content = reply.read().decode()
    sent = [each for each in stack.seen if text in json.dumps(each) and "cache_salt" in each]
    if stack.alone:  # the gateway also sends a prompt to be counted, with no salt
        sent = [each for each in stack.seen if text in json.dumps(each)]
    return reply.status, [each.get("cache_salt") for each in sent], content


def audit(kvfence_audit, stack, probe):
    flags = ("--key-env", "A", "--key-env", "B", "--route", "chat", "--model", "openai")
    env = {"A": A, "B": B, "KVFENCE_CACHE_DELAY": "0.05"}
    return kvfence_audit(stack.url, *flags, "--probe", probe, env=env)[0]


AS_B = {"x-tenant-id": "team-b", "X-Tenant-ID": "team-b", HEADER_ONLY: "team-b"}
IGNORED = [
    {"extra_headers": AS_B},
    {"headers": AS_B, "default_headers": AS_B, "Extra_Headers": AS_B},
    {"extra_body": {"extra_headers": AS_B, "extra_body": {"cache_salt": salt_of("team-b")}}},
    {"provider_specific_header": {"custom_llm_provider": "openai", "extra_headers": AS_B}},
    {"metadata": {"user_api_key_team_id": "team-b"}, "user": "team-b"},
    {"litellm_metadata": {"user_api_key_team_id": "team-b"}},
    {"additional_drop_params": ["extra_body", "extra_headers", "cache_salt"], "drop_params": True},
    {"litellm_trusted_callback_vars": {"headers": ""}, "headers": AS_B},
    {"stream": True},
]


@pytest.fixture(scope="class", params=["before_gateway", "alone"])
def proxy(request, tmp_path_factory):
    header = "x-tenant-id" if request.param == "before_gateway" else None
    with stack(tmp_path_factory.mktemp("litellm"), request.param, header=header) as running:
        yield running


@pytest.fixture(params=ROUTES)
def route(request, proxy):
    if request.param == "embeddings" and not proxy.alone:
        pytest.skip("the gateway does not open the simulator's embeddings, which have no count")
    return request.param


class TestWithTheCallback:
    @pytest.mark.parametrize("model", ["openai", "hosted_vllm"])
    def test_the_body_cannot_change_the_tenant(self, proxy, route, model):
        for fields in [{}, *IGNORED]:
            status, salts, reply = post(proxy, A, route, model=model, **fields)
            assert (status, salts) == (200, [salt_of("team-a")]), (fields, reply)

    def test_a_callers_salt_only_narrows(self, proxy, route):
        theirs = {"cache_salt": salt_of("team-b")}
        for fields in (theirs, {"extra_body": theirs}):
            status, (salt,), _ = post(proxy, A, route, **fields)
            assert status == 200
            assert salt not in (None, salt_of("team-a"), salt_of("team-b"))
        assert post(proxy, A, route, cacheSalt="x")[:2] == (400, [])

    @pytest.mark.parametrize(
        "fields",
        [{}, {"cache": {"namespace": "n"}}, {"cache_key": "k"}],
        ids=["plain", "namespace", "key"],
    )
    def test_a_cached_reply_stays_with_its_team(self, proxy, route, fields):
        text = secrets.token_hex(8)
        assert any(post(proxy, A, route, text, **fields)[:2] == (200, []) for _ in range(10))
        assert post(proxy, B, route, text, **fields)[:2] == (200, [salt_of("team-b")])

    def test_a_key_with_no_team(self, proxy):
        for route in ROUTES:
            assert post(proxy, NOBODY, route)[:2] == (403, [])
        assert post(proxy, USER, ROUTES[0])[:2] == (200, [salt_of("user:ada")])

    @pytest.mark.parametrize("prefix", ["/queue/", "/vllm/v1/"])
    def test_a_route_that_goes_round_the_hook_is_refused(self, proxy, prefix):
        fields = {"model": "hosted_vllm", "extra_headers": AS_B, "priority": 0}
        start = len(proxy.log.read_text())
        status, salts, reply = post(proxy, A, ROUTES[0], prefix=prefix, **fields)
        assert (status >= 400, salts) == (True, []), reply
        assert "one tenant" in reply + proxy.log.read_text()[start:]

    def test_a_provider_that_drops_the_salt_is_refused_when_alone(self, proxy):
        if not proxy.alone:
            pytest.skip("the gateway adds the salt itself")
        assert post(proxy, A, "messages", model="anthropic")[:2] == (400, [])

    @pytest.mark.parametrize("probe", ["response-cache", "prefix-sharing"])
    def test_the_audit_passes(self, proxy, kvfence_audit, probe):
        assert audit(kvfence_audit, proxy, probe) == 0


def test_a_user_that_a_header_can_change_is_no_tenant(tmp_path):
    mappings = [{"header_name": "x-tenant-id", "litellm_user_role": "internal_user"}]
    with stack(tmp_path, "alone", user_header_mappings=mappings) as proxy:
        assert post(proxy, USER, ROUTES[0])[:2] == (403, [])
        assert post(proxy, A, ROUTES[0])[:2] == (200, [salt_of("team-a")])


class TestWithout:
    def test_the_audit_fails(self, tmp_path, kvfence_audit):
        with stack(tmp_path, None) as proxy:
            assert audit(kvfence_audit, proxy, "response-cache") == 1
            assert audit(kvfence_audit, proxy, "prefix-sharing") == 1

    def test_a_forwarded_header_lets_the_body_choose_the_tenant(self, tmp_path):
        with stack(tmp_path, None, header=HEADER_ONLY) as proxy:
            assert post(proxy, A, ROUTES[0])[1] == [salt_of("team-a")]
            trick = {HEADER_ONLY: "team-b"}
            assert post(proxy, A, ROUTES[0], extra_headers=trick)[1] == [salt_of("team-b")]
