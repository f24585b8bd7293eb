"""The guard on vLLM's V2 model runner, whose Triton kernels run in the interpreter."""

import json

import pytest

from kvfence.guard.errors import Reason
from lab import vllm
from lab.workload import greedy, mixed
from tests.engines.calls import call
from tests.engines.vllm_rig import (
    BLOCK,
    VERSION,
    complete,
    started,
    use_after_free,
    words,
    written_blocks,
)

pytestmark = pytest.mark.engine

LAYOUTS = {
    "tiny-llama": "mha",
    "tiny-gemma3": "mha+window",
    "tiny-nemotron-h": "mha+state",
    "tiny-mla": "mla",
}
VERIFIED = 'requests_total{outcome="verified"}'
LENGTH = 2 * BLOCK + 6
PUBLIC = words("public", BLOCK + 5)


@pytest.fixture(scope="module", params=sorted({VERSION, "0.36.0"}))
def version(request):
    return request.param


@pytest.fixture(scope="module", params=LAYOUTS)
def model(request):
    return request.param


@pytest.fixture(scope="module")
def start(version, model, tmp_path_factory):
    def start(layout, guard, **settings):
        setup = {"version": version, "model": model, "v2": True, "fork": True}
        return started(layout, tmp_path_factory, guard, **setup, **settings)

    return start


@pytest.fixture(scope="module")
def groups(model):
    return range(len(LAYOUTS[model].split("+")))


def replies(rig):
    return greedy(rig.url, 2, prefix=2 * BLOCK, tokens=4)


def changed(rig, group):
    rig.mailbox.put("change", group=group)
    answer = complete(rig.url, words(f"changed {group}", LENGTH), "a", 6)
    change = rig.mailbox.wait("changed", 5)
    assert change["differs"]
    return answer, change["spec"]


def flipped(rig, group):
    rig.mailbox.put("flip", group=group)
    answer = complete(rig.url, words(f"flipped {group}", LENGTH), "a", 1)
    rig.mailbox.wait("flipped", 5)
    return answer


def serves_a_mixed_load(rig):
    before = [rig.guard(node, "violations_total") for node in rig.nodes]
    result = mixed(rig.url, 24, prefix=2 * BLOCK, reply=(2, 4), longest_reply=12)
    print(f"\n{dict(result.outcomes)} in {result.seconds:.0f} s, {result.cached_tokens} cached")
    assert result.outcomes.keys() <= {"ok", "aborted"}, result.errors
    assert result.outcomes.total() == 24
    assert [rig.guard(node, "violations_total") for node in rig.nodes] == before


class TestSingleNode:
    """In strict mode, with wiping and the asynchronous scheduler, which a GPU has by default."""

    @pytest.fixture(scope="class")
    @classmethod
    def unguarded(cls, start):
        """Greedy replies, from a node that also serves a changed bit."""
        with start(vllm.single, None) as rig:
            assert changed(rig, 0)[0].status == 200
            return replies(rig)

    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls, start, unguarded, tmp_path_factory):
        path = tmp_path_factory.mktemp("prefixes") / "public.json"
        path.write_text(json.dumps({"version": 1, "prefixes": [{"text": PUBLIC}]}))
        settings = {"strict": 1, "wipe": 1, "require_salt": 1, "public_prefixes": path}
        with start(vllm.single, "enforce", env={"LAB_ASYNC": "1"}, **settings) as rig:
            yield rig

    def test_it_says_what_is_covered(self, rig, version, model):
        log = rig.log("engine")
        assert f"version={version} role=single layout={LAYOUTS[model]} " in log
        assert "scheduler=async" in log
        assert version == "0.36.0" or "Using V2 Model Runner" in log  # 0.36.0 has no other

    def test_greedy_replies_equal_the_unguarded(self, rig, unguarded):
        assert replies(rig) == unguarded

    def test_a_mixed_load_raises_no_alarm(self, rig):
        serves_a_mixed_load(rig)

    def test_a_salt_is_required(self, rig):
        assert complete(rig.url, PUBLIC, None).refused(Reason.NO_SALT)

    def test_tenants_share_a_public_prefix_and_nothing_after_it(self, rig, model):
        assert complete(rig.url, PUBLIC, "first", 1).status == 200
        prompt = PUBLIC + words("secret", BLOCK)
        hits = [complete(rig.url, prompt, salt, 1).cached for salt in "aba"]
        # On a CPU, vLLM turns the prefix cache off for latent KV.
        assert hits == ([0, 0, 0] if model == "tiny-mla" else [BLOCK, BLOCK, 2 * BLOCK])

    def test_a_changed_bit_is_refused_except_in_state(self, rig, groups):
        for group in groups:
            answer, spec = changed(rig, group)
            assert answer.refused(Reason.OVERWRITTEN) == (spec != "MambaSpec")

    def test_a_use_after_free_is_refused(self, rig):
        rig.wait_empty("engine")
        victim, other, reused = use_after_free(rig)
        assert victim.refused(Reason.STALE_TAG)
        assert (other.status, reused) == (200, False)

    def test_nothing_is_left_once_the_cache_is_emptied(self, rig):
        rig.wait_empty("engine")
        assert call(rig.url + "/reset_prefix_cache", {}).status == 200
        assert not written_blocks(rig.url)


class TestPair:
    @pytest.fixture(scope="class")
    @classmethod
    def unguarded(cls, start):
        """Greedy replies, from a pair that also serves a flipped bit."""
        with start(vllm.pair, None) as rig:
            assert flipped(rig, 0).status == 200
            return replies(rig)

    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls, start, unguarded):
        with start(vllm.pair, "enforce") as rig:
            yield rig

    def test_greedy_replies_are_verified_and_equal_the_unguarded(self, rig, unguarded):
        before = rig.guard("decode", VERIFIED)
        assert replies(rig) == unguarded
        assert rig.guard("decode", VERIFIED) == before + len(unguarded)

    def test_a_mixed_load_raises_no_alarm(self, rig):
        serves_a_mixed_load(rig)

    def test_a_flipped_bit_is_refused_in_each_group(self, rig, groups):
        for group in groups:
            assert flipped(rig, group).refused(Reason.BAD_SEAL)

    def test_only_its_own_request_gets_a_transfer(self, rig):
        prompt, asked = words("own", LENGTH), {"do_remote_decode": True}
        answer = complete(rig.nodes["prefill"], prompt, "a", 1, kv_transfer_params=asked)
        fields = answer.json["kv_transfer_params"]

        def decode(prompt, salt, **changes):
            params = fields | changes
            return complete(rig.nodes["decode"], prompt, salt, 1, kv_transfer_params=params)

        assert decode(prompt, "b").refused(Reason.BAD_SEAL)
        assert decode(words("other", LENGTH), "a").refused(Reason.BAD_SEAL)
        for tokens in (1, "1", float(fields["remote_num_tokens"]), [1], None):
            assert decode(prompt, "a", remote_num_tokens=tokens).refused(Reason.BAD_SEAL)
        assert decode(prompt, "a").status == 200
