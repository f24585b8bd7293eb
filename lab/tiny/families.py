"""The tiny models' architectures. A new family is a row of `FAMILIES`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lab.tiny.tokenizer import END, START, TOKENS

Config = Mapping[str, Any]
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Family:
    """A model architecture, shrunk until a CPU runs it in milliseconds."""

    config: Config
    """Its `config.json`."""
    tensors: Callable[[Config], Shapes]
    """The names and shapes in a checkpoint with that config."""
    sglang_modules: tuple[str, ...]
    """Its modules in `sglang.srt.models`, any draft's included. A forked start loads no others."""


COMMON = {
    "vocab_size": len(TOKENS),
    "bos_token_id": TOKENS.index(START),
    "eos_token_id": TOKENS.index(END),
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


def _llama_tensors(config: Config) -> Shapes:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    layer: Shapes = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    return {
        "model.embed_tokens.weight": (config["vocab_size"], hidden),
        **{
            f"model.layers.{index}.{name}.weight": shape
            for index in range(config["num_hidden_layers"])
            for name, shape in layer.items()
        },
        "model.norm.weight": (hidden,),
        "lm_head.weight": (config["vocab_size"], hidden),
    }


FAMILIES = {
    "tiny-llama": Family(
        {
            **COMMON,
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 32,
        },
        _llama_tensors,
        sglang_modules=("llama",),
    ),
}
