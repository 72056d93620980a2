"""Tiny models that see: finding their encoders, and showing them images at a terminal."""

import os
import shutil

import pytest
from pictures import data_url, noise, saved
from serving import CHAT, user
from test_run import Terminal

seeing = pytest.importorskip("seeing")


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    return seeing.make_seer("qwen3vl", tmp_path_factory.mktemp("seer"))


def test_a_terminal_chat_sends_each_image_once(binary, device, seer, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    noise(40, 24).save(tmp_path / "a.png")
    flags = ["--device", device, "-t", "1", "-n", "2", "--ignore-eos", "--image", tmp_path / "a.png"]
    terminal = Terminal([binary, "run", "-m", seer.folder, *flags])
    try:
        terminal.expect("> $")
        with_image, _ = terminal.say("1")
        assert terminal.say("/regen")[0] == with_image
        terminal.type("/clear\n")
        terminal.expect("/clear.*> $")
        assert terminal.say("1")[0] < with_image - 15
        terminal.type(f"/clear\n/image {tmp_path}/a.png\n")
        terminal.expect("next message.*> $")
        assert terminal.say("1")[0] == with_image
    finally:
        terminal.process.kill()
        terminal.process.wait()
        os.close(terminal.keys)


def test_the_router_finds_each_models_encoder_and_no_others(start, binary, device, seer, tiny, tmp_path, monkeypatch):
    model, (_, encoder, *_) = seer.gguf
    snapshot = f"hub/models--owner--model/snapshots/{'a' * 40}"
    files = {
        model: [f"{snapshot}/m-Q8_0.gguf", "models/alone/m-Q8_0.gguf", "models/named-Q8_0.gguf", "models/other.gguf"],
        encoder: [f"{snapshot}/mmproj-F16.gguf", "models/alone/mmproj-F16.gguf", "models/mmproj-named-F16.gguf"],
        tiny: ["models/misfit/m.gguf", "models/misfit/mmproj.gguf"],
    }
    for source, names in files.items():
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, tmp_path / name)
    presets = tmp_path / "models.ini"
    presets.write_text(
        f"[given]\nmodel = {model}\nmmproj = {encoder}\n[off]\nhf-repo = owner/model\nno-mmproj = true\n"
    )
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    flags = ["--models-dir", tmp_path / "models", "--models-preset", presets, "--image-max-tokens", 64, "-c", 512]
    server = start(binary, "serve", *flags, "--device", device, "-t", 1, "--port", 0)

    body = {"messages": [user([{"type": "image_url", "image_url": data_url(saved(noise(40, 24)))}])], "max_tokens": 2}
    for name in ("owner/model", "alone", "named-Q8_0", "given"):
        assert server.json(CHAT, body | {"model": name})["usage"]["prompt_tokens"] > 15
    for name in ("other", "misfit", "off"):
        assert "no image encoder" in server.json(CHAT, body | {"model": name}, status=400)["error"]["message"]
