#!/usr/bin/env python3
"""Measure the CPU time and memory that `sluice serve` takes for a large request, and for one ten times as large.

Each figure is from a fresh server, less what it took to start. No token is generated, so any small model will do.
Flags that this script does not know go to sluice.
"""

import argparse
import ctypes
import http.client
import json
import os
import random
import re
import string
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from serve import serving

Body = dict[str, Any]
Cost = tuple[float, float]  # CPU seconds, MiB

QUESTION = {"role": "user", "content": "Go on."}
COUNT = "/v1/messages/count_tokens"  # which parses, renders, tokenizes and compiles any grammar


def words(count: int) -> list[str]:
    rng = random.Random(0)
    return ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 8))) for _ in range(count)]


def schema(properties: int) -> Body:
    field = {"type": "string", "description": "The path of a file, relative to the project."}
    return {"type": "object", "properties": {f"field_{number}": field for number in range(properties)}}


def with_text(count: int) -> Body:
    return {"messages": [{"role": "user", "content": " ".join(words(count))}]}


def with_tools(count: int) -> Body:
    tools = [{"name": f"tool_{number}", "description": "Reads.", "input_schema": schema(8)} for number in range(count)]
    return {"messages": [QUESTION], "tools": tools, "tool_choice": {"type": "any"}}


def with_schema(properties: int) -> Body:
    return {"messages": [QUESTION], "output_config": {"format": {"type": "json_schema", "schema": schema(properties)}}}


def with_calls(messages: int) -> Body:
    history: list[Body] = [QUESTION]
    for number in range(messages // 2):
        call = {"type": "tool_use", "id": str(number), "name": "tool_0", "input": {"field_0": "src/main.c"}}
        result = {"type": "tool_result", "tool_use_id": str(number), "content": "int main(void) { return 0; }\n" * 5}
        history += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return {"messages": history, "tools": with_tools(1)["tools"]}


# The usual size, and the requests of a size.
JOBS: dict[str, tuple[int, Callable[[int], list[Body]]]] = {
    "words": (100_000, lambda size: [with_text(size)]),
    "messages": (400, lambda size: [with_calls(size)]),
    "tools": (200, lambda size: [with_tools(size)]),
    "properties": (200, lambda size: [with_schema(size)]),
    "requests": (500, lambda size: [with_calls(10)] * size),
}


def cost_so_far(pid: int) -> Cost:
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
    peak_kib = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
    return time.clock_gettime(clock.value), int(peak_kib) / 1024


def cost_of_requests(command: list[str], bodies: list[Body]) -> Cost:
    with serving(command) as address:
        pid = int(subprocess.check_output(["pgrep", "-P", str(os.getpid())]))
        connection = http.client.HTTPConnection(*address)
        seconds, mib = cost_so_far(pid)
        for body in bodies:
            connection.request("POST", COUNT, json.dumps(body))
            response = connection.getresponse()
            answer = response.read().decode()
            if response.status != 200:
                print(f"refused: {answer}")
        after = cost_so_far(pid)
        return after[0] - seconds, after[1] - mib


def cost_of_vocabulary(sluice: str, size: int) -> Cost:
    """Of a whole process that reads a tokenizer.json."""
    rng = random.Random(0)
    tokens, merges = list(string.ascii_lowercase), dict[str, list[str]]()
    while len(tokens) < size:
        pair = [rng.choice(tokens), rng.choice(string.ascii_lowercase)]
        if merges.setdefault("".join(pair), pair) is pair:
            tokens.append("".join(pair))
    model = {"vocab": {token: number for number, token in enumerate(tokens)}, "merges": list(merges.values())}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.json").write_text(json.dumps({"model": model}))
        command = ["time", "-f", "%U %S %M", sluice, "tokenize", "-m", folder, "-p", "abc"]
        user, system, kib = subprocess.run(command, capture_output=True, check=True).stderr.split()[-3:]
    return float(user) + float(system), int(kib) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--binary", default=str(Path(__file__).resolve().parents[1] / "build/bin/sluice"))
    parser.add_argument("--jobs", default=",".join([*JOBS, "vocabulary"]), help="%(default)s")
    options, flags = parser.parse_known_args()
    for job in options.jobs.split(","):
        usual = 100_000 if job == "vocabulary" else JOBS[job][0]
        for size in (usual, 10 * usual):
            if job == "vocabulary":
                seconds, mib = cost_of_vocabulary(options.binary, size)
            else:
                seconds, mib = cost_of_requests([options.binary, "serve", *flags], JOBS[job][1](size))
            print(f"{job} {size}: {seconds:.3f} s, {mib:.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
