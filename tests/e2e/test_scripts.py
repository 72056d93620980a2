"""The scripts' choice of back ends, with stand-ins for NVIDIA's tools, and the check on includes."""

import os
import subprocess
import sys

import pytest
from driver import ROOT


def write_program(path, output):
    path.write_text(f"#!/bin/sh\nprintf '{output}'\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("gpus", "has_nvcc", "last_option", "warning"),
    [
        ("9.0\n8.6\n9.0\n", True, "-DCMAKE_CUDA_ARCHITECTURES=86;90a", ""),
        ("6.1\n8.6\n", True, "-DCMAKE_CUDA_ARCHITECTURES=86", "needs sm_80 or later"),
        ("12.0\n", True, "-DSLUICE_CUDA=OFF", "too old"),
        ("8.6\n", False, "-DSLUICE_CUDA=OFF", "no nvcc"),
        ("No devices were found\n", True, "-DSLUICE_CUDA=OFF", ""),
    ],
)
def test_choice_of_backends(tmp_path, gpus, has_nvcc, last_option, warning):
    write_program(tmp_path / "nvidia-smi", gpus)
    write_program(tmp_path / "nvcc", "sm_61\nsm_86\nsm_90\n")
    hide_nvcc = "" if has_nvcc else "find_nvcc() { false; };"
    script = (
        f'set -euo pipefail; source scripts/common.sh; {hide_nvcc} choose_backends; echo "${{backend_options[-1]}}"'
    )
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "toolkits_folder": str(tmp_path)}
    result = subprocess.run(
        ["bash", "-c", script], cwd=ROOT, env=environment, capture_output=True, text=True, check=True
    )
    assert result.stdout.strip() == last_option
    assert warning in result.stderr if warning else not result.stderr


@pytest.mark.parametrize(
    ("on_path", "others", "driver", "chosen", "warning"),
    [
        ("12.0", ["12.6", "12.10"], "12.8", "cuda-12.10/bin/nvcc", ""),
        ("12.0", [], "12.8", None, "is CUDA 12.0, which is too old"),
        ("13.0", ["12.8"], "12.4", "cuda-12.8/bin/nvcc", ""),
        ("13.0", [], "12.4", None, "the driver supports 12"),
        ("12.4", ["13.0"], "13.0", "nvcc", ""),
    ],
)
def test_choice_of_toolkit(tmp_path, on_path, others, driver, chosen, warning):
    write_program(tmp_path / "nvidia-smi", f"8.6\n| Driver Version: 550.54  CUDA Version: {driver} |\n")
    for path, version in [(tmp_path / "nvcc", on_path), *((tmp_path / f"cuda-{v}/bin/nvcc", v) for v in others)]:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_program(path, f"Cuda compilation tools, release {version}, V{version}.1\nsm_86\n")
    script = 'source scripts/common.sh; choose_backends; wants_vulkan && echo vulkan; echo "${backend_options[@]}"'
    environment = {"PATH": f"{tmp_path}:/usr/bin:/bin", "toolkits_folder": str(tmp_path), "drm_folder": str(tmp_path)}
    result = subprocess.run(
        ["bash", "-euc", script], cwd=ROOT, env=environment, capture_output=True, text=True, check=True
    )
    assert (
        f"COMPILER={tmp_path / chosen} " in result.stdout if chosen else result.stdout == "vulkan\n-DSLUICE_CUDA=OFF\n"
    )
    assert warning in result.stderr if warning else not result.stderr


@pytest.mark.parametrize(
    ("cuda", "nvidia_gpus", "vendors", "arguments", "wanted"),
    [
        ("OFF", "", [], "run -m vulkan.gguf", False),
        ("OFF", "", [], "run --device vulkan:0", True),
        ("OFF", "", ["0x1af4"], "", False),
        ("OFF", "", ["0x1002"], "", True),
        ("OFF", "", [None], "", True),
        ("OFF", "6.1\n", [], "", True),
        ("ON", "8.6\n", ["0x10de"], "", False),
        ("ON", "8.6\n", ["0x10de", "0x8086"], "", True),
    ],
)
def test_vulkan_is_built_for_a_gpu_that_cuda_does_not_serve(tmp_path, cuda, nvidia_gpus, vendors, arguments, wanted):
    write_program(tmp_path / "nvidia-smi", nvidia_gpus)
    for index, vendor in enumerate(vendors):
        device = tmp_path / f"renderD{128 + index}" / "device"
        device.mkdir(parents=True)
        if vendor:
            (device / "vendor").write_text(vendor + "\n")
    script = f"source scripts/common.sh; backend_options=(-DSLUICE_CUDA={cuda}); wants_vulkan {arguments}"
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "drm_folder": str(tmp_path)}
    result = subprocess.run(["bash", "-euc", script], cwd=ROOT, env=environment, capture_output=True, check=False)
    assert (result.returncode, result.stderr) == (0 if wanted else 1, b"")


@pytest.mark.parametrize(
    ("path", "line", "fault"),
    [
        ("src/models/a.cpp", '#include "plan/plan.h"', ""),
        ("src/models/a.cpp", '#include "backend/backend.h"', "models/ may not include backend/"),
        ("src/base/a.h", "#include <engine/engine.h>", "base/ may not include engine/"),
        ("src/plan/a.h", '#include "../engine/engine.h"', "without .."),
        ("src/backend/cpu/a.cpp", '#include "backend/cuda/a.h"', "may not include another"),
        ("src/server/a.cpp", "#include <unistd.h>", "only base/os/ may include <unistd.h>"),
        ("src/base/a.cpp", "#include <sys/mman.h>", "only base/os/"),
        ("src/base/os/a.cpp", "#include <sys/mman.h>", ""),
        ("src/base/a.cpp", "#include <fmt/core.h>", ""),
        ("src/backend/cpu/a.cpp", 'if (family == "qwen3") return;', "a family's name"),
    ],
)
def test_check_on_includes(tmp_path, path, line, fault):
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_text(line)
    command = [sys.executable, ROOT / "scripts/check_includes.py", path]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == bool(fault)
    assert fault in result.stdout
