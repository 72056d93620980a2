"""Gemma 4's assistant: on the same weights it drafts what transformers' does, and it changes no bit."""

import numpy as np
import pytest
from converting import to_gguf
from random_models import SHAPE, random_model, torch, transformers
from serving import COMPLETIONS
from test_families import GEMMA4_SHARED
from tiny import tokenizer_settings

DRAFTS = 3
ALWAYS_DRAFT = ("--spec-type", "draft-mtp", "--spec-draft-n-min", DRAFTS, "--spec-draft-n-max", DRAFTS)
VOCABULARY = tokenizer_settings()
TARGET = SHAPE | GEMMA4_SHARED | {"vocab_size": len(VOCABULARY["tokenizer.ggml.tokens"])}
TARGET["vocab_size_per_layer_input"] = TARGET["vocab_size"]
NARROW = {"hidden_size": 64, "num_kv_shared_layers": 4, "use_double_wide_mlp": False, "final_logit_softcapping": None}
PLAIN = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}


def make_assistant(backbone=TARGET["hidden_size"]):
    text = transformers.AutoConfig.for_model("gemma4_text", **TARGET | NARROW | PLAIN)
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=backbone)
    torch.manual_seed(1)
    assistant = transformers.Gemma4AssistantForCausalLM(config).eval()
    with torch.no_grad():
        for values in assistant.parameters():
            values.normal_(*((0, values.shape[-1] ** -0.5) if values.ndim == 2 else (1, 0.3)))
    return assistant


def write_assistant(assistant, path):
    architecture = "gemma4-assistant"
    model = to_gguf(assistant, architecture)
    model.settings[f"{architecture}.nextn_predict_layers"] = model.settings[f"{architecture}.block_count"]
    return model.write(path)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The two transformers models, and the folder that has their files."""
    folder = tmp_path_factory.mktemp("gemma4")
    target, assistant = random_model(transformers.AutoConfig.for_model("gemma4_text", **TARGET)), make_assistant()
    converted = to_gguf(target)
    converted.settings |= VOCABULARY
    converted.write(folder / "model.gguf")
    write_assistant(assistant, folder / "assistant.gguf")
    assistant.save_pretrained(folder / "assistant")
    return target.eval(), assistant, folder


@torch.no_grad()
def drafts_after(target, assistant, tokens, allowed):
    """As transformers' generation calls the assistant, with the window that llama.cpp gives it."""
    past = target.model(torch.tensor([tokens[:-1]]), return_shared_kv_states=True)
    caches = dict(past.shared_kv_states)
    caches["sliding_attention"] = tuple(each[:, :, -TARGET["sliding_window"] :] for each in caches["sliding_attention"])
    state, drafts = past.last_hidden_state[:, -1:], []
    for _ in range(DRAFTS):
        embedded = target.get_input_embeddings()(torch.tensor([(tokens + drafts)[-1:]]))
        guess = assistant(
            inputs_embeds=torch.cat([embedded, state], -1),
            position_ids=torch.tensor([[len(tokens) - 1]]),
            shared_kv_states=caches,
        )
        state = guess.last_hidden_state
        drafts.append(allowed[int(guess.logits[0, 0, allowed].argmax())])
    return drafts


@torch.no_grad()
def expected_counts(target, assistant, prompt, allowed, length):
    """Tokens drafted and accepted in a greedy reply."""
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(allowed[int(target(torch.tensor([tokens])).logits[0, -1, allowed].argmax())])
    known, drafted, accepted = len(prompt) + 1, 0, 0
    while known < len(tokens) - 1:
        drafts = drafts_after(target, assistant, tokens[:known], allowed)[: len(tokens) - known - 1]
        right = int(np.cumprod(np.equal(drafts, tokens[known : known + len(drafts)])).sum())
        known, drafted, accepted = known + right + 1, drafted + len(drafts), accepted + right
    return drafted, accepted


def request_among(allowed, prompt, length, **fields):
    """With two tokens to choose from, even a random head is often right, and the counts show what it drafted."""
    return {"prompt": prompt, "max_tokens": length, "logit_bias": dict.fromkeys(allowed, 100), "logprobs": 1} | fields


@pytest.mark.parametrize("name", ["assistant.gguf", "assistant"])
def test_it_drafts_what_transformers_does(serve, pair, name):
    target, assistant, folder = pair
    server = serve("-md", folder / name, *ALWAYS_DRAFT, model=folder / "model.gguf")
    counts, expected = [], []
    for seed in range(8):
        random = np.random.default_rng(seed)
        prompt, allowed = random.integers(20, 250, 10 + 4 * seed).tolist(), random.integers(20, 250, 2).tolist()
        timings = server.json(COMPLETIONS, request_among(allowed, prompt, 20, temperature=0))["timings"]
        counts.append((timings["draft_n"], timings["draft_n_accepted"]))
        expected.append(expected_counts(target, assistant, prompt, allowed, 20))
    assert counts == expected
    assert len(set(expected)) > 4


def test_it_changes_no_bit_and_draws_with_the_models_noise(serve, pair):
    model = pair[2] / "model.gguf"
    plain, drafting = serve(model=model), serve("-md", pair[2] / "assistant.gguf", *ALWAYS_DRAFT, model=model)
    for temperature in (0, 1, 100):
        body = request_among(range(40, 60), [30, 31], 200, temperature=temperature, seed=1, min_p=0, top_p=1, top_k=20)
        reply = drafting.json(COMPLETIONS, body)
        assert reply["choices"] == plain.json(COMPLETIONS, body)["choices"]
    assert reply["timings"]["draft_n_accepted"] > 0.8 * reply["timings"]["draft_n"] > 100, "the noise alone decides"


def test_it_is_refused_alone_or_with_another_model(sluice, pair, tmp_path):
    model = pair[2] / "model.gguf"
    other = write_assistant(make_assistant(backbone=128), tmp_path / "other.gguf")
    assert "made for another model" in sluice.fails("run", "-m", model, "-md", other, "-p", "hi")
    assert "only a drafting head" in sluice.fails("run", "-m", other, "-p", "hi")
