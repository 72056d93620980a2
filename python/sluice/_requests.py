"""What a request holds, in the shapes of OpenAI's chat API, and its conversion to the library's structs."""

import ctypes
import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NotRequired, Required, TypedDict

from sluice import _library as c

Json = Mapping[str, Any]


class Message(TypedDict, total=False):
    role: Required[Literal["system", "developer", "user", "assistant", "tool"]]
    content: str | None
    reasoning_content: str
    tool_calls: Sequence[Json]  # each {"id": ..., "function": {"name": ..., "arguments": ...}}
    tool_call_id: str


class Function(TypedDict):
    name: str
    description: NotRequired[str]
    parameters: NotRequired[Json]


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


def message_struct(message: Message) -> c.Message:
    content = message.get("content")
    if not isinstance(content, str | None):
        raise TypeError(f"a message's content must be a string, not {type(content).__name__}")
    calls = [
        c.ToolCall(id=call.get("id"), name=call["function"]["name"], arguments=json_text(call["function"]["arguments"]))
        for call in message.get("tool_calls") or []
    ]
    return c.Message(
        role=message["role"],
        content=content,
        reasoning=message.get("reasoning_content"),
        tool_calls=c.array_of(c.ToolCall, calls),
        tool_call_count=len(calls),
        tool_call_id=message.get("tool_call_id"),
    )


def tool_struct(tool: Tool) -> c.Tool:
    function = tool["function"]
    parameters = json_text(function.get("parameters"))
    return c.Tool(name=function["name"], description=function.get("description"), parameters=parameters)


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
