"""The Vulkan back end through the real binary, and the scripts' choice of a shader compiler."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from driver import ROOT, Sluice, relative_error
from serving import CHAT, request_for

TOKENS = [1, 20, 300]
ORACLE_PARTS = 4
OLD_GLSLC, NEW_GLSLC = "exit 1", "exit 0"
FETCHES = 'mkdir -p "$4/bin" && echo "#!/bin/sh" >"$4/bin/glslc" && chmod +x "$4/bin/glslc"'


@pytest.fixture
def vulkan(binary, tmp_path, monkeypatch):
    """The first Vulkan device, with a pipeline cache of the test's own. Mesa's is the one that ctest has filled."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("MESA_SHADER_CACHE_DIR", str(binary.parents[1] / "shader_cache/256"))
    sluice = Sluice(binary, "vulkan:0")
    if "vulkan:0" not in sluice("devices").stdout:
        pytest.skip("there is no Vulkan device, or the build has no Vulkan back end")
    return sluice


@pytest.fixture
def lavapipe():
    """Its manifest."""
    return next(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"), None) or pytest.skip("lavapipe is absent")


@pytest.mark.parametrize("part", range(ORACLE_PARTS))
def test_reference_models_with_the_validation_layers(vulkan, shared, tmp_path, monkeypatch, part):
    monkeypatch.setenv("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation")
    # sluice never calls vkGetDeviceProcAddr, so this warning is about the loader.
    monkeypatch.setenv("VK_LAYER_MESSAGE_ID_FILTER", "WARNING-vkGetDeviceProcAddr-device")
    # The loader repeats the name that was asked for, found or not; the library's appears only once it is loaded.
    if "libVkLayer_khronos_validation" not in vulkan("devices", env={"VK_LOADER_DEBUG": "layer"}).stderr:
        pytest.skip("the validation layers are absent")
    # The layers complain on standard output, which the checker drops.
    complaints, wrapper = tmp_path / "complaints", tmp_path / "sluice"
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.quote(str(vulkan.binary))} "$@" >>{shlex.quote(str(complaints))}\n')
    wrapper.chmod(0o755)
    names = sorted(path.name.removesuffix(".tokens.txt") for path in shared.glob("oracle/*.tokens.txt"))
    command = [sys.executable, shared / "tools/check_oracle.py", wrapper, shared / "oracle", *names[part::ORACLE_PARTS]]
    result = subprocess.run([*command, "--device", vulkan.device], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert complaints.read_text() == ""


def test_w4a16_matches_transformers_from_buffers_and_textures(vulkan, tmp_path):
    w4a16 = pytest.importorskip("test_compressed_tensors")
    folder = tmp_path / "model"
    expected = w4a16.save_compressed(folder, "qwen3", w4a16.torch.bfloat16, {"strategy": "group", "group_size": 128})
    got = vulkan.logits(folder, w4a16.TOKENS, "--decode-from", 140)
    assert relative_error(got, expected) < w4a16.QUANTIZED_LIMIT
    assert np.array_equal(vulkan.logits(folder, w4a16.TOKENS, "--decode-from", 140, "--texture-weights"), got)


def test_only_vulkan_has_textures(vulkan, tiny):
    assert "matvec (texture)" in vulkan("inspect", "-m", tiny, "--device", vulkan.device, "--texture-weights").stdout
    assert "needs a Vulkan device" in vulkan.fails("bench", "-m", tiny, "--device", "cpu", "--texture-weights")


def test_a_corrupt_pipeline_cache_does_no_harm(vulkan, tiny, tmp_path):
    expected = vulkan.logits(tiny, TOKENS)
    (file,) = (tmp_path / "cache/sluice").iterdir()
    corrupt = file.read_bytes()[:16] + bytes(range(256))
    file.write_bytes(corrupt)
    assert np.array_equal(vulkan.logits(tiny, TOKENS), expected)
    assert file.read_bytes() != corrupt


def test_auto_passes_over_a_software_device(vulkan, lavapipe, tiny):
    alone = {"VK_ICD_FILENAMES": str(lavapipe), "CUDA_VISIBLE_DEVICES": ""}
    assert "software" in vulkan("devices", env=alone).stdout
    assert "device: cpu" in vulkan("run", "-m", tiny, "-p", "hi", "-n", 1, env=alone).stderr


def test_a_portability_driver_is_listed(vulkan, lavapipe, tmp_path):
    driver = json.loads(lavapipe.read_text())["ICD"] | {"is_portability_driver": True}
    manifest = tmp_path / "portability.json"
    manifest.write_text(json.dumps({"file_format_version": "1.0.1", "ICD": driver}))
    assert "llvmpipe" in vulkan("devices", env={"VK_ICD_FILENAMES": str(manifest)}).stdout


@pytest.fixture
def losing_loader(vulkan, monkeypatch):
    loader = vulkan.binary.parents[1] / "losing_loader"
    if not loader.is_dir():
        pytest.skip(f"{loader} does not exist; build with -DSLUICE_TESTS=ON")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(loader), prepend=os.pathsep)


def test_auto_takes_the_cpu_over_a_slow_or_small_integrated_gpu(vulkan, losing_loader, lavapipe, tiny, tmp_path):
    def said(heap_mib):
        env = {"VK_ICD_FILENAMES": str(lavapipe), "CUDA_VISIBLE_DEVICES": "", "SLUICE_TEST_HEAP_MIB": str(heap_mib)}
        return vulkan("inspect", "-m", tiny, env=env).stderr

    assert "the CPU is faster than the integrated GPU" in said(1)
    (verdict,) = (tmp_path / "cache/sluice").glob("vulkan-faster-*")
    checksum = 0xCBF29CE484222325
    for byte in b"gpu":
        checksum = (checksum ^ byte) * 0x100000001B3 % 2**64
    verdict.write_text(f"{checksum:016x}gpu")
    assert "running on the CPU, because the model does not fit vulkan:0" in said(1)


@pytest.mark.parametrize(
    ("vendor", "drivers", "lacks"),
    [("0x1002", ["lvp"], True), ("0x1002", ["radeon"], False), ("0x8086", ["radeon"], True), ("0x1af4", [], False)],
)
def test_the_scripts_notice_a_missing_driver(tmp_path, vendor, drivers, lacks):
    (tmp_path / "renderD128/device").mkdir(parents=True)
    (tmp_path / "renderD128/device/vendor").write_text(vendor + "\n")
    for driver in drivers:
        (tmp_path / f"{driver}_icd.json").touch()
    environment = {"PATH": os.environ["PATH"], "drm_folder": str(tmp_path), "icd_folder": str(tmp_path)}
    script = "source scripts/common.sh; lacks_mesa"
    result = subprocess.run(["bash", "-euc", script], cwd=ROOT, env=environment, capture_output=True, check=False)
    assert (result.returncode, result.stderr) == (0 if lacks else 1, b"")


def test_a_lost_device_fails_its_requests_and_the_health_check(
    vulkan, losing_loader, start, tiny, tmp_path, monkeypatch
):
    monkeypatch.setenv("SLUICE_TEST_LOSS", str(tmp_path / "lost"))
    server = start(vulkan.binary, "serve", "-m", tiny, "--device", vulkan.device, "--port", 0)
    request = request_for(CHAT, max_tokens=2)
    server.json(CHAT, request)
    server.json("/health")

    (tmp_path / "lost").touch()
    failed = server.fetch(CHAT, request)
    assert failed.status >= 500
    assert b"lost the device" in failed.data
    assert "lost the device" in server.json("/health", status=503)["error"]["message"]
    server.json(CHAT, request, status=503)


@pytest.mark.parametrize(
    ("programs", "found", "said"),
    [
        ({"glslc": NEW_GLSLC, "micromamba": FETCHES}, "bin/glslc", ""),
        ({"glslc": OLD_GLSLC}, "bin/glslc", ""),
        ({"glslc": OLD_GLSLC, "micromamba": FETCHES}, "shaderc/bin/glslc", "Fetching"),
        ({"glslc": OLD_GLSLC, "micromamba": "exit 1"}, "bin/glslc", "warning: that failed"),
        ({}, None, ""),
    ],
)
def test_choice_of_glslc(tmp_path, programs, found, said):
    path = tmp_path / "bin"
    path.mkdir()
    for tool in ["bash", "chmod", "dirname", "mkdir", "readlink", "rm", "sed", "timeout", "touch"]:
        (path / tool).symlink_to(shutil.which(tool))
    for name, body in programs.items():
        (path / name).write_text(f"#!/bin/sh\n{body}\n")
        (path / name).chmod(0o755)
    script = f"set -euo pipefail; source scripts/common.sh; build={tmp_path}; find_glslc"
    environment = {"PATH": str(path), "shaderc_folder": str(tmp_path / "shaderc")}
    first, again = (
        subprocess.run(["bash", "-c", script], cwd=ROOT, env=environment, capture_output=True, text=True, check=True)
        for _ in range(2)
    )
    assert first.stdout == again.stdout == (f"{tmp_path / found}\n" if found else "")
    assert said in first.stderr if said else not first.stderr
    assert not again.stderr
