"""Qwen3.8-Flash-Next's kind of model in a server: its table of n-grams and its chosen blocks change no promise."""

import numpy as np
import pytest
from serving import CHAT, COMPLETIONS, request_for
from test_drafting import COMMON, VARIANTS, ask_all, assert_some_accepted_and_some_rejected, choices, prompt
from test_drafting_head import HEAD, THREE_DRAFTS, acceptance, split
from tiny import Stored, store
from tiny_families import STREAMS, WIDTH, family_model


def with_head(blocks_add_nothing=False):
    """The head is a copy of the attention layer that starts from the token's embedding."""
    model = family_model("qwen4exp")
    tensors = model.tensors
    tensors |= {name.replace("blk.1.", HEAD): tensor for name, tensor in tensors.items() if name.startswith("blk.1.")}
    tensors |= {
        name.replace("output_hc", f"{HEAD}nextn.hc_head"): tensors[name] for name in tensors if "output_hc" in name
    }
    tensors |= {
        f"{HEAD}nextn.eh_proj.weight": np.eye(WIDTH, 2 * WIDTH, dtype=np.float16),
        f"{HEAD}nextn.enorm.weight": np.ones(WIDTH, np.float32),
        f"{HEAD}nextn.hnorm.weight": np.ones(STREAMS * WIDTH, np.float32),
    }
    for name, tensor in tensors.items():
        if blocks_add_nothing and any(part in name for part in ("attn_output", "ssm_out", "ffn_down", "ple_value")):
            tensors[name] = np.zeros_like(tensor.decoded() if isinstance(tensor, Stored) else tensor)
    model.settings |= {"qwen4exp.block_count": 3, "qwen4exp.nextn_predict_layers": 1}
    return model


def test_drafts_and_batches_change_no_bit(serve, tmp_path):
    model = with_head().write(tmp_path / "model.gguf")
    bodies = [request_for(CHAT, prompt(n), 80, **COMMON, **fields) for n, fields in enumerate(VARIANTS.values())]
    expected = choices(ask_all(serve("--draft", "none", "-np", 1, "-ub", 64, model=model), bodies))
    drafted = ask_all(serve(*THREE_DRAFTS, model=model), bodies)
    assert choices(drafted) == expected
    assert_some_accepted_and_some_rejected(drafted)


def test_a_head_in_its_own_file_that_computes_what_the_model_does_is_right(serve, tmp_path):
    trunk, head = split(with_head(blocks_add_nothing=True), tmp_path)
    body = request_for(COMPLETIONS, "hello", 81, temperature=1, seed=3, ignore_eos=True)
    assert acceptance(serve("-md", head, "--draft-min", 3, model=trunk).json(COMPLETIONS, body)) > 0.9


def test_a_cached_prefix_changes_no_bit(serve, tmp_path):
    model = family_model("qwen4exp").write(tmp_path / "model.gguf")
    tokens = np.random.default_rng(0).integers(3, 500, 210).tolist()
    body = {"prompt": tokens, "max_tokens": 20, "temperature": 0, "logprobs": 2, "ignore_eos": True}
    expected = serve(model=model).json(COMPLETIONS, body)
    server = serve(model=model)
    server.json(COMPLETIONS, body | {"prompt": tokens[:150]})
    reply = server.json(COMPLETIONS, body)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 128
    assert reply["choices"] == expected["choices"]


def test_a_table_in_fp8_has_its_scale(sluice, tmp_path):
    model = family_model("qwen4exp")
    table = store(16 * model.tensors["per_layer_token_embd.weight"].astype(np.float32), "F8_E4M3")
    tokens = list(range(3, 60))
    model.tensors["per_layer_token_embd.weight"] = table.decoded() / 16
    expected = sluice.logits(model.write(tmp_path / "plain.gguf"), tokens)
    model.tensors |= {
        "per_layer_token_embd.weight": table,
        "per_layer_token_embd.scale": np.array([1 / 16], np.float32),
    }
    assert np.array_equal(sluice.logits(model.write(tmp_path / "fp8.gguf"), tokens), expected)


def test_a_file_without_its_table_is_refused(sluice, tmp_path):
    model = family_model("qwen4exp")
    del model.tensors["per_layer_token_embd.weight"]
    assert "--no-ple" in sluice.fails("inspect", "-m", model.write(tmp_path / "model.gguf"))


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("ple.head_vocab_sizes", [101, 103, 107, 999], "a head takes 999 rows"),
        ("ple.head_vocab_sizes", [101, 103, 107, 0], "a head takes 0 rows"),
        ("ple.head_offsets", [0, 101], "as long as"),
        ("ple.layer_multipliers", [5], "2 to 1 tokens"),
        ("attention.indexer.top_k", 20, "whole blocks of 3"),
        ("attention.compress_ratios", [0, 0], "compress_ratios is 0 in every layer"),
        ("hyper_connection.count", 2, "it should be 4"),
    ],
)
def test_settings_that_do_not_fit_are_refused(sluice, tmp_path, key, value, cause):
    model = family_model("qwen4exp")
    model.settings[f"qwen4exp.{key}"] = value
    assert cause in sluice.fails("inspect", "-m", model.write(tmp_path / "model.gguf"))
