"""The published models whose shapes standin.py knows."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from standin_models import (
    BF16,
    F32,
    IQ3_S,
    IQ3_XXS,
    MIX_F16,
    MIX_Q4_0,
    MIX_Q4_K_M,
    MIX_Q8_0,
    Q2_0,
    Q6_K,
    Q8_0,
    RESIDUAL_GAIN,
    Mix,
    Model,
    describe,
    expert_mix,
    flash_next_mix,
)


def qwen3_0_6b(m: Model) -> None:
    m.begin(
        "qwen3",
        "qwen2",
        width=1024,
        vocab=151936,
        context=40960,
        heads=16,
        kv_heads=8,
        head_size=128,
        rope_base=1e6,
        tied=True,
    )
    m.keys(feed_forward_length=3072)
    for _ in m.each_layer():
        m.attention(16, 8, 128)
        m.norm("ffn_norm")
        m.ffn(3072)


def llama3_8b(m: Model) -> None:
    """Llama 3.1 8B: the shapes of Llama 3 8B plus the long-context RoPE divisors."""
    m.begin(
        "llama",
        "llama-bpe",
        width=4096,
        vocab=128256,
        context=131072,
        heads=32,
        kv_heads=8,
        head_size=128,
        rope_base=5e5,
        eps=1e-5,
    )
    m.keys(feed_forward_length=14336, vocab_size=m.vocab)
    m.keys("rope", dimension_count=128)
    turns = 8192 / (2 * math.pi) * 5e5 ** (-np.arange(64) / 64)
    m.add("rope_freqs.weight", (64,), F32, 0, mean=1 / np.interp(turns, (1, 4), (1 / 8, 1)))
    for _ in m.each_layer():
        m.attention(32, 8, 128, k_norm=None)
        m.norm("ffn_norm")
        m.ffn(14336)


def gemma4_e4b(m: Model) -> None:
    m.begin(
        "gemma4",
        "qwen2",
        width=2560,
        vocab=262144,
        context=131072,
        heads=8,
        kv_heads=2,
        head_size=512,
        rope_base=1e6,
        tied=True,
    )
    sliding = [i % 6 != 5 for i in range(m.layers)]
    own_kv = 6 * max(1, m.layers * 4 // 42)  # whole groups of five sliding layers and one global
    m.keys(feed_forward_length=10240, embedding_length_per_layer_input=256, final_logit_softcapping=30.0)
    m.keys(
        "attention",
        key_length_swa=256,
        value_length_swa=256,
        sliding_window=512,
        sliding_window_pattern=sliding,
        shared_kv_layers=m.layers - own_kv,
    )
    m.keys("rope", freq_base_swa=1e4, dimension_count=512, dimension_count_swa=256)
    m.add("rope_freqs.weight", (256,), F32, 0, mean=np.where(np.arange(256) < 64, 1.0, 1e30))
    m.matrix("per_layer_token_embd", 256 * m.layers, m.vocab, gain=math.sqrt(m.layers), share=0)
    m.matrix("per_layer_model_proj", m.width, 256 * m.layers, fmt=BF16)
    m.norm("per_layer_proj_norm", 256)
    for i in m.each_layer():
        size = 256 if sliding[i] else 512
        # Scores are not scaled in this architecture, so the key norm has to keep them moderate.
        # Layers that share a cache still carry key and value weights, which nothing reads.
        m.attention(8, 2, size, k_norm=2 / math.sqrt(size), kv_share=float(i < own_kv))
        m.ffn(10240)
        m.matrix("inp_gate", m.width, 256)
        m.matrix("proj", 256, m.width)
        for kind in ("post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm"):
            m.norm(kind)
        m.norm("layer_output_scale", 1)


def qwen3_30b_a3b(m: Model) -> None:
    m.begin(
        "qwen3moe", "qwen2", width=2048, vocab=151936, context=40960, heads=32, kv_heads=4, head_size=128, rope_base=1e6
    )
    m.keys(feed_forward_length=6144)
    for _ in m.each_layer():
        m.attention(32, 4, 128)
        m.norm("ffn_norm")
        m.experts(768, 128, 8)


def deepseek_v2_lite(m: Model) -> None:
    m.begin(
        "deepseek2",
        "deepseek-llm",
        width=2048,
        vocab=102400,
        context=163840,
        heads=16,
        kv_heads=1,
        head_size=576,
        rope_base=1e4,
    )
    m.keys(
        feed_forward_length=10944,
        vocab_size=m.vocab,
        leading_dense_block_count=1,
        expert_shared_count=2,
        expert_weights_scale=1.0,
        expert_gating_func=1,
    )
    m.keys("attention", value_length=512, kv_lora_rank=512, key_length_mla=192, value_length_mla=128)
    if m.layers != 27:  # llama.cpp recognises the Lite form by its depth; otherwise it must be told
        m.keys("attention", q_lora_rank=0)
    m.keys("rope", dimension_count=64)
    m.keys("rope.scaling", type="yarn", factor=40.0, original_context_length=4096, yarn_log_multiplier=0.0707)
    for i in m.each_layer():
        m.matrix("attn_q", m.width, 16 * 192)
        m.matrix("attn_kv_a_mqa", m.width, 576)
        m.norm("attn_kv_a_norm", 512)
        m.matrix("attn_k_b", 128, 512, 16, gain=0.5)  # stored transposed: its true fan-in is 512
        m.matrix("attn_v_b", 512, 128, 16)
        m.matrix("attn_output", 16 * 128, m.width, gain=RESIDUAL_GAIN)
        m.norm("ffn_norm")
        if i == 0:
            m.ffn(10944)
        else:
            m.experts(1408, 64, 6)
            m.ffn(2 * 1408, "_shexp")


def delta_net(m: Model, value_heads: int, merged: bool = False) -> None:
    values = 128 * value_heads
    channels = 2 * 16 * 128 + values
    m.keys("ssm", conv_kernel=4, state_size=128, group_count=16, time_step_rank=value_heads, inner_size=values)
    if merged:
        m.matrix("attn_qkv_gate", m.width, channels + values)
        m.matrix("ssm_beta_alpha", m.width, 2 * value_heads)
    else:
        m.matrix("attn_qkv", m.width, channels)
        m.matrix("attn_gate", m.width, values)
        m.matrix("ssm_alpha", m.width, value_heads)
        m.matrix("ssm_beta", m.width, value_heads)
    m.add("ssm_conv1d.weight", (4, channels), F32, 0.5)
    m.add("ssm_dt.bias", (value_heads,), F32, 0.5)
    m.add("ssm_a", (value_heads,), F32, 0, mean=-np.geomspace(0.002, 2, value_heads))  # slow to fast decay
    m.norm("ssm_norm", 128)
    m.matrix("ssm_out", values, m.width, gain=RESIDUAL_GAIN)


def qwen35_layers(m: Model, heads: int, kv_heads: int, value_heads: int, feed_forward: Callable[[], None]) -> None:
    """Three DeltaNet layers to each of attention, and last the head that drafts tokens."""
    m.keys(full_attention_interval=4, block_count=m.layers + 1, nextn_predict_layers=1)
    m.keys("rope", dimension_count=64, dimension_sections=[11, 11, 10, 0])
    for i in m.each_layer():
        if i % 4 == 3:
            m.attention(heads, kv_heads, 256, gated=True)
        else:
            delta_net(m, value_heads)
        m.norm("post_attention_norm")
        feed_forward()

    trunk = len(m.tensors)
    m.layer = m.layers
    m.matrix("nextn.eh_proj", 2 * m.width, m.width, fmt=Q8_0)
    for kind in ("nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm", "attn_norm", "post_attention_norm"):
        m.norm(kind)
    m.attention(heads, kv_heads, 256, gated=True)
    feed_forward()
    for tensor in m.tensors[trunk:]:
        tensor.share = 0  # a token that is not drafted reads none of it


def qwen36_27b(m: Model) -> None:
    m.begin(
        "qwen35", "qwen35", width=5120, vocab=248320, context=262144, heads=24, kv_heads=4, head_size=256, rope_base=1e7
    )
    m.keys(feed_forward_length=17408)
    qwen35_layers(m, 24, 4, 48, lambda: m.ffn(17408))


def qwen36_35b_a3b(m: Model) -> None:
    m.begin(
        "qwen35moe",
        "qwen35",
        width=2048,
        vocab=248320,
        context=262144,
        heads=16,
        kv_heads=2,
        head_size=256,
        rope_base=1e7,
    )
    m.keys(expert_shared_feed_forward_length=512)

    def mixture() -> None:
        m.experts(512, 256, 8)
        m.matrix("ffn_gate_inp_shexp", m.width, fmt=F32)
        m.ffn(512, "_shexp")

    qwen35_layers(m, 16, 2, 32, mixture)


def hyper_connection(m: Model, name: str, writes: bool = True) -> None:
    m.norm(f"{name}_norm", 4 * m.width, mean=2.0)  # the sigmoids halve it
    m.matrix(f"{name}_down_inject" if writes else f"{name}_down", 4 * m.width, 320 + 4 * writes, fmt=Q8_0)
    m.matrix(f"{name}_up", 320, 4 * m.width, fmt=Q8_0)


def ngram_layer(m: Model) -> None:
    for kind in ("ple_norm_key", "ple_norm_query", "ple_norm_conv"):
        m.norm(kind, 4 * m.width)
    m.matrix("ple_key", m.width, 4 * m.width)
    m.matrix("ple_value", m.width, m.width, gain=RESIDUAL_GAIN)
    m.add("ple_conv1d.weight", (4, 4 * m.width), F32, RESIDUAL_GAIN / 2)


def flash_next_layer(m: Model, attends: bool) -> None:
    hyper_connection(m, "hc_attn")
    if attends:
        m.attention(24, 2, 256, gated=True)
        m.matrix("indexer.q_proj", m.width, 4 * 128, fmt=BF16)
        m.matrix("indexer.k_proj", m.width, 128, fmt=BF16)
        m.norm("indexer.q_norm", 128)
        m.norm("indexer.k_norm", 128)
    else:
        delta_net(m, 48, merged=True)
    hyper_connection(m, "hc_ffn")
    m.experts(640, 512, 10)
    m.matrix("ffn_gate_inp_shexp", m.width, fmt=F32)
    m.ffn(640, "_shexp")


def qwen38_flash_next(m: Model) -> None:
    """Its table of n-grams has a fortieth of the real one's rows."""
    m.begin(
        "qwen4exp",
        "qwen35",
        width=2560,
        vocab=248320,
        context=262144,
        heads=24,
        kv_heads=2,
        head_size=256,
        rope_base=1e7,
    )
    m.tensors.pop()  # the last mix of the streams stands in for output_norm
    attends = [i % 4 == 3 for i in range(m.layers)]
    m.keys(full_attention_interval=4, block_count=m.layers + 1, nextn_predict_layers=1)
    m.keys(expert_shared_feed_forward_length=640, embedding_length_per_layer_input=160)
    m.keys("rope", dimension_count=64, dimension_sections=[11, 11, 10, 0])
    m.keys("hyper_connection", count=4, low_rank=320)
    m.keys("attention", compress_ratios=[4 * each for each in (*attends, True)])
    m.keys("attention.indexer", head_count=4, key_length=128, top_k=2048)
    sizes = 500_001 + 2 * np.arange(16)
    m.keys("ple", layers=[1], ngram_size=3, heads_per_ngram=8, conv_kernel=4, eos_token_id=0)
    m.keys("ple", head_vocab_sizes=sizes, head_offsets=sizes.cumsum() - sizes)
    m.keys("ple", layer_multipliers=np.array([23703573157769, 20109073645365, 8052911324071]))
    m.matrix("per_layer_token_embd", 160, int(sizes.sum()), gain=math.sqrt(160), share=0)
    hyper_connection(m, "output_hc", writes=False)
    for layer in range(m.layers):
        m.layer = layer
        if layer == 1:
            ngram_layer(m)
        flash_next_layer(m, attends[layer])

    trunk = len(m.tensors)
    m.layer = m.layers
    m.matrix("nextn.eh_proj", 2 * m.width, m.width, fmt=Q8_0)
    m.norm("nextn.enorm")
    m.norm("nextn.hnorm", 4 * m.width)
    hyper_connection(m, "nextn.hc_head", writes=False)
    flash_next_layer(m, attends=True)
    for tensor in m.tensors[trunk:]:
        tensor.share = 0


# name: (architecture, quant mix, true depth, least depth that --layers accepts)
PRESETS: dict[str, tuple[Callable[[Model], None], Mix, int, int]] = {
    "qwen3-0.6b-q4_0": (qwen3_0_6b, MIX_Q4_0, 28, 1),
    "qwen3-0.6b-q8_0": (qwen3_0_6b, MIX_Q8_0, 28, 1),
    "qwen3-0.6b-q4_k_m": (qwen3_0_6b, MIX_Q4_K_M, 28, 1),
    "qwen3-0.6b-iq3_xxs": (qwen3_0_6b, Mix(23, IQ3_XXS, {"output": Q6_K}), 28, 1),
    "llama3-8b-q4_k_m": (llama3_8b, MIX_Q4_K_M, 32, 1),
    "llama3-8b-q8_0": (llama3_8b, MIX_Q8_0, 32, 1),
    "llama3-8b-f16": (llama3_8b, MIX_F16, 32, 1),
    "gemma4-e4b-q8_0": (gemma4_e4b, MIX_Q8_0, 42, 6),
    "qwen3-30b-a3b-iq3_xxs": (qwen3_30b_a3b, expert_mix(23, IQ3_XXS), 48, 1),
    "qwen3-30b-a3b-iq3_s": (qwen3_30b_a3b, expert_mix(26, IQ3_S), 48, 1),
    "deepseek-v2-lite-q8_0": (deepseek_v2_lite, MIX_Q8_0, 27, 2),
    "qwen3.6-35b-a3b-q4_k_m": (qwen36_35b_a3b, MIX_Q4_K_M, 40, 4),
    "qwen3.6-27b-q4_k_m": (qwen36_27b, MIX_Q4_K_M, 64, 4),
    "qwen3.8-flash-next-q2_0": (qwen38_flash_next, flash_next_mix(41, Q2_0), 48, 4),
    "qwen3.8-flash-next-iq3_s": (qwen38_flash_next, flash_next_mix(26, IQ3_S), 48, 4),
}


def build(preset: str, layers: int | None = None, skew: float = 0.0) -> Model:
    lay_out, mix, depth, least = PRESETS[preset]
    if layers is not None and not least <= layers <= depth:
        raise ValueError(f"{preset} takes --layers from {least} to {depth}")
    model = Model(mix, layers or depth, skew)
    lay_out(model)
    if skew and all(tensor.row_gains is None for tensor in model.tensors):
        raise ValueError(f"{preset} has no experts for --skew to favour")
    return describe(model, preset)
