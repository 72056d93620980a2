#!/usr/bin/env python3
"""Checks that includes point one way, that only base/os/ knows the system, and that no back end knows a family's name.

Usage: check_includes.py FILES, with paths from the root of the project.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A component may include itself and those of earlier layers, but none beside it.
LAYERS = [
    {"base"},
    {"image", "checkpoint"},
    {"plan"},
    {"models", "backend", "cache", "text"},
    {"engine"},
    {"setup"},
    {"server", "api"},
    {"cli"},
]
RANKS = {component: rank for rank, layer in enumerate(LAYERS) for component in layer}
BACKENDS = {"cpu", "cuda", "vulkan"}
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')
# Of the headers named <....h>, these are portable libraries' and the processors'. Any other is taken for the system's.
PORTABLE_HEADER = re.compile(
    r"(fmt|curl|openssl|vulkan|sluice|unicode|webp)/.*|"
    r"(cuda\w*|mma|cooperative_groups|\w+intrin|arm_neon|pcre2|utf8proc|histedit|xxhash|jpeglib|jerror|png)\.h"
)
SYSTEM_HEADER = re.compile(r"\s*#\s*include\s*<([^>]+\.h|csignal)>")
FAMILY = re.compile(r"llama(?!\.cpp)|mistral|qwen|gemma|deepseek", re.IGNORECASE)


def include_fault(source: Path, included: Path) -> str | None:
    """Both paths begin with their component."""
    own, other = source.parts[0], included.parts[0]
    if ".." in included.parts:
        return "includes are written from src/, without .."
    if other in RANKS and other != own and RANKS[other] >= RANKS[own]:
        return f"{own}/ may not include {other}/"
    if own == other == "backend" and len({source.parts[1], included.parts[1]} & BACKENDS) == 2:
        return "one back end may not include another"
    return None


def faults(path: Path) -> Iterator[str]:
    source = path.relative_to("src")
    if source.parts[0] not in RANKS:
        yield f"{path}: {source.parts[0]}/ has no place in LAYERS"
        return
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        include = INCLUDE.match(line)
        if include and (fault := include_fault(source, Path(include[1]))):
            yield f"{path}:{number}: {fault}"
        system = SYSTEM_HEADER.match(line)
        if system and not PORTABLE_HEADER.fullmatch(system[1]) and source.parts[:2] != ("base", "os"):
            yield f"{path}:{number}: only base/os/ may include <{system[1]}>"
        if source.parts[0] == "backend" and FAMILY.search(line.partition("//")[0]):
            yield f"{path}:{number}: a back end may not know a family's name"


def main() -> int:
    found = [fault for name in sys.argv[1:] for fault in faults(Path(name))]
    for fault in found:
        print(fault)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
