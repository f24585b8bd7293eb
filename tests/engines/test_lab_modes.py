"""Each of the lab's families and modes serves on SGLang 1.0.1, with no guard."""

import functools

import pytest

from lab import sglang, workload

pytestmark = pytest.mark.engine


def replies(layout, model, **options):
    with layout("1.0.1", model=model, fork=True, **options) as deployment:
        return workload.greedy(deployment.url, 2, prefix=140)


@functools.cache
def plain_replies(model):
    return replies(sglang.single, model)


@pytest.mark.parametrize("layout", [sglang.single, sglang.pair])
@pytest.mark.parametrize(
    "mode", ["eagle", "standalone", "ngram", "hicache", "tp2", "pp2", "cp2", "tokenizers2"]
)
def test_a_mode_leaves_the_replies_as_they_were(layout, mode):
    assert replies(layout, "tiny-llama", modes=[mode]) == plain_replies("tiny-llama")


@pytest.mark.parametrize("half", ["prefill_modes", "decode_modes"])
def test_the_halves_may_differ_in_tensor_parallelism(half):
    assert replies(sglang.pair, "tiny-llama", **{half: ["tp2"]}) == plain_replies("tiny-llama")


@pytest.mark.parametrize(
    ("model", "modes"),
    [
        ("tiny-glm5", []),
        ("tiny-mla", ["mtp"]),
        ("tiny-gpt-oss", ["nixl"]),
        ("tiny-gemma3", []),
        ("tiny-qwen3-next", ["nixl"]),
    ],
)
def test_a_pair_replies_as_one_node_does(model, modes):
    assert replies(sglang.pair, model, modes=modes) == plain_replies(model)


def test_data_parallel_attention_replies_alike_alone_and_in_a_pair():
    alone, paired = (
        replies(way, "tiny-mla", modes=["dp2"]) for way in (sglang.single, sglang.pair)
    )
    assert alone == paired
