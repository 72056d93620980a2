"""GGUF files and folders through the binary: reference models, mixed formats, shards, and bad input."""

import json
import resource
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
from driver import relative_error
from serving import COMPLETIONS, request_for, text_of
from tiny import VOCABULARY, Model, Stored, store, tiny_model

TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 70).tolist()
FORMATS = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"]
FORMATS += ["Q2_K", "Q3_K", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"]
FORMATS += ["TQ1_0", "TQ2_0", "MXFP4", "NVFP4", "Q1_0", "Q2_0", "F8_E4M3"]
QUANTIZED_LIMIT = 6e-2  # allows 8-bit activations


REFERENCES = {
    "oracle": "llama qwen2 qwen3 qwen3moe qwen3moe-iq3_xxs llama-q4_k_m qwen3-q4_0 qwen35 qwen35moe gemma3 gemma4 "
    "gpt-oss deepseek2 deepseek2-v3",
    "families": "qwen35-merged qwen35moe-layers deepseek2-glm qwen3next qwen3vl mistral3 smollm3 granite lfm2 "
    "muse-glimmer nemotron_h_moe qwen4exp",
}


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in REFERENCES for name in REFERENCES[kind].split()])
def test_reference_model(sluice, binary, device, shared, kind, name):
    command = [sys.executable, shared / "tools/check_oracle.py", binary, shared / kind, name, "--device", device]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("first", range(0, len(FORMATS), 3))
def test_any_mix_of_formats_matches_its_decoded_weights(sluice, tmp_path, first):
    mixed = tiny_model(types=FORMATS[first:] + FORMATS[:first])
    decoded = {name: each.decoded() if isinstance(each, Stored) else each for name, each in mixed.tensors.items()}
    expected = sluice.logits(Model(mixed.settings, decoded).write(tmp_path / "decoded.gguf"), TOKENS)
    got = sluice.logits(mixed.write(tmp_path / "mixed.gguf"), TOKENS, "--decode-from", 50)
    assert relative_error(got, expected) < QUANTIZED_LIMIT


@pytest.mark.parametrize("name", FORMATS[3:])
def test_embeddings_decode_as_in_the_gguf_package(sluice, tmp_path, name):
    """The table is large enough to use each entry of the largest codebook 16 times, on average."""
    model = tiny_model(layers=1, width=512)
    table = store(np.random.default_rng(1).standard_normal((VOCABULARY, 512), np.float32), name)
    logits = []
    for tensor in (table, table.decoded()):
        model.tensors["token_embd.weight"] = tensor
        logits.append(sluice.logits(model.write(tmp_path / "tiny.gguf"), list(range(VOCABULARY))))
    assert np.array_equal(*logits)


def test_any_shard_gives_the_whole_model(sluice, tiny, tmp_path):
    folder = tmp_path / "my models"
    folder.mkdir()
    tiny_model().write(folder / "tiny.gguf", shards=3)
    assert np.array_equal(sluice.logits(folder / "tiny-00003-of-00003.gguf", TOKENS), sluice.logits(tiny, TOKENS))


@pytest.fixture
def refusal(binary, tmp_path):
    """The one line with which a model is refused, by a process that may not allocate more than 256 MiB."""
    (tmp_path / "tokens.txt").write_text("1 2 3")
    out = tmp_path / "logits.npy"

    def run(model):
        result = subprocess.run(
            [binary, "logits", "-m", model, "--device", "cpu", "--tokens-file", tmp_path / "tokens.txt", "-o", out],
            capture_output=True,
            text=True,
            timeout=60,
            check=False,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (256 << 20, 256 << 20)),
        )
        assert (result.returncode, result.stdout, out.exists()) == (1, "", False), result.stderr
        (line,) = result.stderr.splitlines()
        return line

    return run


def test_missing_and_concatenated_shards(refusal, tmp_path):
    first = tiny_model().write(tmp_path / "tiny.gguf", shards=3)
    shards = sorted(tmp_path.glob("tiny-*.gguf"))
    (tmp_path / "joined.gguf").write_bytes(b"".join(shard.read_bytes() for shard in shards))
    assert "must not be concatenated" in refusal(tmp_path / "joined.gguf")
    shards[1].unlink()
    assert f"is missing: {shards[1]}" in refusal(first)


def test_every_unsupported_type_is_named(refusal, tmp_path):
    model = tiny_model()
    for weight, name in [("output.weight", "Q8_K"), ("token_embd.weight", "F64")]:
        kind = gguf.GGMLQuantizationType[name]
        shape = gguf.quant_shape_to_byte_shape((VOCABULARY, 256), kind)
        model.tensors[weight] = Stored(kind, np.zeros(shape, np.uint8))
    line = refusal(model.write(tmp_path / "tiny.gguf"))
    assert "Q8_K (output.weight)" in line
    assert "F64 (token_embd.weight)" in line


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"general.architecture": "rwkv6"}, 'unknown model family "rwkv6"'),
        ({"prism.hadamard.block_size": 256}, "prism.hadamard.block_size"),
        ({"llama.block_count": 3}, "lacks the weight blk.2."),
        ({"llama.block_count": 2**31 - 1}, "llama.block_count"),
        ({"llama.attention.head_count": 0}, "llama.attention.head_count"),
        ({"llama.attention.head_count_kv": 3}, "blk.0.attn_k.weight"),
        ({"llama.embedding_length": "wide"}, "llama.embedding_length"),
        ({"llama.rope.scaling.type": "longrope"}, "longrope"),
    ],
)
def test_impossible_setting(refusal, make_gguf, settings, cause):
    assert cause in refusal(make_gguf(settings=settings))


def test_a_window_longer_than_any_context_hides_nothing(sluice, make_gguf):
    logits = sluice.logits(make_gguf(window=2**31 - 1), TOKENS, "--decode-from", 60)
    assert np.array_equal(logits, sluice.logits(make_gguf(), TOKENS, "--decode-from", 60))


def overwritten(data, after, skip, replacement):
    at = data.index(after) + len(after) + skip
    return data[:at] + replacement + data[at + len(replacement) :]


DAMAGE = {
    "empty": (lambda data: b"", "empty"),
    "text": (lambda data: b"Hello\n" * 100, "not a GGUF file"),
    "cut-in-header": (lambda data: data[:2000], "truncated"),
    "cut-in-weights": (lambda data: data[:-100], "truncated"),
    "tensor-count": (lambda data: overwritten(data, b"GGUF", 4, struct.pack("<Q", 2**40)), "corrupt"),
    "token-count": (lambda data: overwritten(data, b"ggml.tokens", 8, struct.pack("<Q", 2**31)), "corrupt"),
    "dimension": (lambda data: overwritten(data, b"token_embd.weight", 4, struct.pack("<Q", 2**63)), "token_embd"),
    "type-142": (lambda data: overwritten(data, b"token_embd.weight", 20, struct.pack("<I", 142)), "type 142"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damaged_file(refusal, tiny, tmp_path, name):
    damage, cause = DAMAGE[name]
    (tmp_path / "model.gguf").write_bytes(damage(tiny.read_bytes()))
    assert cause in refusal(tmp_path / "model.gguf").replace(str(tmp_path), "")


def test_bad_folder(refusal, tmp_path):
    assert "No such file" in refusal(tmp_path / "absent")
    assert "no config.json" in refusal(tmp_path)
    (tmp_path / "config.json").write_text("{")
    assert "config.json is not valid JSON" in refusal(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 8}))
    assert "has no weights" in refusal(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "one.safetensors"}}))
    assert f"is missing: {tmp_path / 'one.safetensors'}" in refusal(tmp_path)
    (tmp_path / "one.safetensors").write_bytes(struct.pack("<Q", 2**50) + b"{}")
    assert "truncated or corrupt" in refusal(tmp_path)


@pytest.mark.parametrize(
    "name", ["oracle/gemma4", "oracle/deepseek2", "oracle/qwen35moe", "families/lfm2", "families/nemotron_h_moe"]
)
@pytest.mark.parametrize("pools", ["--kv-unified", "--no-kv-unified"])
def test_every_kind_of_cache_resumes_with_the_bits_of_a_cold_run(sluice, serve, shared, name, pools):
    model = shared / f"{name}.gguf"
    first = [(7 * index) % 400 + 10 for index in range(200)]
    second = first + first[::-3]

    def complete(server, prompts):
        reply = server.json("/v1/completions", {"prompt": prompts, "max_tokens": 12, "temperature": 0, "logprobs": 1})
        return reply["choices"][0]["logprobs"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    cold, _ = complete(serve("-np", 1, model=model), second)
    server = serve("-np", 4, "-c", 4096, pools, model=model)
    complete(server, first)
    warm, cached = complete(server, [second, first[5:], first[50:]])
    assert cached >= 192
    assert warm == cold


def read_model(path):
    reader = gguf.GGUFReader(path)
    settings = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return Model(settings, {tensor.name: np.array(tensor.data) for tensor in reader.tensors})


def test_older_latent_files_and_drafting_layers_change_nothing(sluice, shared, tmp_path):
    path = shared / "oracle/deepseek2.gguf"
    model = read_model(path)
    for layer in range(2):
        keys, values = (model.tensors.pop(f"blk.{layer}.attn_{part}_b.weight") for part in "kv")
        both = np.concatenate([keys.transpose(0, 2, 1), values], axis=1)
        model.tensors[f"blk.{layer}.attn_kv_b.weight"] = np.ascontiguousarray(both.reshape(-1, 512))
    model.settings |= {"deepseek2.block_count": 3, "deepseek2.nextn_predict_layers": 1}
    model.tensors["blk.2.nextn.enorm.weight"] = np.ones(128, np.float32)
    tokens = list(range(40))
    assert np.array_equal(sluice.logits(model.write(tmp_path / "older.gguf"), tokens), sluice.logits(path, tokens))


@pytest.mark.parametrize("name", ["gemma4", "gpt-oss", "deepseek2-v3", "qwen35moe"])
def test_a_weight_of_the_wrong_shape_is_refused(sluice, shared, tmp_path, name):
    model = read_model(shared / f"oracle/{name}.gguf")
    kinds = {
        key.split(".", 2)[-1]: key for key in model.tensors if key.startswith("blk.") and model.tensors[key].size > 1
    }
    for key in kinds.values():
        shorter = model.tensors | {key: np.ascontiguousarray(model.tensors[key][..., 1:])}
        path = Model(model.settings, shorter).write(tmp_path / "wrong.gguf")
        assert sluice("inspect", "-m", path, "--device", "cpu", status=None).returncode == 1, key


def test_suppressed_tokens_are_never_drawn(serve, make_gguf):
    letter = 3 + ord("x")
    others = [token for token in range(VOCABULARY) if token != letter]
    server = serve(model=make_gguf(settings={"tokenizer.ggml.suppress_tokens": [*others, VOCABULARY + 5]}))
    for biases in ({}, {str(letter + 1): 100}):
        reply = server.json(COMPLETIONS, request_for(COMPLETIONS, "hi", 4, logit_bias=biases))
        assert text_of(COMPLETIONS, reply) == "xxxx"
