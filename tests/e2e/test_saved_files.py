"""Files as editors really save them give what clean ones give, or a message that names the cause."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from serving import CHAT, request_for

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be"]
SHARD = "poids é.safetensors"


def saved(text, encoding):
    return ("\ufeff" + text.replace("\n", "\r\n")).encode(encoding)


@pytest.fixture
def place(tmp_path):
    (folder := tmp_path / "mes modèles").mkdir()
    return folder


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_prompt_and_a_template(sluice, device, tiny, place, encoding):
    def reply(*flags):
        return sluice("run", "-m", tiny, "--device", device, "-n", 20, "--seed", 1, "--ignore-eos", *flags).stdout

    (place / "prompt").write_bytes(saved("é\n😀\r", encoding))
    (place / "template").write_bytes(saved("世\n{{ messages[0].content }}!", encoding))
    from_files = reply("-f", place / "prompt", "--chat-template-file", place / "template")
    assert from_files.strip() == reply("--raw", "-p", "世\né\n😀\r!").strip()


def write_folder(folder, encode=str.encode):
    """A model in one shard, with every file that is text."""
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_hidden_layers": 1}
    matrices = [f"self_attn.{part}_proj" for part in "qkvo"] + [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
    shapes = {"embed_tokens": (4, 32), "norm": 32} | {f"layers.0.{name}": (32, 32) for name in matrices}
    shapes |= {f"layers.0.{name}_layernorm": 32 for name in ("input", "post_attention")}
    rng = np.random.default_rng(0)
    weights = {f"model.{name}.weight": rng.standard_normal(size, np.float32) for name, size in shapes.items()}
    files = {
        "config.json": {"model_type": "llama", "vocab_size": 4, "tie_word_embeddings": True, **shape},
        "generation_config.json": {"temperature": 50},
        "tokenizer.json": {"model": {"vocab": {"é": 0, "😀": 1, "<s>": 2, "\n": 3}, "merges": []}},
        "tokenizer_config.json": {"add_bos_token": True, "bos_token": "<s>"},
        "model.safetensors.index.json": {"weight_map": dict.fromkeys(weights, SHARD)},
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(encode(json.dumps(content, indent=1, ensure_ascii=False)))
    (folder / "chat_template.jinja").write_bytes(encode("é\n{{ messages[0].content }}\n"))
    save_file(weights, folder / SHARD)
    return folder


def into_hub_cache(files, cache):
    """Moves the files to blobs, and returns the snapshot that links to them."""
    snapshot = cache / "models--owner--model/snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "../../blobs").mkdir()
    for number, path in enumerate(list(files)):
        (snapshot / path.name).symlink_to(blob := f"../../blobs/{number}")
        path.rename(snapshot / blob)
    return snapshot


@pytest.fixture
def behaviour(sluice, device):
    def of(model):
        reply = sluice("run", "-m", model, "--device", device, "-p", "😀é", "-n", 30, "--seed", 1, "--ignore-eos")
        return reply.stdout, json.loads(sluice("tokenize", "-m", model, "-p", "😀é").stdout)

    return of


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_models_folder(behaviour, tmp_path, place, encoding):
    clean = behaviour(write_folder(tmp_path / "clean"))
    assert clean[1] == [2, 1, 0]
    assert len(set(clean[0])) > 2
    assert behaviour(write_folder(place, lambda text: saved(text, encoding))) == clean


@pytest.mark.parametrize("number", [1.5, 2e56])
def test_an_id_that_is_no_integer_is_refused(sluice, place, number):
    tokenizer = {"model": {"vocab": {"a": 0}, "merges": []}, "added_tokens": [{"id": number, "content": "b"}]}
    (place / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "id is not an integer" in sluice.fails("tokenize", "-m", place, "-p", "a")


def test_a_folder_in_the_hubs_cache(sluice, behaviour, tmp_path, place):
    clean = behaviour(write_folder(tmp_path / "clean"))
    snapshot = into_hub_cache((tmp_path / "clean").iterdir(), place)
    assert behaviour(snapshot) == behaviour(f"{snapshot}/") == clean
    assert "use -hf, or pass a model in" in sluice.fails("run", "-m", snapshot.parents[1], "-p", "é")


def test_a_gguf_in_the_hubs_cache(sluice, behaviour, tiny, tmp_path, place):
    link = into_hub_cache([Path(shutil.copy(tiny, tmp_path / "modèle 1.gguf"))], place) / "modèle 1.gguf"
    assert behaviour(link) == behaviour(tiny)
    link.resolve().unlink()
    assert "is a link to ../../blobs/0, which is missing" in sluice.fails("run", "-m", link, "-p", "é")


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors.index.json", SHARD]
)
def test_what_a_clone_or_a_copy_left_in_a_files_place_is_named(sluice, device, place, name):
    path = write_folder(place) / name
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert f"{path} is a Git LFS pointer" in sluice.fails("run", "-m", place, "--device", device, "-p", "é")
    path.unlink()
    path.symlink_to("../../blobs/0")
    assert f"{path} is a link to" in sluice.fails("run", "-m", place, "--device", device, "-p", "é")


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_keys_and_a_request(serve, place, encoding):
    (place / "keys").write_bytes(saved("first\nsecond\n", encoding))
    server = serve("--api-key-file", place / "keys")
    body = saved(json.dumps(request_for(CHAT, "é😀"), indent=1, ensure_ascii=False), encoding)
    assert "\né😀<" in server.json("/apply-template", body, {"x-api-key": "first"})["prompt"]


@pytest.mark.parametrize(
    "content",
    [
        "hello".encode("utf-16-le"),
        "hello".encode("utf-32"),
        "hello".encode("utf-16")[:-1],
        "a\udc00b".encode("utf-16", "surrogatepass"),
        "café noir".encode("cp1252"),
    ],
    ids=["no mark", "UTF-32", "cut short", "half a pair", "code page"],
)
def test_what_cannot_be_read_is_named(sluice, tiny, place, content):
    (place / "prompt").write_bytes(content)
    line = sluice.fails("run", "-m", tiny, "-f", place / "prompt")
    assert str(place / "prompt") in line
    assert "save it as UTF-8" in line


@pytest.mark.parametrize(
    ("flag", "text", "cause"),
    [
        ("-jf", '{"type": "object",\n}', "line 2"),
        ("-jf", '{"name": "answer", "schema": {"type": "object"}}', "under 'schema'"),
        ("--chat-template-file", "<|im_start|>user\n{prompt}<|im_end|>", "never reads `messages`"),
    ],
)
def test_a_file_of_another_shape_is_named(sluice, tiny, place, flag, text, cause):
    (place / "file").write_text(text)
    assert cause in sluice.fails("run", "-m", tiny, "--device", "cpu", "-p", "Hi", flag, place / "file")


def test_a_template_within_a_models_json(sluice, tiny, place):
    def reply(*flags):
        return sluice("run", "-m", tiny, "--device", "cpu", "-n", 20, "--seed", 1, "--ignore-eos", *flags).stdout

    (place / "chat_template.json").write_text(json.dumps({"chat_template": "a\n{{ messages[0].content }}"}))
    from_json = reply("-p", "b", "--chat-template-file", place / "chat_template.json")
    assert from_json.strip() == reply("--raw", "-p", "a\nb").strip()


def test_a_second_text_is_refused(sluice, tiny):
    for flags in (["-p", "a", "-p", "b"], ["-f", "a", "-f", "b"], ["-j", "{}", "-j", "{}"]):
        assert "give only one" in sluice("run", "-m", tiny, *flags, status=2).stderr
