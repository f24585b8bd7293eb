"""The names and shapes of the tensors in each tiny model's checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any

Config = Mapping[str, Any]
Shapes = dict[str, tuple[int, ...]]


def llama(config: Config) -> Shapes:
    layer = _norms(config) | _attention(config, "self_attn") | _mlp(config, "mlp")
    return _model(config, [layer] * config["num_hidden_layers"])


def gemma3(config: Config) -> Shapes:
    layer = _norms(config) | _attention(config, "self_attn") | _mlp(config, "mlp")
    for name in ("pre_feedforward_layernorm", "post_feedforward_layernorm"):
        layer[f"{name}.weight"] = (config["hidden_size"],)
    for name in ("q_norm", "k_norm"):
        layer[f"self_attn.{name}.weight"] = (config["head_dim"],)
    return _model(config, [layer] * config["num_hidden_layers"])


def deepseek(config: Config) -> Shapes:
    """It has no MTP head."""
    return _model(config, _latent_layers(config))


def glm5(config: Config) -> Shapes:
    """It has an MTP head. It has no indexer, which the lab never runs."""
    hidden, layers = config["hidden_size"], _latent_layers(config)
    head = {f"{name}.weight": (hidden,) for name in ("enorm", "hnorm", "shared_head.norm")}
    return _model(config, [*layers, layers[-1] | head | {"eh_proj.weight": (hidden, 2 * hidden)}])


def _latent_layers(config: Config) -> list[Shapes]:
    """A dense layer and one with experts."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    query, latent = config["q_lora_rank"], config["kv_lora_rank"]
    plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    attention: Shapes = {
        "self_attn.q_a_proj.weight": (query, hidden),
        "self_attn.q_a_layernorm.weight": (query,),
        "self_attn.q_b_proj.weight": (heads * (plain + rotary), query),
        "self_attn.kv_a_proj_with_mqa.weight": (latent + rotary, hidden),
        "self_attn.kv_a_layernorm.weight": (latent,),
        "self_attn.kv_b_proj.weight": (heads * (plain + config["v_head_dim"]), latent),
        "self_attn.o_proj.weight": (hidden, heads * config["v_head_dim"]),
        **_norms(config),
    }
    count = config["n_routed_experts"]
    experts: Shapes = {
        "mlp.gate.weight": (count, hidden),
        "mlp.gate.e_score_correction_bias": (count,),
    }
    for name in ("shared_experts", *(f"experts.{index}" for index in range(count))):
        experts |= _mlp(config, f"mlp.{name}", "moe_intermediate_size")
    return [attention | _mlp(config, "mlp"), attention | experts]


def nemotron_h(config: Config) -> Shapes:
    hidden, heads = config["hidden_size"], config["mamba_num_heads"]
    inner = heads * config["mamba_head_dim"]
    convolved = inner + 2 * config["n_groups"] * config["ssm_state_size"]
    mamba: Shapes = {
        "mixer.in_proj.weight": (inner + convolved + heads, hidden),
        "mixer.conv1d.weight": (convolved, 1, config["conv_kernel"]),
        "mixer.conv1d.bias": (convolved,),
        **{f"mixer.{name}": (heads,) for name in ("A_log", "D", "dt_bias")},
        "mixer.norm.weight": (inner,),
        "mixer.out_proj.weight": (hidden, inner),
    }
    kinds = {"M": mamba, "*": _attention(config, "mixer")}
    layers = [{"norm.weight": (hidden,), **kinds[k]} for k in config["hybrid_override_pattern"]]
    return _model(config, layers, last_norm="norm_f")


def _model(config: Config, layers: Sequence[Shapes], last_norm: str = "norm") -> Shapes:
    words = config["vocab_size"], config["hidden_size"]
    return {
        "model.embed_tokens.weight": words,
        **{
            f"model.layers.{index}.{name}": shape
            for index, layer in enumerate(layers)
            for name, shape in layer.items()
        },
        f"model.{last_norm}.weight": words[1:],
        "lm_head.weight": words,
    }


def _norms(config: Config) -> Shapes:
    names = ("input_layernorm", "post_attention_layernorm")
    return {f"{name}.weight": (config["hidden_size"],) for name in names}


def _attention(config: Config, name: str) -> Shapes:
    hidden = config["hidden_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    return {
        f"{name}.q_proj.weight": (queries, hidden),
        f"{name}.k_proj.weight": (keys, hidden),
        f"{name}.v_proj.weight": (keys, hidden),
        f"{name}.o_proj.weight": (hidden, queries),
    }


def _mlp(config: Config, name: str, width: str = "intermediate_size") -> Shapes:
    hidden, inner = config["hidden_size"], config[width]
    return {
        f"{name}.gate_proj.weight": (inner, hidden),
        f"{name}.up_proj.weight": (inner, hidden),
        f"{name}.down_proj.weight": (hidden, inner),
    }
