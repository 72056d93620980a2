#!/usr/bin/env python3
"""Compare what a drafting head gains on a sampled tool call, whose tokens are constrained, and on free text.

    bench/guided_drafting.py -m model.gguf --temp 3 --top-k 0 --top-p 1 --min-p 0

A stand-in's head agrees with its model only at a temperature that flattens both, as here. Flags that this script does
not know go to sluice.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from serve import Address, fetch, serving

ARGUMENTS = {"type": "object", "properties": {"text": {"type": "string", "minLength": 2000}}, "required": ["text"]}
TOOL = {"type": "function", "function": {"name": "write", "parameters": ARGUMENTS}}
KINDS: dict[str, dict[str, Any]] = {
    "free": {"ignore_eos": True},
    "call": {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "write"}}},
}


def measure(address: Address, request: dict[str, Any], tokens: int, runs: int) -> tuple[float, float]:
    """Tokens a second, and the share of the drafts that was accepted. The first run warms up."""
    common = {"messages": [{"role": "user", "content": "Write a long story."}], "max_tokens": tokens}
    replies = [fetch(address, "/v1/chat/completions", common | request | {"seed": seed}) for seed in range(runs + 1)]
    timings = [reply["timings"] for reply in replies[1:]]
    accepted, drafted = (sum(each.get(name, 0) for each in timings) for name in ("draft_n_accepted", "draft_n"))
    return statistics.median(each["predicted_per_second"] for each in timings), accepted / max(drafted, 1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--binary", default=str(Path(__file__).resolve().parents[1] / "build/bin/sluice"))
    parser.add_argument("-n", dest="tokens", type=int, default=256, help="tokens in a reply")
    parser.add_argument("-r", dest="runs", type=int, default=3, help="timed replies of each kind")
    args, flags = parser.parse_known_args()
    result = {}
    for source in ("none", "mtp"):
        with serving([args.binary, "serve", "-c", "4096", "--draft", source, *flags]) as address:
            for kind, request in KINDS.items():
                result[f"{kind}_{source}_ts"], accepted = measure(address, request, args.tokens, args.runs)
                if source != "none":
                    result[f"{kind}_accepted"] = accepted
    free, call = (result[f"{kind}_mtp_ts"] / result[f"{kind}_none_ts"] - 1 for kind in KINDS)
    result["share_of_gain"] = call / free
    print(json.dumps({name: round(value, 3) for name, value in result.items()}))


if __name__ == "__main__":
    main()
