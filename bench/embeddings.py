#!/usr/bin/env python3
"""Send the same texts to two servers of one embedding model or reranker, and compare their speeds.

Each command gets --port. Speeds are tokens a second by the clock, and by the server's own CPU time, which a busy
machine disturbs less. Needs Linux.
"""

import argparse
import json
import os
import random
import shlex
import socket
import statistics
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

LICENSE = Path(__file__).resolve().parents[1] / "LICENSE"
QUERY = "Who may redistribute the work?"


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    url: str

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def wait_until_ready(self) -> None:
        while self.process.poll() is None:
            try:
                urllib.request.urlopen(f"{self.url}/health").close()
            except urllib.error.URLError:
                time.sleep(0.1)
            else:
                return
        raise SystemExit(f"{self.process.args!r} ended with status {self.process.returncode}")

    def speeds(self, texts: list[str], reranks: bool) -> tuple[float, float]:
        """By the clock, and by CPU time."""
        path, body = ("rerank", {"query": QUERY, "documents": texts}) if reranks else ("embeddings", {"input": texts})
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/v1/{path}", json.dumps(body).encode(), headers)
        clock, cpu = time.perf_counter(), self.cpu_seconds()
        with urllib.request.urlopen(request) as response:
            tokens = json.load(response)["usage"]["prompt_tokens"]
        return tokens / (time.perf_counter() - clock), tokens / max(self.cpu_seconds() - cpu, 0.01)


@contextmanager
def serving(command: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
    arguments = [*shlex.split(command), "--port", str(port)]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            server = Server(process, f"http://127.0.0.1:{port}")
            server.wait_until_ready()
            yield server
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs=2, help="A and B, such as 'build/bin/sluice serve -m model.gguf'")
    parser.add_argument("--rerank", action="store_true")
    parser.add_argument("--words", default="10,150", help="lengths of a text, one test each")
    parser.add_argument("--total", type=int, default=3000, help="words in a request")
    parser.add_argument("--pairs", type=int, default=5)
    args = parser.parse_args()
    words, rng = LICENSE.read_text(encoding="utf-8").split(), random.Random(0)

    def new_texts(length: int) -> list[str]:
        return [" ".join(rng.choices(words, k=length)) for _ in range(max(1, args.total // length))]

    print("| Words a text | A, by the clock | B | A, by CPU time | B | B/A |\n|--:|--:|--:|--:|--:|--:|")
    with ExitStack() as stack:
        servers = [stack.enter_context(serving(command)) for command in args.commands]
        for server in servers:
            server.speeds(new_texts(100)[:4], args.rerank)
        for length in map(int, args.words.split(",")):
            samples: list[list[tuple[float, float]]] = [[], []]
            for pair in range(args.pairs):
                texts = new_texts(length)
                for side in (pair % 2, 1 - pair % 2):
                    samples[side].append(servers[side].speeds(texts, args.rerank))
            medians = [statistics.median(each[kind] for each in side) for kind in (0, 1) for side in samples]
            ratio = statistics.median(b[1] / a[1] for a, b in zip(*samples, strict=True))
            print(f"| {length} | {' | '.join(f'{median:,.0f}' for median in medians)} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
