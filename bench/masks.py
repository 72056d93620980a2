"""Times constrained output: compiling a schema, and each token's mask along a document.

python bench/masks.py MODEL      (needs a build with -DSLUICE_TESTS=ON; only the model's vocabulary is read)
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


def workloads() -> dict[str, tuple[dict[str, Any], Any]]:
    """Each is a schema and a document."""
    source = (ROOT / "src/text/grammar/automaton.cpp").read_text()[:6000]
    words = sorted(set((ROOT / "LICENSE").read_text().split()))[:300]
    string = {"type": "string"}
    record = {
        "name": {"type": "string", "maxLength": 80},
        "score": {"type": "number", "minimum": 0, "maximum": 1},
        "at": {"type": "string", "format": "date-time"},
        "kind": {"enum": ["note", "task", "event"]},
    }
    records = [
        {"name": " ".join(words[i : i + 4]), "score": i / 61, "at": f"2026-11-03T10:{i:02}:00Z", "kind": "task"}
        for i in range(60)
    ]
    return {
        "A tool that writes a file": (
            {"properties": {"path": string, "content": string}},
            {"path": "src/main.cpp", "content": source},
        ),
        "Records with limits": ({"items": {"properties": record}}, records),
        "An object with 300 free names": ({"type": "object"}, {word: i for i, word in enumerate(words)}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--program", default=ROOT / "build/bin/schema_walk")
    options = parser.parse_args()

    work = workloads()
    requests: list[dict[str, Any]] = [{"schema": "{}"}]  # indexes the vocabulary
    requests += [{"schema": json.dumps(schema), "documents": [json.dumps(value)]} for schema, value in work.values()]
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    output = subprocess.run([options.program, options.model], input=lines, capture_output=True, text=True, check=True)
    first, *results = map(json.loads, output.stdout.splitlines())

    print(f"Indexing the vocabulary, once: {first['compile_us'] / 1000:.0f} ms\n")
    print("| Reply | Tokens | Compile, ms | Median mask, us | Mean | Slowest |\n|---|--:|--:|--:|--:|--:|")
    for name, result in zip(work, results, strict=True):
        if result["written"] != [True]:
            raise SystemExit(f"{name}: the document was refused")
        times = result["mask_us"][0]
        figures = f"{statistics.median(times):.0f} | {statistics.mean(times):.0f} | {max(times):.0f}"
        print(f"| {name} | {len(times)} | {result['compile_us'] / 1000:.1f} | {figures} |")


if __name__ == "__main__":
    main()
