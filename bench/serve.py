#!/usr/bin/env python3
"""Time generation through `sluice serve` over loopback HTTP, as `sluice bench -p 0 -n N -d D -np NP` times the engine.

Both leave the prompts out. Here they are computed beforehand and found in the cache, and the clock runs from the
last stream's first token to the end of the last stream. Flags that this script does not know go to sluice.
"""

import argparse
import json
import random
import re
import selectors
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Address = tuple[str, int]
Arrivals = list[tuple[float, bytes]]  # what one connection received, and when


@contextmanager
def serving(command: list[str]) -> Iterator[Address]:
    with subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            line = ""
            for line in process.stderr:
                if ready := re.search(r"^serving .* on http://(.*):(\d+)$", line):
                    break
            else:
                sys.exit(f"the server did not start: {line}")
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield ready[1], int(ready[2])
        finally:
            process.terminate()
            process.wait()


def fetch_all(address: Address, path: str, bodies: list[dict[str, Any] | None]) -> list[Arrivals]:
    """Sends the requests together. Nothing is parsed until all have ended, so that the client keeps up."""
    requests = []
    for body in bodies:
        data = json.dumps(body).encode() if body else b""
        head = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n"
        requests.append(f"{head}Connection: close\r\n\r\n".encode() + data)
    connections: dict[socket.socket, Arrivals] = {socket.create_connection(address): [] for _ in requests}
    with selectors.DefaultSelector() as selector:
        for connection, request in zip(connections, requests, strict=True):
            selector.register(connection, selectors.EVENT_READ, connection)
            connection.sendall(request)
        while selector.get_map():
            for key, _ in selector.select():
                if data := key.data.recv(1 << 16):
                    connections[key.data].append((time.perf_counter(), data))
                else:
                    selector.unregister(key.data)
                    key.data.close()
    for arrivals in connections.values():
        if not arrivals or not arrivals[0][1].startswith(b"HTTP/1.1 200"):
            sys.exit(f"{path} failed: {b''.join(data for _, data in arrivals).decode()}")
    return list(connections.values())


def fetch(address: Address, path: str, body: dict[str, Any] | None = None) -> Any:
    answer = b"".join(data for _, data in fetch_all(address, path, [body])[0])
    return json.loads(answer.partition(b"\r\n\r\n")[2])


def progress(arrivals: Arrivals) -> list[tuple[float, int]]:
    """How many tokens a stream had delivered at each time."""
    counts, unread = [], b""
    for when, data in arrivals:
        whole, _, unread = (unread + data).rpartition(b"\n")
        counts += [(when, int(count)) for count in re.findall(rb'"predicted_n":(\d+)', whole)]
    return counts


def measure(address: Address, prompts: list[list[int]], tokens: int) -> tuple[float, float]:
    """Tokens a second while all streams generate, and from the first request on."""
    fetch_all(address, "/v1/completions", [{"prompt": prompt, "max_tokens": 0} for prompt in prompts])
    common = {"max_tokens": tokens + 1, "ignore_eos": True, "stream": True, "timings_per_token": True}
    bodies: list[dict[str, Any] | None] = [common | {"prompt": each, "seed": seed} for seed, each in enumerate(prompts)]
    sent = time.perf_counter()
    streams = [progress(arrivals) for arrivals in fetch_all(address, "/v1/completions", bodies)]
    if any(not stream or stream[-1][1] != tokens + 1 for stream in streams):
        sys.exit("a stream ended early")
    begun, ended = max(stream[0][0] for stream in streams), max(stream[-1][0] for stream in streams)
    total = len(streams) * (tokens + 1)
    before = sum(max(count for when, count in stream if when <= begun) for stream in streams)
    if before == total:
        sys.exit("the streams ended too soon to be timed; raise -n")
    return (total - before) / (ended - begun), total / (ended - sent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--binary", default=str(Path(__file__).resolve().parents[1] / "build/bin/sluice"))
    parser.add_argument("-m", dest="model", required=True)
    parser.add_argument("--device", default="auto")
    parser.add_argument("-n", dest="tokens", type=int, default=128, help="new tokens in each stream")
    parser.add_argument("-d", dest="depth", type=int, default=512, help="prompt tokens in each stream")
    parser.add_argument("-np", dest="streams", type=int, default=32)
    parser.add_argument("-r", dest="repetitions", type=int, default=5)
    parser.add_argument("--compare", action="store_true", help="also run sluice bench, and print the ratio")
    args, flags = parser.parse_known_args()
    flags += ["-m", args.model, "--device", args.device, "-np", str(args.streams)]

    context = args.streams * (args.depth + args.tokens + 128)  # with room for the pages that streams copy
    with serving([args.binary, "serve", *flags, "-c", str(context), "--draft", "none"]) as address:
        listing = b"".join(data for _, data in fetch_all(address, "/v1/models", [None])[0])
        vocabulary = json.loads(listing.partition(b"\r\n\r\n")[2])["data"][0]["meta"]["n_vocab"]
        rng = random.Random(0)
        runs = []
        for _ in range(1 + args.repetitions):  # the first warms up
            prompts = [rng.choices(range(vocabulary), k=max(args.depth, 1)) for _ in range(args.streams)]
            runs.append(measure(address, prompts, args.tokens))

    speeds = [speed for speed, _ in runs[1:]]
    result = {
        "test": f"tg{args.tokens}@{args.depth}x{args.streams}",
        "avg_ts": round(statistics.mean(speeds), 1),
        "stddev_ts": round(statistics.stdev(speeds), 1) if len(speeds) > 1 else 0,
        "samples_ts": [round(speed, 1) for speed in speeds],
        "with_start_ts": round(statistics.mean(whole for _, whole in runs[1:]), 1),
    }
    if args.compare:
        test = ["-p", "0", "-n", str(args.tokens), "-d", str(args.depth), "-r", str(args.repetitions), "-o", "jsonl"]
        engine = json.loads(subprocess.check_output([args.binary, "bench", *flags, *test]))["avg_ts"]
        result |= {"bench_ts": engine, "share_of_bench": round(statistics.mean(speeds) / engine, 3)}
    print(json.dumps(result))


if __name__ == "__main__":
    main()
