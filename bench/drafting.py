#!/usr/bin/env python3
"""Measure what drafting gains on the prompts in bench/prompts, and check that it changes no reply.

    bench/drafting.py build/bin/sluice -m model.gguf --flags='--device cuda'

Use a trained model: one with random weights repeats itself, which flatters lookup. A is `--draft none`, B the default.
Speeds are those of generation, from the closing line of `sluice run`. Exits 1 if any reply differs.
"""

import argparse
import re
import shlex
import sys
from functools import partial
from pathlib import Path

from compare import Sample, compare, positive, run, table

PROMPTS = Path(__file__).resolve().parent / "prompts"
CLOSING_LINE = re.compile(r"generated (\d+) at ([\d.]+) tokens/s(?:; drafted (\d+), accepted (\d+))?")


def answer(command: list[str], counts: dict[str, str], name: str) -> Sample:
    result = run(command)
    closing = CLOSING_LINE.search(result.stderr.splitlines()[-1])
    if not closing:
        raise RuntimeError(f"the reply to {name} is too short to time")
    generated, speed, drafted, accepted = closing.groups("0")
    counts[name] = f"{generated} tokens, drafted {drafted}, accepted {accepted}"
    return Sample(float(speed), generated + result.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", help="the sluice executable")
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("--flags", default="", help="for both sides, as --flags='--temp 0.7 -n 200'")
    parser.add_argument("--draft", default="", help="for B alone, as --draft='-md small.gguf'")
    parser.add_argument("--prompts", default="*", help="a pattern for their names, such as 'chat-*'")
    parser.add_argument("--pairs", type=positive, default=4, help="for each prompt (default: %(default)s)")
    args = parser.parse_args()
    prompts = sorted(PROMPTS.glob(f"{args.prompts}.txt"))
    if not prompts:
        parser.error("no prompt matches")

    common = [args.binary, "run", "-m", args.model, "-c", "4096", "-n", "512", "--temp", "0", "--seed", "1"]
    common += ["--reasoning-budget", "0", *shlex.split(args.flags)]
    counts: dict[str, str] = {}
    comparisons = []
    try:
        for prompt in prompts:
            command = [*common, "-f", str(prompt)]
            plain = partial(answer, [*command, "--draft", "none"], {}, prompt.stem)
            drafted = partial(answer, command + shlex.split(args.draft), counts, prompt.stem)
            comparisons.append(compare(prompt.stem, plain, drafted, args.pairs))
    except (OSError, RuntimeError) as error:
        sys.exit(f"{parser.prog}: {error}")
    print(table(comparisons), end="\n\n")
    for name, count in counts.items():
        print(f"{name}: {count}")
    if not all(each.same_tokens for each in comparisons):
        sys.exit(f"{parser.prog}: drafting changed a reply")


if __name__ == "__main__":
    main()
