#!/usr/bin/env python3
"""Time a long conversation's return from RAM and from disk, and what keeping conversations costs another stream.

The device's cache holds one conversation, so each pushes out the one before. Times are a client's, from its request to
the reply's one token. Flags that this script does not know go to sluice.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serve import Address, fetch, serving


def complete(address: Address, prompt: list[int], tokens: int = 1) -> tuple[float, int]:
    """The seconds that it took, and how many tokens of the prompt were cached."""
    begun = time.perf_counter()
    reply = fetch(address, "/v1/completions", {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "seed": 0})
    return time.perf_counter() - begun, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def resume(address: Address, prompt: list[int], tier: str) -> float:
    seconds, cached = complete(address, prompt)
    if cached < 0.9 * len(prompt):
        sys.exit(f"only {cached} of {len(prompt)} tokens came from {tier}; raise --cache-ram or --cache-disk")
    return seconds


def stream_seconds(address: Address, prompts: list[list[int]], tokens: int) -> float:
    """The time of one reply, during which each prompt pushes out the one before it. The first is on the device."""
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(complete, address, prompts[0][-8:], tokens)
        for prompt in prompts[1:]:
            complete(address, prompt)
        if stream.done():
            sys.exit("the stream ended before the prompts did; raise -n")
        return stream.result()[0]


def drop_from_file_cache(folder: Path) -> None:
    for path in folder.rglob("*.page"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--binary", default=str(Path(__file__).resolve().parents[1] / "build/bin/sluice"))
    parser.add_argument("-m", dest="model", required=True)
    parser.add_argument("-p", dest="length", type=int, default=30000, help="tokens in a conversation")
    parser.add_argument("-n", dest="tokens", type=int, default=96, help="new tokens in the other stream")
    parser.add_argument("--pushes", type=int, default=2, help="prompts that are read during that stream")
    parser.add_argument("--folder", help="on the disk to measure (default: the system's temporary folder)")
    args, flags = parser.parse_known_args()
    context = args.length + args.tokens + 256
    command = [args.binary, "serve", "-m", args.model, "-c", str(context), "-np", "2", "--draft", "none", *flags]

    with serving([*command, "--cache-ram", "0"]) as address:
        vocabulary = fetch(address, "/v1/models")["data"][0]["meta"]["n_vocab"]
        prompts = [random.Random(seed).choices(range(vocabulary), k=args.length) for seed in range(1 + args.pushes)]
        complete(address, prompts[0][-8:])  # so that the device is warm
        result = {"cold_s": complete(address, prompts[0])[0]}
        alone = result["stream_s"] = stream_seconds(address, prompts, args.tokens)

    with serving(command) as address:
        complete(address, prompts[0])
        result["stream_with_ram_s"] = stream_seconds(address, prompts, args.tokens)
        result["from_ram_s"] = statistics.median(resume(address, prompt, "RAM") for prompt in prompts[-2:] * 2)

    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        with serving([*command, "--cache-dir", folder]) as address:
            complete(address, prompts[0])
            result["stream_with_disk_s"] = stream_seconds(address, prompts, args.tokens)
        with serving([*command, "--cache-dir", folder]) as address:
            complete(address, prompts[0][-8:])  # so that the device is warm
            result["from_file_cache_s"] = resume(address, prompts[-1], "disk")
            drop_from_file_cache(Path(folder))
            result["from_disk_s"] = resume(address, prompts[-2], "disk")

    for tier in ("ram", "disk"):
        result[f"{tier}_cost_percent"] = 100 * (result[f"stream_with_{tier}_s"] / alone - 1)
    print(json.dumps({name: round(value, 5) for name, value in result.items()}))


if __name__ == "__main__":
    main()
