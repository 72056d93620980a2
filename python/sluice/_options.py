"""The keywords of Model and of its replies, and their conversion to the library's structs."""

import ctypes
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from sluice import _library as c

AnyPath = str | os.PathLike[str]
PATHS = ("path", "chat_template_file", "expert_profile", "save_expert_profile", "draft_path")


class ModelOptions(TypedDict, total=False):
    """Each has the meaning and the default of a flag of the command line."""

    chat_template_file: AnyPath | None

    device: str | None
    threads: int | None
    context: int | None  # -c
    parallel: int | None
    no_kv_unified: bool
    ubatch_size: int | None
    vram_mib: int | None
    cache_type_k: str | None
    cache_type_v: str | None
    cache_ram_mib: int | None

    gpu_layers: int | None
    cpu_moe: bool
    cpu_moe_layers: int | None  # -ncmoe
    resident_experts: float | None  # in percent
    expert_profile: AnyPath | None
    save_expert_profile: AnyPath | None
    host_experts: Literal["auto", "cpu", "gpu"] | None
    adapt_experts: bool

    draft: Literal["none", "lookup", "model"] | None
    draft_path: AnyPath | None  # -md
    draft_min: int | None
    draft_max: int | None

    texture_weights: bool
    expert_stages: Literal["4", "2", "sm86"] | None
    disable: str | None


class Sampling(TypedDict, total=False):
    """What is left out comes from the model."""

    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    frequency_penalty: float
    presence_penalty: float
    repeat_last_n: int
    ignore_eos: bool
    seed: int
    stop: str | Sequence[str]


def refuse_unknown(given: Mapping[str, Any], known: type) -> None:
    if unknown := given.keys() - known.__annotations__.keys():
        raise TypeError(f"there is no option {min(unknown)!r}")


def model_options(path: AnyPath | None, repository: str | None, options: ModelOptions) -> c.ModelOptions:
    refuse_unknown(options, ModelOptions)
    fields: dict[str, Any] = {"path": path, "repository": repository, **options}
    fields |= {name: os.fsencode(fields[name]) for name in PATHS if fields.get(name) is not None}
    return c.ModelOptions(**fields)


def reply_options(model: c.Handle, sampling: Sampling) -> c.ReplyOptions:
    refuse_unknown(sampling, Sampling)
    options = c.ReplyOptions()
    c.check(c.library.sluice_reply_options_init(model, options, options.size))
    stop = sampling.get("stop") or []
    texts = [c.convert("stop", text, ctypes.c_char_p) for text in ([stop] if isinstance(stop, str) else stop)]
    options.update(**{**sampling, "stop": c.array_of(ctypes.c_char_p, texts), "stop_count": len(texts)})
    return options
