"""The other ways in which converters write a model as GGUF. Each must give what the plain file gives."""

import numpy as np
import pytest
from driver import relative_error
from tiny import VOCABULARY, Stored, store, tiny_model
from tiny_families import FAMILIES, family_model

TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 24).tolist()


@pytest.fixture
def logits(sluice, tmp_path):
    return lambda model: sluice.logits(model.write(tmp_path / "model.gguf"), TOKENS)


def merge(model, merged, parts):
    """In each layer that has the parts, puts their rows together."""
    for name in [name for name in model.tensors if f".{parts[0]}." in name]:
        names = [name.replace(f".{parts[0]}.", f".{part}.") for part in parts]
        tensors = [model.tensors.pop(each) for each in names]
        is_stored = isinstance(tensors[0], Stored)
        rows = np.concatenate([tensor.blocks if is_stored else tensor for tensor in tensors])
        model.tensors[name.replace(f".{parts[0]}.", f".{merged}.")] = (
            Stored(tensors[0].type, rows) if is_stored else rows
        )


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "deepseek2"])
def test_merged_matrices(logits, family):
    model = family_model(family, "Q8_0")
    expected = logits(model)
    if family.startswith("qwen35"):
        merge(model, "attn_qkv_gate", ["attn_qkv", "attn_gate"])
        merge(model, "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"])
        model.settings[f"{family}.attention.recurrent_layers"] = [True, False]
    merge(model, "attn_qkv", ["attn_q", "attn_k", "attn_v"])
    assert np.array_equal(logits(model), expected)


@pytest.mark.parametrize("family", ["qwen2", "qwen35moe", "gemma4", "gpt-oss", "deepseek2"])
def test_scales_beside_nvfp4_matrices(logits, family):
    """As in published files, each matrix is thousands of times too large without its scale."""
    scaled, plain = family_model(family, "F32"), family_model(family, "F32")
    rng = np.random.default_rng(0)
    for model in (scaled, plain):
        if f"{family}.expert_count" in model.settings:  # rounding then cannot change the choice
            model.settings[f"{family}.expert_used_count"] = model.settings[f"{family}.expert_count"]
    for name, tensor in list(plain.tensors.items()):
        if not name.endswith(
            (
                "q.weight",
                "k.weight",
                "v.weight",
                "output.weight",
                "gate.weight",
                "up.weight",
                "down.weight",
                "exps.weight",
            )
        ):
            continue
        values = tensor.decoded() if isinstance(tensor, Stored) else tensor.astype(np.float32)
        if values.shape[-1] % 64:
            continue
        stored = store(values.reshape(-1, values.shape[-1]) * np.float32(300 / values.std()), "NVFP4")
        decoded = stored.decoded().reshape(values.shape)
        count = len(values) if values.ndim == 3 else 1
        scales = (rng.uniform(0.6, 1.4, count) * values.std() / decoded.std()).astype(np.float32)
        plain.tensors[name] = decoded * scales.reshape(-1, *[1] * (values.ndim - 1))
        scaled.tensors[name] = Stored(stored.type, stored.blocks.reshape(*values.shape[:-1], -1))
        scaled.tensors[name.replace(".weight", ".scale")] = scales
        scaled.tensors[name.replace(".weight", ".input_scale")] = np.full(count, 0.01, np.float32)
    assert relative_error(logits(scaled), logits(plain)) < 6e-2  # which allows 8-bit activations


def as_ollama_writes(model):
    family = model.settings["general.architecture"]
    model.settings |= {f"{family}.vision.block_count": 1, f"{family}.mm.tokens_per_image": 256}
    for name in ("v.blk.0.attn_q.weight", "a.conv1d.0.weight", "mm.0.weight", "mtp.fc.weight"):
        model.tensors[name] = np.ones((4, 32), np.float32)
    if family.endswith("moe"):
        model.settings[f"{family}.norm_top_k_prob"] = True
    if family == "qwen35moe":
        model.settings |= {f"{family}.attention.head_count_kv": [0, 2], f"{family}.ssm.v_head_reordered": True}
        model.tensors["blk.0.ssm_dt"] = model.tensors.pop("blk.0.ssm_dt.bias")
    if family == "gemma3":
        model.settings["gemma3.rope.global.freq_base"] = model.settings.pop("gemma3.rope.freq_base")
        model.settings["tokenizer.ggml.tokens"].append("<image_soft_token>")
    return model


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3moe", "qwen35moe"])
def test_ollama_files_run_their_text_model(logits, family):
    assert np.array_equal(logits(as_ollama_writes(family_model(family))), logits(family_model(family)))


def test_ollama_files_can_switch_off_renormalizing(logits):
    ours, theirs = family_model("qwen3moe"), family_model("qwen3moe")
    ours.settings["qwen3moe.expert_weights_norm"] = theirs.settings["qwen3moe.norm_top_k_prob"] = False
    assert np.array_equal(logits(ours), logits(theirs))
    assert not np.array_equal(logits(ours), logits(family_model("qwen3moe")))


def test_ollama_gemma3_gets_the_settings_that_it_lacks(logits):
    def gemma3_4b():
        model = tiny_model("gemma3", layers=34, width=64, heads=1, kv_heads=1, hidden=32, window=8)
        for layer in range(34):
            for name in ("attn_q_norm", "attn_k_norm", "post_attention_norm", "post_ffw_norm"):
                model.tensors[f"blk.{layer}.{name}.weight"] = np.ones(64, np.float32)
        del model.settings["gemma3.attention.layer_norm_rms_epsilon"]
        return model

    whole = gemma3_4b()
    whole.settings |= {"gemma3.attention.layer_norm_rms_epsilon": 1e-6, "gemma3.rope.scaling.factor": 8.0}
    assert np.array_equal(logits(as_ollama_writes(gemma3_4b())), logits(whole))


def test_a_layout_of_ollama_that_cannot_run_is_named(sluice, tmp_path):
    renamed = as_ollama_writes(tiny_model())
    renamed.tensors["blk.0.attn_out.weight"] = renamed.tensors.pop("blk.0.attn_output.weight")
    for model in (renamed, tiny_model("gptoss")):
        assert "Ollama's own layout" in sluice.fails("inspect", "-m", model.write(tmp_path / "model.gguf"))
