"""The flags of 12 published vLLM recipes, resolved by vLLM and judged by the guard.

A small config stands in for each model, so this says nothing of its cache, or of its transfer.
"""

import json

import pytest

pytest.importorskip("vllm", reason="needs vLLM's Python: make test-guard")

from vllm import platforms
from vllm.platforms.cpu import CpuPlatform

platforms.current_platform = CpuPlatform()

from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.utils.argparse_utils import FlexibleArgumentParser  # noqa: E402

from kvfence.guard.errors import GuardError  # noqa: E402
from kvfence.guard.settings import read_settings  # noqa: E402
from kvfence.guard.vllm import coverage  # noqa: E402

SHAPE = {"hidden_size": 512, "num_hidden_layers": 2, "num_attention_heads": 16, "vocab_size": 256}
DENSE = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **SHAPE}
LATENT = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", **SHAPE}
LATENT |= {"num_nextn_predict_layers": 1}
EXPERTS = "--enable-expert-parallel"
DBO = "--enable-dbo --all2all-backend=deepep_low_latency"


def connector(name, role="kv_both"):
    config = json.dumps({"kv_connector": name, "kv_role": role}, separators=(",", ":"))
    return f"--kv-transfer-config={config}"


def drafts(method, tokens):
    config = {"method": method, "num_speculative_tokens": tokens, "model": "FOLDER"}
    return f"--speculative-config={json.dumps(config, separators=(',', ':'))}"


NIXL = connector("NixlConnector")
# Each recipe's nodes, as their flags.
RECIPES = {
    "Dynamo, Qwen3-32B": [f"{NIXL} -tp=2 --block-size=64 --async-scheduling"],
    "Dynamo, Llama-3.3-70B": [f"{NIXL} -tp={size} --block-size=128" for size in (2, 4)],
    "llm-d, gpt-oss-120b": [
        f"{NIXL} -tp={size} --no-disable-hybrid-kv-cache-manager" for size in (1, 4)
    ],
    "llm-d, GLM-5.2": [f"{NIXL} -dp=16 -dpl=8 {EXPERTS} {drafts('dspark', 3)}"],
    "llm-d, DeepSeek-R1": [f"{NIXL} -dp=16 -dpl=8 {EXPERTS} {DBO}"],
    "GLM-5.2": [f"-tp=8 {drafts('mtp', 5)} --kv-cache-dtype=fp8"],
    "DeepSeek-V3.2": ["-tp=8"],
    "DeepSeek-V4-Pro": ["-tp=8 --kv-cache-dtype=fp8"],
    "Qwen3.5-397B": [f"-dp=8 {EXPERTS}"],
    "Kimi-K2.6": [f"-tp=4 {drafts('eagle3', 4)}"],
    "Gemma 4 31B": ["-tp=2"],
    "Llama-3.3-70B": ["-tp=1"],
}
STOPPED = {
    "-tp=2 --decode-context-parallel-size=2": "decode context parallelism",
    f"{NIXL} -pp=2": "pipeline stages on a pair",
    connector("MooncakeConnector"): "MooncakeConnector",
}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Goes as far as the guard can before there is a scheduler."""
    parser, configs = EngineArgs.add_cli_args(FlexibleArgumentParser()), {}
    dense, latent = folders = [tmp_path_factory.mktemp("model") for _ in range(2)]
    for folder, config in zip(folders, (DENSE, LATENT), strict=True):
        (folder / "config.json").write_text(json.dumps(config))

    def run(words, **given):
        if words not in configs:
            folder = latent if any(each in words for each in (EXPERTS, "mtp", "context")) else dense
            flags = words.replace("FOLDER", str(folder if "mtp" in words else dense)).split()
            typed = parser.parse_args([f"--model={folder}", "--skip-tokenizer-init", *flags])
            with pytest.MonkeyPatch.context() as patch:  # a CPU would turn some flags off
                patch.setattr(CpuPlatform, "check_and_update_config", lambda *_: None)
                # For a GPU's model runner, which is the only one in 0.36.
                patch.setattr("vllm.config.vllm.HAS_TRITON", True, raising=False)
                configs[words] = EngineArgs.from_cli_args(typed).create_engine_config()
        given = {"": "enforce", "_KEY": "sixteen letters!"} | given
        settings = read_settings({f"KVFENCE_GUARD{name}": value for name, value in given.items()})
        coverage.check_modes(configs[words], settings)
        return coverage.in_force(configs[words], settings)

    return run


@pytest.mark.parametrize("recipe", RECIPES)
def test_no_recipes_flags_stop_a_check(start, recipe):
    for node in RECIPES[recipe]:
        assert {"admission", "tags", "sweep"} <= start(node)
        assert ("seals" in start(node)) == (NIXL in node)
        assert len(start(node, _CHECKS="admission,require_salt")) == 2


@pytest.mark.parametrize(("node", "cause"), STOPPED.items())
def test_other_flags_are_refused_with_a_setting_that_starts(start, node, cause):
    with pytest.raises(GuardError, match=cause) as caught:
        start(node)
    assert "admission" in start(node, _CHECKS=str(caught.value).rpartition("=")[2])
