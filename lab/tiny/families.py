"""The tiny models' architectures. A new family is a row of `FAMILIES`."""

from collections.abc import Callable
from dataclasses import dataclass

from lab.tiny import checkpoints, copying, weights
from lab.tiny.checkpoints import Config, Shapes
from lab.tiny.tokenizer import FOR_THE_LOAD, Tokenizer


@dataclass(frozen=True)
class Family:
    """A model architecture, shrunk until a CPU runs it in milliseconds."""

    config: Config
    """Its `config.json`."""
    sglang_modules: tuple[str, ...]
    """Its modules in `sglang.srt.models`, any draft's included. A forked start loads no others."""
    tensors: Callable[[Config], Shapes] | None = None
    """The names and shapes in its checkpoint. Without one, only SGLang can serve it."""
    values: Callable[[Config], weights.Values] = lambda _config: weights.seeded
    tokenizer: Tokenizer = FOR_THE_LOAD


COMMON = {
    **FOR_THE_LOAD.config(),
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "max_position_embeddings": 8192,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "float32",
}


def _config(architecture: str, model_type: str, *parts: Config, **more: object) -> Config:
    config = {"architectures": [architecture], "model_type": model_type, **COMMON}
    for part in (*parts, more):
        config |= part
    return config


GROUPED_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
WINDOW = {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
# The cached latent has its real width, which SGLang's pools take for granted.
LATENT = {
    **EXPERTS,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}
SPARSE_INDEX = {"index_n_heads": 4, "index_head_dim": 128, "index_topk": 2048}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
}
# A layer's state is smaller than a block of 32 tokens' KV, so vLLM keeps that block size.
MAMBA = {
    "hybrid_override_pattern": "M*",
    "mamba_num_heads": 4,
    "mamba_head_dim": 32,
    "ssm_state_size": 16,
    "n_groups": 2,
    "conv_kernel": 4,
    "chunk_size": 32,
}
COPYING = {
    **copying.TOKENIZER.config(),
    "hidden_size": copying.HIDDEN,
    "intermediate_size": 64,
    "num_attention_heads": copying.HEADS,
}

FAMILIES = {
    "tiny-llama": Family(
        _config("LlamaForCausalLM", "llama", GROUPED_HEADS),
        ("llama", "llama_eagle"),
        checkpoints.llama,
    ),
    "tiny-glm5": Family(
        _config("GlmMoeDsaForCausalLM", "glm_moe_dsa", LATENT, SPARSE_INDEX), ("glm4_moe",)
    ),
    "tiny-mla": Family(
        _config("DeepseekV3ForCausalLM", "deepseek_v3", LATENT),
        ("deepseek_v2", "deepseek_nextn"),
        checkpoints.deepseek,
    ),
    "tiny-gpt-oss": Family(
        _config(
            "GptOssForCausalLM",
            "gpt_oss",
            GROUPED_HEADS,
            WINDOW,
            EXPERTS,
            num_local_experts=4,
            swiglu_limit=7.0,
            attention_bias=True,
        ),
        ("gpt_oss",),
    ),
    "tiny-gemma3": Family(
        _config(
            "Gemma3ForCausalLM",
            "gemma3_text",
            GROUPED_HEADS,
            WINDOW,
            query_pre_attn_scalar=32,
            hidden_activation="gelu_pytorch_tanh",
        ),
        ("gemma3_causal",),
        checkpoints.gemma3,
    ),
    "tiny-qwen3-next": Family(
        _config(
            "Qwen3NextForCausalLM",
            "qwen3_next",
            GROUPED_HEADS,
            DELTA_NET,
            EXPERTS,
            num_experts=4,
            shared_expert_intermediate_size=64,
            decoder_sparse_step=1,
            partial_rotary_factor=0.25,
        ),
        ("qwen3_next",),
    ),
    "tiny-nemotron-h": Family(
        _config("NemotronHForCausalLM", "nemotron_h", GROUPED_HEADS, MAMBA),
        (),
        checkpoints.nemotron_h,
    ),
    "tiny-llama-copy": Family(
        _config(
            "LlamaForCausalLM",
            "llama",
            COPYING,
            num_key_value_heads=1,
            head_dim=128,
            rope_theta=1e20,
        ),
        ("llama",),
        checkpoints.llama,
        copying.llama,
        copying.TOKENIZER,
    ),
    "tiny-glm5-copy": Family(
        _config(
            "GlmMoeDsaForCausalLM",
            "glm_moe_dsa",
            LATENT,
            SPARSE_INDEX,
            COPYING,
            q_lora_rank=copying.HIDDEN,
            qk_nope_head_dim=copying.MATCHED,
        ),
        ("glm4_moe",),
        checkpoints.glm5,
        copying.latent,
        copying.TOKENIZER,
    ),
}
# Not served alone.
DRAFTS = {
    "tiny-llama-eagle": Family(
        _config("LlamaForCausalLMEagle", "llama", GROUPED_HEADS, num_hidden_layers=1), ()
    ),
}
