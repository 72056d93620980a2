"""DFlash and DFlash2: on the same weights they draft what an independent implementation does, and change no bit.

transformers has DFlash, as Muse Glimmer's assistant. DFlash2's convolutions and selector are added to that here.
"""

import numpy as np
import pytest
from converting import to_gguf
from random_models import SHAPE, random_model, torch, transformers
from serving import CHAT, COMPLETIONS, request_for
from test_drafting import COMMON, SCHEMA, VARIANTS, ask_all, assert_some_accepted_and_some_rejected, choices, prompt
from tiny import CONTROL_TOKENS, VOCABULARY, Model, tokenizer_settings
from tiny_families import WIDTH, family_model

TARGET = SHAPE | {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_hidden_layers": 4, "tie_word_embeddings": False}
BLOCK, MASK, WINDOW = 6, 1, 8
TAPS, GROUP, RANK, TOP_K = 2, 16, 32, 4
# The two tokens that the model says. So even a random drafter is often right, and the counts show what it drafted.
SAID = [len(CONTROL_TOKENS) + ord(digit) for digit in "01"]
ALWAYS_DRAFT = ("--spec-draft-n-min", BLOCK - 1)
LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
}
LAYER_NAMES |= {f"self_attn.{each}_proj": f"attn_{each}" for each in "qkv"}
LAYER_NAMES |= {f"self_attn.{each}_norm": f"attn_{each}_norm" for each in "qk"}
LAYER_NAMES |= {f"mlp.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")}
TOP_NAMES = {"encoder.fc": "fc", "encoder.output_norm_enc": "enc.output_norm", "norm": "output_norm"}


class Drafter:
    def __init__(self, second=False, layers=(0, 2), width=WIDTH):
        self.layers, self.second, self.extra = layers, second, {}
        config = transformers.MuseGlimmerAssistantConfig(
            hidden_size=width,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=64,
            layer_types=["sliding_attention", "full_attention"],
            sliding_window=WINDOW - 1,  # a distance here, and a count of keys in a GGUF file
            target_layer_ids=list(layers),
        )
        torch.manual_seed(1)
        self.model = transformers.MuseGlimmerAssistantModel(config).eval().requires_grad_(False)
        for values in self.model.parameters():
            values.normal_(*((0, 2 * values.shape[-1] ** -0.5) if values.ndim == 2 else (1, 0.3)))
        if not second:
            return
        for index, layer in enumerate(self.model.layers):
            self.convolve_around(f"blk.{index}.attn_conv", layer.input_layernorm, layer.self_attn.o_proj)
            self.convolve_around(f"blk.{index}.ffn_conv", layer.post_attention_layernorm, layer.mlp)
        self.extra["selector_hidden.weight"] = torch.randn(RANK, WIDTH) * WIDTH**-0.5
        self.extra["selector_predecessor.weight"] = torch.randn(VOCABULARY, RANK)
        self.extra["selector_successor.weight"] = torch.randn(VOCABULARY, RANK) * RANK**-0.5

    def convolve_around(self, name, norm, last):
        base = self.extra[f"{name}_base"] = 0.5 * torch.randn(2, TAPS, WIDTH) + 0.5
        projection = self.extra[f"{name}_proj.weight"] = torch.randn(2 * TAPS * WIDTH // GROUP, WIDTH) * WIDTH**-0.5
        kernels = []

        def convolve(rows, side):
            padded = torch.nn.functional.pad(rows, (0, 0, TAPS - 1, 0))
            delayed = [padded[:, TAPS - 1 - tap :][:, : rows.shape[1]] for tap in range(TAPS)]
            return sum(kernels[-1][:, side, tap] * delayed[tap] for tap in range(TAPS))

        def after_norm(_module, _inputs, rows):
            kernels[:] = [
                base + (rows[0] @ projection.T).view(-1, 2, TAPS, WIDTH // GROUP).repeat_interleave(GROUP, -1)
            ]
            return convolve(rows, 0)

        norm.register_forward_hook(after_norm)
        last.register_forward_hook(lambda _module, _inputs, rows: convolve(rows, 1))

    def gguf(self):
        """As llama.cpp's converter writes it."""
        config, tensors = self.model.config, dict(self.extra)
        for name, values in self.model.state_dict().items():
            module = name.removesuffix(".weight")
            if module in TOP_NAMES:
                tensors[f"{TOP_NAMES[module]}.weight"] = values
            else:
                _, index, part = module.split(".", 2)
                tensors[f"blk.{index}.{LAYER_NAMES[part]}.weight"] = values
        keys = {
            "block_count": 2,
            "context_length": 4096,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "attention.head_count": 4,
            "attention.head_count_kv": 2,
            "attention.key_length": 64,
            "attention.value_length": 64,
            "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
            "attention.sliding_window": WINDOW,
            "attention.sliding_window_pattern": [True, False],
            "rope.freq_base": float(config.rope_parameters["rope_theta"]),
            "rope.dimension_sections": [32, 0, 0, 0],
            "block_size": BLOCK,
            "target_layers": [layer + 1 for layer in self.layers],
        }
        if self.second:
            keys |= {"conv_kernel_size": TAPS, "conv_group_size": GROUP, "selector_rank": RANK, "selector_top_k": TOP_K}
        settings = {"general.architecture": "dflash", "tokenizer.ggml.mask_token_id": MASK} | tokenizer_settings()
        settings |= {f"dflash.{key}": value for key, value in keys.items()}
        return Model(settings, {name: values.numpy() for name, values in tensors.items()})

    def drafts_after(self, target, tokens, states):
        """As transformers' generation calls its drafter."""
        block = target.get_input_embeddings()(torch.tensor([[tokens[-1]] + [MASK] * (BLOCK - 1)]))
        context = torch.cat([states[layer + 1][:, : len(tokens) - 1] for layer in self.layers], -1)
        cache = transformers.cache_utils.DFlashCache(config=self.model.config)
        cache.set_previous_accepted_tokens(len(tokens) - 1)
        drafts = []
        for row in self.model(block, context, cache=cache).last_hidden_state[0, 1:]:
            scores, candidates = target.lm_head(row).topk(TOP_K)
            if self.second:
                before = self.extra["selector_predecessor.weight"][(tokens + drafts)[-1]]
                gate = self.extra["selector_hidden.weight"] @ row
                scores = scores + self.extra["selector_successor.weight"][candidates] @ (before * gate)
            drafts.append(int(candidates[scores.argmax()]))
        return drafts


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """The transformers model, and its file."""
    model = random_model(transformers.AutoConfig.for_model("qwen3", **TARGET)).eval().requires_grad_(False)
    output = model.lm_head.weight
    said = 4 * output[SAID[0]]
    output *= 1e-4
    output[SAID] = torch.stack([said, -said])
    converted = to_gguf(model)
    converted.settings |= tokenizer_settings()
    return model, converted.write(tmp_path_factory.mktemp("dflash") / "model.gguf")


def expected_counts(model, drafter, tokens, known):
    """Tokens drafted and accepted, where the reply is `tokens` from `known` on."""
    states = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    known, drafted, accepted = known + 1, 0, 0
    while known < len(tokens) - 1:
        drafts = drafter.drafts_after(model, tokens[:known], states)[: len(tokens) - known - 1]
        right = int(np.cumprod(np.equal(drafts, tokens[known : known + len(drafts)])).sum())
        known, drafted, accepted = known + right + 1, drafted + len(drafts), accepted + right
    return drafted, accepted


def with_own_tables(file, model):
    """An output matrix of some tokens in another order, and a copy of the embeddings."""
    listed = np.arange(100, 20, -1)
    file.tensors["d2t"] = listed
    file.tensors["output.weight"] = model.lm_head.weight.numpy()[listed]
    file.tensors["token_embd.weight"] = model.get_input_embeddings().weight.numpy()
    return file


@pytest.mark.parametrize(("kind", "own_tables"), [("dflash", False), ("dflash", True), ("dflash2", False)])
def test_it_drafts_what_transformers_does(serve, target, tmp_path, kind, own_tables):
    model, path = target
    drafter = Drafter(second=kind == "dflash2")
    file = (with_own_tables(drafter.gguf(), model) if own_tables else drafter.gguf()).write(tmp_path / "drafter.gguf")
    server = serve("-md", file, "--spec-type", f"draft-{kind}", *ALWAYS_DRAFT, "-ub", 32, model=path)
    counts, expected = [], []
    for seed in range(8):
        tokens = np.random.default_rng(seed).integers(20, 250, 66 + 3 * seed).tolist()
        reply = server.json(COMPLETIONS, {"prompt": tokens, "max_tokens": 24, "temperature": 0})
        said = [SAID[int(digit)] for digit in reply["choices"][0]["text"]]
        counts.append((reply["timings"]["draft_n"], reply["timings"]["draft_n_accepted"]))
        expected.append(expected_counts(model, drafter, tokens + said, len(tokens)))
    assert counts == expected
    assert len(set(expected)) > 4

    again = server.json(COMPLETIONS, {"prompt": tokens, "max_tokens": 24, "temperature": 0})
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64
    assert (again["timings"]["draft_n"], again["timings"]["draft_n_accepted"]) == expected[-1]


@pytest.mark.parametrize(
    ("family", "second"), [("qwen3", False), ("gemma4", True), ("gpt-oss", False), ("qwen35moe", True)]
)
def test_it_changes_no_bit(serve, tmp_path, family, second):
    model = family_model(family).write(tmp_path / "model.gguf")
    file = Drafter(second, layers=[0]).gguf()
    listed = np.array([int(token) for token in COMMON["logit_bias"]])  # so that they are among the candidates
    file.tensors |= {"d2t": listed, "output.weight": np.eye(len(listed), WIDTH, dtype=np.float32)}
    drafter = ("-md", file.write(tmp_path / "drafter.gguf"))
    schema = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
    variants = [*VARIANTS.values(), {"temperature": 0.9, "repeat_penalty": 1.1} | schema]
    bodies = [request_for(CHAT, prompt(n), 40, **COMMON, **fields) for n, fields in enumerate(variants)]
    expected = choices(ask_all(serve("--draft", "none", "-np", 1, model=model), bodies))
    replies = ask_all(serve(*drafter, "--spec-type", "draft-dflash", "--draft-min", 3, model=model), bodies)
    assert choices(replies) == expected
    assert_some_accepted_and_some_rejected(replies)


def test_it_draws_with_the_models_noise_up_to_the_end_of_the_context(serve, target, tmp_path):
    drafter = with_own_tables(Drafter().gguf(), target[0])
    drafter.tensors |= {name: drafter.tensors[name][48:56] for name in ("d2t", "output.weight")}
    allowed = dict.fromkeys(drafter.tensors["d2t"].tolist(), 100)
    body = {"prompt": [30, 31], "logit_bias": allowed, "temperature": 100, "top_k": len(allowed), "seed": 1}
    body |= {"max_tokens": 126, "top_p": 1, "min_p": 0}
    server = serve("-md", drafter.write(tmp_path / "drafter.gguf"), *ALWAYS_DRAFT, "-c", 128, model=target[1])
    timings = server.json(COMPLETIONS, body)["timings"]
    assert timings["draft_n_accepted"] > 0.8 * timings["draft_n"] > 70, "the noise alone decides"


def test_it_is_refused_alone_or_with_another_model(sluice, target, tmp_path):
    def refusal(file, *flags):
        return sluice.fails("run", "-m", target[1], "-md", file.write(tmp_path / "drafter.gguf"), *flags, "-p", "hi")

    def changed(settings=None, **tensors):
        file = Drafter().gguf()
        return Model(file.settings | (settings or {}), file.tensors | tensors)

    table = np.random.default_rng(0).standard_normal((VOCABULARY, WIDTH), np.float32)
    tokens = tokenizer_settings()["tokenizer.ggml.tokens"]
    assert "another model: one of width 128" in refusal(Drafter(width=128).gguf())
    assert "at least 6 layers" in refusal(Drafter(layers=(0, 5)).gguf())
    assert "vocabularies differ" in refusal(changed({"tokenizer.ggml.tokens": tokens[::-1]}))
    assert "embeddings differ" in refusal(changed(**{"token_embd.weight": table}))
    assert "DSpark" in refusal(changed(**{"markov_w1.weight": table}))
    assert "outside the model's" in refusal(changed(**{"d2t": np.array([VOCABULARY]), "output.weight": table[:1]}))
    assert "target_layers" in refusal(changed({"dflash.target_layers": [0, 1]}))
    for kind in ("draft-dflash2", "draft-mtp"):
        assert f"not a drafter for --spec-type {kind}" in refusal(changed(), "--spec-type", kind)
    assert "only a drafting head" in sluice.fails("run", "-m", tmp_path / "drafter.gguf", "-p", "hi")
    assert "name one with -md" in sluice.fails("run", "-m", target[1], "--spec-type", "draft-dflash", "-p", "hi")
