"""Named checks, embedded engines, tokenizer workers and events between ranks, on SGLang 1.0.1."""

import json
import os
import re
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

from kvfence.guard.checks import Check
from kvfence.guard.errors import Reason
from lab import LabError, plugins, sglang
from lab.loopback import HOST, free_ports, url
from lab.sglang import layouts, nodes
from tests.engines.calls import call, figure, until
from tests.engines.sglang_rig import assert_refused, rigged

pytestmark = pytest.mark.engine

VERSION, INSIDE = "1.0.1", Path(__file__).with_name("inside")
TINY = {"model": "tiny-llama", "fork": True}
ALONE = {"checks": "admission,require_salt,prefill_hosts", "prefill_hosts": HOST}
SMALL_PAIR = {"context": 1024, "prefill_pool": 512, "decode_pool": 1024}
RESERVED = ["--num-reserved-decode-tokens=64"]
FAKE = {"bootstrap_host": "2.2.2.2", "bootstrap_port": 0, "bootstrap_room": 0}  # never contacted
METRICS = {}  # the address of each embedded node's metrics


def in_force(rig, node):
    """By the metrics, which the log has to agree with."""
    checks = {check for check in Check if rig.figure(f'check{{check="{check}"}}', node)}
    assert checks == {check for check in Check if f" {check}=1" in rig.log(node)}
    return checks


def limit(rig, node):
    return int(re.search(r"max_prompt=(\d+)", rig.log(node))[1])


def alone(rig, node, prompt=24, **fields):
    """The reply of one half, to a request that the other never gets."""
    body = {"input_ids": [40] * prompt, "sampling_params": {"max_new_tokens": 2}}
    body |= {"cache_salt": "a", "bootstrap_host": HOST, "bootstrap_port": 1, "bootstrap_room": 5}
    return rig.call(node, "/generate", body | fields)


class StandAlonePair:
    def test_says_which_checks_are_in_force(self, rig):
        assert in_force(rig, "prefill") == {Check.ADMISSION, Check.REQUIRE_SALT}
        assert in_force(rig, "decode") == {Check.ADMISSION, Check.REQUIRE_SALT, Check.PREFILL_HOSTS}

    def test_serves_the_longest_prompt_that_it_admits(self, rig):
        longest = min(limit(rig, node) for node in rig.cluster.nodes)
        halves = rig.send(longest, 2, rid="longest").halves.values()
        assert [half.result().status for half in halves] == [200, 200]

    @pytest.mark.parametrize("node", ["prefill", "decode"])
    def test_refuses_a_longer_prompt_no_salt_and_a_fake_transfer(self, rig, node):
        assert_refused(alone(rig, node, limit(rig, node) + 1), Reason.TOO_LONG)
        assert_refused(alone(rig, node, cache_salt=None), Reason.NO_SALT)
        assert_refused(alone(rig, node, 1, **FAKE), Reason.TRANSFER_FIELDS)
        assert rig.call(node, "/health_generate").status == 200

    def test_refuses_another_prefill_host(self, rig):
        assert_refused(alone(rig, "decode", bootstrap_host="127.0.0.2"), Reason.PREFILL_HOST)
        assert rig.send(rid="listed").reply.status == 200


def stand_alone(model, modes=(), flags=()):
    options = {"model": model, "modes": modes, "flags": flags, "decode_flags": RESERVED}
    return rigged(sglang.pair, VERSION, "enforce", ALONE, fork=True, **options, **SMALL_PAIR)


class TestAloneOnGlm5OverNixl(StandAlonePair):
    """With a flag that takes every other check away."""

    rig = stand_alone("tiny-glm5", ["mtp", "hicache", "nixl"], ["--enable-streaming-session"])


class TestAloneOnWindows(StandAlonePair):
    rig = stand_alone("tiny-gpt-oss")


class TestAloneOnRecurrentState(StandAlonePair):
    rig = stand_alone("tiny-qwen3-next")


class TestPairWithTagsAndNoSeals:
    """What a refusal offers where only the transfers are not covered."""

    rig = rigged(sglang.pair, VERSION, "enforce", {"checks": "admission,tags,sweep"}, **TINY)

    def test_serves_and_still_finds_a_freed_or_changed_page(self, rig):
        assert in_force(rig, "decode") == {Check.ADMISSION, Check.TAGS, Check.SWEEP}
        assert [rig.send(100, 20).reply.status for _ in range(3)] == [200] * 3
        assert_refused(rig.send_harmed("free", 48, 40).reply, Reason.STALE_TAG)
        assert_refused(rig.send_harmed("change", 48, 200).reply, Reason.OVERWRITTEN)


class Grammars:
    """SGLang queues a request while its grammar compiles, and only then offers it to admission."""

    def send(self, rig, regex, **fields):
        sampling = {"max_new_tokens": 4, "regex": regex}
        return rig.send(sampling_params=sampling, return_logprob=True, **fields)

    def assert_idle(self, rig):
        for node in rig.cluster.nodes:
            until(lambda n=node: rig.call(n, "/flush_cache", {}).status == 200, "idleness", 10)

    def test_a_refused_request_is_seen_once_and_never_runs(self, rig):
        self.assert_idle(rig)
        names = [(n, name) for n in rig.cluster.nodes for name in ("screened_total", "steps_total")]
        before = [rig.figure(name, node) for node, name in names]
        assert self.send(rig, "[a-d]{3}", cache_salt=None).reply.status == 400
        self.assert_idle(rig)
        after = [rig.figure(name, node) for node, name in names]
        assert after == [
            was + (name != "steps_total") for was, (_, name) in zip(before, names, strict=True)
        ]

    def test_a_bad_grammar_leaves_nothing_behind_and_a_sound_one_is_served(self, rig):
        assert self.send(rig, "[a-c").reply.status == 400
        self.assert_idle(rig)
        assert self.send(rig, "[a-c]{3}").reply.status == 200


class TestGrammarsOnANode(Grammars):
    rig = rigged(sglang.single, VERSION, "enforce", {"require_salt": 1})


class TestGrammarsOnAPair(Grammars):
    rig = rigged(sglang.pair, VERSION, "enforce", {"require_salt": 1})


def test_a_refusal_gives_the_setting_that_starts(tmp_path):
    def node(**settings):
        env = plugins.environment("enforce", require_salt=1, **settings)
        flags = ["--enable-streaming-session"]
        return sglang.single(VERSION, env=env, flags=flags, logs=tmp_path, **TINY)

    with pytest.raises(LabError), node():
        pass
    (line,) = re.findall("kvfence guard failed: .*", (tmp_path / "engine.log").read_text())
    assert "--enable-streaming-session is not covered with this value (stops tags, sweep)" in line
    with node(checks=line.partition("set KVFENCE_GUARD_CHECKS=")[2]) as cluster:
        body = {"input_ids": [40] * 9, "sampling_params": {"max_new_tokens": 2}}
        assert_refused(call(f"{cluster.url}/generate", body), Reason.NO_SALT)
        assert call(f"{cluster.url}/generate", body | {"cache_salt": "a"}).status == 200


def embedded(layout):
    """The layout with no router, each node in the embedder and with its own metrics address."""

    @contextmanager
    def run(*args, **options):
        start = layouts._run

        def without_router(servers, _, *rest):
            for (name, (_, argv)), port in zip(servers.items(), free_ports(2), strict=False):
                argv.insert(1, f"KVFENCE_GUARD_METRICS_ADDRESS={HOST}:{port}")
                METRICS[name] = url(port)
            return start(servers, None, *rest)

        with (
            patch.object(nodes.Launcher, "_forked", lambda _: ["-P", str(INSIDE / "embedder.py")]),
            patch.object(layouts, "_run", without_router),
            layout(*args, **options) as cluster,
        ):
            yield cluster

    return run


CHECK = {"input_ids": [1], "sampling_params": {"max_new_tokens": 1}, "stream": True}
WARM_UP = {"input_ids": [0, 1, 2, 3], "sampling_params": {"max_new_tokens": 8}, "stream": True}


class TestEmbeddedNode:
    rig = rigged(embedded(sglang.single), VERSION, "enforce", {"require_salt": 1}, **TINY)

    def test_a_health_check_needs_no_salt_and_shares_no_cache(self, rig):
        for _ in range(2):
            (reply,) = rig.call("engine", "/generate", CHECK | {"input_ids": [40] * 8}).json
            about = reply["meta_info"]
            assert (about["finish_reason"]["type"], about["cached_tokens"]) == ("length", 0)

    @pytest.mark.parametrize("more", [{}, {"stream": True}])
    def test_a_refusal_reaches_the_program(self, rig, more):
        assert_refused(rig.send(cache_salt=None, **more).reply, Reason.NO_SALT)
        assert rig.send(**more).reply.status == 200

    def test_metrics_and_health_can_be_read(self, rig):
        assert call(f"{METRICS['engine']}/health").status == 200
        assert figure(METRICS["engine"], 'kvfence_guard_check{check="tags"}') == 1
        assert figure(METRICS["engine"], 'kvfence_guard_requests_total{outcome="verified"}')


class EmbeddedPair:
    @pytest.mark.parametrize("node", ["prefill", "decode"])
    @pytest.mark.parametrize("probe", [CHECK, WARM_UP], ids=["check", "warm-up"])
    def test_a_probe_passes_and_learns_nothing(self, rig, node, probe):
        assert rig.send().reply.status == 200  # which leaves pages and a first token behind
        asks = probe | FAKE | {"return_logprob": True}
        (reply,) = rig.call(node, "/generate", asks).json
        assert reply["meta_info"].pop("finish_reason")["type"] == "length"
        assert (reply["text"], reply["output_ids"]) == ("", [0])
        assert {*reply["meta_info"]} == {
            "id",
            "prompt_tokens",
            "completion_tokens",
            "cached_tokens",
        }

    @pytest.mark.parametrize("node", ["prefill", "decode"])
    def test_a_larger_fake_transfer_is_refused(self, rig, node):
        assert_refused(alone(rig, node, **FAKE), Reason.TRANSFER_FIELDS)
        assert_refused(alone(rig, node, 1, cache_salt=None), Reason.NO_SALT)


class TestEmbeddedPairAlone(EmbeddedPair):
    rig = rigged(embedded(sglang.pair), VERSION, "enforce", ALONE, **TINY)


class TestEmbeddedPair(EmbeddedPair):
    settings = {"require_salt": 1, "hold_seconds": 0.2, "quarantine_budget": 0}  # noqa: RUF012
    rig = rigged(embedded(sglang.pair), VERSION, "enforce", settings, **TINY)

    def test_a_draining_node_is_unhealthy(self, rig):
        assert call(f"{METRICS['decode']}/health").status == 200
        rig.abort(rig.send_delayed(48))
        until(lambda: call(f"{METRICS['decode']}/health").status == 503, "the drain")
        assert_refused(rig.call("decode", "/generate", CHECK | FAKE), Reason.DRAINING)


class TestTokenizerWorkers:
    options = {"model": "tiny-llama", "modes": ["tokenizers2"]}  # noqa: RUF012
    rig = rigged(sglang.single, VERSION, "enforce", {"require_salt": 1}, **options)

    def test_each_worker_is_guarded(self, rig):
        """The workers share a socket, so enough calls are made at once to reach both."""
        until(lambda: rig.log("engine").count("Application startup complete") == 2, "the workers")
        salted, unsalted = ([rig.send(**f) for _ in range(16)] for f in ({}, {"cache_salt": None}))
        assert {sent.reply.status for sent in salted} == {200}
        assert all(sent.reply.refused(Reason.NO_SALT) for sent in unsalted)
        assert {rig.rejections(Reason.NO_SALT) for _ in range(8)} == {16}
        assert [rig.call("engine", "/health_generate").status for _ in range(3)] == [200] * 3
        assert (rig.requests("verified"), rig.rejections(Reason.NO_SALT)) == (16, 16)


@pytest.mark.parametrize(
    ("model", "mode", "groups"),
    [("tiny-llama", "tp2", 1), ("tiny-mla", "dp2", 2), ("tiny-llama", "pp2", 1)],
)
def test_a_groups_ranks_hear_the_same_events_in_the_same_turns(tmp_path, model, mode, groups):
    points = {"sglang.srt.plugins": {"announcer": "announcer:install"}}
    path = [plugins.distribution("announcer", INSIDE / "announcer", points), plugins.ROOT / "src"]
    env = {"PYTHONPATH": os.pathsep.join(map(str, path)), "ANNOUNCER": str(tmp_path)}
    with sglang.single(VERSION, model=model, modes=[mode], fork=True, env=env) as cluster:
        (tmp_path / "speak").write_text("asleep" if mode == "tp2" else "")
        until(lambda: len(list(tmp_path.glob("*.json"))) == 2, "both ranks to hear every event")
        body = {"input_ids": [40] * 9, "sampling_params": {"max_new_tokens": 2}}
        assert call(f"{cluster.url}/generate", body).status == 200
    heard = {int(path.stem): json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
    (first, one), (second, other) = heard.values()
    assert sorted([first, second]) == ([0, 1] if groups == 1 else [0, 0])
    assert (one == other) is (groups == 1)
    for process, (_, events) in heard.items():
        assert {event[1] for event in events} == ({*heard} if groups == 1 else {process})
        assert [event[2] for event in events if event[1] == process] == list(range(20))
        assert all(on_the_schedulers_thread for *_, on_the_schedulers_thread in events)
