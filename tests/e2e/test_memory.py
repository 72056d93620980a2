"""What a model costs in resident memory on the CPU."""

import re
import subprocess
import sys

import pytest
from driver import ROOT

MIB = 1 << 20
# In a process of its own, because a child's peak starts at its parent's.
PRINT_PEAK_KIB = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def test_peak_is_within_a_tenth_of_the_file_and_the_cache(binary, tmp_path):
    """On the smallest published shape with a large vocabulary, where fixed costs weigh most."""
    if re.search(rb"__[at]san_init", binary.read_bytes()):
        pytest.skip("a sanitizer needs memory of its own")
    model = tmp_path / "model.gguf"
    subprocess.run([sys.executable, ROOT / "bench/standin.py", "qwen3-0.6b-q4_0", model], check=True)
    flags = ["--device", "cpu", "-t", "2", "-c", "512", "-n", "4", "--raw", "-p", "a b " * 230]
    command = [sys.executable, "-c", PRINT_PEAK_KIB, binary, "run", "-m", model, *flags]
    result = subprocess.run(command, input="", capture_output=True, encoding="utf-8", check=False)
    file_bytes = model.stat().st_size
    model.unlink()
    assert result.returncode == 0, result.stderr
    needed = file_bytes + float(re.search(r"cache ([\d.]+) MiB", result.stderr)[1]) * MIB
    assert 0.9 * needed < int(result.stdout) * 1024 <= 1.1 * needed
