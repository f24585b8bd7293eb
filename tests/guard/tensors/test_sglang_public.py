"""Public prefixes on SGLang's own radix caches, with seeded traffic that tries their boundary."""

import dataclasses
import json
import random
from array import array
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

pytest.importorskip("sglang", reason="needs SGLang's Python: make test-guard")

import numpy as np
import torch
from sglang.srt.managers.io_struct import SetInternalStateReq
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, InsertParams, MatchPrefixParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.radix_cache import RadixCache, RadixKey
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from kvfence.guard.errors import GuardError
from kvfence.guard.monitor import Monitor
from kvfence.guard.settings import Mode, Settings
from kvfence.guard.sglang import public_chats
from kvfence.guard.sglang.public import Public
from kvfence.guard.sglang.public_keys import public_pages
from kvfence.guard.tags import PageTags, scope_number

DECLARED = [[1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3, 4], [1, 2, 3, 4, 5, 9, 9, 9]]
SETTINGS = Settings(Mode.ENFORCE, b"k" * 16)
PAGES = 20_000


def allocator(page):
    """The traffic never uses a slot twice, so what is freed does not matter."""
    return MagicMock(device="cpu", size=PAGES, page_size=page)


def plain_cache(page, bigrams):
    cache = RadixCache.create_simulated(mock_allocator=allocator(page), page_size=page)
    cache.is_eagle = bigrams
    return cache


def unified_cache(core, page, bigrams):
    """The cache that a server has, on the tree in Python or in Rust."""
    fields = {each.name for each in dataclasses.fields(CacheInitParams)}
    if "tree_slots" in fields:
        from sglang.srt.mem_cache.kv.plan import TREE_TOKEN, TreeSlot

        options = {"tree_slots": (TreeSlot(component="FULL", family=TREE_TOKEN),)}
    else:
        options = {"tree_components": (ComponentType.FULL,)}
    if "tree_core_backend" in fields:
        options["tree_core_backend"] = core
    elif core == "rust":
        pytest.skip("this release has its tree in Python")
    cache = UnifiedRadixCache(
        CacheInitParams(False, None, allocator(page), page, is_eagle=bigrams, **options)
    )
    assert ("Rust" in type(cache.tree_core).__name__) == (core == "rust")
    return cache


CACHES = [
    pytest.param(plain_cache, id="plain"),
    *(pytest.param(partial(unified_cache, core), id=core) for core in ("python", "rust")),
]


@pytest.fixture
def guarded(tmp_path, monkeypatch):
    monkeypatch.setenv("_KVFENCE_COUNTERS", str(tmp_path))
    monkeypatch.setattr(RadixKey, "__init__", RadixKey.__init__)
    monkeypatch.setattr(Scheduler, "set_internal_state", lambda self, recv_req: "the engine's")
    path = tmp_path / "public.json"
    path.write_text(json.dumps({"version": 1, "prefixes": [{"token_ids": x} for x in DECLARED]}))

    def guarded(cache, **given):
        arguments = SimpleNamespace(
            **{"disaggregation_mode": "null", "speculative_algorithm": None} | given
        )
        public, model = Public(Monitor(SETTINGS), path, arguments), {"is_encoder_decoder": False}
        scheduler = SimpleNamespace(
            tree_cache=cache,
            tokenizer=None,
            is_generation=True,
            model_config=SimpleNamespace(**model),
        )
        public.attach(SimpleNamespace(scheduler=scheduler, arguments=arguments, ownership=None))
        return public

    return guarded


def request(public, prompt, salt, **fields):
    req = SimpleNamespace(
        **{"origin_input_ids": array("q", prompt), "cache_salt": salt, "extra_key": None} | fields
    )
    public.admitted(req)
    return req


def key(req, tokens):
    return RadixKey(array("q", tokens), req.extra_key, cache_salt=req.cache_salt)


def cached(cache, req, tokens):
    found = cache.match_prefix(MatchPrefixParams(key=key(req, tokens)))
    if hasattr(found, "device_indices"):
        return found.device_indices.tolist()
    return cache.path_device_indices(found.last_device_node).tolist()


def declared_length(prompt):
    return max(n for each in DECLARED for n in range(len(each) + 1) if prompt[:n] == each[:n])


class Traffic:
    """Serves requests as a scheduler would, and keeps who wrote each slot and from what."""

    def __init__(self, public, cache, ahead):
        self.public, self.cache, self.ahead, self.page = public, cache, ahead, cache.page_size
        self.writers, self.next, self.borrowed = {}, self.page, 0
        self.tags = PageTags(PAGES, lambda _: pytest.fail("the tags raised a false alarm"))

    def serve(self, salt, prompt, reply, chunk):
        req, tokens, page = request(self.public, prompt, salt), prompt + reply, self.page
        found = cached(self.cache, req, prompt)
        for end in [*range(chunk, len(prompt), chunk), len(tokens)]:
            slots = cached(self.cache, req, tokens[:end])
            self.check(req, salt, prompt, tokens, slots)
            fresh = range(self.next, self.next + end - len(slots))
            for place, slot in enumerate(fresh, len(slots)):
                self.writers[slot] = salt, prompt, tokens[: place + 1]
            self.next += -(-len(fresh) // page) * page
            pages = np.array([*slots, *fresh][::page]) // page
            self.tags.allocated(pages[len(slots) // page :])
            self.tags.open(0, scope_number(ascii(salt)))
            self.tags.expect(0, 0, pages, len(slots) // page, public_pages(req))
            self.tags.forget(0)
            value = torch.tensor([*slots, *fresh])
            self.cache.insert(insertion(key(req, tokens[:end]), value, len(slots)))
        return len(found)

    def check(self, req, salt, prompt, tokens, slots):
        for place, slot in enumerate(slots):
            writer, its_prompt, context = self.writers[slot]
            assert context == tokens[: place + 1]
            if writer != salt:
                self.borrowed += 1
                public = min(declared_length(prompt), declared_length(its_prompt)) - self.ahead
                assert place < public // self.page * self.page


def insertion(key, value, known):
    return InsertParams(key=key, value=value, prev_prefix_len=known)


def conversation(chance):
    """It follows a prefix for some way, and then goes on in one of very few ways."""
    declared = chance.choice(DECLARED)
    tokens = declared[: chance.choice([len(declared), chance.randint(0, len(declared))])]
    tokens += chance.choice([[4] * 9, [4] * 5 + [5] * 4, [5, 6, 7, 8, 9], [(1 << 62) + 5] * 5])
    end = chance.randint(1, len(tokens))  # so a reply may be what completes the prefix
    return tokens[:end], tokens[end:]


@pytest.mark.parametrize("make", CACHES)
@pytest.mark.parametrize("draft", [None, "EAGLE", "STANDALONE"])
@pytest.mark.parametrize("page", [1, 2, 4])
def test_no_token_past_the_declared_text_is_shared(guarded, make, draft, page):
    cache, chance = make(page, draft == "EAGLE"), random.Random(page)
    traffic = Traffic(guarded(cache, speculative_algorithm=draft), cache, int(bool(draft)))
    for _ in range(300):
        salt = chance.choice(["a", "b", "c", "a ", None])
        traffic.serve(salt, *conversation(chance), chunk=chance.choice([3, 4, 100]))
        if chance.random() < 0.05:
            cache.evict(EvictParams(num_tokens=chance.randrange(200)))
    assert traffic.borrowed > 300


@pytest.mark.parametrize("make", CACHES)
@pytest.mark.parametrize(
    ("page", "bigrams", "shared", "own"), [(1, 0, 13, 21), (1, 1, 12, 20), (4, 0, 12, 20)]
)
def test_all_of_a_prefix_is_shared_and_a_salt_keeps_its_own(
    guarded, make, page, bigrams, shared, own
):
    cache = make(page, bool(bigrams))
    traffic, prompt = Traffic(guarded(cache), cache, bigrams), DECLARED[0] + [7] * 8
    found = [traffic.serve(salt, prompt, [], 100) for salt in ("a", "b", None, "a", None)]
    assert found == [0, shared, shared, own, own]


def test_the_traffic_finds_a_boundary_that_is_a_token_late(guarded):
    cache = plain_cache(1, False)
    public, chance = guarded(cache), random.Random(0)
    public._declared.replace({0: [*DECLARED[0], 4]})
    traffic = Traffic(public, cache, 0)
    with pytest.raises(AssertionError):
        [traffic.serve(chance.choice("ab"), *conversation(chance), 100) for _ in range(300)]


@pytest.mark.parametrize(
    "field", ["extra_key", "lora_id", "multimodal_inputs", "input_embeds", "session"]
)
def test_an_adapter_media_or_embeddings_are_never_public(guarded, field):
    public = guarded(plain_cache(1, False))
    ours, theirs = (request(public, DECLARED[0], salt, **{field: "x"}) for salt in "ab")
    assert public_pages(ours) == 0
    assert key(ours, DECLARED[0]).child_key() != key(theirs, DECLARED[0]).child_key()


def test_a_key_that_is_not_the_prompts_start_keeps_its_salt(guarded):
    req = request(guarded(plain_cache(1, False)), DECLARED[0], "a")
    assert (key(req, DECLARED[0][3:]).cache_salt, req.cache_salt) == ("a", "a")
    req.origin_input_ids = array("q", [0])
    assert public_pages(req) == 0


def test_only_the_server_can_declare_a_chat(guarded):
    public = guarded(plain_cache(1, False))
    ours = public_chats.signed(SETTINGS, {0: [7, 7]})
    forged = [
        public_chats.signed(Settings(key=b"x" * 16), {0: [7, 7]}),
        SetInternalStateReq(server_args={next(iter(ours.server_args)).replace("7, 7", "7"): 0}),
        SetInternalStateReq(server_args={}),
    ]
    assert {Scheduler.set_internal_state(None, each) for each in forged} == {"the engine's"}
    assert public_pages(request(public, [7, 7, 7], "a")) == 0
    assert Scheduler.set_internal_state(None, ours).updated
    assert public_pages(request(public, [7, 7, 7], "a")) == 2


def test_what_cannot_be_made_safe_is_refused(guarded):
    with pytest.raises(GuardError, match="--hicache-storage-backend: a storage tier"):
        guarded(plain_cache(1, False), hicache_storage_backend="file")
    with pytest.raises(GuardError, match="not covered with the prefix cache Other"):
        guarded(type("Other", (RadixCache,), {"__init__": lambda _: None, "disable": False})())
    with pytest.raises(GuardError, match="the prefix cache is off"):
        guarded(RadixCache.create_simulated(disable=True))


def test_a_decode_node_passes_over_the_file(guarded):
    public = guarded(None, disaggregation_mode="decode", hicache_storage_backend="file")
    assert public_pages(request(public, DECLARED[0], "a")) == 0
