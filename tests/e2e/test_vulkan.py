"""The Vulkan back end through the real binary, and the scripts' choice of a shader compiler."""

import shutil
import subprocess

import pytest
from driver import ROOT

OLD_GLSLC, NEW_GLSLC = "exit 1", "exit 0"
FETCHES = 'mkdir -p "$4/bin" && echo "#!/bin/sh" >"$4/bin/glslc" && chmod +x "$4/bin/glslc"'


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
    for tool in "bash chmod dirname mkdir readlink rm sed timeout touch".split():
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
