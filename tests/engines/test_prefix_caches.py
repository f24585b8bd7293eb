"""The cache probes on real engines. A class is one set-up."""

import pytest

from lab import llamacpp, sglang, vllm
from tests.engines.calls import call
from tests.engines.setups import running

pytestmark = pytest.mark.engine

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
PREFIX = ("--probe", "prefix-sharing")
KEYS = {"KEY_A": "lab-key-of-a", "KEY_B": "lab-key-of-b"}
KEYED = ("--key-env", "KEY_A", "--key-env", "KEY_B")


def verdicts(report):
    return {f["subject"]: f["verdict"] for f in report["findings"] if f["verdict"] != "skipped"}


@pytest.fixture
def unsalted(tmp_path):
    """Two accounts for an engine with no keys, told apart by a header that it ignores."""
    path = tmp_path / "accounts.toml"
    path.write_text("".join(f'[[account]]\nheaders = {{x-customer = "{n}"}}\n' for n in "ab"))
    return "--config", path


def assert_shared(kvfence_audit, url, accounts, method):
    status, report = kvfence_audit(url, *accounts, *PREFIX, "--route", "chat", env=KEYS)
    evidence = report["findings"][0]["evidence"]
    assert (status, evidence["method"] == "counts") == (1, method == "counts")
    assert method != "counts" or report["cost"]["requests"] <= 30
    return evidence


class TestSglang:
    engine = running(sglang.routed, "0.5.23")

    def test_the_router_drops_the_salt_on_chat(self, engine, kvfence_audit):
        status, report = kvfence_audit(engine.url, "--salted", *PREFIX)
        assert status == 1
        assert verdicts(report) == {COMPLETIONS: "pass", CHAT: "fail", RESPONSES: "fail"}

    def test_the_engine_ignores_the_salt_on_messages(self, engine, kvfence_audit):
        _, report = kvfence_audit(engine.nodes["engine"], "--salted", *PREFIX)
        passes = dict.fromkeys((COMPLETIONS, CHAT, RESPONSES), "pass")
        assert verdicts(report) == passes | {MESSAGES: "fail"}

    def test_unsalted(self, engine, kvfence_audit, unsalted):
        evidence = assert_shared(kvfence_audit, engine.nodes["engine"], unsalted, "counts")
        assert evidence["granularity"] == "token"


class TestSglangWithoutCounts:
    engine = running(sglang.single, "0.5.23", cache_report=False)

    def test_unsalted(self, engine, kvfence_audit, unsalted):
        assert_shared(kvfence_audit, engine.url, unsalted, "timing")

    def test_salted(self, engine, kvfence_audit):
        assert kvfence_audit(engine.url, "--salted", *PREFIX, "--route", "chat")[0] == 0


class TestVllm:
    engine = running(vllm.single, "0.33.0", context=1024, keys=tuple(KEYS.values()))

    def test_every_route_keeps_the_salt(self, engine, kvfence_audit):
        status, report = kvfence_audit(engine.url, *KEYED, "--salted", *PREFIX, env=KEYS)
        assert verdicts(report) == dict.fromkeys((COMPLETIONS, CHAT, RESPONSES, MESSAGES), "pass")
        assert status == 0

    def test_unsalted(self, engine, kvfence_audit):
        evidence = assert_shared(kvfence_audit, engine.url, KEYED, "counts")
        assert evidence["granularity_tokens"] == 128


class TestVllmWithoutCounts:
    engine = running(
        vllm.single, "0.33.0", context=1024, keys=tuple(KEYS.values()), cache_report=False
    )

    def test_unsalted(self, engine, kvfence_audit):
        assert_shared(kvfence_audit, engine.url, KEYED, "timing")


class TestLlamaCpp:
    engine = running(llamacpp.single, keys=tuple(KEYS.values()))

    def test_the_verdict_agrees_with_its_own_count(self, engine, kvfence_audit):
        body = {"messages": [{"role": "user", "content": "Count: " + "seven " * 200}]}
        for key in KEYS.values():
            reply = call(engine.url + CHAT, body | {"max_tokens": 1}, key=key)
        shared = reply.json["timings"]["cache_n"] > 100
        _, report = kvfence_audit(engine.url, *KEYED, *PREFIX, env=KEYS)
        assert verdicts(report)[CHAT] == ("fail" if shared else "pass")
        assert "inconclusive" not in verdicts(report).values()
