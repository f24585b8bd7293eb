"""The guard on real vLLM with several cache groups, and with unequal tensor parallelism."""

import pytest

from kvfence.guard.errors import Reason
from lab import vllm
from lab.workload import greedy, mixed
from tests.engines.calls import call
from tests.engines.vllm_rig import (
    BLOCK,
    complete,
    generated,
    started,
    use_after_free,
    words,
    written_blocks,
)

pytestmark = pytest.mark.engine

# Each has two groups. Gemma's window is one block.
LAYOUTS = {"tiny-gemma3": "mha+window", "tiny-nemotron-h": "mha+state"}
SETUP = {
    "fork": True,
    "env": {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"},  # NIXL sends state only in this layout
}
PREFIX = 3 * BLOCK


def violations(rig):
    return [rig.guard(node, "violations_total") for node in rig.nodes]


def serves_a_mixed_load(rig, node):
    before = violations(rig)
    result = mixed(rig.url, 100, prefix=2 * BLOCK, concurrency=16, reply=(2, 60), long=0.2)
    preemptions = rig.figure(node, "vllm:num_preemptions_total")
    print(
        f"\n{dict(result.outcomes)}, {result.cached_tokens} cached, {preemptions:.0f} preemptions"
    )
    assert result.outcomes.keys() == {"ok", "aborted"}, result.errors
    assert result.outcomes.total() == 100
    assert result.cached_tokens
    assert preemptions
    assert violations(rig) == before
    assert rig.guard(node, 'requests_total{outcome="verified"}') >= result.outcomes["ok"]


def flipped(rig, group):
    rig.mailbox.put("flip", group=group)
    answer = complete(rig.url, words(f"flipped {group}", PREFIX + 6), "a")
    assert len(rig.mailbox.wait("flipped", 5)["groups"]) > group
    return answer


@pytest.fixture(scope="module", params=LAYOUTS)
def model(request):
    return request.param


@pytest.fixture(scope="module")
def unguarded(model, tmp_path_factory):
    """Greedy replies, from a pair that also serves a flipped bit in each group."""
    with started(vllm.pair, tmp_path_factory, None, model=model, **SETUP) as rig:
        assert [flipped(rig, group).status for group in (0, 1)] == [200, 200]
        return greedy(rig.url, prefix=PREFIX)


class TestPair:
    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls, model, unguarded, tmp_path_factory):
        with started(vllm.pair, tmp_path_factory, "enforce", model=model, **SETUP) as rig:
            assert f"layout={LAYOUTS[model]} " in rig.log("decode")
            yield rig

    def test_greedy_replies_equal_the_unguarded(self, rig, unguarded):
        assert greedy(rig.url, prefix=PREFIX) == unguarded

    def test_a_prompt_of_any_length_is_verified(self, rig):
        lengths = [2, BLOCK - 1, BLOCK, BLOCK + 1, BLOCK + 2, 2 * BLOCK, 5 * BLOCK + 1, 300]
        before = rig.guard("decode", 'requests_total{outcome="verified"}')
        for length in lengths * 2:  # the second time after a local prefix
            assert complete(rig.url, words("sound", length), "a").status == 200, length
        verified = rig.guard("decode", 'requests_total{outcome="verified"}') - before
        assert (verified, violations(rig)) == (2 * len(lengths), [0, 0])

    def test_a_mixed_load_raises_no_alarm(self, rig):
        serves_a_mixed_load(rig, "decode")

    @pytest.mark.parametrize("group", [0, 1])
    def test_a_flipped_bit_is_refused_in_each_group(self, rig, group):
        answer = flipped(rig, group)
        assert answer.refused(Reason.BAD_SEAL)
        assert complete(rig.url, words(f"flipped {group}", PREFIX + 6), "a").status == 200
        rig.wait_empty("decode")


class TestSingleNode:
    """In strict mode, with wiping and the asynchronous scheduler."""

    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls, model, tmp_path_factory):
        setup = SETUP | {"strict": 1, "wipe": 1, "env": SETUP["env"] | {"LAB_ASYNC": "1"}}
        with started(vllm.single, tmp_path_factory, "enforce", model=model, **setup) as rig:
            yield rig

    def test_greedy_replies_equal_the_unguarded(self, unguarded, rig):
        assert greedy(rig.url, prefix=PREFIX) == unguarded

    def test_a_mixed_load_raises_no_alarm(self, rig):
        serves_a_mixed_load(rig, "engine")

    @pytest.mark.parametrize("group", [0, 1])
    def test_a_use_after_free_is_refused_in_each_group(self, rig, group):
        victim, other, reused = use_after_free(rig, group)
        assert victim.refused(Reason.STALE_TAG)
        assert (other.status, reused) == (200, False)
        rig.wait_empty("engine")

    @pytest.mark.parametrize("group", [0, 1])
    def test_a_changed_bit_is_found_except_in_state(self, rig, group):
        rig.mailbox.put("change", group=group)
        answer = complete(rig.url, words(f"changed {group}", 2 * BLOCK + 1), "a", 20)
        change = rig.mailbox.wait("changed")
        assert change["differs"]
        assert answer.refused(Reason.OVERWRITTEN) == (change["spec"] != "MambaSpec")

    def test_nothing_is_left_once_the_cache_is_emptied(self, rig):
        assert complete(rig.url, words("wiped", 5 * BLOCK), "a").status == 200
        rig.wait_empty("engine")
        assert written_blocks(rig.url)
        assert call(rig.url + "/reset_prefix_cache", {}).status == 200
        assert not written_blocks(rig.url)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("tiny-gemma3", (1, 2)),
        ("tiny-llama", (2, 1)),
        ("tiny-nemotron-h", (1, 2)),
        ("tiny-mla", (1, 2)),
    ],
    ids=lambda value: value if isinstance(value, str) else "{} to {}".format(*value),
)
def test_the_halves_may_differ_in_tensor_parallelism(tmp_path_factory, name, sizes):
    prefill, decode = ([f"--tensor-parallel-size={size}"] for size in sizes)
    setup = SETUP | {"model": name, "prefill_flags": prefill, "decode_flags": decode}
    prompt = words("sound", 2 * BLOCK + 6)
    with started(vllm.pair, tmp_path_factory, None, **setup) as rig:
        text, logprobs = generated(complete(rig.url, prompt, "a"))
    with started(vllm.pair, tmp_path_factory, "enforce", **setup) as rig:
        assert f"ranks={sizes[1]} " in rig.log("decode")
        assert generated(complete(rig.url, prompt, "a")) == (text, pytest.approx(logprobs))
        assert rig.guard("decode", 'requests_total{outcome="verified"}') == 1
        if name != "tiny-mla":  # which on a CPU computes other values on two ranks, guard or no
            assert generated(complete(rig.nodes["prefill"], prompt, "b"))[0] == text
        for group in range(1 + (name in LAYOUTS)):
            assert flipped(rig, group).refused(Reason.BAD_SEAL)
