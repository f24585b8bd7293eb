"""docs/recipes/litellm.md on real LiteLLM and real engines."""

from contextlib import contextmanager

import pytest

from lab import litellm, sglang, vllm
from tests.engines.calls import call
from tests.engines.recipes.rig import Recipe, assert_chat_is_served
from tests.engines.recipes.turns import TINY, new_turn
from tests.engines.setups import running

pytestmark = pytest.mark.engine

ENGINE, GATEWAY, LITELLM = 30000, 8080, 4000
NO_TEAM = "sk-a-key-with-no-team"
AS_B = {"x-tenant-id": "team-b", "x-litellm-user_api_key_team_id": "team-b"}
# So that the engine answers, and not LiteLLM's cache.
FRESH = {"cache": {"no-cache": True}}


@contextmanager
def stack(folder, engine, callback):
    ports = {ENGINE: engine.url, GATEWAY: None, LITELLM: None}
    settings = {"programs": [litellm.install() / "bin"], "env": litellm.environment()}
    with Recipe("litellm.md", folder, ports, engine.model, **settings) as recipe:
        for variable in ("KVFENCE_SECRET", "KEY_A", "LITELLM_MASTER_KEY"):
            recipe.run(f"export {variable}")
        recipe.edit("teams.py", "TEAMS = {", f"TEAMS = {{{NO_TEAM!r}: None, ")
        if callback == "before_gateway":
            recipe.start("kvfence gateway", GATEWAY, "/readyz")
        else:
            named = f"kvfence.litellm.{callback}" if callback else ""
            recipe.edit("litellm.yaml", "kvfence.litellm.before_gateway", named)
            recipe.edit("litellm.yaml", recipe.url(GATEWAY), engine.url)
        recipe.start("litellm", LITELLM, "/health/liveliness")
        yield recipe


def chat(recipe, key, body):
    url = f"{recipe.url(LITELLM)}/v1/chat/completions"
    return call(url, body, key=recipe.env.get(key, key))


class Stacks:
    @pytest.fixture(scope="class")
    @classmethod
    def recipe(cls, engine, tmp_path_factory):
        with stack(tmp_path_factory.mktemp("litellm"), engine, cls.callback) as running:
            yield running

    def test_chat_is_served(self, recipe):
        assert_chat_is_served(recipe.url(LITELLM), recipe.env["KEY_A"], "chat")

    @pytest.mark.parametrize(
        "trick",
        [{"extra_headers": AS_B}, {"extra_body": {"extra_headers": AS_B}}, {"headers": AS_B}],
        ids=["extra_headers", "extra_body", "headers"],
    )
    def test_naming_another_team_in_the_body_changes_nothing(self, recipe, trick):
        turn = new_turn("chat") | FRESH
        sent = [("KEY_B", turn), ("KEY_B", turn), ("KEY_A", turn | trick), ("KEY_A", turn)]
        assert [chat(recipe, *each).cached > 200 for each in sent] == [False, True, False, True]

    def test_litellms_cache_is_on_and_kept_to_a_team(self, recipe):
        turn = new_turn("chat")
        ours = [chat(recipe, "KEY_A", turn).json["id"] for _ in range(5)]
        assert len(set(ours)) < len(ours)
        assert chat(recipe, "KEY_B", turn).json["id"] not in ours

    def test_a_key_with_no_team_hurts_no_other(self, recipe):
        assert {chat(recipe, NO_TEAM, new_turn("chat")).status for _ in range(10)} == {403}
        assert chat(recipe, "sk-unknown", new_turn("chat")).status == 401
        assert chat(recipe, "KEY_B", new_turn("chat")).status == 200

    def test_the_audit_passes(self, recipe):
        assert recipe.audit().status == 0

    def test_the_audit_fails_with_no_kvfence(self, engine, tmp_path):
        with stack(tmp_path, engine, None) as recipe:
            audit = recipe.audit("--probe=prefix-sharing", "--probe=response-cache")
        assert (audit.status, audit.failed) == (1, {"prefix-sharing", "response-cache"})


class TestTheGatewayThenSglang(Stacks):
    callback = "before_gateway"
    engine = running(sglang.single, "1.0.1", model=TINY, fork=True, context=1024)


class TestAloneThenVllm(Stacks):
    callback = "alone"
    engine = running(vllm.single, "0.33.0", model=TINY, fork=True, context=1024)
