"""Late and failed writes on today's families, on SGLang 1.0.1, with the guard and without."""

import pytest

from lab import sglang
from tests.engines import sglang_trials as trials
from tests.engines.calls import until
from tests.engines.sglang_rig import rigged
from tests.engines.sglang_trials import HOLD_SECONDS, LONG_PROMPT, NO_IDLE_CHECK, SHORT_HOLD, TIGHT

pytestmark = pytest.mark.engine

SETTINGS = {"hold_seconds": HOLD_SECONDS, "quarantine_budget": 0.9}
# No two long prompts fit decode's pool. GLM-5's is five pages, and each takes three.
GLM5 = {"model": "tiny-glm5", "modes": ["mtp"], "context": 320, "decode_pool": 320}
GLM5_NIXL = {**GLM5, "modes": ["mtp", "nixl"]}
QWEN3_NEXT = {
    "model": "tiny-qwen3-next",
    "context": 256,
    "decode_pool": 256,
    "decode_flags": [
        *TIGHT["decode_flags"],
        "--max-running-requests=2",
        "--max-mamba-cache-size=6",
    ],
}


def tight_pair(family, guard=None):
    env = SHORT_HOLD | NO_IDLE_CHECK
    return rigged(sglang.pair, "1.0.1", guard, SETTINGS, env, **{**TIGHT, **family})


class Unguarded:
    def test_late_pages_reach_another_request(self, rig):
        result = trials.late_outcome(rig, "delay", LONG_PROMPT)
        assert (result.reply.status, result.seen["changed"] > 0) == (200, True)

    def test_late_state_reaches_another_request(self, rig):
        result = trials.late_outcome(rig, "delay-state", LONG_PROMPT, self.pool)
        assert (result.reply.status, result.seen["changed_in"]) == (200, [self.state])

    def test_failed_write_of_state_reaches_another_request(self, rig):
        """Last, since Mooncake's prefill then shuns decode for a time."""
        result = trials.late_outcome(rig, "fail-state", LONG_PROMPT, self.pool)
        assert (result.reply.status, result.seen["changed_in"]) == (200, [self.state])


class Guarded:
    @pytest.mark.parametrize("fault", ["delay", "delay-state"])
    def test_late_write_is_kept_out(self, rig, fault):
        quarantined = rig.requests("quarantined")
        result = trials.late_outcome(rig, fault, LONG_PROMPT)
        assert result.reply.status == 200, result.reply
        assert (result.seen["wrong_in"], result.seen["changed_in"]) == ([], [])
        assert (result.seen["changed"], rig.requests("quarantined")) == (0, quarantined + 1)
        until(lambda: rig.figure("held_slots") == 0, "the acknowledgement", 20)

    def test_failed_write_of_state_is_never_taken_as_drained(self, rig):
        """Last, since its pages never come back."""
        failed = rig.send_delayed(LONG_PROMPT, fault="fail-state")
        assert failed.reply.status != 200
        until(lambda: rig.figure("quarantined_slots"), "the quarantine", 20)
        waiting = rig.send(LONG_PROMPT, prefill="prefill2")
        assert rig.reservation(waiting, 2) is None
        rig.land()
        assert rig.figure("held_slots") >= LONG_PROMPT


class TestGlm5MooncakeControl(Unguarded):
    state, pool, rig = "index", "kv", tight_pair(GLM5)


class TestGlm5MooncakeGuarded(Guarded):
    rig = tight_pair(GLM5, "enforce")


class TestGlm5NixlControl(Unguarded):
    state, pool, rig = "index", "kv", tight_pair(GLM5_NIXL)


class TestGlm5NixlGuarded(Guarded):
    rig = tight_pair(GLM5_NIXL, "enforce")


class TestQwen3NextControl(Unguarded):
    state, pool, rig = "state", "state", tight_pair(QWEN3_NEXT)


class HeldState:
    def test_no_request_is_given_a_state_slot_with_a_write_in_flight(self, rig):
        """Short prompts fit beside the held pages, so only the state pool can keep them out."""
        aborted = rig.send_delayed(LONG_PROMPT, fault="delay-state")
        (held,) = rig.reservation(aborted)["pools"]["state"]
        rig.abort(aborted)
        until(lambda: rig.figure("quarantined_slots"), "the quarantine", 20)
        given = []
        while len(set(given)) == len(given):  # once round the pool
            sent = rig.send(prefill="prefill2")
            given += rig.reservation(sent)["pools"]["state"]
            assert sent.reply.status == 200
        rig.land()
        until(lambda: rig.figure("held_slots") == 0, "the acknowledgement", 20)
        assert held not in given


class TestQwen3NextGuarded(Guarded, HeldState):
    rig = tight_pair(QWEN3_NEXT, "enforce")
