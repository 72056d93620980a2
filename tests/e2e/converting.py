"""Writes a transformers model as a GGUF file, by the conventions of llama.cpp's converter.

The `gguf` package gives the names of the weights, so that they do not come from sluice's own tables.
"""

import re

import gguf
import numpy as np
from tiny import Model

ARCHITECTURES = {
    "mistral": "llama",
    "ministral3": "mistral3",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "deepseek_v2": "deepseek2",
    "deepseek_v3": "deepseek2",
    "glm4_moe_lite": "deepseek2",
    "lfm2_moe": "lfm2moe",
    "muse_glimmer_text": "muse-glimmer",
}
# The package's nearest table, for an architecture that it lacks or that has more weights than its namesake.
NAME_TABLES = {"gemma4-assistant": "gemma4", "muse-glimmer": "gemma3", "nemotron_h": "nemotron_h_moe"}
REORDERS_ROPE = ("llama", "mistral3", "smollm3", "granite", "muse-glimmer")
DELTA_NETS = ("qwen3next", "qwen35", "qwen35moe")

# Each is written wherever the config has it.
KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_epsilon": "attention.layer_norm_epsilon",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "final_logit_softcapping": "final_logit_softcapping",
    "qk_rope_head_dim": "rope.dimension_count",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_key_head_dim": "ssm.state_size",
    "n_groups": "ssm.group_count",
    "mamba_num_heads": "ssm.time_step_rank",
    "ssm_state_size": "ssm.state_size",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "output_multiplier": "logit_scale",
    "conv_L_cache": "shortconv.l_cache",
}
ROPE_KEYS = {
    "rope_theta": "rope.freq_base",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "truncate": "rope.scaling.yarn_truncate",
    "attn_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "llama_4_scaling_beta": "attention.temperature_scale",
}


def rope_settings(config, architecture):
    by_layer = config.get("rope_parameters") or {}
    rope = by_layer.get("full_attention", by_layer)
    is_scaled = rope.get("rope_type") in ("linear", "yarn")
    keys = {ROPE_KEYS[key]: rope[key] for key in (ROPE_KEYS if is_scaled else ["rope_theta"]) if key in rope}
    if is_scaled:
        keys["rope.scaling.type"] = rope["rope_type"]
    if "sliding_attention" in by_layer:
        keys["rope.freq_base_swa"] = by_layer["sliding_attention"]["rope_theta"]
    if "mscale_all_dim" in rope:
        keys["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"] * (0.1 if architecture == "deepseek2" else 1)
    if architecture in DELTA_NETS:
        keys["rope.dimension_count"] = int(config["head_dim"] * rope["partial_rotary_factor"])
    if "mrope_section" in rope:
        keys["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    if "no_rope_layers" in config:
        keys["attention.rope_pattern"] = [bool(turns) for turns in config["no_rope_layers"]]
    return keys


def settings_of(config, architecture):
    keys = {KEYS[key]: value for key, value in config.items() if key in KEYS and value is not None}
    keys |= rope_settings(config, architecture)
    kinds = config.get("layer_types") or config.get("layers_block_type") or []
    if architecture in ("gemma3", "gemma4", "gemma4-assistant", "gpt-oss", "muse-glimmer"):
        keys["attention.sliding_window"] = config["sliding_window"]
    if architecture in ("gemma4", "gemma4-assistant", "muse-glimmer"):
        keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in kinds]
    if architecture in DELTA_NETS:
        keys["attention.recurrent_layers"] = [kind == "linear_attention" for kind in kinds]
    if architecture.startswith(("lfm2", "nemotron_h")):
        keys["block_count"] = len(kinds)
        keys["attention.head_count_kv"] = [config["num_key_value_heads"] * (kind == "full_attention") for kind in kinds]
    if architecture in ("deepseek2", "nemotron_h") and config["norm_topk_prob"]:
        keys["expert_weights_norm"] = True
    return {"general.architecture": architecture} | {f"{architecture}.{key}": value for key, value in keys.items()}


def tiled(values, config, axis=0):
    """From the value heads of each key head together, to one of each key head in turn."""
    values = np.moveaxis(values, axis, 0)
    keys, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    reordered = values.reshape(keys, heads // keys, -1).swapaxes(0, 1).reshape(values.shape)
    return np.moveaxis(reordered, 0, axis)


def delta_net_tensors(name, values, config, architecture):
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    if "in_proj_qkvz" in name:
        size = config["linear_key_head_dim"]
        by_head = values.reshape(config["linear_num_key_heads"], -1, values.shape[-1])
        parts = np.split(by_head, [size, 2 * size, size + by_head.shape[1] // 2], axis=1)
        *qkv, gate = (part.reshape(-1, values.shape[-1]) for part in parts)
        return {name.replace("qkvz", "qkv"): np.concatenate(qkv), name.replace("qkvz", "z"): gate}
    if architecture == "qwen3next" or ".norm." in name:
        return {name: values}
    if "in_proj_qkv" in name or "conv1d" in name:
        return {name: np.concatenate([values[: 2 * keys], tiled(values[2 * keys :], config)])}
    return {name: tiled(values, config, axis=int("out_proj" in name))}


def expert_tensors(name, values, architecture):
    """transformers has one tensor for all experts, with gate and up together."""
    stem, _, kind = name.rpartition(".")
    ending = ".bias" if kind.endswith("_bias") else ".weight"
    if architecture == "gpt-oss" and ending == ".weight":
        values = values.swapaxes(1, 2)
    if not kind.startswith("gate_up") or architecture == "gemma4":
        return {f"{stem}.{kind.removesuffix('_bias')}{ending}": values}
    gate, up = (values[:, 0::2], values[:, 1::2]) if architecture == "gpt-oss" else np.split(values, 2, axis=1)
    return {f"{stem}.gate_proj{ending}": gate, f"{stem}.up_proj{ending}": up}


def converted(name, values, config, architecture):
    """What becomes of one tensor, still under names of transformers' kind."""
    adds_one = {"gemma3": "norm.weight", "muse-glimmer": "layernorm.weight"} | dict.fromkeys(DELTA_NETS, "norm.weight")
    if architecture in adds_one and name.endswith(adds_one[architecture]) and "linear_attn" not in name:
        values = values + 1
    if name.endswith("A_log"):
        values = -np.exp(values)
    if re.search(r"conv(1d)?\.weight", name):
        values = values[:, 0]
    if architecture in REORDERS_ROPE and re.search(r"[qk]_proj", name):
        values = values.reshape(-1, 2, config["head_dim"] // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
    if "linear_attn" in name:
        return delta_net_tensors(name, values, config, architecture)
    if re.search(r"\.experts\.\w+$", name):
        return expert_tensors(name, values, architecture)
    if "kv_b_proj" in name:
        by_head = values.reshape(config["num_attention_heads"], -1, values.shape[-1])
        keys, rest = np.split(by_head, [config["qk_nope_head_dim"]], axis=1)
        return {name.replace("kv_b", "k_b"): keys.swapaxes(1, 2), name.replace("kv_b", "v_b"): rest}
    return {name: values}


def gguf_name(name, table, architecture):
    # These are the converter's own cases, which the table has no entry for.
    for ending, renamed in {
        "router.scale": "ffn_gate_inp.scale",
        "per_expert_scale": "ffn_down_exps.scale",
        "self_attn.gate_proj.weight": "attn_gate.weight",
        "dt_bias": "ssm_dt.bias",
        "e_score_correction_bias": "exp_probs_b.bias",
        "expert_bias": "exp_probs_b.bias",
    }.items():
        if name.endswith(ending):
            return f"blk.{name.split('.')[2]}.{renamed}"
    if name in ("pre_projection.weight", "post_projection.weight"):
        return f"nextn.{name}"
    if name.endswith(("sinks", "layer_scalar")):
        name += ".weight"
    name = re.sub(r"(feed_forward|mixer)\.experts", "mlp.experts", name)
    if architecture == "nemotron_h" and "mlp.experts" not in name:
        name = name.replace("model.", "backbone.")
    found = table.get_name(name, try_suffixes=(".weight", ".bias"))
    assert found, name
    return found


def rope_divisors(model, config):
    """Scalings that GGUF has no key for are stored as what divides each plain frequency."""
    rotary = model.get_decoder().rotary_emb
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    scaled = (rotary.full_attention_inv_freq if rope["rope_type"] == "proportional" else rotary.inv_freq).numpy()
    plain = rope["rope_theta"] ** -(np.arange(len(scaled)) / len(scaled))
    return plain / np.maximum(scaled, plain * 1e-30)


def to_gguf(model, architecture=None):
    config = model.config.get_text_config().to_dict()
    architecture = architecture or ARCHITECTURES.get(config["model_type"], config["model_type"])
    table_name = NAME_TABLES.get(architecture, architecture)
    table = gguf.get_tensor_name_map(next(a for a, name in gguf.MODEL_ARCH_NAMES.items() if name == table_name), 64)
    is_tied = model.lm_head.weight is model.get_input_embeddings().weight
    tensors = {}
    for stored, values in model.state_dict().items():
        if re.search("vision|visual|connector|multi_modal", stored) or (stored == "lm_head.weight" and is_tied):
            continue
        for name, new in converted(
            re.sub(r"(language|text)_model\.", "", stored), values.numpy(), config, architecture
        ).items():
            tensors[gguf_name(name, table, architecture)] = new
    if re.search("llama3|proportional", str(config.get("rope_parameters"))):
        tensors["rope_freqs.weight"] = rope_divisors(model, config)
    if architecture == "muse-glimmer":
        for layer in range(config["num_hidden_layers"]):
            tensors[f"blk.{layer}.attn_q_norm.weight"] = np.full(config["head_dim"], config["qk_scale_factor"])
            tensors[f"blk.{layer}.attn_k_norm.weight"] = np.ones(config["head_dim"])
    tensors = {name: np.ascontiguousarray(values, np.float32) for name, values in tensors.items()}
    return Model(settings_of(config, architecture), tensors)
