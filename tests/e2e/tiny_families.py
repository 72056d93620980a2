"""A tiny GGUF model of every family, made by adding to `tiny_model`'s."""

import numpy as np
from tiny import VOCABULARY, store, tiny_model

FAMILIES = ["llama", "qwen2", "qwen3", "qwen3moe", "gemma3", "gemma4", "gpt-oss", "deepseek2", "qwen35", "qwen35moe"]
WIDTH, HEADS, HEAD_SIZE, EXPERTS, STREAMS = 256, 4, 64, 4, 4


class Builder:
    def __init__(self, family, layers, matrix_type, **options):
        self.family, self.layers, self.matrix_type = family, range(layers), matrix_type
        self.model = tiny_model(family, layers=layers, types=(matrix_type,), **options)
        self.rng = np.random.default_rng(1)

    def values(self, *shape, mean=0.0, deviation=0.2):
        return (mean + deviation * self.rng.standard_normal(shape)).astype(np.float32)

    def norm(self, size=WIDTH, gain=1.0):
        return gain * self.values(size, mean=1)

    def matrix(self, rows, columns=WIDTH):
        return store(self.values(rows, columns, deviation=columns**-0.5), self.matrix_type)

    def halves(self, *shape):
        """For matrices that are stacked, or too small for blocks."""
        return self.values(*shape, deviation=shape[-1] ** -0.5).astype(np.float16)

    def set(self, settings):
        self.model.settings |= {f"{self.family}.{key}": value for key, value in settings.items()}

    def add(self, layer, **tensors):
        """A name ends in .weight unless it ends in _bias."""
        for name, tensor in tensors.items():
            kind = "bias" if name.endswith("_bias") else "weight"
            self.model.tensors[f"blk.{layer}.{name.removesuffix('_bias')}.{kind}"] = tensor

    def drop(self, layer, *names):
        for name in names:
            del self.model.tensors[f"blk.{layer}.{name}.weight"]

    def head_norms(self, key_gain=1.0):
        for layer in self.layers:
            self.add(layer, attn_q_norm=self.norm(HEAD_SIZE), attn_k_norm=self.norm(HEAD_SIZE, key_gain))

    def rename_feed_forward_norms(self):
        for layer in self.layers:
            self.drop(layer, "ffn_norm")
            self.add(layer, post_attention_norm=self.norm())

    def experts(self):
        self.set({"expert_count": EXPERTS, "expert_used_count": 2})
        for layer in self.layers:
            self.drop(layer, "ffn_gate", "ffn_up", "ffn_down")
            self.add(layer, ffn_gate_inp=self.values(EXPERTS, WIDTH), ffn_down_exps=self.halves(EXPERTS, WIDTH, 64))
            self.add(layer, ffn_gate_exps=self.halves(EXPERTS, 64, WIDTH), ffn_up_exps=self.halves(EXPERTS, 64, WIDTH))

    def gemma(self):
        self.set({"attention.sliding_window_pattern": [layer % 2 == 0 for layer in self.layers]})
        for layer in self.layers:
            self.add(layer, post_attention_norm=self.norm(gain=16), post_ffw_norm=self.norm(gain=16))

    def shared_caches_and_layer_inputs(self):
        self.set({"attention.shared_kv_layers": 2, "embedding_length_per_layer_input": 32})
        size = 32 * len(self.layers)
        self.model.tensors |= {
            "per_layer_token_embd.weight": self.halves(VOCABULARY, size),
            "per_layer_model_proj.weight": self.halves(size, WIDTH),
            "per_layer_proj_norm.weight": self.norm(32),
        }
        for layer in self.layers:
            self.add(layer, inp_gate=self.halves(32, WIDTH), proj=self.halves(WIDTH, 32))
            self.add(layer, post_norm=self.norm(), layer_output_scale=self.norm(1))

    def latent_attention(self):
        self.set({"rope.dimension_count": 64})
        for layer in self.layers:
            self.drop(layer, "attn_k", "attn_v")
            self.add(layer, attn_q=self.matrix(HEADS * 192), attn_output=self.matrix(WIDTH, HEADS * 128))
            self.add(layer, attn_kv_a_mqa=self.matrix(512 + 64), attn_kv_a_norm=self.norm(512))
            self.add(layer, attn_k_b=self.halves(HEADS, 512, 128), attn_v_b=self.halves(HEADS, 128, 512))

    def delta_net(self):
        """In every layer but the last. Its state fades slowly, so that a wrong one shows long after."""
        shape = {"conv_kernel": 4, "state_size": 64, "group_count": 2, "time_step_rank": 4, "inner_size": 256}
        self.set({f"ssm.{key}": value for key, value in shape.items()})
        self.add(self.layers[-1], attn_q=self.matrix(2 * HEADS * HEAD_SIZE))
        for layer in self.layers[:-1]:
            self.drop(layer, "attn_q", "attn_k", "attn_v", "attn_output", "attn_q_norm", "attn_k_norm")
            self.add(layer, attn_qkv=self.matrix(512), attn_gate=self.matrix(256), ssm_out=self.matrix(WIDTH, 256))
            self.add(layer, ssm_alpha=self.halves(4, WIDTH), ssm_beta=self.halves(4, WIDTH), ssm_norm=self.norm(64))
            self.add(layer, ssm_conv1d=self.values(512, 4, deviation=0.5), ssm_dt_bias=self.values(4))
            self.model.tensors[f"blk.{layer}.ssm_a"] = np.array([-0.001, -0.01, -0.1, -1], np.float32)

    def streams_blocks_and_ngrams(self):
        """In place of every norm of the residual stream. A page ends within a block of 3."""
        wide = STREAMS * WIDTH
        self.set({"hyper_connection.count": STREAMS, "attention.compress_ratios": [0, 3]})
        self.set({"attention.indexer.head_count": 2, "attention.indexer.key_length": 64, "attention.indexer.top_k": 24})
        self.set({"ple.layer_multipliers": [2**31 - 1, 987654321, 123456789], "ple.eos_token_id": 2})
        self.set({"ple.head_offsets": [0, 101, 204, 311], "ple.head_vocab_sizes": [101, 103, 107, 109]})
        tensors = self.model.tensors
        del tensors["output_norm.weight"]
        mixers = {f"blk.{layer}.{name}": STREAMS for layer in self.layers for name in ("hc_attn", "hc_ffn")}
        for name, writes in (mixers | {"output_hc": 0}).items():
            tensors[f"{name}_down{'_inject' if writes else ''}.weight"] = self.halves(32 + writes, wide)
            tensors |= {f"{name}_up.weight": self.halves(wide, 32), f"{name}_norm.weight": self.norm(wide, 2)}
        for layer in self.layers:
            self.drop(layer, "attn_norm", "ffn_norm")
        self.add(1, **{"indexer.q_proj": self.halves(128, WIDTH), "indexer.k_proj": self.halves(64, WIDTH)})
        self.add(1, **{"indexer.q_norm": self.norm(64), "indexer.k_norm": self.norm(64)})
        tensors["per_layer_token_embd.weight"] = self.halves(420, 32)
        self.add(0, ple_key=self.halves(wide, 128), ple_value=self.halves(WIDTH, 128), ple_conv1d=self.values(wide, 4))
        self.add(0, ple_norm_key=self.norm(wide), ple_norm_query=self.norm(wide), ple_norm_conv=self.norm(wide))


def family_model(family, matrix_type="F16", window=80, **options):
    """`window` is for the families that slide, which they do in every other layer. `options` are `tiny_model`'s."""
    slides = family in ("gemma3", "gemma4", "gpt-oss")
    builder = Builder(family, 4 if family == "gemma4" else 2, matrix_type, window=window if slides else 0, **options)
    if family in ("qwen3moe", "gemma3", "gemma4", "qwen35", "qwen35moe", "qwen4exp"):
        builder.head_norms(key_gain=HEAD_SIZE**-0.5 if family == "gemma4" else 1.0)
    if family in ("qwen3moe", "gpt-oss", "deepseek2", "qwen35moe", "qwen4exp"):
        builder.experts()
    if family in ("gpt-oss", "qwen35", "qwen35moe"):
        builder.rename_feed_forward_norms()
    if family.startswith("gemma"):
        builder.gemma()
    if family.startswith(("qwen35", "qwen4")):
        builder.delta_net()
    if family == "qwen4exp":
        builder.streams_blocks_and_ngrams()
    if family == "gemma4":
        builder.shared_caches_and_layer_inputs()
    if family == "deepseek2":
        builder.latent_attention()
    if family == "gpt-oss":
        for layer in builder.layers:
            builder.add(layer, attn_sinks=builder.values(HEADS))
    return builder.model
