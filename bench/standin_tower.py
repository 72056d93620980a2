#!/usr/bin/env python3
"""Write a stand-in mmproj file: the image encoder of Qwen3.5 to 3.8 in BF16, with random weights.

bench/standin_tower.py mmproj.gguf
sluice bench -m qwen3.6-27b.gguf --mmproj mmproj.gguf --image-size 1920x1080
"""

from __future__ import annotations

import argparse
import math

from standin import write
from standin_models import BF16, F32, Format, Mix, Model, Tensor

WIDTH, HEADS, HIDDEN, PATCH, MERGE, POSITIONS = 1152, 16, 4304, 16, 2, 2304


def tower(layers: int, text_width: int) -> Model:
    model = Model(Mix(32, BF16), layers)
    settings = {
        "projection_dim": text_width,
        "image_size": math.isqrt(POSITIONS) * PATCH,
        "patch_size": PATCH,
        "embedding_length": WIDTH,
        "feed_forward_length": HIDDEN,
        "block_count": layers,
        "attention.head_count": HEADS,
        "attention.layer_norm_epsilon": 1e-6,
        "spatial_merge_size": MERGE,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    model.metadata = {"general.architecture": "clip", "general.type": "mmproj", "clip.has_vision_encoder": True}
    model.metadata |= {"clip.projector_type": "qwen3vl_merger", "clip.use_gelu": True}
    model.metadata |= {f"clip.vision.{key}": value for key, value in settings.items()}

    def linear(name: str, *shape: int, stored: Format = BF16) -> None:
        model.tensors.append(Tensor(f"{name}.weight", shape, stored, math.prod(shape[:-1]) ** -0.5))
        model.tensors.append(Tensor(f"{name}.bias", shape[-1:], F32, 0.1))

    def norm(name: str) -> None:
        model.tensors.append(Tensor(f"{name}.weight", (WIDTH,), F32, 0.1, mean=1.0))
        model.tensors.append(Tensor(f"{name}.bias", (WIDTH,), F32, 0.1))

    linear("v.patch_embd", PATCH, PATCH, 3, WIDTH, stored=F32)
    model.tensors.append(Tensor("v.patch_embd.weight.1", (PATCH, PATCH, 3, WIDTH), F32, 0.03))
    model.tensors.append(Tensor("v.position_embd.weight", (WIDTH, POSITIONS), F32, 0.5))
    for layer in range(layers):
        norm(f"v.blk.{layer}.ln1")
        linear(f"v.blk.{layer}.attn_qkv", WIDTH, 3 * WIDTH)
        linear(f"v.blk.{layer}.attn_out", WIDTH, WIDTH)
        norm(f"v.blk.{layer}.ln2")
        linear(f"v.blk.{layer}.ffn_up", WIDTH, HIDDEN)
        linear(f"v.blk.{layer}.ffn_down", HIDDEN, WIDTH)
    norm("v.post_ln")
    linear("mm.0", MERGE**2 * WIDTH, MERGE**2 * WIDTH)
    linear("mm.2", MERGE**2 * WIDTH, text_width)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", metavar="OUT.gguf", help="file to write")
    parser.add_argument("--layers", type=int, metavar="N", default=27, help="the encoder's depth (default 27)")
    parser.add_argument("--text-width", type=int, metavar="N", default=5120, help="the model's (default: the 27B's)")
    args = parser.parse_args()
    write(tower(args.layers, args.text_width), args.out, seed=0)


if __name__ == "__main__":
    main()
