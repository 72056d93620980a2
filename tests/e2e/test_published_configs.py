"""Each config.json as its publisher wrote it, made small and given random weights, against transformers."""

import json

import pytest
from driver import ROOT, relative_error
from random_models import SHAPE, clearly_routed_text, limit_on, random_model, rewrite_as_multimodal, transformers

CONFIGS = sorted(path for folder in (ROOT.parent, ROOT) for path in folder.glob("shared/configs/*.json"))
# Each replaces a greater value.
SIZES = {
    "vocab_size": SHAPE["vocab_size"],
    "vocab_size_per_layer_input": SHAPE["vocab_size"],
    "hidden_size": 128,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "hidden_size_per_layer_input": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "head_dim": 64,
    "global_head_dim": 128,
    "sliding_window": 20,
    "num_experts": 16,
    "num_local_experts": 16,
    "n_routed_experts": 16,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
    "first_k_dense_replace": 1,
    "q_lora_rank": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
# transformers has no class of its own for these.
SAME_AS = {"kimi_k2": "deepseek_v3"}


def shrunk(text):
    small = {key: value for key, value in text.items() if not key.endswith("_token_id")}
    small |= {key: min(size, text[key]) for key, size in SIZES.items() if text.get(key)}
    small["num_hidden_layers"] = 6 if text["model_type"].startswith("gemma3") else 2
    if "layer_types" in text:  # one of each kind, and again if the last layers share their caches
        small["layer_types"] = list(dict.fromkeys(text["layer_types"]))
        if text.get("num_kv_shared_layers"):
            small |= {"layer_types": small["layer_types"] * 2, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
    if "mrope_section" in text.get("rope_parameters", {}):
        small["rope_parameters"] = text["rope_parameters"] | {"mrope_section": [3, 3, 2]}
    small["vocab_size"] = SHAPE["vocab_size"]
    return small


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_published_config(sluice, device, tmp_path, path):
    published = json.loads(path.read_text())
    published.pop("quantization_config", None)
    text = shrunk(published.get("text_config", published))
    settings = {key: published[key] for key in ["tie_word_embeddings"] if key in published}
    settings |= json.loads(json.dumps(text)) | {"pad_token_id": None}
    model_type = settings.pop("model_type")
    config = transformers.AutoConfig.for_model(SAME_AS.get(model_type, model_type), **settings)
    config._attn_implementation = "eager"
    model = random_model(config).eval()
    model.save_pretrained(tmp_path)
    tokens, expected = clearly_routed_text(model)

    if "text_config" in published:
        rewrite_as_multimodal(tmp_path, published["model_type"])
    (tmp_path / "config.json").write_text(
        json.dumps(published | {"text_config": text} if "text_config" in published else text)
    )
    assert relative_error(sluice.logits(tmp_path, tokens), expected) < limit_on(device)
