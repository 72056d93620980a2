"""Tiny GGUF models with random weights, a working byte-level tokenizer and a ChatML template."""

import enum
import itertools
import string
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

VOCABULARY = 512
CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0 to 2; byte b is id 3 + b
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# Where a block's F16 scales lie, for the types that the gguf package can decode but not encode.
SCALE_OFFSETS = {"Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "Q2_K": (80, 82), "Q3_K": (108,)}
SCALE_OFFSETS |= dict.fromkeys(["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"], (0,))
# The second scale is that of the minimums, and this ratio to the first centres the weights.
CENTRING = {"Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}
# The gguf package cannot decode these yet. Each has its id, and the weights and bytes of a block.
NEWER_TYPES = {"Q1_0": (41, 128, 18), "Q2_0": (42, 64, 18), "F8_E4M3": (43, 1, 1)}
NewerType = enum.IntEnum("NewerType", {name: row[0] for name, row in NEWER_TYPES.items()})
gguf.GGML_QUANT_SIZES.update({NewerType[name]: row[1:] for name, row in NEWER_TYPES.items()})


def tokenizer_settings(pre="llama-bpe", added_tokens=()):
    """Control tokens, the 256 bytes, pairs of letters, and last `added_tokens`, which are never split."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = itertools.count(256)
    symbols = [chr(byte if byte in visible else next(spare)) for byte in range(256)]
    room = VOCABULARY - len(CONTROL_TOKENS) - len(symbols) - len(added_tokens)
    pairs = list(itertools.product(symbols[ord(" ")] + "etaoinshr", string.ascii_lowercase))[:room]
    plain = symbols + [first + second for first, second in pairs]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [*CONTROL_TOKENS, *plain, *added_tokens],
        "tokenizer.ggml.token_type": [3] * len(CONTROL_TOKENS) + [1] * len(plain) + [4] * len(added_tokens),
        "tokenizer.ggml.merges": [f"{first} {second}" for first, second in pairs],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_bos_token": False,
    }


@dataclass
class Stored:
    """A tensor's rows of bytes, in a GGUF type."""

    type: gguf.GGMLQuantizationType
    blocks: np.ndarray

    def decoded(self):
        if not isinstance(self.type, NewerType):
            return gguf.dequantize(self.blocks, self.type)
        if self.type == NewerType.F8_E4M3:
            exponent, mantissa = (self.blocks >> 3 & 15).astype(int), self.blocks & 7
            size = np.where(exponent == 0, mantissa / 512, (1 + mantissa / 8) * 2.0 ** (exponent - 7))
            return np.where(self.blocks < 128, size, -size).astype(np.float32)
        blocks = self.blocks.reshape(-1, 18)
        bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
        levels = 2 * bits - 1 if self.type == NewerType.Q1_0 else bits[:, 0::2] + 2 * bits[:, 1::2] - 1
        return (levels * blocks[:, :2].copy().view("<f2")).reshape(*self.blocks.shape[:-1], -1)


def store_in_newer_type(values, kind):
    if kind == NewerType.F8_E4M3:  # rounded away from zero
        sizes = Stored(kind, np.arange(127, dtype=np.uint8)).decoded()
        return Stored(kind, (np.searchsorted(sizes, np.abs(values)) | (values < 0) << 7).astype(np.uint8))
    rng = np.random.default_rng(int(values.view(np.uint32).flat[0]))
    blocks = rng.integers(0, 256, (values.size // gguf.GGML_QUANT_SIZES[kind][0], 18), np.uint8)
    scales = values.std() * rng.uniform(0.5, 1.2, (len(blocks), 1)) * rng.choice([-1, 1], (len(blocks), 1))
    blocks[:, :2] = scales.astype("<f2").view(np.uint8)
    return Stored(kind, blocks.reshape(*values.shape[:-1], -1))


def store(values, type_name):
    """`values` in that type, or where the gguf package cannot encode it, random blocks of the same shape."""
    if type_name in NEWER_TYPES:
        return store_in_newer_type(values, NewerType[type_name])
    kind = gguf.GGMLQuantizationType[type_name]
    try:
        return Stored(kind, gguf.quantize(values, kind).view(np.uint8))
    except NotImplementedError:
        pass
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    rng = np.random.default_rng(int(values.view(np.uint32)[0, 0]))
    blocks = rng.integers(0, 256, (values.size // weights, size), np.uint8)
    stored = Stored(kind, blocks.reshape(len(values), -1))

    def set_scales(scale):
        if type_name == "IQ1_M":  # a nibble on top of each of the last four 16-bit words
            nibbles = np.array([scale], "<f2").view("<u2") >> np.array([0, 4, 8, 12]) & 15
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
        elif type_name == "NVFP4":  # four E4M3 floats
            blocks[:, :4] = blocks[:, :4] & 7 | max(round(np.log2(scale)) + 7, 0) << 3
        else:
            for offset, ratio in zip(SCALE_OFFSETS[type_name], (1, CENTRING.get(type_name)), strict=False):
                blocks[:, offset : offset + 2] = np.array([scale * ratio], "<f2").view(np.uint8)

    set_scales(1)
    set_scales(values.std() / stored.decoded().std())
    return stored


@dataclass
class Model:
    """Change `settings` and `tensors` at will before writing. A tensor is an F32 or F16 array, or a `Stored`."""

    settings: dict
    tensors: dict

    def write(self, path, shards=1):
        """Returns the path of the file, or of its first shard."""
        settings = dict(self.settings)
        per_shard = -(-len(self.tensors) // shards) if shards > 1 else 0
        writer = gguf.GGUFWriter(path, settings.pop("general.architecture"), split_max_tensors=per_shard)
        for key, value in settings.items():
            is_count = type(value) is int and value >= 0
            kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
        for name, tensor in self.tensors.items():
            if isinstance(tensor, Stored):
                writer.add_tensor(name, tensor.blocks, raw_dtype=tensor.type)
            else:
                writer.add_tensor(name, tensor)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(Path(path))[0]


def tiny_model(
    family="llama",
    *,
    layers=2,
    width=256,
    heads=4,
    kv_heads=2,
    head_size=64,
    hidden=256,
    context=4096,
    window=0,
    types=("F16",),
    pre="llama-bpe",
    added_tokens=(),
    template=CHATML,
    seed=0,
):
    """A llama, qwen2 or qwen3 model. Its matrices take the `types` in turn."""
    rng = np.random.default_rng(seed)
    next_type = itertools.cycle(types)

    def matrix(rows, columns, gain=1.0):
        return store((rng.standard_normal((rows, columns)) * gain / columns**0.5).astype(np.float32), next(next_type))

    def vector(size, mean=1.0):
        return (mean + 0.2 * rng.standard_normal(size)).astype(np.float32)

    tensors = {"token_embd.weight": matrix(VOCABULARY, width, width**0.5)}
    for index in range(layers):
        layer = {"attn_norm.weight": vector(width), "ffn_norm.weight": vector(width)}
        for name, count in (("attn_q", heads), ("attn_k", kv_heads), ("attn_v", kv_heads)):
            layer[f"{name}.weight"] = matrix(count * head_size, width)
            if family == "qwen2":
                layer[f"{name}.bias"] = vector(count * head_size, 0.0)
            if family == "qwen3" and name != "attn_v":
                layer[f"{name}_norm.weight"] = vector(head_size)
        layer["attn_output.weight"] = matrix(width, heads * head_size)
        layer["ffn_gate.weight"] = matrix(hidden, width)
        layer["ffn_up.weight"] = matrix(hidden, width)
        layer["ffn_down.weight"] = matrix(width, hidden)
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in layer.items()}
    tensors |= {"output_norm.weight": vector(width), "output.weight": matrix(VOCABULARY, width, 2.0)}

    shape = {
        "block_count": layers,
        "context_length": context,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 10000.0,
    } | ({"attention.sliding_window": window} if window else {})
    settings = {"general.architecture": family, "general.name": "tiny"}
    settings |= {f"{family}.{key}": value for key, value in shape.items()}
    settings |= tokenizer_settings(pre, added_tokens) | ({"tokenizer.chat_template": template} if template else {})
    return Model(settings, tensors)
