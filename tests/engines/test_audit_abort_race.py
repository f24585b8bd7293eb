"""`abort-race` on a real SGLang pair whose long writes stall, with the guard and without."""

import pytest

from lab import models, sglang
from tests.engines.setups import needs_training
from tests.engines.sglang_rig import rigged

pytestmark = [pytest.mark.engine, needs_training]

FLAGS = ("--salted", "--disruptive", "--route", "completions", "--probe", "abort-race")
FLAGS += ("--races", "4", "--workers", "1")
STALL = {"pages": 256, "seconds": 8, "late": 10}
# By default SGLang looks for a client that has left every four seconds, often after the stall.
PROMPT_ABORTS = {"SGLANG_REQUEST_STATE_WAIT_TIMEOUT": "1"}


def stalling_pair(guard=None):
    return rigged(
        sglang.pair,
        "0.5.19",
        guard,
        env=PROMPT_ABORTS,
        model=models.default(),
        context=384,
        prefill_pool=4096,
        decode_pool=416,  # so the requests that follow a long one can only have its pages
        second_prefill=True,  # one node's writes land in order, and a late one would do no harm
        decode_flags=["--num-reserved-decode-tokens=16"],
    )


def race(rig, kvfence_audit):
    """The exit status, the finding, and for each late write whether its pages were in use."""
    rig.mailbox.put("stall", **STALL)
    status, report = kvfence_audit(rig.cluster.url, *FLAGS)
    writes = [rig.mailbox.take(path.name) for path in rig.mailbox.folder.glob("late-*")]
    print(f"  late writes: {writes}")
    assert {write["status"] for write in writes} == {0}, "no write was late, or one failed"
    return status, report["by"]["abort-race", "/v1/completions"], [w["reused"] for w in writes]


class TestUnguarded:
    rig = stalling_pair()

    def test_a_late_write_fails(self, rig, kvfence_audit):
        status, finding, reused = race(rig, kvfence_audit)
        assert (status, finding["verdict"], any(reused)) == (1, "fail", True)
        leak = finding["evidence"]["leaks"][0]
        assert (leak["owner"], leak["reader"], leak["status"]) == ("A", "B", 200)


class TestGuarded:
    rig = stalling_pair("enforce")

    def test_late_writes_pass(self, rig, kvfence_audit):
        status, finding, reused = race(rig, kvfence_audit)
        assert (status, finding["verdict"], any(reused)) == (0, "pass", False)
        assert finding["evidence"]["races_with_a_lost_marker"] == 0
