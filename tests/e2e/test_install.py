"""What `cmake --install` lays down, used from outside the checkout."""

import os
import re
import shlex
import subprocess

import pytest

PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(chat C)
find_package(sluice 0.1 REQUIRED)
add_executable(chat {source})
target_link_libraries(chat PRIVATE sluice::sluice)
"""


def run(*command, **options):
    return subprocess.check_output(list(map(str, command)), **options).decode()


@pytest.fixture(scope="module")
def prefix(binary, tmp_path_factory):
    """Moved after it was installed, as a tarball is."""
    build, folder = binary.parents[1], tmp_path_factory.mktemp("install")
    if not (build / "cmake_install.cmake").is_file():
        pytest.skip(f"{binary} is not in a build folder")
    run("cmake", "--install", build, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.mark.parametrize("finder", ["pkg-config", "cmake"])
def test_example_answers_as_the_command_line_does(prefix, tiny, tmp_path, finder):
    source, libraries = prefix / "share/doc/sluice/examples/chat.c", next(prefix.rglob("libsluice.so")).parent
    if finder == "cmake":
        (tmp_path / "CMakeLists.txt").write_text(PROJECT.format(source=source))
        run("cmake", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}", ".", cwd=tmp_path)
        run("cmake", "--build", tmp_path)
    else:
        environment = os.environ | {"PKG_CONFIG_PATH": str(libraries / "pkgconfig")}
        flags = shlex.split(run("pkg-config", "--cflags", "--libs", "sluice", env=environment))
        run("cc", "-Wall", "-Werror", source, *flags, f"-Wl,-rpath,{libraries}", "-o", tmp_path / "chat")
    expected = run(prefix / "bin/sluice", "run", "-m", tiny, "-p", "Hi", "--temp", 0, "-n", 200).rstrip("\n")
    assert expected
    assert run(tmp_path / "chat", tiny, "Hi").rstrip("\n") == expected


@pytest.mark.parametrize(
    ("line", "choices"),
    [
        ("se", ["serve"]),
        ("run --top", ["--top-k", "--top-p", "--top-n-sigma", "--top-nsigma"]),
        ("run -hff", ["-hff"]),
        ("serve --por", ["--port"]),
        ("run -ctk q", ["q8_0", "q4_0"]),
        ("run -m mo", []),
    ],
)
def test_bash_completion(prefix, line, choices):
    script = 'source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _sluice; echo "${COMPREPLY[@]}"'
    completions = prefix / "share/bash-completion/completions/sluice"
    assert run("bash", "-c", script, completions, prefix / "bin/sluice", *line.split()).split() == choices


def test_examples_in_the_help_use_flags_that_exist(sluice):
    for command in re.findall(r"^  ([a-z]+)  ", sluice("--help").stdout, re.MULTILINE):
        flags, examples = sluice(command, "--help").stdout.split("Examples:")
        assert f"sluice {command}" in examples
        assert set(re.findall(r" (--?[a-z-]+)", examples)) <= set(re.findall(r"[ ,](--?[a-z-]+)", flags))
