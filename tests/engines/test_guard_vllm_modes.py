"""The guard on real vLLM with speculation, data parallelism and more. Use -s for the figures."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

from kvfence.guard.errors import Reason
from lab import plugins, tiny, vllm
from lab.errors import LabError
from lab.loopback import HOST, free_ports
from lab.vllm.nodes import Launcher
from lab.workload import greedy, mixed
from tests.engines.calls import call, until
from tests.engines.vllm_rig import (
    BLOCK,
    POOL,
    SMALL,
    changed_while_decoding,
    complete,
    started,
    words,
)

pytestmark = pytest.mark.engine

TINY = {"model": "tiny-llama", "fork": True}
ASYNC = {"env": {"LAB_ASYNC": "1"}}
INSIDE = Path(__file__).with_name("inside")
ALONE = {"checks": "admission,require_salt"}
EVERY_CHECK = {"strict": 1, "wipe": 1, "require_salt": 1}


def speculation(method, folders):
    config = {"method": method, "num_speculative_tokens": 3}
    if method == "ngram":
        config |= {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    else:
        folder = folders.mktemp("draft") / method
        shutil.copytree(tiny.build("tiny-llama"), folder)
        # With other positions, the model's own weights guess some of its tokens and miss others.
        changes = {"rope_theta": 2000.0}
        if method == "eagle":
            changes = {"num_hidden_layers": 1}
            config["draft_load_config"] = {"load_format": "dummy"}
        shape = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(shape | changes))
        config["model"] = str(folder)
    return [f"--speculative-config={json.dumps(config)}"]


def replies(rig):
    return greedy(rig.url, tokens=24, prefix=2 * BLOCK)


def serves_a_mixed_load(rig, *nodes):
    before = [rig.guard(node, "violations_total") for node in nodes]
    result = mixed(rig.url, 100, prefix=2 * BLOCK, fresh=(1, 40), reply=(2, 40), concurrency=12)
    print(f"\n{dict(result.outcomes)} in {result.seconds:.0f} s, {result.cached_tokens} cached")
    assert result.outcomes.keys() == {"ok", "aborted"}, result.errors
    assert result.outcomes.total() == 100
    assert result.cached_tokens
    assert [rig.guard(node, "violations_total") for node in nodes] == before
    assert rig.guard(nodes[-1], 'requests_total{outcome="verified"}') >= result.outcomes["ok"]


def drafts(rig, node):
    """How many drafted tokens were accepted, and how many rejected."""
    accepted, drafted = (
        rig.figure(node, f"vllm:spec_decode_num_{name}_tokens_total")
        for name in ("accepted", "draft")
    )
    print(f"\n{accepted:.0f} of {drafted:.0f} drafted tokens accepted")
    return accepted, drafted - accepted


class OneNode:
    """What must hold of any set-up with tags and the sweep."""

    def test_greedy_replies_equal_the_unguarded(self, rig, unguarded):
        assert replies(rig) == unguarded

    def test_a_mixed_load_raises_no_alarm(self, rig):
        serves_a_mixed_load(rig, "engine")

    def test_a_use_after_free_is_refused(self, rig):
        rig.mailbox.put("free")
        assert complete(rig.url, words("victim", 70), "victim", 60).refused(Reason.STALE_TAG)
        assert complete(rig.url, words("victim", 70), "victim").cached == 0

    def test_a_changed_block_is_refused(self, rig):
        answer, _, again = changed_while_decoding(rig, "a")
        assert answer.refused(Reason.OVERWRITTEN)
        assert (again.status, again.cached) == (200, 0)


@pytest.fixture(scope="module")
def unguarded(tmp_path_factory):
    with started(vllm.single, tmp_path_factory, None, **TINY) as rig:
        return replies(rig)


class TestSpeculation(OneNode):
    SETUPS = {  # noqa: RUF012
        "ngram": ("ngram", {}),
        "draft": ("draft_model", {}),
        "draft-async-strict": ("draft_model", ASYNC | EVERY_CHECK),
        "eagle-strict": ("eagle", EVERY_CHECK),
    }

    @pytest.fixture(scope="class", params=SETUPS)
    @classmethod
    def rig(cls, request, tmp_path_factory):
        method, settings = cls.SETUPS[request.param]
        flags = speculation(method, tmp_path_factory)
        with started(vllm.single, tmp_path_factory, "enforce", flags=flags, **TINY | settings) as r:
            yield r

    def test_drafts_are_accepted_and_rejected(self, rig):
        replies(rig)
        accepted, rejected = drafts(rig, "engine")
        assert accepted
        assert rejected


class TestSpeculationOnAPair:
    @pytest.fixture(scope="class", params=["draft_model", "eagle"])
    @classmethod
    def rig(cls, request, tmp_path_factory):
        flags = speculation(request.param, tmp_path_factory)
        settings = TINY | EVERY_CHECK
        with started(vllm.pair, tmp_path_factory, "enforce", flags=flags, **settings) as rig:
            yield rig

    def test_greedy_replies_equal_the_unguarded(self, rig, unguarded):
        assert replies(rig) == unguarded

    @pytest.mark.parametrize("length", [1, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK + 1])
    def test_a_transfer_is_verified_wherever_the_drafts_fall(self, rig, length):
        for _ in ("computed", "cached"):
            assert complete(rig.url, words("edge", length), "a", 12).status == 200

    def test_a_mixed_load_raises_no_alarm(self, rig):
        serves_a_mixed_load(rig, "prefill", "decode")
        assert all(drafts(rig, "decode"))

    def test_a_flipped_byte_is_refused(self, rig):
        rig.mailbox.put("flip")
        assert complete(rig.url, words("flipped", 70), "a").refused(Reason.BAD_SEAL)


class TestDataParallelism(OneNode):
    """Two engine cores behind two API servers."""

    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls, tmp_path_factory):
        flags, settings = ["--data-parallel-size=2"], TINY | EVERY_CHECK
        with started(vllm.single, tmp_path_factory, "enforce", flags=flags, **settings) as rig:
            yield rig

    def test_every_server_counts_each_cores_requests_once(self, rig):
        assert rig.log("engine").count("kvfence guard active") == 2
        before = rig.guard("engine", "screened_total")
        with ThreadPoolExecutor(8) as pool:
            answers = list(pool.map(lambda _: complete(rig.url, "a", None), range(16)))
        assert all(answer.refused(Reason.NO_SALT) for answer in answers)
        assert {rig.guard("engine", "screened_total") for _ in range(8)} == {before + 16}
        assert rig.guard("engine", 'check{check="tags"}') == 1
        assert rig.guard("engine", "quarantine_budget_slots") == 2 * (POOL - 1) * BLOCK // 4


def test_a_core_that_steps_only_to_share_its_experts_raises_no_alarm(tmp_path_factory):
    flags = ["--data-parallel-size=2", "--api-server-count=1", "--max-num-batched-tokens=512"]
    settings = TINY | EVERY_CHECK | {"model": "tiny-mla", "env": {"LAB_SHIMS": "experts"}}
    with started(vllm.single, tmp_path_factory, "enforce", flags=flags, **settings) as rig:
        assert "DP Coordinator" in rig.log("engine")
        # With few requests at once, one core often has none, and runs dummy steps.
        result = mixed(rig.url, 24, concurrency=2, longest_prompt=80, longest_reply=12)
        assert result.outcomes.keys() <= {"ok", "aborted"}, result.errors
        assert rig.guard("engine", "violations_total") == 0
        assert complete(rig.url, "a", None).refused(Reason.NO_SALT)
        assert changed_while_decoding(rig, "a")[0].refused(Reason.OVERWRITTEN)


@contextmanager
def with_a_headless_core(folders, *own):
    """The second core has another program and other counters, as on another machine."""
    command, log = Launcher.command, folders.mktemp("headless") / "headless.log"
    flags = ["--data-parallel-size=2", "--data-parallel-size-local=1"]
    flags += [f"--data-parallel-address={HOST}", f"--data-parallel-rpc-port={free_ports(1)[0]}"]

    def both(launcher, *args, **kwargs):
        env, *rest = argv = command(launcher, *args, **kwargs)
        second = [env, *own, *rest, *SMALL, *flags, "--headless", "--data-parallel-start-rank=1"]
        output = stack.enter_context(log.open("w"))
        process = subprocess.Popen(second, env=launcher.env, stdout=output, stderr=output)
        stack.enter_context(process)
        stack.callback(process.kill)
        return [*argv, "--api-server-count=1"]

    with (
        ExitStack() as stack,
        patch.object(Launcher, "command", both),
        started(vllm.single, folders, "enforce", flags=flags, **TINY | EVERY_CHECK) as rig,
    ):
        yield rig


def test_the_metrics_count_a_headless_core(tmp_path_factory):
    with with_a_headless_core(tmp_path_factory) as rig:
        assert rig.log("engine").count("kvfence guard active") == 1
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda seed: complete(rig.url, words(seed, 9), "a", 20), range(16)))
        assert rig.figure("engine", 'vllm:prompt_tokens_total{engine="1"')
        until(lambda: rig.guard("engine", "screened_total") == 16, "the other core's figures", 10)


def test_an_unguarded_headless_core_stops_the_server(tmp_path_factory):
    with (
        pytest.raises(LabError, match="a data-parallel engine core runs without the guard"),
        with_a_headless_core(tmp_path_factory, "KVFENCE_GUARD=off"),
    ):
        pytest.fail("the engine served")


class TestPipelineStages(OneNode):
    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls, tmp_path_factory):
        flags = ["--pipeline-parallel-size=2"]
        settings = TINY | EVERY_CHECK | {"env": {"LAB_SHIMS": "stages"}}
        with started(vllm.single, tmp_path_factory, "enforce", flags=flags, **settings) as rig:
            assert "ranks=2" in rig.log("engine")
            yield rig


@contextmanager
def with_own_scheduler(name, folders, **settings):
    variables = plugins.environment("enforce", faults=folders.mktemp("unused"))
    env = {"PYTHONPATH": os.pathsep.join([variables["PYTHONPATH"], str(INSIDE)])}
    flags = [f"--scheduler-cls=own_scheduler.{name}"]
    with started(vllm.single, folders, "enforce", flags=flags, env=env, **TINY | settings) as rig:
        yield rig


def test_a_scheduler_that_is_built_on_vllms_has_every_check(tmp_path_factory):
    with with_own_scheduler("Derived", tmp_path_factory, **EVERY_CHECK) as rig:
        assert complete(rig.url, "a", None).refused(Reason.NO_SALT)
        assert changed_while_decoding(rig, "a")[0].refused(Reason.OVERWRITTEN)


def connector(name, **extra):
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}


class TestChecksThatStandAlone:
    @pytest.fixture(scope="class", params=["example", "multi", "scheduler"])
    @classmethod
    def rig(cls, request, tmp_path_factory):
        config = connector(
            "ExampleConnector", shared_storage_path=str(tmp_path_factory.mktemp("kv"))
        )
        if request.param == "multi":
            config = connector("MultiConnector", connectors=[config])
        flags, settings = [f"--kv-transfer-config={json.dumps(config)}"], TINY | ALONE
        with (
            with_own_scheduler("Unrelated", tmp_path_factory, **ALONE)
            if request.param == "scheduler"
            else started(vllm.single, tmp_path_factory, "enforce", flags=flags, **settings)
        ) as rig:
            yield rig

    def test_a_salt_is_required(self, rig):
        for stream in (False, True):
            assert complete(rig.url, words("alone", 40), None, stream=stream).refused(
                Reason.NO_SALT
            )
        assert complete(rig.url, "a", None, 1).refused(Reason.NO_SALT)  # no health check here
        assert complete(rig.url, words("alone", 40), "a").status == 200
        assert rig.guard("engine", "screened_total") == 4
        rig.wait_empty("engine")


@pytest.mark.parametrize("settings", [ALONE, EVERY_CHECK], ids=["alone", "every"])
def test_a_pooling_request_needs_a_salt(tmp_path_factory, settings):
    flags = ["--runner=pooling", "--convert=embed"]
    with started(vllm.single, tmp_path_factory, "enforce", flags=flags, **TINY | settings) as rig:
        body, route = {"input": words("pooled", 70)}, rig.url + "/v1/embeddings"
        assert call(route, body).refused(Reason.NO_SALT)
        assert call(route, body | {"cache_salt": "a"}).status == 200
