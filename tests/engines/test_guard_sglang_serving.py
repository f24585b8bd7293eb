"""The guard on SGLang under an honest load, on one node, and where it must not start."""

import functools
import os

import pytest

from kvfence.guard.errors import Reason
from lab import LabError, plugins, sglang, workload
from tests.engines import sglang_trials as trials
from tests.engines.calls import until
from tests.engines.sglang_rig import TINY, assert_refused, rigged

pytestmark = pytest.mark.engine

REQUESTS = int(os.environ.get("KVFENCE_ENGINE_REQUESTS", "500"))
POOL = 256
CHUNKED = ["--chunked-prefill-size=64"]
PAIR = {
    "context": POOL,
    "prefill_pool": 2 * POOL,
    "decode_pool": POOL,
    "prefill_flags": CHUNKED,
    "decode_flags": ["--num-reserved-decode-tokens=1"],  # so that it runs out, and retracts
}
MESSAGE = {
    "model": TINY,
    "max_tokens": 2,
    "messages": [{"role": "user", "content": "Hi"}],
}


@functools.cache
def plain_replies(version):
    with sglang.single(version, model=TINY, fork=True, context=POOL, pool=POOL) as engine:
        return workload.greedy(engine.url)


def assert_load_served(rig, requests):
    result = workload.mixed(rig.cluster.url, requests, longest_prompt=160, seconds=900)
    retractions = rig.log(rig.decoder).count("Retract requests")
    print(
        f"\n  {dict(result.outcomes)} in {result.seconds:.0f} s, "
        f"{result.cached_tokens} cached tokens, {retractions} retractions"
    )
    assert set(result.outcomes) == {"ok", "aborted"}, result.errors[:3]
    assert result.cached_tokens > 0
    return retractions


class Honest:
    def test_greedy_replies_are_unchanged(self, rig):
        assert workload.greedy(rig.cluster.url) == plain_replies(self.version)

    def test_no_false_alarm(self, rig):
        retractions = assert_load_served(rig, REQUESTS)
        for node in rig.cluster.nodes:
            hooks, steps = (rig.figure(f"{part}_seconds", node) for part in ("hook", "step"))
            print(f"  {node}: {hooks:.2f} s in hooks, {steps:.0f} s in steps")
            assert rig.figure("violations_total", node) == 0
            assert rig.requests("refused", node) == 0
        assert rig.requests("verified") >= 0.8 * REQUESTS
        assert retractions or rig.decoder == "engine"  # one node evicts its cache instead
        until(lambda: rig.figure("held_slots") == 0, "the aborted transfers' pages")


class TestPair19(Honest):
    version = "0.5.19"
    rig = rigged(sglang.pair, guard="enforce", **PAIR)


class TestPair23(Honest):
    version = "0.5.23"
    rig = rigged(sglang.pair, guard="enforce", **PAIR)


class TestOneNode(Honest):
    version = "0.5.23"
    rig = rigged(
        sglang.single,
        version,
        "enforce",
        {"require_salt": 1},
        context=POOL,
        pool=POOL,
        flags=CHUNKED,
    )

    def test_route_that_loses_the_salt_is_closed(self, rig):
        salted = {**MESSAGE, "cache_salt": "tenant"}
        assert rig.call("engine", "/v1/chat/completions", salted).status == 200
        assert rig.call("engine", "/v1/messages", salted).status in range(400, 500)
        assert_refused(rig.call("engine", "/v1/chat/completions", MESSAGE), Reason.NO_SALT)
        assert rig.rejections(Reason.NO_SALT) == 2

    def test_health_check_id_excuses_nobody(self, rig):
        reply = rig.send(rid="HEALTH_CHECK_0", cache_salt=None).reply
        assert reply.status in range(400, 500)
        assert "kvfence guard" in reply.text
        assert rig.call("engine", "/health").status == 200

    def test_use_after_free_of_cached_pages_is_refused(self, rig):
        trials.assert_use_after_free_caught(rig)


class TestUnguardedPair:
    """The same load has no errors of its own, and the pair's replies are one node's."""

    rig = rigged(sglang.pair, "0.5.23", **PAIR)

    def test_greedy_replies(self, rig):
        assert workload.greedy(rig.cluster.url) == plain_replies("0.5.23")

    def test_load_runs_decode_out_of_memory(self, rig):
        assert assert_load_served(rig, 100) > 0


class TestUncovered:
    def test_offload_to_host_memory_stops_the_engine(self, tmp_path):
        options = {"flags": ["--enable-hierarchical-cache"], "env": plugins.environment("enforce")}
        options |= {"model": TINY, "fork": True, "logs": tmp_path}
        with pytest.raises(LabError), sglang.single("0.5.23", **options):
            pytest.fail("the engine served")
        lines = (tmp_path / "engine.log").read_text().splitlines()
        failures = [line for line in lines if "kvfence guard failed" in line]
        print("\n ", *failures[:1])
        assert any("hierarchical" in line.lower() for line in failures)
