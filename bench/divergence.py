#!/usr/bin/env python3
"""Measures the KL divergence of a model's predictions from those of its F32 original, as llama.cpp does.

Both engines score the same tokens against the same file, so their figures compare:
    llama-perplexity -m f32.gguf -f text.txt --kl-divergence-base base.kld
    llama-perplexity -m q4_k_m.gguf --kl-divergence-base base.kld --kl-divergence
    bench/divergence.py build/bin/sluice base.kld -m q4_k_m.gguf --device cuda
The model must not add a BOS token, since the file does not say where llama.cpp put one.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import numpy.typing as npt

LEAST_LOG_PROBABILITY = -16  # the file keeps nothing smaller


def logits(binary: Path, tokens: npt.NDArray[np.int32], flags: list[str]) -> npt.NDArray[np.float32]:
    with tempfile.TemporaryDirectory() as folder:
        listed, out = Path(folder, "tokens.txt"), Path(folder, "logits.npy")
        listed.write_text(" ".join(map(str, tokens)))
        subprocess.run([binary, "logits", "--tokens-file", listed, "-o", out, *flags], check=True)
        return np.asarray(np.load(out))


def divergences(base: npt.NDArray[np.uint16], got: npt.NDArray[np.float32]) -> npt.NDArray[np.float64]:
    """A row of `base` has a scale and an offset as floats, and then each token's log-probability in 16 bits."""
    scale, offset = base[:, :4].copy().view(np.float32).T
    expected = base[:, 4 : 4 + got.shape[1]] * scale[:, None] + offset[:, None]
    got = got - got.max(axis=1, keepdims=True)
    got -= np.log(np.exp(got).sum(axis=1, keepdims=True))
    terms = np.exp(expected) * (expected - got)
    return np.asarray(terms.sum(axis=1, where=expected > LEAST_LOG_PROBABILITY, dtype=np.float64))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("base", type=Path, help="from llama-perplexity --kl-divergence-base")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="for sluice logits")
    args = parser.parse_args()
    with args.base.open("rb") as file:
        if file.read(8) != b"_logits_":
            parser.error(f"{args.base} is not from llama-perplexity --kl-divergence-base")
        context, vocabulary, count = map(int, np.fromfile(file, np.int32, 3))
        chunks = np.fromfile(file, np.int32, count * context).reshape(count, context)
        scored = range(context // 2, context - 1)
        row = vocabulary + vocabulary % 2 + 4
        results = []
        for tokens in chunks:
            base = np.fromfile(file, np.uint16, len(scored) * row).reshape(len(scored), row)
            results.append(divergences(base, logits(args.binary, tokens, args.flags)[scored.start : scored.stop]))
    each = np.concatenate(results)
    print(f"mean KL divergence {each.mean():.6f} ± {each.std() / np.sqrt(each.size):.6f} over {each.size} tokens")


if __name__ == "__main__":
    main()
