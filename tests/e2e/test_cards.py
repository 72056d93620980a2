"""A model that is split over several cards, with one device named twice; and `sluice check`."""

import json
import os
import re

import numpy as np
import pytest
from serving import CHAT, request_for
from test_cache_tiers import KINDS, LENGTH, ROOM_FOR_ONE, WHOLE_PAGES, A, B, ask
from test_drafting import COMMON, VARIANTS, ask_all, assert_some_accepted_and_some_rejected, choices, prompt
from test_drafting_head import THREE_DRAFTS, with_head
from tiny_families import family_model

TOKENS = [10 + index * index % 200 for index in range(150)]


@pytest.fixture
def twice(device):
    return ("--device", f"{device},{device}")


def layers_of(sluice, model, *flags):
    return [card["layers"] for card in json.loads(sluice("inspect", "-m", model, "--json", *flags).stdout)["split"]]


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen35moe"])
def test_a_split_model_has_the_bits_of_a_whole_one(sluice, twice, tmp_path, family):
    model = family_model(family).write(tmp_path / "model.gguf")
    assert min(layers_of(sluice, model, *twice)) > 0
    whole = sluice.logits(model, TOKENS, "--decode-from", 140)
    assert np.array_equal(sluice.logits(model, TOKENS, "--decode-from", 140, "-ub", 64, *twice), whole)


@pytest.mark.parametrize("folder", ["oracle", "families"])
def test_so_has_each_reference_model(sluice, device, shared, folder):
    thrice = ("--device", f"{device},{device},{device}", "-t", 1)
    models = [
        path.with_name(path.name.removesuffix("tokens.txt") + "gguf") for path in shared.glob(f"{folder}/*.tokens.txt")
    ]
    runnable = [model for model in sorted(models) if sluice("inspect", "-m", model, status=None).returncode == 0]
    assert runnable
    for model in runnable:
        tokens = model.with_suffix(".tokens.txt").read_text().split()[:40]
        whole = sluice.logits(model, tokens, "--decode-from", len(tokens) - 4, "-t", 1)
        assert np.array_equal(sluice.logits(model, tokens, "--decode-from", len(tokens) - 4, *thrice), whole), model


def test_a_head_drafts_for_a_split_model(serve, twice, tmp_path):
    model = with_head().write(tmp_path / "model.gguf")
    bodies = [request_for(CHAT, prompt(n), 60, **COMMON, **fields) for n, fields in enumerate(VARIANTS.values())]
    expected = choices(ask_all(serve("--draft", "none", "-np", 1, model=model), bodies))
    replies = ask_all(serve(*THREE_DRAFTS, *twice, model=model), bodies)
    assert choices(replies) == expected
    assert_some_accepted_and_some_rejected(replies)


@pytest.mark.parametrize("kind", ["sliding", "recurrent"])
def test_its_conversations_come_back_from_ram_and_from_disk(serve, twice, tmp_path, kind):
    model = family_model(KINDS[kind]).write(tmp_path / "model.gguf")
    cold, _ = ask(serve("--cache-dir", tmp_path, model=model), A)
    server = serve(*ROOM_FOR_ONE, *twice, "--cache-dir", tmp_path, model=model)
    assert ask(server, A) == (cold, 0)
    ask(server, B)
    assert ask(server, A) == (cold, WHOLE_PAGES if kind == "recurrent" else LENGTH - 1)
    server.stop()
    assert ask(serve(*twice, "--cache-dir", tmp_path, model=model), A) == (cold, WHOLE_PAGES)


def test_the_split_is_printed_and_follows_the_flags(sluice, device, twice, tiny):
    printed = sluice("bench", "-m", tiny, *twice, "-p", 8, "-n", 2, "-r", 1).stderr
    assert re.search(r"has layers 0 to 0, in .* has layers 1 to 1, in ", printed)
    assert layers_of(sluice, tiny, *twice, "-ts", "9/1") == [2, 0]
    for flags in (("-sm", "none", "-mg", 1), ("-ts", "0,1")):
        assert "split" not in json.loads(sluice("inspect", "-m", tiny, "--json", *twice, *flags).stdout)
    for flags, cause in [
        (("-mg", 2), "-mg 2 names no card"),
        (("-ts", "1,1,1"), "-ts has 3 shares"),
        (("-ts", "1,-1"), "numbers from 0 on"),
        (("--device", f"{device},auto"), "a list of devices"),
        (("--device", f"{device},cuda:99"), "cuda"),
    ]:
        assert cause in sluice.fails("inspect", "-m", tiny, *twice, *flags)


def test_a_model_takes_more_cards_only_as_it_needs_them(sluice, tiny, tmp_path, monkeypatch):
    loader = sluice.binary.parents[1] / "losing_loader"
    if not loader.is_dir() or "vulkan:0" not in sluice("devices").stdout:
        pytest.skip("there is no Vulkan device, or the build lacks Vulkan or its tests")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(loader), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("SLUICE_TEST_CARDS", "3")
    command = ("inspect", "-m", tiny, "--json", "--device", "vulkan", "--disable", "fp16", "-c", 1 << 20, "-ub", 16)

    def planned(*flags):
        return json.loads(sluice(*command, *flags).stdout)

    whole = planned()
    assert whole["device"] == "vulkan:0"
    assert whole["memory"]["driver"] > 0
    tight = ("--vram", (whole["memory"]["total"] * 3 // 4 + whole["memory"]["driver"]) >> 20)
    assert planned(*tight)["device"] == "vulkan:0,vulkan:1"
    assert planned(*tight, "-mg", 2)["device"] == "vulkan:2,vulkan:0"
    assert planned("-ts", "0,1,1")["device"] == "vulkan:1,vulkan:2"
    assert "does not fit" in sluice(*command, *tight, "-sm", "none", status=1).stderr


def test_check_finds_no_fault(sluice, device):
    report = sluice("check", "--device", device).stdout
    for group in ("products", "experts", "attention", "recurrent", "sampling"):
        assert re.search(rf"{group} +([1-9]\d*) of \1 right", report)
    assert "TFLOP/s" in report
    assert "No fault found" in report
