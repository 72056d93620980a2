"""Logits of Hugging Face folders, against transformers reading the same folder."""

import json

import numpy as np
import pytest
from driver import ROOT, relative_error

torch = pytest.importorskip("torch", reason="torch is not installed")
transformers = pytest.importorskip("transformers", reason="transformers is not installed")
safetensors = pytest.importorskip("safetensors.torch", reason="safetensors is not installed")

# It allows an F16 cache and F16 activations. A wrong RoPE scaling or a window one too long gives over 0.05.
LIMIT = 5e-3
QUANTIZED_LIMIT = 6e-2  # it allows 8-bit activations
TOKENS = np.random.default_rng(0).integers(0, 300, 150).tolist()
SHAPE = {
    "vocab_size": 300,
    "hidden_size": 192,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 512,
}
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
}


def save_random_model(folder, model_type, settings, dtype="float32", shard="1GB", v4=False, fused=False, encoders=None):
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(SHAPE | settings)))
    torch.manual_seed(0)
    if encoders:
        config = transformers.AutoConfig.for_model(
            model_type.removesuffix("_text"), text_config=config.to_dict(), **encoders
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    # The usual initial values (small matrices, norms of 1, biases of 0) would hide most mistakes.
    with torch.no_grad():
        for name, values in model.named_parameters():
            if values.ndim >= 2:
                values.normal_(0, values.shape[-1] ** -0.5)
            else:
                values.normal_(1 if "norm" in name else 0, 0.3)
            if model_type == "gemma4_text" and "k_norm" in name:
                values.mul_(len(values) ** -0.5)  # the family does not scale its scores
            if model_type == "gemma3_text" and name.endswith(("q_norm.weight", "k_norm.weight")):
                values.sub_(1)  # the family adds 1, and scores four times as large would magnify every rounding
        for name, values in model.named_buffers():
            if name.endswith(("layer_scalar", "e_score_correction_bias")):
                values.normal_(1, 0.1)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard, save_original_format=not fused)
    if v4:
        rewrite_as_transformers_4(folder / "config.json")


def rewrite_as_multimodal(folder, model_type):
    """Nests the text model as published multimodal models do, beside a weight of their vision encoder."""
    config = {"model_type": model_type, "text_config": json.loads((folder / "config.json").read_text())}
    (folder / "config.json").write_text(json.dumps(config))
    prefix = "language_model.model." if model_type == "gemma3" else "model.language_model."
    tensors = safetensors.load_file(folder / "model.safetensors")
    tensors = {name.replace("model.", prefix, 1): tensor for name, tensor in tensors.items()}
    safetensors.save_file(tensors | {"model.vision_tower.patch.weight": torch.ones(4)}, folder / "model.safetensors")


def rewrite_as_transformers_4(path):
    """Most published models have their settings in this form."""
    config = json.loads(path.read_text())
    config.pop("layer_types", None)
    rope = config.pop("rope_parameters")
    by_layer = "full_attention" in rope
    if by_layer:
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    config["rope_theta"] = rope.pop("rope_theta")
    key = "rope_type" if by_layer else "type"
    rope[key] = rope.pop("rope_type")
    config["rope_scaling"] = None if rope[key] == "default" else rope
    path.write_text(json.dumps(config))


def load_reference(folder, kind=transformers.AutoModelForCausalLM):
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    if model.config.model_type == "gpt_oss" and hasattr(model.config, "swiglu_limit"):
        for layer in model.model.layers:
            layer.mlp.experts.limit = model.config.swiglu_limit  # transformers 5.17 ignores the setting
    return model


def reference_logits(folder, tokens, kind=transformers.AutoModelForCausalLM):
    model = load_reference(folder, kind)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


class NearTies(torch.overrides.TorchFunctionMode):
    """Collects the positions at which a router's last choice is within 1% of its scores' range of the next."""

    def __init__(self):
        super().__init__()
        self.positions = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.topk, torch.Tensor.topk) and (used := result.values.shape[-1]) < args[0].shape[-1]:
            scores = args[0].reshape(len(TOKENS), -1, args[0].shape[-1]).sort(descending=True).values
            lowest = scores.nan_to_num(neginf=float("inf")).amin(-1)
            near = scores[..., used - 1] - scores[..., used] < 0.01 * (scores[..., 0] - lowest)
            self.positions.update(near.any(-1).nonzero().flatten().tolist())
        return result


def clearly_routed_text(folder):
    """Tokens and their logits. At a near tie, rounding may rightly choose another expert, so those are redrawn."""
    model = load_reference(folder)
    tokens, random = list(TOKENS), np.random.default_rng(1)
    while True:
        with torch.no_grad(), NearTies() as ties:
            logits = model(torch.tensor([tokens])).logits[0].numpy()
        if not ties.positions:
            return tokens, logits
        for position in ties.positions:
            tokens[position] = int(random.integers(SHAPE["vocab_size"]))


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers(sluice, tmp_path, name):
    model_type, settings, saving = MODELS[name]
    saving = dict(saving)
    within = saving.pop("within", None)
    save_random_model(tmp_path, model_type, settings, **saving)
    assert (tmp_path / "model.safetensors.index.json").exists() == ("shard" in saving)
    tokens, expected = clearly_routed_text(tmp_path)
    if within:
        rewrite_as_multimodal(tmp_path, within)
    assert relative_error(sluice.logits(tmp_path, tokens), expected) < LIMIT
    assert relative_error(sluice.logits(tmp_path, tokens, "--decode-from", 5), expected) < LIMIT


ENCODER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 192}
MULTIMODAL = {
    "gemma3_text": (ALTERNATING, {"vision_config": ENCODER}),
    "gemma4_text": (GEMMA4_SHARED, {"vision_config": ENCODER | {"num_key_value_heads": 2}, "audio_config": ENCODER}),
    "qwen3_5_text": (DELTA, {"vision_config": QWEN_VISION}),
    "qwen3_5_moe_text": (DELTA | EXPERTS, {"vision_config": QWEN_VISION}),
}


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_multimodal_models_run_their_text_model(sluice, tmp_path, model_type):
    settings, encoders = MULTIMODAL[model_type]
    save_random_model(tmp_path, model_type, settings, encoders=encoders)
    expected = reference_logits(tmp_path, TOKENS, transformers.AutoModelForImageTextToText)
    assert relative_error(sluice.logits(tmp_path, TOKENS), expected) < LIMIT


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
