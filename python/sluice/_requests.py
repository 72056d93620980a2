"""What a request holds, in the shapes of OpenAI's chat API, and its conversion to the library's structs."""

import base64
import ctypes
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NotRequired, Required, TypedDict

from sluice import _library as c

Json = Mapping[str, Any]


class Message(TypedDict, total=False):
    role: Required[Literal["system", "developer", "user", "assistant", "tool"]]
    content: str | Sequence[Json] | None  # a text, or parts of type "text", "image" and "image_url"
    refusal: str | None  # follows the content
    reasoning_content: str
    reasoning: str  # vLLM's name for that
    tool_calls: Sequence[Json]  # each {"id": ..., "function": {"name": ..., "arguments": ...}}
    tool_call_id: str
    name: str  # the speaker's, or the tool's
    is_error: bool  # of a tool: the call failed


class Function(TypedDict):
    name: str
    description: NotRequired[str]
    parameters: NotRequired[Json]
    strict: NotRequired[bool]


class Tool(TypedDict):
    type: NotRequired[Literal["function"]]
    function: Function


def json_text(value: Json | str | None) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def token_array(tokens: Sequence[int]) -> Any:
    result = c.array_of(ctypes.c_int32, tokens)
    if list(result) != list(tokens):
        raise ValueError("a token is out of range")
    return result


def image_bytes(part: Json) -> bytes:
    """A string is never taken for a path or an address, since it may have come from anyone."""
    match part:
        case {"type": "image", "image": bytes() | bytearray() | memoryview() as data}:
            return bytes(data)
        case {"type": "image", "image": os.PathLike() as path}:
            return Path(path).read_bytes()
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            header, _, text = url.partition(",")
            if not (header.startswith("data:") and header.endswith(";base64")):
                raise ValueError("an image's URL must be data:TYPE;base64,BYTES; sluice fetches nothing")
            return base64.b64decode("".join(text.split()), validate=True)
    raise TypeError("a part must be a text, an image_url, or an image whose `image` is a file's bytes or a Path")


def parts_of(message: Message) -> list[Json]:
    content = message.get("content")
    if isinstance(content, str | None):
        content = [{"type": "text", "text": content or ""}]
    if not isinstance(content, list | tuple):
        raise TypeError(f"a message's content must be a string or a list of parts, not {type(content).__name__}")
    return [*content, {"type": "text", "text": message.get("refusal") or ""}]


def read_content(message: Message) -> tuple[bytes, list[c.Image]]:
    """As in the server, each text begins a line, unless it follows an image."""
    text, images = bytearray(), list[c.Image]()
    for part in parts_of(message):
        match part:
            case {"type": "text", "text": str(more)}:
                if text and more and not (images and images[-1].offset == len(text)):
                    text += b"\n"
                text += more.encode()
            case _:
                data = image_bytes(part)
                images.append(c.Image(data=ctypes.create_string_buffer(data), length=len(data), offset=len(text)))
    return bytes(text), images


def message_struct(message: Message) -> c.Message:
    for field in ("audio", "function_call"):
        if message.get(field):
            raise ValueError(f"a message's {field} is not supported")
    content, images = read_content(message)
    calls = [
        c.ToolCall(id=call.get("id"), name=call["function"]["name"], arguments=json_text(call["function"]["arguments"]))
        for call in message.get("tool_calls") or []
    ]
    return c.Message(
        role=message["role"],
        content=content,
        reasoning=message.get("reasoning_content") or message.get("reasoning"),
        tool_calls=c.array_of(c.ToolCall, calls),
        tool_call_count=len(calls),
        tool_call_id=message.get("tool_call_id"),
        images=c.array_of(c.Image, images),
        image_count=len(images),
        name=message.get("name"),
        is_error=message.get("is_error"),
    )


def tool_struct(tool: Tool) -> c.Tool:
    function = tool["function"]
    return c.Tool(
        name=function["name"],
        description=function.get("description"),
        parameters=json_text(function.get("parameters")),
        strict=function.get("strict"),
    )


def read_tool_choice(choice: str | Json | None, tools: Sequence[Tool]) -> tuple[str | None, Sequence[Tool]]:
    """From any of OpenAI's forms to the library's word or tool name, and the tools that the model is given."""
    match choice:
        case None | str():
            return choice, tools
        case {"type": "function", "function": {"name": str(name)}}:
            if name in ("auto", "none", "required"):  # the library would take it for the word
                return "required", allowed_tools(tools, [choice])
            return name, tools
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
            return mode, allowed_tools(tools, allowed)
    raise ValueError(f"tool_choice is auto, none, required, a function or allowed_tools, not {choice!r}")


def allowed_tools(tools: Sequence[Tool], allowed: Sequence[Json]) -> Sequence[Tool]:
    names = {tool["function"]["name"] for tool in allowed}
    if unknown := names - {tool["function"]["name"] for tool in tools}:
        raise ValueError(f"tool_choice names {min(unknown)!r}, which is not among the tools")
    return [tool for tool in tools if tool["function"]["name"] in names]
