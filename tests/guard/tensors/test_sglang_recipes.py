"""The flags of 14 published SGLang recipes, resolved by SGLang and judged by the guard.

A small config stands in for each model, so this says nothing of its pools, or of their transfer.
"""

import json

import pytest

pytest.importorskip("sglang", reason="needs SGLang's Python: make test-guard")

import sglang

from kvfence.guard.errors import GuardError
from kvfence.guard.settings import read_settings
from kvfence.guard.sglang import coverage

pytestmark = pytest.mark.skipif(sglang.__version__ < "1", reason="the flags are those of 1.0")

SHAPE = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 8, "vocab_size": 256}
DENSE = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **SHAPE}
LATENT = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", **SHAPE}
PREFILL, DECODE = "--disaggregation-mode=prefill", "--disaggregation-mode=decode"
NIXL, STAGING = "--disaggregation-transfer-backend=nixl", "SGLANG_DISAGG_STAGING_BUFFER"
CONTEXT = "--enable-prefill-cp --cp-strategy=zigzag"


def chain(steps, algorithm="EAGLE"):
    return (
        f"--speculative-algorithm={algorithm} --speculative-num-steps={steps} "
        f"--speculative-eagle-topk=1 --speculative-num-draft-tokens={steps + 1}"
    )


# Each recipe's nodes, as their flags and variables.
RECIPES = {
    "Dynamo, GLM-5.3 on B200": [
        f"{PREFILL} --tp=4 --attn-dp-size=4 {chain(3)} --enable-hierarchical-cache",
        f"{DECODE} --tp=8 --attn-dp-size=8 {chain(3)}",
    ],
    "Dynamo, GLM-5.3 on H200": [
        f"{PREFILL} --tp=8 {CONTEXT} {chain(3)}",
        f"{DECODE} --tp=8 --attn-dp-size=8 {chain(3)}",
    ],
    "Dynamo, DeepSeek-V4-Pro": [f"{role} --tp=8 {NIXL}" for role in (PREFILL, DECODE)],
    "Dynamo, DeepSeek-R1": [f"{PREFILL} --tp=8", f"{DECODE} --tp=8 --attn-dp-size=8"],
    "llm-d, gpt-oss-120b": [
        f"{role} --tp=2 --page-size=64 {NIXL} {STAGING}" for role in (PREFILL, DECODE)
    ],
    "GLM-5.3, low latency": [f"--tp=8 {chain(5)}"],
    "GLM-5.3, high throughput": [f"--tp=8 --attn-dp-size=8 {chain(1)}"],
    "DeepSeek-V3.2": ["--tp=8"],
    "Qwen3.5-397B": [f"--tp=8 {chain(3, 'NEXTN')}"],
    "gpt-oss-120b": ["--tp=8"],
    "Gemma 4 E4B": [""],
    "Kimi-K2.6": ["--tp=8"],
    "Qwen3-235B": ["--tp=8"],
    "Llama-3.3-70B": ["--tp=1"],
}
STOPPED = {"Dynamo, GLM-5.3 on H200": "--attn-cp-size"}  # which the engine sets, not the recipe


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Goes as far as the guard can before there is a scheduler."""
    from sglang.srt.server_args import prepare_server_args

    def run(words, **given):
        (tmp_path / "config.json").write_text(json.dumps(LATENT if CONTEXT in words else DENSE))
        monkeypatch.setenv("SGLANG_USE_CPU_ENGINE", "1")
        monkeypatch.setenv(STAGING, str(int(STAGING in words)))
        flags = [word for word in words.split() if word != STAGING]
        typed = prepare_server_args([f"--model-path={tmp_path}", "--device=cpu", *flags])
        typed.resolve_once()
        given = {"": "enforce", "_KEY": "sixteen letters!"} | given
        settings = read_settings({f"KVFENCE_GUARD{name}": value for name, value in given.items()})
        arguments = coverage.resolved(typed)
        coverage.check_settings(arguments, settings)
        checks = coverage.in_force(arguments, settings)
        settings.require_covered(checks, coverage.by_arguments(arguments))
        return checks

    return run


@pytest.mark.parametrize("recipe", RECIPES)
def test_no_recipes_flags_stop_the_checks_that_stand_alone(start, recipe):
    for node in RECIPES[recipe]:
        checks = start(node, _CHECKS="admission,require_salt,prefill_hosts", _PREFILL_HOSTS="a")
        assert len(checks) == (3 if DECODE in node else 2)


@pytest.mark.parametrize("role", [PREFILL, DECODE])
def test_admission_needs_the_key_on_a_pair(start, role):
    assert start("", _CHECKS="admission", _KEY="") == {"admission"}
    assert start(role, _CHECKS="require_salt", _KEY="") == {"require_salt"}
    with pytest.raises(GuardError, match="need the same KVFENCE_GUARD_KEY"):
        start(role, _CHECKS="admission", _KEY="")


@pytest.mark.parametrize("recipe", [name for name in RECIPES if name not in STOPPED])
def test_these_recipes_flags_stop_no_check(start, recipe):
    for node in RECIPES[recipe]:
        assert {"admission", "tags"} <= start(node)


@pytest.mark.parametrize(("recipe", "cause"), STOPPED.items())
def test_the_others_are_refused_with_a_setting_that_starts(start, recipe, cause):
    with pytest.raises(GuardError, match=cause) as caught:
        start(RECIPES[recipe][0])
    assert start(RECIPES[recipe][0], _CHECKS=str(caught.value).rpartition("=")[2])
