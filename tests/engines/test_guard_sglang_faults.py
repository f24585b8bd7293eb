"""Injected faults on real SGLang, with the guard and without. A class is one set-up."""

import pytest

from lab import sglang
from tests.engines import sglang_trials as trials
from tests.engines.sglang_rig import rigged
from tests.engines.sglang_trials import POOL, PROMPT, SHORT_HOLD, TIGHT

pytestmark = pytest.mark.engine


class Unguarded:
    # The idle check would end decode after the use after free, perhaps before its reply left.
    rig = rigged(
        sglang.pair,
        env={**SHORT_HOLD, "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "0"},
        **TIGHT,
    )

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
