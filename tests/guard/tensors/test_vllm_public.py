"""Public prefixes in vLLM's own block hashes."""

import inspect
import json
from types import SimpleNamespace

import pytest

pytest.importorskip("vllm", reason="needs vLLM's Python: make test-guard")

from vllm import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import block_pool, kv_cache_utils
from vllm.v1.request import Request

from kvfence.guard.monitor import Monitor
from kvfence.guard.settings import Mode, Settings
from kvfence.guard.vllm import sharing

BLOCK, DECLARED = 8, list(range(1, 17))


@pytest.fixture
def hasher(tmp_path, monkeypatch):
    monkeypatch.setenv("_KVFENCE_COUNTERS", str(tmp_path))
    monkeypatch.setattr(sharing, "cached_tokenizer_from_config", lambda _: None)
    for module in (kv_cache_utils, block_pool):
        name = "generate_block_hash_extra_keys"
        monkeypatch.setattr(module, name, getattr(module, name))
    path = tmp_path / "public.json"
    path.write_text(json.dumps({"version": 1, "prefixes": [{"token_ids": DECLARED}]}))
    kv_cache_utils.init_none_hash(sha256)

    def hasher(hashed, ahead, mode=Mode.ENFORCE, caching=True):
        config = SimpleNamespace(model_config=None, num_prefill_lookahead_tokens=ahead)
        config.cache_config = SimpleNamespace(enable_prefix_caching=caching)
        sharing.share_public_prefixes(Monitor(Settings(mode, public_prefixes=path)), config, BLOCK)
        make = kv_cache_utils.get_request_block_hasher
        looks_ahead = len(inspect.signature(make).parameters) > 2  # 0.31's hashes never do
        return make(hashed, sha256, *[ahead] * looks_ahead)

    return hasher


def shared_hashes(hasher, prompt, reply=()):
    hashes = []
    for salt in ("a", "b", None):
        request = Request("r", prompt, SamplingParams(), None, cache_salt=salt, block_hasher=hasher)
        request.append_output_token_ids(list(reply))
        hashes.append(set(request.block_hashes))
    first, second, unsalted = hashes
    assert first & second == first & unsalted
    return len(first & second)


@pytest.mark.parametrize(
    ("hashed", "ahead", "tokens"), [(8, 0, 16), (4, 0, 16), (8, 1, 8), (4, 1, 8)]
)
def test_no_shared_hash_covers_a_token_past_the_declared_ones(hasher, hashed, ahead, tokens):
    assert shared_hashes(hasher(hashed, ahead), DECLARED + [7] * 20) * hashed == tokens


def test_a_reply_that_completes_a_prefix_is_not_public(hasher):
    assert shared_hashes(hasher(BLOCK, 0), DECLARED[:12], DECLARED[12:] + [7] * 9) == 1


def test_observing_shares_nothing(hasher):
    assert shared_hashes(hasher(BLOCK, 0, Mode.OBSERVE), DECLARED + [7] * 20) == 0


def test_a_session_whose_first_block_was_tagged_private_stays_private(hasher):
    """Else the next salt would hit that block, and be refused for its tag."""
    hash_blocks, hashes = hasher(BLOCK, 0), []
    for salt in "ab":
        session = Request(
            "r", DECLARED[:3], SamplingParams(), None, cache_salt=salt, block_hasher=hash_blocks
        )
        assert sharing.public_blocks(session) == 0
        session.prompt_token_ids.extend(DECLARED[3:])  # as the scheduler adds streamed input
        session._all_token_ids.extend(DECLARED[3:])
        session.update_block_hashes()
        hashes.append(set(session.block_hashes))
    assert (len(hashes[0]), hashes[0] & hashes[1]) == (2, set())


@pytest.mark.parametrize("caching", [True, False])
def test_a_prefix_cache_that_is_off_is_named(hasher, capsys, caching):
    hasher(BLOCK, 0, caching=caching)
    assert ("the prefix cache is off" in capsys.readouterr().err) != caching
