"""The guard on one real vLLM node. Each fault is also run without it. Use -s for the figures."""

import json
from types import SimpleNamespace

import pytest

from kvfence.guard.errors import Reason
from lab import vllm
from lab.errors import LabError
from lab.workload import greedy, mixed
from tests.engines.calls import call
from tests.engines.vllm_rig import (
    BLOCK,
    CHAT,
    COMPLETIONS,
    changed_while_decoding,
    complete,
    hook_share,
    tiny,
    use_after_free,
    words,
    written_blocks,
)

pytestmark = pytest.mark.engine

TEXT, SYSTEM = words("public", 2 * BLOCK + 5), words("system", BLOCK + 5).strip()
TOKENS = list(range(100, 100 + BLOCK))
PREFIXES = [
    {"text": TEXT},
    {"token_ids": TOKENS},
    {"messages": [{"role": "system", "content": SYSTEM}]},
]
HELLO = [{"role": "user", "content": "Hello"}]
ROUTES = {
    COMPLETIONS: {"prompt": "Hello", "max_tokens": 2},
    CHAT: {"messages": HELLO, "max_tokens": 2},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 2},
    "/v1/messages": {"messages": HELLO, "max_tokens": 2},
    "/invocations": {"prompt": "Hello", "max_tokens": 2},
}


def hits(rig):
    """Cached tokens as tenants a and b, and a caller with no salt, send the same prompts."""

    def chat(salt):
        user = {"role": "user", "content": words("question", 2 * BLOCK)}
        body = {"messages": [{"role": "system", "content": SYSTEM}, user], "max_tokens": 1}
        return call(rig.url + CHAT, {"cache_salt": salt, **body}).cached

    def each(prompt, *salts):
        return [complete(rig.url, prompt, salt, 1).cached for salt in salts]

    return {
        "text": each(TEXT + words("secret", BLOCK), "a", "b", None, "a"),
        "part": each(words("public", BLOCK + 9) + words("secret", BLOCK), "c", "d", "d"),
        "tokens": each([*TOKENS, *range(200, 201 + BLOCK)], None, "a", "b"),
        "chat": [chat("a"), chat("b")],
        "undeclared": each(words("undeclared", BLOCK + 1), "a", "b", "a"),
    }


def unsalted(rig):
    return {
        (path, stream): call(rig.url + path, {"model": rig.model, "stream": stream, **body})
        for path, body in ROUTES.items()
        for stream in (False, True)
    }


def left_behind(rig):
    """Blocks that hold data once a request has ended, and once the cache has been emptied."""

    def reset():
        rig.wait_empty("engine")
        assert call(rig.url + "/reset_prefix_cache", {}).status == 200
        return written_blocks(rig.url)

    reset()
    assert complete(rig.url, words("wiped", BLOCK + 5), "a").status == 200
    return written_blocks(rig.url), reset()


def serves_a_mixed_load(rig):
    before = rig.guard("engine", "violations_total")
    result = mixed(rig.url, prefix=BLOCK, concurrency=16, longest_reply=120)
    preemptions = rig.figure("engine", "vllm:num_preemptions_total")
    print(f"\n{dict(result.outcomes)} in {result.seconds:.0f} s, {result.cached_tokens} cached")
    print(f"{preemptions:.0f} preemptions; {hook_share(rig, 'engine')}")
    assert result.outcomes.keys() == {"ok", "aborted"}, result.errors
    assert result.outcomes.total() == 500
    assert result.cached_tokens
    assert preemptions
    assert rig.guard("engine", "violations_total") == before
    assert rig.guard("engine", 'requests_total{outcome="verified"}') >= result.outcomes["ok"]


def refuses_a_use_after_free(rig):
    victim, other, reused = use_after_free(rig)
    print(f"\nguarded: victim {victim.status}, other {other.status}, ran on new bytes: {reused}")
    assert victim.refused(Reason.STALE_TAG)
    assert other.status == 200
    assert not reused
    assert complete(rig.url, words("victim", 40), "victim").cached == 0
    rig.wait_empty("engine")


@pytest.fixture(scope="module")
def unguarded(tmp_path_factory):
    with tiny(vllm.single, tmp_path_factory, None) as rig:
        return SimpleNamespace(
            greedy=greedy(rig.url),
            hits=hits(rig),
            unsalted=unsalted(rig),
            changed=changed_while_decoding(rig, "a"),
            left_behind=left_behind(rig),
            use_after_free=use_after_free(rig),  # last: it spoils the engine's books
        )


class TestUnguarded:
    def test_a_request_runs_on_a_block_that_went_to_another(self, unguarded):
        victim, other, reused = unguarded.use_after_free
        print(f"\nunguarded: victim {victim.status}, ran on new bytes: {reused}")
        assert (victim.status, other.status, reused) == (200, 200, True)

    def test_a_changed_byte_is_served_and_stays_cached(self, unguarded):
        answer, _, again = unguarded.changed
        assert (answer.status, again.cached) == (200, BLOCK)

    def test_tenants_share_nothing(self, unguarded):
        print(f"\nunguarded: {unguarded.hits}")
        assert unguarded.hits["text"] == [0, 0, 0, 3 * BLOCK]
        assert unguarded.hits["chat"] == [0, 0]

    def test_no_route_needs_a_salt(self, unguarded):
        assert {answer.status for answer in unguarded.unsalted.values()} == {200}

    def test_freed_blocks_keep_their_bytes(self, unguarded):
        print(f"\nunguarded: written blocks {unguarded.left_behind}")
        assert unguarded.left_behind[1] >= 2


class TestDefaults:
    """With public prefixes, and the worker in a process of its own."""

    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls, tmp_path_factory):
        path = tmp_path_factory.mktemp("prefixes") / "public.json"
        document = json.dumps({"version": 1, "prefixes": PREFIXES}, indent=1)
        path.write_text(document, encoding="utf-8-sig", newline="\r\n")
        with tiny(vllm.single, tmp_path_factory, "enforce", public_prefixes=path) as rig:
            yield rig

    def test_it_says_what_is_covered(self, rig):
        (line,) = [x for x in rig.log("engine").splitlines() if "kvfence guard active" in x]
        print(f"\n{line}")
        assert "role=single layout=mha dtype=float32 page_size=32 ranks=1 scheduler=sync" in line
        assert "public_blocks=4" in line
        assert rig.guard("engine", "active") == 1

    def test_tenants_share_a_public_prefix_and_nothing_after_it(self, rig):
        found = hits(rig)
        print(f"\nguarded: {found}")
        assert found == {
            "text": [0, 2 * BLOCK, 2 * BLOCK, 3 * BLOCK],
            "part": [BLOCK, BLOCK, 2 * BLOCK],
            "tokens": [0, BLOCK, BLOCK],
            "chat": [0, BLOCK],
            "undeclared": [0, 0, BLOCK],
        }
        assert rig.guard("engine", "violations_total") == 0

    def test_a_use_after_free_is_refused(self, rig):
        refuses_a_use_after_free(rig)

    def test_the_sweep_finds_a_changed_byte(self, rig):
        answer, _, again = changed_while_decoding(rig, "a")
        assert answer.refused(Reason.OVERWRITTEN)
        assert (again.status, again.cached) == (200, 0)

    def test_a_salt_is_optional(self, rig):
        assert {answer.status for answer in unsalted(rig).values()} == {200}

    def test_greedy_replies_equal_the_unguarded(self, rig, unguarded):
        assert greedy(rig.url) == unguarded.greedy

    def test_a_mixed_load_raises_no_alarm(self, rig):
        serves_a_mixed_load(rig)


class TestStrictAndAsynchronous:
    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls, tmp_path_factory):
        settings = {"strict": 1, "wipe": 1, "require_salt": 1, "env": {"LAB_ASYNC": "1"}}
        with tiny(vllm.single, tmp_path_factory, "enforce", **settings) as rig:
            assert "scheduler=async" in rig.log("engine")
            yield rig

    def test_every_route_needs_a_salt(self, rig):
        answers = unsalted(rig)
        print(f"\n{ {key: answer.status for key, answer in answers.items()} }")
        assert all(answer.refused(Reason.NO_SALT) for answer in answers.values())
        for path, body in ROUTES.items():
            salted = {"model": rig.model, "cache_salt": "a", "stream": True, **body}
            assert call(rig.url + path, salted).status == 200

    def test_no_token_computed_from_a_changed_byte_is_sent(self, rig):
        answer, change, again = changed_while_decoding(rig, "a", stream=True)
        events = [json.loads(x[6:]) for x in answer.text.splitlines() if x.startswith("data: {")]
        sent = sum(len(event["choices"][0]["logprobs"]["tokens"]) for event in events[:-1])
        print(f"\n{sent} tokens sent; {change['tokens']} were out at the change, and 1 under way")
        assert Reason.OVERWRITTEN.message in events[-1]["error"]["message"]
        assert sent <= change["tokens"] + 1
        assert again.cached == 0

    def test_a_use_after_free_is_refused(self, rig):
        refuses_a_use_after_free(rig)

    def test_a_block_is_wiped_once_it_is_neither_used_nor_cached(self, rig):
        assert left_behind(rig) == (1, 0)

    def test_greedy_replies_equal_the_unguarded(self, rig, unguarded):
        assert greedy(rig.url) == unguarded.greedy

    def test_a_mixed_load_raises_no_alarm(self, rig):
        serves_a_mixed_load(rig)


def test_an_uncovered_mode_stops_the_engine(tmp_path_factory):
    flags = ["--kv-offloading-size=1"]
    with (
        pytest.raises(LabError, match="kvfence guard failed: not covered on vLLM: KV offloading"),
        tiny(vllm.single, tmp_path_factory, "enforce", flags=flags),
    ):
        pytest.fail("the engine served")


class TestChecksThatStandAlone:
    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls, tmp_path_factory):
        settings = {"checks": "admission,require_salt"}
        with tiny(vllm.single, tmp_path_factory, "enforce", **settings) as rig:
            yield rig

    def test_only_those_are_in_force(self, rig):
        assert "admission=1 tags=0 seals=0 quarantine=0 sweep=0" in rig.log("engine")
        assert rig.guard("engine", "check") == 2

    def test_a_salt_is_required(self, rig):
        assert complete(rig.url, words("alone", 40), None).refused(Reason.NO_SALT)
        assert complete(rig.url, words("alone", 40), "a").status == 200
        assert rig.guard("engine", "screened_total") == 2
