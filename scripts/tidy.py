#!/usr/bin/env python3
"""Runs clang-tidy on the sources that a build folder compiles, many to a translation unit.

Usage: tidy.py BUILD FILES

Nearly all of clang-tidy's time goes into headers, so the sources of one target are checked as one unit. Those that
cannot share a unit get another: that costs time, and is never a fault.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

CONFIG = Path(__file__).resolve().parents[1] / ".clang-tidy"
# Such a file changes the meaning of the headers that it includes.
STANDS_ALONE = re.compile(r"^(#define|SLUICE_TARGET_BEGIN).*^#include", re.MULTILINE | re.DOTALL)
PRIVATE_PART = re.compile(r"^namespace \{$(.*?)^\}  // namespace$", re.MULTILINE | re.DOTALL)
# Formatted code declares its outermost names on lines that are not indented.
DECLARED_NAME = re.compile(r"^(?!template|TEST|INSTANTIATE)[\w\[][^(={\n]*?(\w+)(?:\(| =| ?\{| :| final)", re.MULTILINE)
JOINED_SOURCE = re.compile(r'^#include "(.+\.cpp)"$', re.MULTILINE)
COMPILE_ERROR = re.compile(r"\[clang-diagnostic-error\]")
NOISE = re.compile(r"^\d+ warnings? generated\.\n", re.MULTILINE)


@dataclass
class Source:
    path: Path
    target: str
    flags: list[str]


@dataclass
class Unit:
    sources: list[Source] = field(default_factory=list)
    private_names: set[str] = field(default_factory=set)


def read_sources(entry: dict[str, str]) -> list[Source]:
    """Keeps only the flags that change what the code means, and so not the build's precompiled header."""
    words = shlex.split(entry["command"].replace("-isystem ", "-isystem"))
    flags = [word for word in words if word.startswith(("-D", "-I", "-isystem", "-std="))]
    file = Path(entry["file"])
    files = JOINED_SOURCE.findall(file.read_text(encoding="utf-8")) if file.parent.name == "Unity" else [file]
    return [Source(Path(each).resolve(), words[words.index("-o") + 1].partition(".dir/")[0], flags) for each in files]


def make_units(sources: list[Source]) -> list[Unit]:
    shared: dict[str, list[Unit]] = {}
    for source in sources:
        text = source.path.read_text(encoding="utf-8")
        names = {name for part in PRIVATE_PART.findall(text) for name in DECLARED_NAME.findall(part)}
        units = shared.setdefault(str(source.path) if STANDS_ALONE.search(text) else source.target, [])
        unit = next((unit for unit in units if not unit.private_names & names), None)
        if unit is None:
            units.append(unit := Unit())
        unit.sources.append(source)
        unit.private_names |= names
    return [unit for units in shared.values() for unit in units]


def run_clang_tidy(sources: list[Source]) -> str:
    """Returns its complaints."""
    flags = dict.fromkeys(flag for source in sources for flag in source.flags)
    with tempfile.NamedTemporaryFile("w", suffix=".cpp", encoding="utf-8") as unit:
        unit.writelines(f'#include "{source.path}"\n' for source in sources)
        unit.flush()
        main = unit.name if len(sources) > 1 else str(sources[0].path)
        command = ["clang-tidy-14", "--quiet", f"--config-file={CONFIG}", main, "--", "-w", "-ferror-limit=0", *flags]
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    return NOISE.sub("", result.stdout) or f"clang-tidy failed on {sources[0].path}\n" if result.returncode else ""


def check(sources: list[Source]) -> str:
    complaints = run_clang_tidy(sources)
    if len(sources) == 1 or not COMPILE_ERROR.search(complaints):
        return complaints
    # Either they clash in a way that their names did not show, or one is broken, as it then will be on its own.
    erring = [each for each in sources if re.search(rf"^{re.escape(str(each.path))}:.* error: ", complaints, re.M)]
    if len(erring) in (0, len(sources)):
        erring = sources[len(sources) // 2 :]
    return check([each for each in sources if each not in erring]) + check(erring)


def main() -> int:
    entries = json.loads(Path(sys.argv[1], "compile_commands.json").read_text(encoding="utf-8"))
    compiled = {source.path: source for entry in entries[::-1] for source in read_sources(entry)}  # the first of each
    paths = [Path(name).resolve() for name in sys.argv[2:]]
    units = make_units([compiled[path] for path in paths if path in compiled])
    largest_first = sorted((unit.sources for unit in units), key=len, reverse=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        complaints = "".join(pool.map(check, largest_first))
    print(complaints, end="")
    return 1 if complaints else 0


if __name__ == "__main__":
    sys.exit(main())
