"""Describes a model for standin.py to write: its formats, tensors and metadata."""

from __future__ import annotations

import itertools
import math
import string
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

import numpy as np

# Projections into the residual stream are this much smaller than 1/sqrt(fan_in). The token's own
# embedding then stays prominent in every layer, so different tokens choose different experts.
RESIDUAL_GAIN = 0.125
# A router without a bias can favour an expert only by spreading its logits, which wins half the time at best.
MOST_EXPERT_SHARE = 0.4
CONTROL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
QUIET_TOKENS = len(CONTROL_TOKENS) + 256
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


@dataclass(frozen=True)
class Format:
    """A ggml storage type."""

    type_id: int
    block_weights: int
    block_bytes: int
    unit_rms: float = 1.0  # RMS of a random block whose f16 scale is 1
    scale_at: int = 0  # byte offset of that scale


F32, F16, BF16 = Format(0, 1, 4), Format(1, 1, 2), Format(30, 1, 2)
Q4_0, Q4_1, Q8_0 = Format(2, 32, 18, 4.64), Format(3, 32, 20, 4.61), Format(8, 32, 34, 73.9)
Q4_K, Q6_K = Format(12, 256, 144, 216.0), Format(14, 256, 210, 1365.0, scale_at=208)
IQ3_XXS, IQ3_S = Format(18, 256, 98, 142.5), Format(21, 256, 110, 141.3)
IQ2_S, IQ4_NL = Format(22, 256, 82, 56.5), Format(20, 32, 18, 67.4)
Q2_0 = Format(42, 64, 18, 1.22)


@dataclass(frozen=True)
class Mix:
    """A quantization recipe. `overrides` goes by tensor kind, the name without layer and suffix."""

    file_type: int
    default: Format
    overrides: dict[str, Format] = field(default_factory=dict)

    def pick(self, kind: str, layer: int, layers: int) -> Format:
        eighth = layers // 8
        if self.default is Q4_0 and kind == "ffn_down" and layer < eighth:
            return Q4_1  # as in files quantized with an importance matrix
        favoured = not eighth <= layer < 7 * layers // 8 or (layer - eighth) % 3 == 2
        if self is MIX_Q4_K_M and favoured and kind.startswith(("attn_v", "attn_qkv", "ffn_down")):
            return Q6_K
        return self.overrides.get(kind, self.default)


def expert_mix(file_type: int, gate_up: Format) -> Mix:
    experts = {"ffn_gate_exps": gate_up, "ffn_up_exps": gate_up, "ffn_down_exps": IQ4_NL}
    return Mix(file_type, Q4_K, {"output": Q6_K, "attn_v": Q6_K, **experts})


def flash_next_mix(file_type: int, gate_up: Format) -> Mix:
    """Rows of 160, 320 and 640 weights hold no whole blocks of 256."""
    experts = {"ffn_gate_exps": gate_up, "ffn_up_exps": gate_up, "ffn_down_exps": Q2_0, "ffn_down_shexp": IQ4_NL}
    return Mix(file_type, Q4_K, {"output": Q6_K, "attn_v": Q6_K, "per_layer_token_embd": IQ4_NL, **experts})


MIX_F16, MIX_Q8_0 = Mix(1, F16), Mix(7, Q8_0)
MIX_Q4_0, MIX_Q4_K_M = Mix(2, Q4_0, {"output": Q6_K}), Mix(15, Q4_K, {"output": Q6_K})


@dataclass
class Tensor:
    name: str
    shape: tuple[int, ...]  # ggml order: the contiguous dimension first
    format: Format
    std: float
    mean: float | np.ndarray = 0.0  # F32 only
    row_gains: np.ndarray | None = None  # F32 only: a further factor of each row's std
    share: float = 1.0  # the fraction of it that one token reads
    matmul: bool = False
    head: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) // self.format.block_weights * self.format.block_bytes


def router_gains(count: int, used: int, skew: float, seed: int) -> np.ndarray:
    """A length for each row of a router, such that the expert of rank r is chosen in proportion to r ** -skew."""
    shares = np.arange(1.0, count + 1) ** -skew
    for _ in range(100):  # what the favourites cannot take goes to the others
        shares = np.minimum(shares * used / shares.sum(), MOST_EXPERT_SHARE)
    quantile = NormalDist().inv_cdf
    gains = [quantile(used / count) / quantile(share) for share in shares]
    return np.random.default_rng(seed).permutation(gains)


class Model:
    """Collects an architecture's metadata and tensors."""

    def __init__(self, mix: Mix, layers: int, skew: float = 0.0) -> None:
        self.mix, self.layers, self.skew = mix, layers, skew
        self.arch, self.splitter, self.width, self.vocab = "", "", 0, 0
        self.layer: int | None = None
        self.metadata: dict[str, object] = {}
        self.tensors: list[Tensor] = []

    def begin(
        self,
        arch: str,
        splitter: str,
        *,
        width: int,
        vocab: int,
        context: int,
        heads: int,
        kv_heads: int,
        head_size: int,
        rope_base: float,
        eps: float = 1e-6,
        tied: bool = False,
    ) -> None:
        self.arch, self.splitter, self.width, self.vocab = arch, splitter, width, vocab
        self.keys(block_count=self.layers, context_length=context, embedding_length=width)
        self.keys(
            "attention",
            head_count=heads,
            head_count_kv=kv_heads,
            key_length=head_size,
            value_length=head_size,
            layer_norm_rms_epsilon=eps,
        )
        self.keys("rope", freq_base=rope_base)
        if not tied:
            self.matrix("token_embd", width, vocab, gain=math.sqrt(width), share=0)
        head_format = self.mix.pick("output", 0, self.layers)
        self.matrix("token_embd" if tied else "output", width, vocab, fmt=head_format).head = True
        # A tied head would keep predicting its own input; alternating signs cancel that match.
        signs = np.resize([1.0, -1.0], width) if tied else 1.0
        self.add("output_norm.weight", (width,), F32, 0.02, mean=signs)

    def keys(self, *group: str, **values: object) -> None:
        self.metadata.update({".".join((self.arch, *group, k)): v for k, v in values.items()})

    def each_layer(self) -> Iterator[int]:
        for layer in range(self.layers):
            self.layer = layer
            self.norm("attn_norm")
            yield layer

    def add(self, name: str, shape: tuple[int, ...], fmt: Format, std: float, **options: Any) -> Tensor:
        prefix = "" if self.layer is None else f"blk.{self.layer}."
        self.tensors.append(Tensor(prefix + name, shape, fmt, std, **options))
        return self.tensors[-1]

    def matrix(
        self, kind: str, *shape: int, gain: float = 1.0, share: float = 1.0, fmt: Format | None = None
    ) -> Tensor:
        fmt = fmt or self.mix.pick(kind, self.layer or 0, self.layers)
        std = gain / math.sqrt(shape[0])
        return self.add(f"{kind}.weight", shape, fmt, std, share=share, matmul=True)

    def norm(self, kind: str, size: int = 0, mean: float = 1.0, share: float = 1.0) -> None:
        self.add(f"{kind}.weight", (size or self.width,), F32, 0.02 * mean, mean=mean, share=share)

    def attention(
        self,
        heads: int,
        kv_heads: int,
        size: int,
        *,
        gated: bool = False,
        k_norm: float | None = 1.0,
        kv_share: float = 1.0,
    ) -> None:
        self.matrix("attn_q", self.width, heads * size * (2 if gated else 1))
        self.matrix("attn_k", self.width, kv_heads * size, share=kv_share)
        self.matrix("attn_v", self.width, kv_heads * size, share=kv_share)
        self.matrix("attn_output", heads * size, self.width, gain=RESIDUAL_GAIN)
        if k_norm is not None:
            self.norm("attn_q_norm", size)
            self.norm("attn_k_norm", size, k_norm, kv_share)

    def ffn(self, hidden: int, suffix: str = "", *stack: int, share: float = 1.0) -> None:
        self.matrix(f"ffn_gate{suffix}", self.width, hidden, *stack, share=share)
        self.matrix(f"ffn_up{suffix}", self.width, hidden, *stack, share=share)
        self.matrix(f"ffn_down{suffix}", hidden, self.width, *stack, gain=RESIDUAL_GAIN, share=share)

    def experts(self, hidden: int, count: int, used: int) -> None:
        self.keys(expert_count=count, expert_used_count=used, expert_feed_forward_length=hidden)
        router = self.matrix("ffn_gate_inp", self.width, count, fmt=F32)
        if self.skew:
            router.row_gains = router_gains(count, used, self.skew, self.layer or 0)
        self.ffn(hidden, "_exps", count, share=used / count)


def describe(model: Model, name: str) -> Model:
    """Adds the metadata that every file has."""
    routing = f", routing skew {model.skew:g}" if model.skew else ""
    model.metadata = {
        "general.architecture": model.arch,
        "general.type": "model",
        "general.name": f"{name} stand-in (random weights{routing})",
        "general.file_type": model.mix.file_type,
        "general.quantization_version": 2,
        **model.metadata,
        **tokenizer(model.vocab, model.splitter),
    }
    return model


def tokenizer(size: int, splitter: str) -> dict[str, object]:
    """Byte-level BPE: control tokens, the 256 bytes, then ever longer runs of lower-case letters."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = itertools.count(256)
    symbols = [chr(b if b in visible else next(spare)) for b in range(256)]
    letters = string.ascii_lowercase
    runs = (
        "".join(run)
        for extra in itertools.count(1)
        for run in itertools.product(symbols[ord(" ")] + letters, *[letters] * extra)
    )
    fillers = list(itertools.islice(runs, size - QUIET_TOKENS))
    values = {
        "model": "gpt2",
        "pre": splitter,
        "tokens": [*CONTROL_TOKENS, *symbols, *fillers],
        "token_type": [3] * len(CONTROL_TOKENS) + [1] * (size - len(CONTROL_TOKENS)),
        "merges": [f"{run[:-1]} {run[-1]}" for run in fillers],
        "bos_token_id": 0,
        "eos_token_id": 2,
        "add_bos_token": False,
    }
    return {
        **{f"tokenizer.ggml.{key}": value for key, value in values.items()},
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }
