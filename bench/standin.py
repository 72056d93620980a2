#!/usr/bin/env python3
"""Write stand-in GGUF files: a published model's shapes and quant mix, with random weights.

A stand-in costs an engine the same memory traffic and arithmetic as the real model, so it serves
for speed comparisons where the real file cannot be had. Its text is gibberish, its tokenizer is
synthetic, and its experts are chosen almost evenly, where a trained router has favourites. --skew S
gives it some: a layer's expert of rank r is chosen in proportion to r ** -S, by at most 40% of tokens.

The limits count weights only. Decode bytes leave out the KV cache, recurrent state and tables that
are merely looked up. Prompt FLOPs leave out attention scores, recurrence and the output head, which
a prompt needs only once.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import os
import struct
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
from standin_models import BF16, F32, IQ4_NL, Q2_0, Q4_0, Q4_1, Q4_K, Q8_0, QUIET_TOKENS, Format, Model, Tensor
from standin_presets import PRESETS, build

ALIGNMENT = 32
CHUNK_BYTES = 4 << 20
# Output rows of control and single-byte tokens are this much smaller, which keeps them out of the
# top of the distribution: generation runs to its full length and stays valid UTF-8.
QUIET_GAIN = 0.25


def pack_string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def pack_value(value: object) -> bytes:
    """A typed GGUF value. Integers are u32 on their own and i32 in lists; a numpy array is of u64."""
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", 9, 10, len(value)) + value.astype("<u8").tobytes()
    items: list[Any] = value if isinstance(value, list) else [value]
    integer = (5, "i") if items is value else (4, "I")
    type_id, code = {int: integer, float: (6, "f"), bool: (7, "?"), str: (8, "")}[type(items[0])]
    body = struct.pack(f"<{len(items)}{code}", *items) if code else b"".join(map(pack_string, items))
    tag = struct.pack("<IIQ", 9, type_id, len(items)) if items is value else struct.pack("<I", type_id)
    return tag + body


def layout(model: Model) -> tuple[bytes, list[int]]:
    """The GGUF header, and the file offset of each tensor followed by that of the file's end."""
    sizes = (t.nbytes + -t.nbytes % ALIGNMENT for t in model.tensors)
    offsets = list(itertools.accumulate(sizes, initial=0))
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(model.tensors), len(model.metadata))]
    parts += [pack_string(key) + pack_value(value) for key, value in model.metadata.items()]
    for t, offset in zip(model.tensors, offsets, strict=False):
        rank = len(t.shape)
        info = struct.pack(f"<I{rank}QIQ", rank, *t.shape, t.format.type_id, offset)
        parts.append(pack_string(t.name) + info)
    header = b"".join(parts)
    header += bytes(-len(header) % ALIGNMENT)
    return header, [len(header) + offset for offset in offsets]


def as_bytes(values: np.ndarray, dtype: str) -> np.ndarray:
    return values.astype(dtype).view(np.uint8).reshape(len(values), -1)


@cache
def stencil(fmt: Format, std: float) -> tuple[np.ndarray, np.ndarray]:
    """One chunk's `free` and `fixed` bits: `noise & free | fixed` is valid blocks of that std."""
    rng = np.random.default_rng(fmt.type_id)
    count = CHUNK_BYTES // fmt.block_bytes
    free = np.full((count, fmt.block_bytes), 0xFF, np.uint8)
    fixed = np.zeros_like(free)

    def pin(at: int, data: np.ndarray) -> None:
        free[:, at : at + data.shape[1]] = 0
        fixed[:, at : at + data.shape[1]] = data

    if fmt.block_weights == 1:  # Gaussian magnitudes, with the sign and the low mantissa left free
        values = std * rng.standard_normal(count, np.float32)
        bits, loose = values.astype("<f2").view("<u2"), 0x80FF
        if fmt is BF16:
            bits, loose = values.view("<u4") >> 16, 0x801F
        return (as_bytes(np.full(count, loose), "<u2").ravel(), as_bytes(bits & (0xFFFF ^ loose), "<u2").ravel())
    scale = std / fmt.unit_rms * rng.uniform(0.8, 1.2, count)
    pin(fmt.scale_at, as_bytes(scale, "<f2"))
    if fmt in (Q2_0, Q4_0, IQ4_NL):  # their levels are lopsided; a random sign on the scale centres them
        free[:, 1] = 0x80
    elif fmt is Q8_0:  # odd levels only: symmetric, and never the -128 that real files lack
        fixed[:, 2:] = 1
    elif fmt is Q4_1:
        pin(2, as_bytes(-7.5 * scale, "<f2"))
    elif fmt is Q4_K:  # each sub-block's 6-bit minimum follows its 6-bit scale, which centres it
        pin(2, as_bytes(7.5 * scale.astype("<f2").astype(float), "<f2"))
        scales = rng.integers(32, 61, (count, 8))
        mins = scales + rng.integers(-3, 4, (count, 8))
        packed = [six[:, :4] | six[:, 4:] >> 4 << 6 for six in (scales, mins)]
        pin(4, np.hstack([*packed, scales[:, 4:] & 15 | (mins[:, 4:] & 15) << 4]))
    return free.ravel(), fixed.ravel()


def chunks(t: Tensor, offset: int) -> Iterator[tuple[Tensor, float, int, int]]:
    """Split a tensor into independent (tensor, std, file offset, length) pieces."""
    quiet = t.nbytes // t.shape[1] * QUIET_TOKENS if t.head else 0
    step = t.nbytes if t.format is F32 else CHUNK_BYTES - CHUNK_BYTES % t.format.block_bytes
    for std, start, end in ((t.std * QUIET_GAIN, 0, quiet), (t.std, quiet, t.nbytes)):
        for at in range(start, end, step):
            yield t, std, offset + at, min(step, end - at)


def write(model: Model, path: str, seed: int) -> None:
    """The bytes depend on the seed but not on the thread count."""
    header, offsets = layout(model)
    pools = np.random.default_rng(seed).integers(0, 256, (2, 3 * CHUNK_BYTES), np.uint8)

    def put(data: memoryview, offset: int) -> None:
        view = data.cast("B")
        while view:
            written = os.pwrite(file.fileno(), view, offset)
            view, offset = view[written:], offset + written

    def fill(piece: tuple[Tensor, float, int, int]) -> None:
        t, std, offset, length = piece
        rng = np.random.default_rng([seed, offset])
        if t.format is F32:
            gains = 1.0 if t.row_gains is None else np.repeat(t.row_gains, t.shape[0])
            data = (t.mean + std * gains * rng.standard_normal(length // 4, np.float32)).astype("<f4")
        else:  # two random windows XORed: far cheaper than fresh noise, and rows do not repeat
            free, fixed = stencil(t.format, std)
            a, b = rng.integers(0, 2 * CHUNK_BYTES, 2)
            data = pools[0, a : a + length] ^ pools[1, b : b + length]
            data &= free[:length]
            data |= fixed[:length]
        put(data.data, offset)

    pieces = [p for t, offset in zip(model.tensors, offsets, strict=False) for p in chunks(t, offset)]
    with open(path, "wb") as file, ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as workers:
        file.truncate(offsets[-1])
        list(workers.map(fill, pieces))
        put(memoryview(header), 0)  # last, so that an interrupted file never passes for a GGUF


def limits(model: Model) -> dict[str, int]:
    def flops(head: bool) -> int:
        chosen = (t for t in model.tensors if t.matmul and t.head == head)
        return round(sum(2 * math.prod(t.shape) * t.share for t in chosen))

    return {
        "layers": model.layers,
        "parameters": sum(math.prod(t.shape) for t in model.tensors),
        "file_bytes": layout(model)[1][-1],
        "tensor_bytes": sum(t.nbytes for t in model.tensors),
        "decode_bytes_per_token": round(sum(t.nbytes * t.share for t in model.tensors)),
        "prompt_flops_per_token": flops(head=False),
        "output_head_flops": flops(head=True),
    }


def summary(preset: str, facts: dict[str, int]) -> str:
    return (
        f"{preset:<23} {facts['layers']:2} layers  file {facts['file_bytes'] / 1e9:6.3f} GB  "
        f"decode {facts['decode_bytes_per_token'] / 1e9:6.3f} GB/token  "
        f"prompt {facts['prompt_flops_per_token'] / 1e9:6.3f} GFLOP/token"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--list", action="store_true", help="show every preset with its limits")
    mode.add_argument("--limits", metavar="PRESET", choices=PRESETS, help="print limits as JSON")
    mode.add_argument("preset", metavar="PRESET", nargs="?", choices=PRESETS, help="model to write")
    parser.add_argument("out", metavar="OUT.gguf", nargs="?", help="file to write")
    parser.add_argument("--layers", type=int, metavar="N", help="make the model only N layers deep")
    parser.add_argument("--seed", type=int, metavar="S", default=0, help="random seed (default 0)")
    parser.add_argument("--skew", type=float, metavar="S", default=0.0, help="skew of routing (default 0: even)")
    args = parser.parse_args()
    if not 0 <= args.skew <= 2:
        parser.error("--skew must be from 0 to 2")
    if args.preset and not args.out:
        parser.error("OUT.gguf is missing")
    if args.seed < 0:
        parser.error("--seed must not be negative")
    try:
        if args.list:
            for preset in PRESETS:
                print(summary(preset, limits(build(preset))))
        elif args.limits:
            facts = limits(build(args.limits, args.layers))
            print(json.dumps({"preset": args.limits, **facts}, indent=2))
        else:
            model = build(args.preset, args.layers, args.skew)
            started = time.perf_counter()
            write(model, args.out, args.seed)
            seconds = time.perf_counter() - started
            print(f"{summary(args.preset, limits(model))}  written in {seconds:.1f} s")
    except (ValueError, OSError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
