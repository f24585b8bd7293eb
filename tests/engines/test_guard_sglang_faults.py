"""Injected faults on real SGLang, with the guard and without. A class is one set-up."""

import json
import socket
import subprocess
import sys

import pytest

from kvfence.guard.errors import Reason
from lab import sglang
from lab.loopback import HOST
from tests.engines import sglang_trials as trials
from tests.engines.calls import until
from tests.engines.sglang_rig import assert_refused, rigged
from tests.engines.sglang_trials import HOLD_SECONDS, POOL, PROMPT, SHORT_HOLD, TIGHT

pytestmark = pytest.mark.engine


class Unguarded:
    rig = rigged(sglang.pair, env=SHORT_HOLD | trials.NO_IDLE_CHECK, **TIGHT)

    def test_the_witness_sees_nothing_without_a_fault(self, rig):
        rig.assert_serves()
        rig.assert_serves(prefill="prefill2")

    def test_late_write_overwrites(self, rig):
        assert trials.late_writes(rig) == (10, 0)

    def test_flipped_byte_is_served(self, rig):
        result = trials.flipped_byte(rig)
        assert (result.reply.status, result.seen["wrong"]) == (200, 1)

    def test_changed_byte_is_served(self, rig):
        result = trials.changed_byte(rig)
        assert (result.reply.status, result.seen["changed"]) == (200, 1)

    def test_changed_byte_is_streamed(self, rig):
        assert trials.tokens_after_change(rig)[1] == 10

    @pytest.mark.parametrize("prefix", ["", "HEALTH_CHECK_"])
    def test_fake_transfer_reads_stale_pages(self, rig, prefix):
        result = trials.fake_transfer(rig, prefix)
        assert (result.reply.status, result.seen["unwritten"]) == (200, 24)

    def test_freed_pages_keep_their_bytes(self, rig):
        assert trials.dirty_slots(rig, POOL) == PROMPT

    def test_use_after_free_is_served(self, rig):
        """Last, since it leaves the allocator's books wrong."""
        victim, taker = trials.use_after_free(rig)
        assert (victim.reply.status, victim.seen["shared_with"]) == (200, [taker.rid])
        assert victim.seen["changed"] > 0


class TestUnguarded19(Unguarded):
    version = "0.5.19"


class TestUnguarded23(Unguarded):
    version = "0.5.23"


class Guarded:
    # The budget of 96 slots holds one prompt of a late write, and not the last test's.
    rig = rigged(
        sglang.pair,
        guard="enforce",
        settings={"hold_seconds": HOLD_SECONDS, "quarantine_budget": 0.6, "prefill_hosts": HOST},
        env=SHORT_HOLD,
        **TIGHT,
    )

    def test_serves_and_says_so(self, rig):
        verified = rig.requests("verified")
        rig.assert_serves()
        rig.assert_serves(prefill="prefill2")
        assert (rig.requests("verified") - verified, rig.requests("refused")) == (2, 0)
        for node in rig.cluster.nodes:
            assert "kvfence guard active: mode=enforce" in rig.log(node)
            assert rig.call(node, "/health").status == 200

    def test_check_reads_the_metrics(self, rig):
        command = [sys.executable, "-m", "kvfence", "check", *rig.cluster.nodes.values()]
        done = subprocess.run([*command, "--format=json"], capture_output=True, timeout=120)
        findings = json.loads(done.stdout)["findings"]
        (finding,) = (f for f in findings if f["id"] == "guard-inactive")
        assert (finding["verdict"], len(finding["evidence"]["nodes"])) == ("pass", 3)

    def test_late_write_is_kept_out(self, rig):
        assert trials.late_writes(rig) == (0, 10)
        assert rig.requests("quarantined") == 10
        assert (rig.figure("held_slots"), rig.figure("quarantined_slots")) == (0, 0)

    def test_held_pages_survive_a_flush(self, rig):
        def flush():
            assert rig.call("decode", "/flush_cache", {}).status in (200, 400)
            assert rig.figure("held_slots") == PROMPT

        def flush_hold_and_quarantine():
            until(lambda: rig.figure("held_slots"), "the hold")
            flush()
            until(lambda: rig.figure("quarantined_slots"), "the quarantine")
            flush()

        assert trials.late_write(rig, flush_hold_and_quarantine) == (200, 0)
        assert rig.figure("held_slots") == 0

    def test_flipped_byte_is_refused(self, rig):
        result = trials.flipped_byte(rig)
        assert_refused(result.reply, Reason.BAD_SEAL)
        assert (result.seen, rig.violations(Reason.BAD_SEAL)) == (None, 1)
        rig.assert_serves(prompt=PROMPT)

    def test_sweep_finds_a_changed_byte(self, rig):
        assert_refused(trials.changed_byte(rig).reply, Reason.OVERWRITTEN)
        assert rig.violations(Reason.OVERWRITTEN) == 1
        rig.assert_serves(prompt=PROMPT)

    @pytest.mark.parametrize("prefix", ["", "HEALTH_CHECK_"])
    def test_fake_transfer_is_refused(self, rig, prefix):
        result = trials.fake_transfer(rig, prefix)
        assert result.reply.status in range(400, 500)
        assert "kvfence guard" in result.reply.text
        assert result.seen is None
        assert rig.call("decode", "/health").status == 200

    def test_unlisted_prefill_host_is_never_contacted(self, rig):
        with socket.create_server((HOST, 0)) as listener:
            listener.setblocking(False)
            port = listener.getsockname()[1]
            # The same machine, by a name that the list lacks.
            fields = {"bootstrap_host": "localhost", "bootstrap_port": port, "bootstrap_room": 7}
            sent = rig.send(prefill=None, **fields)
            assert_refused(sent.reply, Reason.PREFILL_HOST)
            assert rig.reservation(sent, 2) is None
            with pytest.raises(BlockingIOError):
                listener.accept()
        rig.assert_serves()

    def test_use_after_free_is_refused(self, rig):
        trials.assert_use_after_free_caught(rig)

    def test_budget_trips_with_prefill_killed(self, rig):
        """Last, since it ends two nodes. A transfer under way keeps decode up to be asked."""
        bystander = rig.send_delayed(8, prefill="prefill2")
        lost = rig.send_delayed(110)
        rig.cluster.kill("prefill")
        until(lambda: rig.cluster.exit_status("prefill"), "prefill to die")
        rig.abort(lost)
        until(lambda: rig.figure("draining"), "the budget to trip")
        health, quarantined = rig.call("decode", "/health"), rig.figure("quarantined_slots")
        assert (health.status, quarantined) == (503, 110)
        assert Reason.DRAINING.message in health.text
        assert rig.cluster.exit_status("decode") is None
        rig.land()
        assert bystander.reply.status == 200
        status = until(lambda: rig.cluster.exit_status("decode"), "decode to exit with an error")
        print(f"\n  {quarantined:g} slots in quarantine: /health 503, then exit status {status}")


class TestGuarded19(Guarded):
    version = "0.5.19"


class TestGuarded23(Guarded):
    version = "0.5.23"


class TestObserving:
    # With SGLang's default of 512 reserved tokens, this pool would hold no prompt at all.
    reserve = ("--num-reserved-decode-tokens=16",)
    rig = rigged(
        sglang.pair, "0.5.23", "observe", context=POOL, decode_pool=512, decode_flags=reserve
    )

    @pytest.mark.parametrize(
        ("trial", "reason"),
        [(trials.flipped_byte, Reason.BAD_SEAL), (trials.changed_byte, Reason.OVERWRITTEN)],
    )
    def test_only_counts(self, rig, trial, reason):
        assert rig.violations(reason) == 0
        result = trial(rig)
        assert (result.reply.status, result.seen["wrong"] + result.seen["changed"]) == (200, 1)
        assert (rig.violations(reason), rig.requests("refused")) == (1, 0)
        assert "kvfence guard would refuse" in rig.log("decode")
        assert rig.figure('active{mode="observe"}') == 1
