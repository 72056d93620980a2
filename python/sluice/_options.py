"""The keywords of Model and of its replies, and their conversion to the library's settings."""

import ctypes
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from sluice import _library as c

AnyPath = str | os.PathLike[str]
Setting = AnyPath | bool | int | float | Sequence[str | float] | Mapping[Any, Any] | None
REPEATED = ("logit_bias", "dry_sequence_breaker", "override_kv")  # any other flag takes a list with commas


class ModelOptions(TypedDict, total=False):
    """The most used options. Any flag of the command line is a keyword too; `settings` takes them for typed code."""

    settings: Mapping[str, Setting]

    chat_template_file: AnyPath | None
    pooling: str | None
    mmproj: AnyPath | None
    no_mmproj: bool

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

    draft: Literal["none", "lookup", "model", "mtp", "dflash"] | None
    draft_path: AnyPath | None  # -md
    draft_min: int | None
    draft_max: int | None

    texture_weights: bool
    expert_stages: Literal["4", "2", "sm86"] | None
    disable: str | None


class Sampling(TypedDict, total=False):
    """The most used options, as with ModelOptions. What is left out comes from the model."""

    settings: Mapping[str, Setting]
    logprobs: int  # how many of the likeliest tokens Reply.logprobs gives beside each chosen one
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


def strings(name: str, texts: Sequence[str | bytes]) -> Any:
    return c.array_of(ctypes.c_char_p, [c.convert(name, text, ctypes.c_char_p) for text in texts])


def flag_values(key: str, value: Any) -> list[str]:
    """What would follow the flag, each time that it is given."""
    name = key.replace("-", "_")
    match value:
        case None:
            return []
        case bytes() | os.PathLike():
            return [os.fsdecode(value)]
        case Mapping() if name == "logit_bias":
            return [f"{token}-inf" if bias is False else f"{token}{bias:+}" for token, bias in value.items()]
        case Mapping():
            return [json.dumps(dict(value))]
        case list() | tuple() | set() if value:
            texts = [text for item in value for text in flag_values(key, item)]
            return texts if name in REPEATED else [",".join(texts)]
        case list() | tuple() | set():
            raise c.OptionError(f"{key} is empty; pass None for the default")
    return [str(value)]


def setting_array(options: Mapping[str, Any]) -> Any:
    """Each as "key=value", for the library's table of options to read. None leaves an option at its default."""
    merged = {**options, **options.get("settings", {}), "settings": None}
    texts = [os.fsencode(f"{key}={text}") for key, value in merged.items() for text in flag_values(key, value)]
    return strings("an option", texts)


def reply_options(model: c.Handle, sampling: Sampling) -> c.ReplyOptions:
    options = c.ReplyOptions()
    c.check(c.library.sluice_reply_options_init(model, options, options.size))
    stop = sampling.get("stop") or []
    stops = strings("stop", [stop] if isinstance(stop, str) else stop)
    settings = setting_array({**sampling, "max_tokens": None, "stop": None, "logprobs": None})
    options.update(max_tokens=sampling.get("max_tokens"), top_logprobs=sampling.get("logprobs"))
    options.update(stop=stops, stop_count=len(stops), settings=settings, setting_count=len(settings))
    return options
