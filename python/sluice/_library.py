"""sluice/sluice.h, for ctypes. SLUICE_LIBRARY names another libsluice than the package's own."""

import atexit
import ctypes
import logging
import os
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_float, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any, ClassVar, Self

LOAD_ERROR, OUT_OF_MEMORY, PROMPT_TOO_LONG, BUFFER_TOO_SMALL, BAD_SETTING = 3, 4, 5, 6, 7
ADD_SPECIAL, SPECIAL_TEXT = 1, 2


class Error(Exception):
    """A call into sluice failed. The message names the cause."""


class LoadError(Error):
    """The model cannot be fetched or read, is not supported, or does not fit."""


class PromptTooLongError(Error):
    """The prompt leaves no room for a reply in the context, or a text to embed is longer than that."""


class OptionError(Error, TypeError, ValueError):
    """There is no such option, or its value has the wrong type."""


class Struct(ctypes.Structure):
    _fields_: ClassVar[Sequence[Any]] = (("size", c_size_t),)

    def __init__(self, **fields: Any) -> None:
        super().__init__(size=ctypes.sizeof(self))
        self.update(**fields)

    def update(self, **fields: Any) -> None:
        """Skips None."""
        kinds = dict(field for each in type(self).__mro__ for field in vars(each).get("_fields_", ()))
        for name, value in fields.items():
            if value is not None:
                setattr(self, name, convert(name, value, kinds[name]))


def convert(name: str, value: Any, kind: Any) -> Any:
    """ctypes alone would cut a string at a NUL, take an integer for its address, and wrap one that is too large."""
    if kind is c_char_p:
        if not isinstance(value, str | bytes):
            raise TypeError(f"{name} must be a string, not {type(value).__name__}")
        encoded = value.encode() if isinstance(value, str) else value
        if b"\0" in encoded:
            raise ValueError(f"{name} holds a NUL character")
        return encoded
    if kind is POINTER(c_int32):
        return ctypes.pointer(kind._type_(convert(name, value, kind._type_)))
    if kind in (c_int32, c_int64) and kind(value).value != value:
        raise ValueError(f"{name} is out of range: {value}")
    return value


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class ModelInfo(Struct):
    _fields_ = (
        *fields(c_char_p, "name family device"),
        *fields(c_int32, "vocabulary context dimensions reranks"),
        ("max_images", c_size_t),
    )


class ReplyOptions(Struct):
    _fields_ = (
        ("max_tokens", c_int32),
        ("temperature", c_float),
        ("top_k", c_int32),
        *fields(c_float, "top_p min_p repeat_penalty frequency_penalty presence_penalty"),
        *fields(c_int32, "repeat_last_n ignore_eos"),
        ("seed", c_int64),
        ("stop", POINTER(c_char_p)),
        ("stop_count", c_size_t),
        ("settings", POINTER(c_char_p)),
        ("setting_count", c_size_t),
        ("top_logprobs", POINTER(c_int32)),
    )


class Tool(Struct):
    _fields_ = (*fields(c_char_p, "name description parameters"), ("strict", c_int64))


class ToolCall(Struct):
    _fields_ = (*fields(c_char_p, "id name arguments"),)


class Image(Struct):
    _fields_ = (("data", POINTER(ctypes.c_char)), *fields(c_size_t, "length offset"))


class Message(Struct):
    _fields_ = (
        *fields(c_char_p, "role content reasoning"),
        ("tool_calls", POINTER(ToolCall)),
        ("tool_call_count", c_size_t),
        ("tool_call_id", c_char_p),
        ("images", POINTER(Image)),
        ("image_count", c_size_t),
        ("name", c_char_p),
        ("is_error", c_int64),
    )


class Conversation(Struct):
    _fields_ = (
        ("messages", POINTER(Message)),
        ("message_count", c_size_t),
        ("tools", POINTER(Tool)),
        ("tool_count", c_size_t),
        *fields(c_char_p, "tool_choice json_schema reasoning_effort template_kwargs"),
        ("reasoning_budget", POINTER(c_int32)),
    )


class Event(Struct):
    _fields_ = (("kind", c_int32), ("text", c_void_p), ("length", c_size_t))


class ReplyInfo(Struct):
    _fields_ = (
        *fields(c_int32, "finish prompt_tokens cached_tokens generated_tokens"),
        ("tokens", POINTER(c_int32)),
        ("seed", c_int64),
    )


LogCallback = ctypes.CFUNCTYPE(None, c_void_p, c_int32, c_char_p)
CancelCallback = ctypes.CFUNCTYPE(c_int32, c_void_p)
SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "version": (c_char_p,),
    "last_error": (c_char_p,),
    "set_log": (None, LogCallback, c_void_p),
    "model_open_cancellable": (c_int32, POINTER(c_char_p), c_size_t, CancelCallback, c_void_p, POINTER(c_void_p)),
    "model_free": (None, c_void_p),
    "model_get_info": (c_int32, c_void_p, POINTER(ModelInfo)),
    "tokenize": (c_int32, c_void_p, c_char_p, c_size_t, c_uint32, POINTER(c_int32), c_size_t, POINTER(c_size_t)),
    "detokenize": (c_int32, c_void_p, POINTER(c_int32), c_size_t, c_uint32, c_char_p, c_size_t, POINTER(c_size_t)),
    "logits": (c_int32, c_void_p, POINTER(c_int32), c_size_t, c_size_t, c_void_p, c_size_t),
    "embed": (c_int32, c_void_p, POINTER(c_char_p), c_size_t, c_int32, c_void_p, c_size_t),
    "rerank": (c_int32, c_void_p, c_char_p, POINTER(c_char_p), c_size_t, c_void_p),
    "reply_options_init": (c_int32, c_void_p, POINTER(ReplyOptions), c_size_t),
    "chat": (c_int32, c_void_p, POINTER(Conversation), POINTER(ReplyOptions), POINTER(c_void_p)),
    "generate": (c_int32, c_void_p, POINTER(c_int32), c_size_t, POINTER(ReplyOptions), POINTER(c_void_p)),
    "reply_next": (c_int32, c_void_p, c_int32, POINTER(Event)),
    "reply_cancel": (None, c_void_p),
    "reply_get_info": (c_int32, c_void_p, POINTER(ReplyInfo)),
    "reply_get_logprobs": (
        c_int32,
        c_void_p,
        c_size_t,
        POINTER(c_int32),
        POINTER(c_float),
        c_size_t,
        POINTER(c_size_t),
    ),
    "reply_free": (None, c_void_p),
}

library = ctypes.CDLL(os.environ.get("SLUICE_LIBRARY") or str(Path(__file__).with_name("libsluice.so")))
for name, (result, *arguments) in SIGNATURES.items():
    function = getattr(library, f"sluice_{name}")
    function.restype, function.argtypes = result, arguments


def array_of(kind: Any, items: Sequence[Any]) -> Any:
    return (kind * len(items))(*items)


def check(status: int) -> None:
    if status != 0:
        kinds = {
            LOAD_ERROR: LoadError,
            OUT_OF_MEMORY: MemoryError,
            PROMPT_TOO_LONG: PromptTooLongError,
            BAD_SETTING: OptionError,
        }
        raise kinds.get(status, Error)(library.sluice_last_error().decode(errors="replace"))


def version() -> str:
    return str(library.sluice_version().decode())


class Handle:
    """Frees what it points to with its last reference, and so never under a call that another thread is making."""

    def __init__(self, free: Any) -> None:
        self._as_parameter_ = self.pointer = c_void_p()
        self._free = free
        self._process = os.getpid()

    def __del__(self, getpid: Callable[[], int] = os.getpid) -> None:  # `os` may be gone as Python exits
        if getpid() == self._process:
            self._free(self.pointer)

    def usable(self) -> Self:
        """A forked process has none of the engine's threads."""
        if os.getpid() != self._process:
            raise Error("a model does not survive fork; load it in this process")
        return self


def log(_user_data: int, level: int, line: bytes) -> None:
    logging.getLogger("sluice").log(logging.WARNING if level else logging.INFO, "%s", line.decode(errors="replace"))


LOG_CALLBACK = LogCallback(log)
library.sluice_set_log(LOG_CALLBACK, None)
atexit.register(library.sluice_set_log, LogCallback(), None)
