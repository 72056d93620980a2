"""A GGUF model finds its image encoder, and never another model's."""

import shutil

import pytest
from pictures import data_url, noise, saved
from serving import CHAT, user

seeing = pytest.importorskip("seeing")


def test_the_router_finds_each_models_encoder(start, binary, device, tiny, tmp_path, monkeypatch):
    model, (_, encoder, *_) = seeing.make_seer("qwen3vl", tmp_path).gguf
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
    presets.write_text(f"[given]\nmodel = {model}\nmmproj = {encoder}\n[off]\nhf-repo = owner/model\nno-mmproj = true\n")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    flags = ["--models-dir", tmp_path / "models", "--models-preset", presets, "--image-max-tokens", 64, "-c", 512]
    server = start(binary, "serve", *flags, "--device", device, "-t", 1, "--port", 0)

    body = {"messages": [user([{"type": "image_url", "image_url": data_url(saved(noise(40, 24)))}])], "max_tokens": 2}
    for name in ("owner/model", "alone", "named-Q8_0", "given"):
        assert server.json(CHAT, body | {"model": name})["usage"]["prompt_tokens"] > 15
    for name in ("other", "misfit", "off"):
        assert "no image encoder" in server.json(CHAT, body | {"model": name}, status=400)["error"]["message"]
