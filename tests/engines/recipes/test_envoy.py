"""docs/recipes/envoy.md on real Envoy."""

import http.client
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from lab import envoy, sglang
from tests.engines.calls import Reply
from tests.engines.recipes.rig import Recipe, assert_chat_is_served
from tests.engines.recipes.turns import TINY, new_turn
from tests.engines.setups import running

pytestmark = pytest.mark.engine

ENGINE, GATEWAY, ENVOY = 30000, 8080, 10000
ISSUER, OUTSIDER = (rsa.generate_private_key(65537, 2048) for _ in range(2))


def token(key=ISSUER, **claims):
    usual = {"iss": "https://login.example", "aud": "llm", "exp": int(time.time()) + 86400}
    given = {name: value for name, value in (usual | claims).items() if value is not None}
    return jwt.encode(given, key, "RS256")


def bearer(text):
    return ("Authorization", f"Bearer {text}")


A, B = token(tenant="acme"), token(tenant="globex")
AS_B = ("x-tenant-id", "globex")


@contextmanager
def stack(folder, upstream, *, gateway=True, edit=None):
    ports = {ENGINE: upstream, GATEWAY: None if gateway else upstream, ENVOY: None}
    keys = [jwt.algorithms.RSAAlgorithm.to_jwk(ISSUER.public_key(), as_dict=True)]
    folder.mkdir(exist_ok=True)
    (folder / "jwks.json").write_text(json.dumps({"keys": keys}))
    settings = {"programs": [envoy.install()], "env": {"KEY_A": A, "KEY_B": B}}
    with Recipe("envoy.md", folder, ports, TINY, **settings) as recipe:
        if edit:
            recipe.edit("envoy.yaml", *edit)
        if gateway:
            recipe.run("export KVFENCE_SECRET")
            recipe.start("kvfence gateway", GATEWAY, "/readyz")
        recipe.start("envoy", ENVOY, None)
        yield recipe


def post(recipe, body, *headers):
    """Send the headers as they are, repeats and case included."""
    data = json.dumps(body).encode()
    usual = [("Content-Type", "application/json"), ("Content-Length", len(data))]
    with closing(http.client.HTTPConnection("127.0.0.1", recipe.ports[ENVOY], timeout=90)) as link:
        link.putrequest("POST", "/v1/chat/completions")
        for header in (*usual, *headers):
            link.putheader(*header)
        link.endheaders(data)
        reply = link.getresponse()
        return Reply(reply.status, reply.read().decode())


class TestOnSglang:
    engine = running(sglang.single, "1.0.1", model=TINY, fork=True, context=1024)

    @pytest.fixture(scope="class")
    @classmethod
    def recipe(cls, engine, tmp_path_factory):
        with stack(tmp_path_factory.mktemp("envoy"), engine.url) as running:
            yield running

    def test_chat_is_served(self, recipe):
        assert_chat_is_served(recipe.url(ENVOY), A, TINY)

    def test_anthropics_client_is_served_from_its_tenants_cache(self, recipe):
        def cached(key):
            with anthropic.Anthropic(base_url=recipe.url(ENVOY), api_key=key) as client:
                return (client.messages.create(**turn).usage.cache_read_input_tokens or 0) > 200

        turn = new_turn(TINY)
        assert [cached(key) for key in (A, A, B)] == [False, True, False]

    @pytest.mark.parametrize(
        "headers",
        [
            [AS_B],
            [AS_B, AS_B],
            [("X-Tenant-ID", "globex")],
            [("x_tenant_id", "globex")],
            [("x-tenant-id", "")],
            [("x-kvfence-tenant", "globex")],
            [AS_B, ("Connection", "x-tenant-id")],
        ],
        ids=str,
    )
    def test_no_header_changes_the_tenant(self, recipe, headers):
        turn = new_turn(TINY)
        senders = [[bearer(B)], [bearer(B)], [bearer(A), *headers], [bearer(A)]]
        hits = [post(recipe, turn, *each).cached > 200 for each in senders]
        assert hits == [False, True, False, True]

    def test_a_large_prompt_gets_the_gateways_answer(self, recipe):
        body = {"model": TINY, "messages": [{"role": "user", "content": "a " * 4_000_000}]}
        reply = post(recipe, body, bearer(A))
        assert (reply.status, reply.json["error"]["code"]) == (400, "context_length_exceeded")

    def test_the_audit_passes(self, recipe):
        assert recipe.audit().status == 0

    def test_without_the_gateway_the_audit_fails(self, engine, tmp_path):
        with stack(tmp_path, engine.url, gateway=False) as recipe:
            audit = recipe.audit("--probe=prefix-sharing")
        assert (audit.status, audit.failed) == (1, {"prefix-sharing"})


class Echo(BaseHTTPRequestHandler):
    """Stands where the gateway would, and answers with the tenants that it was told of."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        time.sleep(body.get("seconds", 0))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(self.headers.get_all("x-tenant-id")).encode())


class TestEnvoyItself:
    @pytest.fixture(scope="class")
    @classmethod
    def echo(cls):
        with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            yield f"http://127.0.0.1:{server.server_port}"
            server.shutdown()

    @pytest.fixture(scope="class")
    @classmethod
    def recipe(cls, echo, tmp_path_factory):
        with stack(tmp_path_factory.mktemp("envoy"), echo, gateway=False) as running:
            yield running

    @pytest.mark.parametrize("header", [bearer(A), ("x-api-key", A)], ids=["bearer", "x-api-key"])
    def test_a_token_names_its_tenant(self, recipe, header):
        assert post(recipe, {}, header, AS_B, AS_B).json == ["acme"]

    @pytest.mark.parametrize(
        "claim",
        [
            *(None, "", 42, True, ["globex"], ["acme", "globex"], {"id": "globex"}),
            *(" globex", "globex\n", "globex\0", "acme,globex", "a\r\nx-tenant-id: b", "glöbex"),
        ],
        ids=repr,
    )
    def test_a_claim_that_is_no_plain_name_is_refused(self, recipe, claim):
        assert post(recipe, {}, bearer(token(tenant=claim)), AS_B).status == 403

    def test_a_token_that_is_not_good_is_refused(self, recipe):
        forged = token(OUTSIDER, tenant="globex")
        for headers in (
            [],
            [bearer(forged)],
            [bearer(A), ("x-api-key", forged)],
            [bearer(forged), ("x-api-key", A)],
            [bearer(token(tenant="acme", exp=None))],
            [bearer(token(tenant="acme", exp=1))],
        ):
            assert post(recipe, {}, *headers, AS_B).status == 401
        assert post(recipe, {}, bearer(token(tenant="acme", aud="mail"))).status == 403

    def test_without_the_rbac_rule_a_caller_picks_its_tenant(self, echo, tmp_path):
        edit = ("  rules:\n                policies", "  shadow_rules:\n                policies")
        with stack(tmp_path, echo, gateway=False, edit=edit) as recipe:
            assert post(recipe, {}, bearer(token()), AS_B).json == ["globex"]

    def test_a_slow_reply_outlasts_envoys_default_timeout(self, recipe, echo, tmp_path):
        with ExitStack() as exits:
            edit = (", timeout: 0s", "")
            default = exits.enter_context(stack(tmp_path, echo, gateway=False, edit=edit))
            replies = exits.enter_context(ThreadPoolExecutor()).map(
                lambda each: post(each, {"seconds": 16}, bearer(A)), [recipe, default]
            )
            assert [reply.status for reply in replies] == [200, 504]
