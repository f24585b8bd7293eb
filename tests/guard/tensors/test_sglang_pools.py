"""SGLang's own pool classes, built without a model and written through `set_kv_buffer`."""

from types import SimpleNamespace

import pytest

pytest.importorskip("sglang", reason="needs SGLang's Python: make test-guard")

import torch
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.runtime_context import get_parallel

from kvfence.guard import selftest
from kvfence.guard.digest import Digester
from kvfence.guard.errors import GuardError
from kvfence.guard.sglang.pools import Pool
from kvfence.guard.sweep import Sweep

LAYERS, HEADS, HEAD, LATENT, ROPE, SLOTS, TOKENS = 2, 4, 16, 32, 8, 512, 128


@pytest.fixture(autouse=True)
def no_context_parallelism():
    """A server would have published this."""
    with get_parallel().override(dcp_enabled=False):
        yield


class Node:
    """One rank's pool, and where in it a request's tokens lie."""

    def __init__(self, mla, page_size, dtype, device, heads=HEADS):
        shared = {"layer_num": LAYERS, "device": str(device), "enable_memory_saver": False}
        if mla:
            self.pool = MLATokenToKVPool(SLOTS, page_size, dtype, LATENT, ROPE, **shared)
        else:
            self.pool = MHATokenToKVPool(SLOTS, page_size, dtype, heads, HEAD, **shared)
        pages = torch.randperm(SLOTS // page_size) + 1  # page 0 is for padding
        slots = (pages[:, None] * page_size + torch.arange(page_size)).flatten().to(device)
        self.pages = pages[: TOKENS // page_size].numpy()
        self.rows, self.others = slots[:TOKENS], slots[TOKENS:]
        self.buffers = Pool(SimpleNamespace(size=SLOTS, page_size=page_size), [self.pool]).buffers()
        self.digester = Digester(b"key", device)
        self.sweep = Sweep(self.digester, self.buffers, 1 << 30)

    def write(self, kv, rows):
        """`kv` is [layer, K or V, token, head, value]."""
        for number, (keys, values) in enumerate(kv.to(rows.device)):
            self.pool.set_kv_buffer(
                SimpleNamespace(layer_id=number), rows, keys.clone(), values.clone()
            )

    def seal(self):
        return self.digester.start([(self.sweep.plan, self.pages)]).result()[0].tolist()


def computed(mla, tokens=TOKENS):
    return torch.randn(LAYERS, 2, tokens, *((1, LATENT + ROPE) if mla else (HEADS, HEAD)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("page_size", [1, 16, 64])
@pytest.mark.parametrize("mla", [False, True], ids=["MHA", "MLA"])
def test_a_transfer_is_sealed_swept_and_wiped(mla, page_size, dtype, device):
    prefill, decode = (Node(mla, page_size, dtype, device) for _ in range(2))
    selftest.check_digests(decode.digester, decode.buffers)
    kv = computed(mla)
    prefill.write(kv, prefill.rows)
    decode.write(kv[:, :, :-1], decode.rows[:-1])
    assert decode.seal() != prefill.seal()
    decode.write(kv[:, :, -1:], decode.rows[-1:])
    assert decode.seal() == prefill.seal()

    decode.sweep.watch(decode.pages)
    decode.write(computed(mla, len(decode.others)), decode.others)
    assert not len(decode.sweep.step().result())
    kv[-1, 0 if mla else 1, 33, -1, -1] += 4
    decode.write(kv, decode.rows)
    for changed in (decode.sweep.step(), decode.sweep.check(decode.pages)):
        assert changed.result().tolist() == [decode.pages[33 // page_size]]

    decode.digester.wipe(decode.buffers, decode.pages)
    for layer in range(LAYERS):
        for buffer in (decode.pool.get_key_buffer(layer), decode.pool.get_value_buffer(layer)):
            assert not buffer.float()[decode.rows].any()
            assert buffer.float()[decode.others].flatten(1).any(1).all()


@pytest.mark.parametrize("page_size", [1, 16])
def test_each_rank_matches_only_its_own_heads(page_size, device):
    def seal(share):
        node = Node(False, page_size, torch.bfloat16, device, HEADS // 2)
        node.write(share, node.rows)
        return node.seal()

    first, second = computed(mla=False).chunk(2, dim=3)
    assert seal(first) == seal(first) != seal(second) == seal(second)


def test_a_pool_that_is_stored_head_by_head_is_refused(device, monkeypatch):
    monkeypatch.setenv("SGLANG_USE_HND_KVCACHE", "1")
    with pytest.raises(GuardError, match="MHATokenToKVPool"):
        Node(False, 16, torch.bfloat16, device)
