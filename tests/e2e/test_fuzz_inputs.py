"""Replays each fuzz target's seeds, and the inputs that once broke it, without libFuzzer."""

import os
import subprocess
import sys

import pytest
from driver import ROOT

TARGETS = ["gguf", "safetensors", "config", "tokenizer", "jinja", "reply", "schema", "request", "presets", "image"]


@pytest.mark.parametrize("target", TARGETS)
def test_no_input_breaks_a_promise(binary, tmp_path, target):
    program = binary.with_name("fuzz")
    if not program.is_file():
        pytest.skip(f"{program} does not exist; build with -DSLUICE_TESTS=ON")
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests/e2e"), "SLUICE_FUZZ_TARGET": target}
    subprocess.run([sys.executable, ROOT / "tests/fuzz/seeds.py", target], cwd=tmp_path, env=env, check=True)
    inputs = [*tmp_path.glob("corpus/*"), *ROOT.glob(f"tests/fuzz/inputs/{target}/*")]
    result = subprocess.run([program, *inputs], cwd=tmp_path, env=env, capture_output=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr[-2000:]
    assert result.stderr.count(b"Running: ") == len(inputs) > 0
