"""W4A16, FP8 and NVFP4 folders, against transformers on the weights that they stand for."""

import json

import pytest
from driver import relative_error
from random_models import (
    QUANTIZED_LIMIT,
    SHAPE,
    TOKENS,
    limit_on,
    reference_logits,
    safetensors,
    save_random_model,
    torch,
    transformers,
)

compressed = pytest.importorskip("compressed_tensors", reason="compressed-tensors is not installed")
quantization = pytest.importorskip("compressed_tensors.quantization")


def save_compressed(folder, model_type, dtype, weights):
    """Returns the logits of what it saved."""
    torch.manual_seed(0)
    shape = SHAPE | {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(model_type, **shape)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    scales = {}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            rows, columns = module.weight.shape
            group = weights.get("group_size", columns)
            # Scales of three bits, so that even in BF16 each weight is exactly a code times its scale.
            scales[name] = torch.randint(2, 8, (rows, columns // group)) / 256
            module.weight.copy_(torch.randint(-8, 8, (rows, columns)) * scales[name].repeat_interleave(group, 1))
    expected = model.to(dtype).float()(torch.tensor([TOKENS])).logits[0].numpy()

    scheme = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "symmetric": True} | weights}
    recipe = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model.to(dtype), recipe)
    for name, scale in scales.items():
        model.get_submodule(name).weight_scale.copy_(scale)
    compressor = compressed.ModelCompressor.from_pretrained_model(model, "pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return expected


@pytest.mark.parametrize(
    ("model_type", "dtype", "weights"),
    [
        ("qwen3", torch.bfloat16, {"strategy": "group", "group_size": 128}),
        ("llama", torch.float16, {"strategy": "group", "group_size": 32}),
        ("qwen2", torch.float32, {"strategy": "channel"}),
    ],
)
def test_logits_match_transformers(sluice, tmp_path, model_type, dtype, weights):
    expected = save_compressed(tmp_path, model_type, dtype, weights)
    assert "Q4_0" in sluice("inspect", "-m", tmp_path).stdout
    assert relative_error(sluice.logits(tmp_path, TOKENS, "--decode-from", 140), expected) < QUANTIZED_LIMIT


def test_other_schemes_are_refused(sluice, tmp_path):
    save_compressed(tmp_path, "llama", torch.float16, {"strategy": "group", "group_size": 16})
    assert "not a multiple of 32" in sluice.fails("inspect", "-m", tmp_path)
    original = (tmp_path / "config.json").read_text()
    for part, change, cause in [
        ("weights", {"num_bits": 8}, "weights of 8 bits"),
        ("weights", {"symmetric": False}, "zero points"),
        ("input_activations", {"num_bits": 8}, "quantized activations"),
    ]:
        config = json.loads(original)
        scheme = config["quantization_config"]["config_groups"]["group_0"]
        scheme[part] = (scheme[part] or {}) | change
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert cause in sluice.fails("inspect", "-m", tmp_path)


def quantize_folder(folder, config, quantize):
    """`quantize` turns a matrix into the values that it keeps, and tensors by their endings. Returns the logits."""
    path = folder / "model.safetensors"
    plain = safetensors.load_file(path)
    stored = dict(plain)
    for name in [name for name in plain if name.endswith("_proj.weight")]:
        plain[name], tensors = quantize(stored.pop(name))
        stored |= {name.removesuffix("weight") + ending: tensor for ending, tensor in tensors.items()}
    safetensors.save_file(plain, path, {"format": "pt"})
    expected = reference_logits(folder, TOKENS)
    safetensors.save_file(stored, path)
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
    return expected


@pytest.mark.parametrize(
    ("config", "ending", "tile"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "weight_scale_inv", (128, 128)),
        ({"quant_method": "compressed-tensors", "format": "float-quantized"}, "weight_scale", (1, 1000)),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "weight_scale", (1000, 1000)),
    ],
)
def test_fp8_matches_transformers(sluice, device, tmp_path, config, ending, tile):
    def quantize(values):
        rows, columns = values.shape
        scales = 0.001 + 0.003 * torch.rand(-(-rows // tile[0]), -(-columns // tile[1]))
        each = scales[torch.arange(rows) // tile[0]][:, torch.arange(columns) // tile[1]]
        codes = (values / each).clamp(-448, 448).to(torch.float8_e4m3fn)
        return codes.float() * each, {"weight": codes, ending: scales, "input_scale": torch.tensor(0.5)}

    save_random_model(tmp_path, "qwen2", {})  # its sizes are no multiples of 128
    expected = quantize_folder(tmp_path, config, quantize)
    assert relative_error(sluice.logits(tmp_path, TOKENS), expected) < limit_on(device)


@pytest.mark.parametrize("method", ["modelopt", "compressed-tensors"])
def test_nvfp4_matches_transformers(sluice, tmp_path, method):
    helpers = pytest.importorskip("compressed_tensors.compressors.nvfp4.helpers")

    def quantize(values):
        rows, columns = values.shape
        codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
        scales = (64 + 384 * torch.rand(rows, columns // 16)).to(torch.float8_e4m3fn)
        levels = helpers.unpack_fp4_from_uint8(codes, rows, columns, torch.float32)
        unscaled = levels * scales.float().repeat_interleave(16, 1)
        factor = (0.5 + torch.rand(())) * values.std() / unscaled.std()
        if method == "modelopt":
            tensors = {"weight": codes, "weight_scale_2": factor, "input_scale": torch.tensor(0.5)}
        else:
            tensors = {"weight_packed": codes, "weight_global_scale": 1 / factor, "input_global_scale": torch.ones(1)}
        return unscaled * factor, tensors | {"weight_scale": scales}

    # With every expert chosen, rounding cannot change the choice.
    experts = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "mlp_only_layers": [0]}
    save_random_model(tmp_path, "qwen3_moe", experts | {"intermediate_size": 128})
    expected = quantize_folder(tmp_path, {"quant_method": method, "format": "nvfp4-pack-quantized"}, quantize)
    assert relative_error(sluice.logits(tmp_path, TOKENS, "--decode-from", 140), expected) < QUANTIZED_LIMIT
