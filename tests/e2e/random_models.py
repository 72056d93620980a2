"""Small transformers models with random weights, and their logits."""

import json

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="torch is not installed")
transformers = pytest.importorskip("transformers", reason="transformers is not installed")
safetensors = pytest.importorskip("safetensors.torch", reason="safetensors is not installed")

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


def limit_on(device):
    """Both allow an F16 cache, and a GPU's F16 activations too. A window one too long gives over 0.05."""
    return 2e-3 if device == "cpu" else 5e-3


def save_random_model(folder, model_type, settings, dtype="float32", shard="1GB", v4=False, fused=False, encoders=None):
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(SHAPE | settings)))
    if encoders:
        config = transformers.AutoConfig.for_model(
            model_type.removesuffix("_text"), text_config=config.to_dict(), **encoders
        )
    random_model(config).to(getattr(torch, dtype)).save_pretrained(
        folder, max_shard_size=shard, save_original_format=not fused
    )
    if v4:
        rewrite_as_transformers_4(folder / "config.json")


def auto_class(config):
    is_multimodal = config.get_text_config() is not config
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


def random_model(config):
    torch.manual_seed(0)
    model = auto_class(config).from_config(config, dtype=torch.float32)
    model_type = config.get_text_config().model_type
    # The usual initial values (small matrices, norms of 1, biases of 0) would hide most mistakes.
    with torch.no_grad():
        for name, values in model.named_parameters():
            if values.ndim >= 2:
                values.normal_(0, values.shape[-1] ** -0.5)
            else:
                values.normal_(1 if "norm" in name else 0, 0.3)
            if model_type.startswith("gemma4") and "k_norm" in name:
                values.mul_(len(values) ** -0.5)  # the family does not scale its scores
            if model_type == "gemma3_text" and name.endswith(("q_norm.weight", "k_norm.weight")):
                values.sub_(1)  # the family adds 1, and scores four times as large would magnify every rounding
        for name, values in model.named_buffers():
            if name.endswith(("layer_scalar", "e_score_correction_bias", "expert_bias")):
                values.normal_(1, 0.1)
        # Where a row's mean square is near the epsilon, a wrong epsilon shows.
        table = model.get_input_embeddings()
        table.weight[::4] *= 0.05 / getattr(table, "embed_scale", getattr(config, "embedding_multiplier", 1))
    return model


def rewrite_as_multimodal(folder, model_type):
    """Nests the text model as published multimodal models do, beside a weight of their vision encoder."""
    config = {"model_type": model_type, "text_config": json.loads((folder / "config.json").read_text())}
    (folder / "config.json").write_text(json.dumps(config))
    prefix = "language_model.model." if model_type in ("gemma3", "mistral3") else "model.language_model."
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


def load_reference(folder):
    kind = auto_class(transformers.AutoConfig.from_pretrained(folder))
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    if model.config.model_type == "gpt_oss" and hasattr(model.config, "swiglu_limit"):
        for layer in model.model.layers:
            layer.mlp.experts.limit = model.config.swiglu_limit  # transformers 5.17 ignores the setting
    return model


def reference_logits(folder, tokens):
    model = load_reference(folder)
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


def clearly_routed_text(model):
    """Tokens and their logits. At a near tie, rounding may rightly choose another expert, so those are redrawn."""
    tokens, random = list(TOKENS), np.random.default_rng(1)
    while True:
        with torch.no_grad(), NearTies() as ties:
            logits = model(torch.tensor([tokens])).logits[0].numpy()
        if not ties.positions:
            return tokens, logits
        for position in ties.positions:
            tokens[position] = int(random.integers(SHAPE["vocab_size"]))
