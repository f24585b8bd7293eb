"""`kvfence check` and `kvfence gate` on live SGLang pairs whose prefill pool is too small."""

import json
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from lab import models, sglang
from tests.engines.calls import call
from tests.engines.setups import running
from tests.engines.sglang_rig import rigged

pytestmark = pytest.mark.engine

POOLS = {"context": 2048, "prefill_pool": 512, "decode_pool": 2048}


def kvfence(*arguments):
    command = [sys.executable, "-m", "kvfence", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def check(pair, *more):
    done = kvfence("check", pair.nodes["prefill"], pair.nodes["decode"], *more, "--format", "json")
    assert done.returncode == 1, done.stderr
    return json.loads(done.stdout)["findings"]


def failed(findings):
    return {finding["id"] for finding in findings if finding["verdict"] == "fail"}


def complete(pair, tokens, timeout):
    body = {"model": models.default(), "prompt": " a" * tokens, "max_tokens": 2}
    return call(f"{pair.url}/v1/completions", body, timeout)


def send_long_prompt(pair, timeout):
    """Send 600 tokens through the router, and return the id under which prefill refused them."""
    with suppress(TimeoutError):
        complete(pair, 600, timeout)
    log = (pair.logs / "prefill.log").read_text()
    refused = re.findall(r"Input length \(600 tokens\).*rid='(\w+)'", log)
    assert refused
    return refused[0]


def assert_gates(pair):
    prefill, decode = (kvfence("gate", pair.nodes[role]) for role in ("prefill", "decode"))
    assert (prefill.returncode, decode.returncode) == (1, 0), (prefill, decode)
    assert kvfence("gate", pair.url).returncode == 3


class TestAffected:
    pair = running(sglang.pair, "0.5.19", **POOLS)

    def test_urls_alone(self, pair):
        ids = failed(check(pair))
        assert ids >= {"pool-below-context", "engine-advisory"}
        assert "past-exposure" not in ids

    def test_logs_name_the_exposed_request(self, pair):
        request_id = send_long_prompt(pair, timeout=60)
        findings = check(pair, pair.logs)
        assert failed(findings) >= {"pool-below-context", "engine-advisory", "past-exposure"}
        exposures = [f for f in findings if (f["id"], f["verdict"]) == ("past-exposure", "fail")]
        assert request_id in json.dumps([finding["evidence"] for finding in exposures])

    def test_gate(self, pair):
        assert_gates(pair)


class TestPatched:
    pair = running(sglang.pair, "0.5.23", **POOLS)

    def test_a_refusal_is_no_exposure(self, pair):
        send_long_prompt(pair, timeout=5)  # decode waits for pages that never come
        ids = failed(check(pair, pair.logs))
        assert "pool-below-context" in ids
        assert "past-exposure" not in ids

    def test_gate(self, pair):
        assert_gates(pair)


class TestDecodeReserve:
    pair = running(sglang.pair, "0.5.23", context=768, prefill_pool=2048, decode_pool=768)

    def test_the_room_that_it_names_is_exact(self, pair):
        findings = check(pair)
        assert "pool-below-context" not in failed(findings)
        (room,) = (f["evidence"]["room"] for f in findings if f["id"] == "decode-reserve")
        assert complete(pair, room, timeout=60).status == 200
        with pytest.raises(TimeoutError):
            complete(pair, room + 1, timeout=20)


class TestGuarded:
    rig = rigged(sglang.pair, "0.5.19", "enforce", model=models.default(), **POOLS)

    def test_the_guard_clears_only_what_it_stops(self, rig):
        pair = rig.cluster
        assert complete(pair, 600, timeout=60).status == 400
        findings = check(pair, pair.logs)
        cleared = {"past-exposure", "deferred-release", "decode-reserve"}
        assert {f["verdict"] for f in findings if f["id"] in cleared} == {"pass"}
        assert failed(findings) >= {"engine-advisory"}
