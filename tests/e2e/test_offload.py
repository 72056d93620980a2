"""Models that lie partly in RAM, against the logits of transformers."""

import json
import re

import numpy as np
import pytest
from driver import relative_error

LIMITS = {"qwen3moe": 5e-3, "qwen3moe-iq3_xxs": 6e-2}


@pytest.fixture(autouse=True)
def needs_cuda(device):
    if not device.startswith("cuda"):
        pytest.skip("only CUDA keeps weights in RAM")


@pytest.fixture
def oracle(shared):
    def read(name):
        stem = shared / "oracle" / name
        return f"{stem}.gguf", stem.with_suffix(".tokens.txt").read_text().split(), np.load(f"{stem}.logits.npy")

    return read


SPLITS = [
    "--resident-experts 25",
    "--resident-experts 25 --host-experts cpu -t 3",
    "--resident-experts 25 --disable pinning",
    "--resident-experts 25 --no-adapt-experts --disable graphs",
    "--cpu-moe --host-experts cpu",
    "--cpu-moe -ngl 1 --host-experts gpu",
]


@pytest.mark.parametrize("name", LIMITS)
def test_a_reply_has_the_same_bits_wherever_the_experts_lie(sluice, oracle, name):
    model, tokens, expected = oracle(name)
    half = ["--decode-from", len(tokens) // 2]
    resident = sluice.logits(model, tokens, *half, "--resident-experts", 100)
    assert relative_error(resident, expected) <= LIMITS[name]
    for flags in SPLITS:
        assert np.array_equal(sluice.logits(model, tokens, *half, *flags.split()), resident), flags


@pytest.mark.parametrize("name", LIMITS)
def test_dense_layers_in_ram_have_the_same_bits_however_they_are_shared(sluice, oracle, name):
    model, tokens, expected = oracle(name)
    flags = ["--decode-from", 1, "-ngl", 1]
    got = sluice.logits(model, tokens, *flags)
    assert relative_error(got, expected) <= LIMITS[name]
    assert np.array_equal(got, sluice.logits(model, tokens, *flags, "--host-experts", "cpu"))


def test_a_profile_of_one_run_raises_the_hit_rate_of_the_next(sluice, device, oracle, tmp_path):
    model = ["-m", oracle("qwen3moe")[0], "--device", device, "--resident-experts", 25]
    command = ["bench", *model, "-p", 0, "-n", 64, "-r", 1, "--no-adapt-experts", "--save-expert-profile"]
    profile = tmp_path / "profile"

    def hit_rate(*flags):
        return float(re.search(r"([\d.]+)% of \d+ visits", sluice(*command, *flags).stderr)[1])

    assert hit_rate(profile) < hit_rate(tmp_path / "second", "--expert-profile", profile)
    assert profile.read_text() == (tmp_path / "second").read_text()
    report = json.loads(sluice("inspect", *model, "--json", "--expert-profile", profile).stdout)
    assert report["memory"]["offloaded"] > 0
    assert any(op["detail"].endswith(" in RAM") for op in report["ops"])
