"""Image encoders, from pixels to logits, against transformers."""

import functools
import json
import re
import shutil

import numpy as np
import pytest
from driver import relative_error
from pictures import data_url, drawn_word, noise, saved
from PIL import Image
from random_models import limit_on, load_reference, torch, transformers
from seeing import IDS, MODELS, make_seer
from serving import CHAT, chatml, user
from test_drafting_head import THREE_DRAFTS, acceptance

# A wide image that every model must shrink or stretch, and a tall one that Qwen must enlarge.
SIZES = [(150, 61), (23, 50)]
TEXT = "<|im_start|>user\nthis is one{}and that is the other{}so what is it that they share<|im_end|>\nwell they are"


@pytest.fixture(scope="module")
def seer_of(tmp_path_factory):
    return functools.cache(lambda name: make_seer(name, tmp_path_factory.mktemp(name)))


def shown(folder, sizes):
    """Images, and the flags that name their files."""
    images = [noise(*size, seed=index) for index, size in enumerate(sizes)]
    for index, image in enumerate(images):
        image.save(folder / f"{index}.png")
    return images, [f"--image={folder}/{index}.png" for index in range(len(images))]


@pytest.mark.parametrize("name", MODELS)
def test_two_images_match_transformers(sluice, device, seer_of, tmp_path, name):
    seer = seer_of(name)
    images, files = shown(tmp_path, SIZES)
    tokens, expected = seer.read(TEXT, images)
    whole = sluice.logits(seer.folder, tokens, *files)
    assert relative_error(whole, expected) < limit_on(device)
    for rows in (1, 37, 64):
        assert np.array_equal(sluice.logits(seer.folder, tokens, *files, "-ub", rows), whole), f"at -ub {rows}"
    assert np.array_equal(sluice.logits(seer.folder, tokens, *files, "--device", f"{device},{device}"), whole)
    if device.startswith("cuda"):
        assert np.array_equal(sluice.logits(seer.folder, tokens, *files, "--no-mmproj-offload"), whole)
    generated = sluice.logits(seer.folder, tokens, *files, "--decode-from", len(tokens) - 12)
    assert relative_error(generated[-12:], expected[-12:]) < limit_on(device)

    model, flags = seer.gguf
    assert relative_error(sluice.logits(model, tokens, *files, *flags), expected) < limit_on(device)


@pytest.mark.parametrize("name", ["qwen35", "gemma4", "smolvlm"])
def test_any_shape_gets_the_processors_count_of_tokens(sluice, device, seer_of, name):
    seer, random = seer_of(name), np.random.default_rng(0)
    sizes = [(1, 1), (4, 800), (2000, 10), (12, 12), (20, 28), *np.geomspace(5, 900, 999)[random.choice(999, (12, 2))]]
    sizes = [(int(width), int(height)) for width, height in sizes]
    listed = ",".join(f"{width}x{height}" for width, height in sizes)
    lines = sluice(
        "bench", "-m", seer.folder, "--device", device, "--image-size", listed, "-r", 1, "-o", "jsonl"
    ).stdout
    for size, line in zip(sizes, lines.splitlines(), strict=True):
        inputs = seer.processor(text=[seer.placeholder], images=[[noise(*size)]])
        assert json.loads(line)["n_prompt"] == list(inputs["input_ids"][0]).count(seer.model.config.image_token_id), (
            size
        )


def conversation(images):
    shown = [{"type": "image_url", "image_url": {"url": data_url(saved(image))}} for image in images]
    return [
        user([shown[0], {"type": "text", "text": "what is this"}]),
        {"role": "assistant", "content": "noise"},
        user([{"type": "text", "text": "and this\n"}, shown[1]]),
    ]


@pytest.mark.parametrize("name", ["qwen3vl", "gemma3", "gemma4", "smolvlm"])
def test_a_conversation_gets_the_processors_prompt(serve, device, seer_of, tmp_path, name):
    seer, (images, _) = seer_of(name), shown(tmp_path, SIZES)
    text = chatml(("user", "{}what is this"), ("assistant", "noise"), ("user", "and this\n{}"))
    tokens, logits = seer.read(text, images)
    body = {"messages": conversation(images), "max_tokens": 1, "logprobs": True, "top_logprobs": 5}
    reply = serve(model=seer.folder).json(CHAT, body)
    assert reply["usage"]["prompt_tokens"] == len(tokens)
    got = [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]
    assert got == pytest.approx(
        torch.tensor(logits[-1]).log_softmax(0).topk(5).values.tolist(), abs=10 * limit_on(device)
    )


def test_a_head_drafts_after_images_as_the_model_would_draw(serve, seer_of, tmp_path):
    """The head is the model's one layer over again, so it is right only if RoPE turns its tokens as the model's."""
    seer, (images, _) = seer_of("qwen35"), shown(tmp_path, SIZES)
    text, flags = seer.converted()[0], seer.gguf[1]
    tensors, width = text.tensors, text.settings["qwen35.embedding_length"]
    for name in ("blk.0.ssm_out.weight", "blk.0.ffn_down.weight"):
        tensors[name] = np.zeros_like(tensors[name])
    tensors |= {name.replace("blk.1.", "blk.2."): tensor for name, tensor in tensors.items() if "blk.1." in name}
    tensors["blk.2.nextn.eh_proj.weight"] = np.eye(width, 2 * width, dtype=np.float32)
    tensors |= {f"blk.2.nextn.{norm}.weight": np.ones(width, np.float32) for norm in ("enorm", "hnorm")}
    table = tensors["token_embd.weight"]
    table /= np.sqrt(np.square(table).mean(1, keepdims=True))  # so that the head's norm of it changes nothing
    # The head reads an image's placeholders, and not its rows, so the encoder is made to give just those.
    mmproj = seer.converted()[1]
    mmproj.tensors["mm.2.weight"] *= 0
    mmproj.tensors["mm.2.bias"] = table[IDS["<|image_pad|>"]]
    flags = [*flags[2:], "--mmproj", mmproj.write(tmp_path / "mmproj.gguf")]
    text.settings |= {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
    model = text.write(tmp_path / "model.gguf")

    body = {"messages": conversation(images), "max_tokens": 81, "logprobs": True, "ignore_eos": True}
    body |= {"temperature": 0}
    plain = serve("--draft", "none", *flags, model=model).json(CHAT, body)
    drafted = serve(*THREE_DRAFTS, *flags, model=model).json(CHAT, body)
    assert drafted["choices"] == plain["choices"]
    assert acceptance(drafted) > 0.95


def test_files_with_the_feed_forward_names_exchanged(sluice, seer_of, tmp_path):
    """Most published mmproj files of Gemma 3 and SmolVLM are from before the converter put that right."""
    seer, (images, files) = seer_of("smolvlm"), shown(tmp_path, SIZES)
    (model, flags), old = seer.gguf, seer.converted()[1]
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    old.tensors = {re.sub("ffn_up|ffn_down", lambda m: other[m[0]], name): each for name, each in old.tensors.items()}
    tokens = seer.read(TEXT, images)[0]
    got = sluice.logits(model, tokens, *files, "--mmproj", old.write(tmp_path / "old.gguf"))
    assert np.array_equal(got, sluice.logits(model, tokens, *files, *flags))


def test_an_encoder_that_does_not_fit_is_refused_by_name(sluice, seer_of, tiny, tmp_path):
    def refusal(model, tensors=(), settings=(), *flags):
        mmproj = seer_of("qwen35").converted()[1]
        mmproj.tensors = {name: each for name, each in (mmproj.tensors | dict(tensors)).items() if each is not None}
        mmproj.settings |= dict(settings)
        return sluice.fails("inspect", "-m", model, "--mmproj", mmproj.write(tmp_path / "mmproj.gguf"), *flags)

    model = seer_of("qwen35").gguf[0]
    assert "another family than llama" in refusal(tiny)
    assert "one of width 8, and not 192" in refusal(model, {"mm.2.weight": np.ones((8, 576), "f4"), "mm.2.bias": None})
    assert "lacks the weight v.blk.1.ln2.weight" in refusal(model, {"v.blk.1.ln2.weight": None})
    assert "v.pre_ln.weight, which sluice does not use" in refusal(model, {"v.pre_ln.weight": np.ones(144, "f4")})
    assert '"pixtral"; sluice runs qwen3vl_merger' in refusal(model, (), {"clip.vision.projector_type": "pixtral"})
    assert "clip.vision.patch_size is 0" in refusal(model, (), {"clip.vision.patch_size": 0})
    assert "is above --image-max-tokens" in refusal(model, (), (), "--image-min-tokens", 9, "--image-max-tokens", 8)
    assert "is not an mmproj file" in sluice.fails("inspect", "-m", model, "--mmproj", tiny)


def test_a_folders_encoder_is_left_out_if_it_cannot_run(sluice, seer_of, tmp_path):
    folder = shutil.copytree(seer_of("gemma3").folder, tmp_path / "model")
    assert "with the image encoder" in sluice("inspect", "-m", folder).stdout
    assert "image encoder" not in sluice("inspect", "-m", folder, "--no-mmproj").stdout
    (folder / "processor_config.json").write_text('{"image_processor": {"do_pan_and_scan": true}}')
    assert "encoder is left out: the image processor has do_pan_and_scan" in sluice("inspect", "-m", folder).stdout


def test_smolvlm_matches_transformers(sluice, seeing_model, tmp_path):
    """On one tile, since each takes the CPU seconds. The tiny model has the rest of the processor."""
    drawn_word("RIVER").save(tmp_path / "word.jpg")
    processor = transformers.AutoProcessor.from_pretrained(seeing_model, size={"longest_edge": 512})
    text = "<|im_start|>User:<image>What word is this?<end_of_utterance>\nAssistant: The word is RIVER."
    inputs = processor(text=text, images=[Image.open(tmp_path / "word.jpg")], return_tensors="pt")
    with torch.no_grad():
        expected = load_reference(seeing_model)(**inputs).logits[0].double().log_softmax(-1)
    flags = ("--image", tmp_path / "word.jpg", "--image-max-tokens", 64)
    got = (
        torch.from_numpy(sluice.logits(seeing_model, inputs["input_ids"][0].tolist(), *flags)).double().log_softmax(-1)
    )
    assert (expected.exp() * (expected - got)).sum(-1).mean() < 1e-3
