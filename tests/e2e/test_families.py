"""Logits of Hugging Face folders and of GGUF files made from them, against transformers."""

import json

import pytest
from converting import to_gguf
from driver import ROOT, relative_error
from random_models import (
    QUANTIZED_LIMIT,
    TOKENS,
    clearly_routed_text,
    limit_on,
    load_reference,
    reference_logits,
    rewrite_as_multimodal,
    safetensors,
    save_random_model,
    torch,
    transformers,
)

LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500000.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 17}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
ALTERNATING = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 20}
GEMMA3 = ALTERNATING | {"query_pre_attn_scalar": 40, "final_logit_softcapping": 2.0}
GEMMA4 = ALTERNATING | {"global_head_dim": 128, "vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 24}
GEMMA4_SHARED = GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0}
GEMMA4_EXPERTS = GEMMA4 | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 40}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_key_value_heads": 3, "num_global_key_value_heads": 1}
LATENT = {
    "kv_lora_rank": 96,
    "qk_nope_head_dim": 48,
    "qk_rope_head_dim": 16,
    "v_head_dim": 40,
    "num_key_value_heads": 3,
}
DEEPSEEK = LATENT | {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
}
GROUPS = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 48,
}
SPARSE = DELTA | {
    "hc_count": 3,
    "hc_lowrank": 24,
    "indexer_n_heads": 3,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 16,
    "indexer_compress_ratio": 8,
}
NGRAMS = EXPERTS | {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e5,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
    },
    "shared_expert_intermediate_size": 40,
    "ple_layer_ids": [1],
    "ple_embed_dim": 72,
    "ple_conv_kernel_size": 3,
    "ngram_size": 4,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 4,
    "eos_token_id": [TOKENS[9], TOKENS[20]],
}
TWO_TABLES = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention"] * 2 + ["full_attention"],
    "ple_layer_ids": [1, 2],
}
MINISTRAL3 = YARN | {"rope_theta": 1e6, "mscale": 1.0, "mscale_all_dim": 0.7, "llama_4_scaling_beta": 0.3}
GRANITE = {
    "attention_multiplier": 0.07,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
}
CONVOLUTIONS = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 64, "num_hidden_layers": 3}
MAMBA_EXPERTS = MAMBA | {
    "layers_block_type": ["linear_attention", "moe", "full_attention"],
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 96,
    "routed_scaling_factor": 2.5,
}
ENCODER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
MUSE_VISION = {"vision_config": ENCODER, "out_hidden_size": 128, "projector_hidden_size": 32}
MUSE = {"num_hidden_layers": 5, "sliding_window": 20, "qk_scale_factor": 1.3, "final_logit_softcapping": 0.5}

# The model type, its settings, and how it is saved.
MODELS = {
    "llama": ("llama", {}, {}),
    "llama-tied-bf16": ("llama", {"tie_word_embeddings": True, "rms_norm_eps": 0.1}, {"dtype": "bfloat16"}),
    "llama-biases-sharded": ("llama", {"attention_bias": True}, {"shard": "400KB"}),
    "llama-ungrouped-f16": ("llama", {"num_key_value_heads": 3}, {"dtype": "float16"}),
    "llama-linear": ("llama", {"rope_parameters": LINEAR}, {}),
    "llama-linear-v4": ("llama", {"rope_parameters": LINEAR | {"rope_theta": 1000.0}}, {"v4": True}),
    "llama-llama3": ("llama", {"rope_parameters": LLAMA3}, {}),
    "llama-llama3-v4": ("llama", {"rope_parameters": LLAMA3}, {"v4": True, "dtype": "bfloat16"}),
    "mistral-window": ("mistral", {"sliding_window": 8}, {}),
    "mistral-long-window": ("mistral", {"sliding_window": 65, "head_dim": 128}, {"dtype": "bfloat16"}),
    "mistral-no-window": ("mistral", {"sliding_window": None}, {"v4": True}),
    "ministral": ("ministral", {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}, {}),
    "qwen2-tied": ("qwen2", {"tie_word_embeddings": True}, {"dtype": "bfloat16", "shard": "200KB"}),
    "qwen2-yarn-v4": ("qwen2", {"rope_parameters": YARN | {"rope_theta": 1e6}}, {"v4": True}),
    "qwen2-window-v4": ("qwen2", WINDOW | {"max_window_layers": 1}, {"v4": True}),
    "qwen3": ("qwen3", {"head_dim": 128, "num_attention_heads": 4, "num_key_value_heads": 2}, {"dtype": "bfloat16"}),
    "qwen3-biases-window": ("qwen3", WINDOW | {"attention_bias": True, "max_window_layers": 0}, {}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": YARN | {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False}}, {}),
    "qwen3-yarn-factor": ("qwen3", {"rope_parameters": YARN | {"attention_factor": 0.8}}, {}),
    "qwen3-yarn-mscale": ("qwen3", {"rope_parameters": YARN | {"mscale": 0.5, "mscale_all_dim": 1.5}}, {}),
    "qwen3moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}, {"dtype": "bfloat16"}),
    "qwen3moe-fused-window": ("qwen3_moe", EXPERTS | WINDOW | {"num_experts_per_tok": 3}, {"fused": True}),
    "qwen3moe-dense-layer-v4": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}, {"v4": True}),
    "gemma3": ("gemma3_text", GEMMA3 | {"rope_scaling": LINEAR, "rope_local_base_freq": 500.0}, {"dtype": "bfloat16"}),
    "gemma3-multimodal-v4": (
        "gemma3_text",
        {"sliding_window": 9, "sliding_window_pattern": 2, "rope_scaling": LINEAR, "rope_local_base_freq": 500.0},
        {"v4": True, "within": "gemma3"},
    ),
    "gemma4-shared-multimodal": ("gemma4_text", GEMMA4_SHARED, {"dtype": "bfloat16", "within": "gemma4"}),
    "gemma4-experts": ("gemma4_text", GEMMA4_EXPERTS | KEYS_AS_VALUES | {"hidden_size_per_layer_input": 0}, {}),
    "gemma4-everything": ("gemma4_text", GEMMA4_SHARED | GEMMA4_EXPERTS | KEYS_AS_VALUES, {}),
    "gpt-oss": (
        "gpt_oss",
        {"num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 11, "swiglu_limit": 1.0},
        {"dtype": "bfloat16"},
    ),
    "deepseek-v2": (
        "deepseek_v2",
        DEEPSEEK | GROUPS | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
        {"dtype": "bfloat16"},
    ),
    "deepseek-v2-lora-yarn": (
        "deepseek_v2",
        DEEPSEEK
        | {"q_lora_rank": 56, "head_dim": 16, "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
        {"v4": True},
    ),
    "deepseek-v3-no-lora": (
        "deepseek_v3",
        DEEPSEEK | GROUPS | {"q_lora_rank": None, "head_dim": 16, "rope_interleave": False, "norm_topk_prob": False},
        {"fused": True},
    ),
    "deepseek-v3-yarn": (
        "deepseek_v3",
        DEEPSEEK
        | GROUPS
        | {"q_lora_rank": 56, "head_dim": 16, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
        {"v4": True},
    ),
    "qwen35-multimodal": (
        "qwen3_5_text",
        DELTA | {"tie_word_embeddings": True},
        {"dtype": "bfloat16", "within": "qwen3_5"},
    ),
    "qwen35moe": (
        "qwen3_5_moe_text",
        DELTA | EXPERTS | {"shared_expert_intermediate_size": 40, "linear_conv_kernel_dim": 3},
        {},
    ),
    "qwen3next": ("qwen3_next", DELTA | EXPERTS | {"shared_expert_intermediate_size": 40}, {}),
    "qwen4exp": ("qwen4_exp_text", SPARSE | NGRAMS | {"output_gate_type": "sigmoid"}, {}),
    "qwen4moe-two-tables": (
        "qwen4_moe_text",
        SPARSE | NGRAMS | TWO_TABLES | {"norm_topk_prob": False},
        {"fused": True},
    ),
    "qwen4-multimodal": (
        "qwen4_text",
        SPARSE
        | {
            "hc_count": 2,
            "indexer_head_dim": 64,
            "indexer_compress_ratio": 5,
            "indexer_budget": 10,
            "tie_word_embeddings": True,
        },
        {"dtype": "bfloat16", "within": "qwen4"},
    ),
    "qwen3-yarn-unread-factor": ("qwen3", {"rope_parameters": YARN | {"attn_factor": 0.83}}, {"v4": True}),
    "gemma3-published-pattern": (
        "gemma3_text",
        {"num_hidden_layers": 6, "sliding_window": 9, "query_pre_attn_scalar": 64, "rope_scaling": LINEAR},
        {},
    ),
    "gpt-oss-published-limit": (
        "gpt_oss",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 11},
        {},
    ),
    "glm-flash": ("glm4_moe_lite", DEEPSEEK | {"q_lora_rank": 56, "head_dim": 16}, {}),
    "ministral3": ("ministral3", {"rope_parameters": MINISTRAL3}, {"within": "mistral3"}),
    "smollm3": ("smollm3", {"num_hidden_layers": 3, "no_rope_layers": [1, 0, 1], "pad_token_id": 0}, {}),
    "smollm3-window-v4": ("smollm3", WINDOW | {"no_rope_layer_interval": 2, "pad_token_id": 0}, {"v4": True}),
    "granite": ("granite", GRANITE | {"attention_bias": True, "tie_word_embeddings": True}, {}),
    "lfm2": ("lfm2", CONVOLUTIONS, {"dtype": "bfloat16"}),
    "lfm2moe": ("lfm2_moe", CONVOLUTIONS | EXPERTS | {"num_dense_layers": 1}, {}),
    "muse-glimmer": ("muse_glimmer_text", MUSE, {"encoders": MUSE_VISION}),
    "nemotron-h": ("nemotron_h", MAMBA | {"layers_block_type": ["linear_attention", "full_attention", "mlp"]}, {}),
    "nemotron-h-experts": ("nemotron_h", MAMBA_EXPERTS, {}),
    "nemotron-h-latent-experts": ("nemotron_h", MAMBA_EXPERTS | {"moe_latent_size": 64}, {"fused": True}),
}
# One or more of each architecture. GGUF has no keys for some settings of the others.
ALSO_AS_GGUF = {
    *("llama-llama3", "llama-biases-sharded", "qwen2-yarn-v4", "qwen3-yarn", "qwen3-yarn-unread-factor", "qwen3moe"),
    *("qwen35-multimodal", "qwen35moe", "qwen3next", "gemma3-published-pattern", "gemma4-everything"),
    *(
        "gpt-oss-published-limit",
        "deepseek-v2",
        "deepseek-v2-lora-yarn",
        "glm-flash",
        "ministral3",
        "smollm3",
        "granite",
    ),
    *("lfm2", "lfm2moe", "muse-glimmer", "nemotron-h", "nemotron-h-experts", "nemotron-h-latent-experts"),
}
assert MODELS.keys() >= ALSO_AS_GGUF


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers(sluice, device, tmp_path, name):
    model_type, settings, saving = MODELS[name]
    saving = dict(saving)
    within = saving.pop("within", None)
    save_random_model(tmp_path, model_type, settings, **saving)
    assert (tmp_path / "model.safetensors.index.json").exists() == ("shard" in saving)
    reference = load_reference(tmp_path)
    tokens, expected = clearly_routed_text(reference)
    converted = to_gguf(reference) if name in ALSO_AS_GGUF else None
    if within:
        rewrite_as_multimodal(tmp_path, within)
    assert relative_error(sluice.logits(tmp_path, tokens), expected) < limit_on(device)
    assert relative_error(sluice.logits(tmp_path, tokens, "--decode-from", 5), expected) < limit_on(device)
    if not converted:
        return

    def error_of(model):
        return relative_error(sluice.logits(model.write(tmp_path / "model.gguf"), tokens), expected)

    assert error_of(converted) < limit_on(device)
    converted.settings[next(key for key in converted.settings if key.endswith("_epsilon"))] *= 10
    assert error_of(converted) > limit_on(device), "the limit is too loose to notice a wrong epsilon"


QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 192}
MULTIMODAL = {
    "gemma3_text": (ALTERNATING, {"vision_config": ENCODER}),
    "gemma4_text": (GEMMA4_SHARED, {"vision_config": ENCODER | {"num_key_value_heads": 2}, "audio_config": ENCODER}),
    "qwen3_vl_text": (
        {"rope_parameters": {"rope_type": "default", "mrope_section": [12, 10, 10]}},
        {"vision_config": QWEN_VISION | {"deepstack_visual_indexes": [0]}},
    ),
    "qwen3_5_text": (DELTA, {"vision_config": QWEN_VISION}),
    "qwen3_5_moe_text": (DELTA | EXPERTS, {"vision_config": QWEN_VISION}),
}


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_multimodal_models_run_their_text_model(sluice, device, tmp_path, model_type):
    settings, encoders = MULTIMODAL[model_type]
    save_random_model(tmp_path, model_type, settings, encoders=encoders)
    expected = reference_logits(tmp_path, TOKENS)
    assert relative_error(sluice.logits(tmp_path, TOKENS), expected) < limit_on(device)


def test_qwen3_vl_experts_may_be_stored_either_way_round(sluice, device, tmp_path):
    settings, encoders = MULTIMODAL["qwen3_vl_text"]
    experts = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    save_random_model(tmp_path, "qwen3_vl_moe_text", settings | experts, encoders=encoders, fused=True)
    tokens, expected = clearly_routed_text(load_reference(tmp_path))
    upright = sluice.logits(tmp_path, tokens)
    assert relative_error(upright, expected) < limit_on(device)

    tensors = safetensors.load_file(tmp_path / "model.safetensors")
    published = {name: values.mT.contiguous() for name, values in tensors.items() if ".experts." in name}
    assert {values.shape for values in published.values()} == {(6, 192, 128), (6, 64, 192)}
    safetensors.save_file(tensors | published, tmp_path / "model.safetensors", {"format": "pt"})
    assert (sluice.logits(tmp_path, tokens) == upright).all()


def test_packed_experts_match_transformers(sluice, tmp_path):
    unpack = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
    save_random_model(tmp_path, "gpt_oss", {"num_local_experts": 3, "num_experts_per_tok": 3})
    plain = safetensors.load_file(tmp_path / "model.safetensors")
    packed = dict(plain)
    for name in [name for name in plain if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = packed.pop(name).shape
        codes = packed[f"{name}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        exponents = packed[f"{name}_scales"] = torch.randint(120, 123, codes.shape[:-1], dtype=torch.uint8)
        plain[name] = unpack(codes, exponents, dtype=torch.float32)
    safetensors.save_file(plain, tmp_path / "model.safetensors", {"format": "pt"})
    expected = reference_logits(tmp_path, TOKENS)

    safetensors.save_file(packed, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    assert relative_error(sluice.logits(tmp_path, TOKENS), expected) < QUANTIZED_LIMIT


def test_feed_forward_biases_are_refused(sluice, tmp_path):
    save_random_model(tmp_path, "llama", {"mlp_bias": True})
    assert "mlp.gate_proj.bias" in sluice.fails("inspect", "-m", tmp_path)


def test_real_model_matches_transformers(sluice, real_model):
    text = " ".join((ROOT / "LICENSE").read_text().split())
    tokens = transformers.AutoTokenizer.from_pretrained(real_model).encode(text)[:400]
    expected = torch.from_numpy(reference_logits(real_model, tokens)).double().log_softmax(-1)
    # The first 300 tokens take the path of prompts, and the rest that of generated tokens.
    got = torch.from_numpy(sluice.logits(real_model, tokens, "--decode-from", 300)).double().log_softmax(-1)
    divergences = (expected.exp() * (expected - got)).sum(-1)
    for role, part in (("prompt", divergences[:300]), ("generated", divergences[300:])):
        print(f"mean KL of {role} tokens: {part.mean():.1e}")
        assert part.mean() < 1e-3
