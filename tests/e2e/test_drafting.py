"""Drafting changes no token and no log-probability, in any family."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from serving import CHAT, request_for
from tiny import CONTROL_TOKENS
from tiny_families import FAMILIES, family_model

DIGITS = "0123"
# With so few tokens to choose from, lookup always has a guess, and is often right and often wrong.
COMMON = {
    "logit_bias": {len(CONTROL_TOKENS) + ord(digit): 30 for digit in DIGITS},
    "logprobs": True,
    "top_logprobs": 1,
    "ignore_eos": True,
    "seed": 1,
}
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
VARIANTS = {
    "greedy": {"temperature": 0, "frequency_penalty": 0.1},
    "sampled": {"temperature": 0.9, "top_k": 3},
    "constrained": {"temperature": 0, "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    "stopped": {"temperature": 100, "top_k": len(DIGITS), "top_p": 1, "min_p": 0, "stop": ["012", "321"]},
}


def prompt(seed):
    rng = np.random.default_rng(seed)
    return "".join(rng.choice(list(DIGITS), 60 + 7 * (seed % 9)))


def ask_all(server, bodies):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda body: server.json(CHAT, body), bodies))


def choices(replies):
    return [reply["choices"] for reply in replies]


def assert_some_accepted_and_some_rejected(replies):
    drafted, accepted = (sum(reply["timings"][key] for reply in replies) for key in ("draft_n", "draft_n_accepted"))
    assert 0 < accepted < drafted


def write_with_rough_copy(model, folder):
    path = model.write(folder / "model.gguf")
    norm = model.tensors["output_norm.weight"]
    norm += 0.3 * np.random.default_rng(0).standard_normal(norm.shape).astype(norm.dtype)
    return path, model.write(folder / "rough.gguf")


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_logprobs_keep_their_bits(sluice, serve, tmp_path, family):
    model, rough_copy = write_with_rough_copy(family_model(family), tmp_path)
    bodies = [request_for(CHAT, prompt(n), 150, **COMMON, **fields) for n, fields in enumerate(VARIANTS.values())]
    expected = ask_all(serve("--draft", "none", "-np", 1, model=model), bodies)
    assert [reply["timings"]["draft_n"] for reply in expected] == [0] * len(bodies)
    assert expected[-1]["choices"][0]["finish_reason"] == "stop"

    for flags in (("--draft-min", 4), ("-md", rough_copy, "--draft-min", 3)):
        server = serve(*flags, model=model)
        alone = [server.json(CHAT, body) for body in bodies[:2]]
        assert choices(alone) == choices(expected[:2])
        assert all(reply["timings"]["draft_n_accepted"] > 0 for reply in alone)
        assert_some_accepted_and_some_rejected(alone)  # a greedy reply may be a loop, with no wrong draft
        together = ask_all(server, bodies)
        assert choices(together) == choices(expected)
        metrics = server.wait_idle()
        assert metrics["sluice_drafted_tokens_total"] > metrics["sluice_accepted_tokens_total"] > 0


def test_a_quantized_recurrent_model_keeps_its_bits_at_each_draft_length(sluice, serve, tmp_path):
    model = family_model("qwen35", "Q4_K").write(tmp_path / "model.gguf")
    bodies = [request_for(CHAT, prompt(n), 256, **COMMON, **VARIANTS["greedy"]) for n in range(20)]
    expected = choices(ask_all(serve("--draft", "none", model=model), bodies))
    for length in range(1, 5):
        replies = ask_all(serve("--draft-min", length, "--draft-max", length, model=model), bodies)
        assert choices(replies) == expected
        assert_some_accepted_and_some_rejected(replies)
