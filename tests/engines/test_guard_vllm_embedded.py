"""The guard in a program that embeds vLLM, with requests of the shapes in Dynamo's worker."""

import os
from pathlib import Path
from unittest.mock import patch

import pytest

from kvfence.guard.errors import Reason
from lab import vllm
from lab.loopback import HOST, free_ports, url
from lab.vllm.nodes import Launcher
from tests.engines.calls import call, figure, until
from tests.engines.vllm_rig import BLOCK, started

pytestmark = pytest.mark.engine

INSIDE = Path(__file__).with_name("inside")
PROMPT = list(range(10, 16 + 2 * BLOCK))
FOR_DECODE = {"do_remote_decode": True, "do_remote_prefill": False, "remote_block_ids": None}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    """A pair. `metrics` has each node's own address for the guard's figures."""
    command, ports = Launcher.command, free_ports(2)

    def embedded(launcher, *args, **kwargs):
        env, *rest = command(launcher, *args, **kwargs)
        rest[rest.index("vllm.entrypoints.cli.main")] = "vllm_embedder"
        rest = [f"{x}{os.pathsep}{INSIDE}" if x.startswith("PYTHONPATH=") else x for x in rest]
        address = f"KVFENCE_GUARD_METRICS_ADDRESS={HOST}:{next(unused)}"
        return [env, address, *rest]

    unused, settings = iter(ports), {"model": "tiny-llama", "fork": True, "require_salt": 1}
    with (
        patch.object(Launcher, "command", embedded),
        started(vllm.pair, tmp_path_factory, "enforce", **settings) as rig,
    ):
        rig.metrics = dict(zip(("prefill", "decode"), map(url, ports), strict=True))
        yield rig


def send(rig, node, tokens, salt, fields=None, **sampling):
    sampling = {"max_tokens": 4, **sampling}
    sampling |= {"extra_args": {"kv_transfer_params": fields}} if fields else {}
    body = {"token_ids": tokens, "salt": salt, "sampling": sampling}
    return call(rig.nodes[node] + "/generate", body)


def prefill(rig, salt):
    return send(rig, "prefill", PROMPT, salt, FOR_DECODE, max_tokens=1).json["kv_transfer_params"]


def is_empty(rig, node):
    return call(rig.nodes[node] + "/reset", {}).json


def test_a_transfer_is_verified(rig):
    verified = 'kvfence_guard_requests_total{outcome="verified"}'
    before = figure(rig.metrics["decode"], verified)
    reply = send(rig, "decode", PROMPT, "a", prefill(rig, "a"))
    assert figure(rig.metrics["decode"], verified) == before + 1
    assert reply.json["tokens"] == send(rig, "decode", PROMPT, "alone").json["tokens"]
    assert call(rig.metrics["decode"] + "/health").status == 200


def test_a_damaged_transfer_reaches_the_program_as_a_callers_error(rig):
    rig.mailbox.put("flip")
    assert send(rig, "decode", PROMPT, "b", prefill(rig, "b")).refused(Reason.BAD_SEAL)
    assert send(rig, "decode", PROMPT, "b").json["cached"] == 0


def test_so_does_a_block_that_is_freed_in_mid_reply(rig):
    rig.mailbox.put("free")
    assert send(rig, "decode", PROMPT, "c", max_tokens=40).refused(Reason.STALE_TAG)


@pytest.mark.parametrize("node", ["prefill", "decode"])
def test_a_health_check_needs_no_salt(rig, node):
    assert len(send(rig, node, [1], None, max_tokens=1).json["tokens"]) == 1


@pytest.mark.parametrize(
    ("tokens", "more"),
    [([1] * 9, {}), ([1], {"max_tokens": 2}), ([1], {"fields": FOR_DECODE})],
)
def test_any_other_request_does(rig, tokens, more):
    assert send(rig, "prefill", tokens, None, **{"max_tokens": 1} | more).refused(Reason.NO_SALT)


def test_a_request_that_vllm_rejects_frees_its_own_blocks_on_prefill_and_no_others(rig):
    until(lambda: is_empty(rig, "prefill"), "prefill to free every block", 10)
    fields = prefill(rig, "d")
    assert send(rig, "decode", PROMPT, "other", fields, logprobs=99).status == 400
    with pytest.raises(AssertionError):
        until(lambda: is_empty(rig, "prefill"), "a notice", 1.5)
    assert send(rig, "decode", PROMPT, "d", fields, logprobs=99).status == 400
    until(lambda: is_empty(rig, "prefill"), "the notice", 5)
