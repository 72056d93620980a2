import asyncio
import ctypes
import json
import threading
import uuid
from collections.abc import AsyncIterator, Generator, Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

from sluice import _library as c
from sluice._requests import Message

EventKind = Literal["text", "reasoning", "tool_call", "tool_arguments"]
Finish = Literal["stop", "length", "cancelled"]

EVENT_NONE, EVENT_END = 0, 1
EVENT_KINDS: dict[int, EventKind] = {2: "text", 3: "reasoning", 4: "tool_call", 5: "tool_arguments"}
FINISHES: dict[int, Finish] = {1: "stop", 2: "length", 3: "cancelled"}
PATIENCE_MS = 100  # Python sees Ctrl-C only between calls
POLL_SECONDS = 0.005  # between looks at a reply that is awaited


@dataclass(frozen=True)
class Event:
    """A piece of a reply. A tool_call's text is the tool's name, and its arguments follow."""

    kind: EventKind
    text: str


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class Logprob:
    """A generated token's log-probability under the model's own distribution, and the likeliest tokens in its place."""

    token: int
    logprob: float
    top: dict[int, float]  # likeliest first


def is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=str)
    except ValueError:
        return False
    return True


class Reply:
    """Is generated in the background. Iterate over it (or `async for`) to stream; its properties wait for the end."""

    def __init__(self, handle: c.Handle) -> None:
        self._own_handle = handle
        self._reading = threading.Lock()
        self._events: list[Event] = []
        self._id = uuid.uuid4().hex[:20]

    def __iter__(self) -> Iterator[Event]:
        """The events that have not been read yet."""
        kind = EVENT_NONE
        while kind != EVENT_END:
            kind, events = self._read(PATIENCE_MS)
            yield from events

    async def __aiter__(self) -> AsyncIterator[Event]:
        """The same, without holding up the event loop or taking a thread. Cancelling the task cancels the reply."""
        kind, task = EVENT_NONE, asyncio.current_task()
        try:
            while kind != EVENT_END:
                await asyncio.sleep(POLL_SECONDS if kind == EVENT_NONE else 0)
                kind, events = self._read(0)
                for event in events:
                    yield event
        except asyncio.CancelledError:
            self.cancel()
            raise
        except GeneratorExit:
            if task and task.cancelling():  # in the body of the caller's loop
                self.cancel()
            raise

    def __await__(self) -> Generator[Any, None, Self]:
        """Waits for the end, after which no property waits."""

        async def finished() -> Self:
            async for _ in self:
                pass
            return self

        return finished().__await__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def cancel(self) -> None:
        """Any thread may call this. What has been generated can still be read."""
        c.library.sluice_reply_cancel(self._handle)

    @property
    def text(self) -> str:
        return self._joined("text")

    @property
    def reasoning(self) -> str:
        return self._joined("reasoning")

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Whole ones only. One that broke off is left out, and `finish` is then not "stop"."""
        self._wait()
        texts: list[list[str]] = []  # of each call: its name, and the pieces of its arguments
        for event in self._events:
            if event.kind == "tool_call":
                texts.append([event.text])
            elif event.kind == "tool_arguments":
                texts[-1].append(event.text)
        calls = (ToolCall(f"call_{self._id}{at:04x}", name, "".join(rest)) for at, (name, *rest) in enumerate(texts))
        return [call for call in calls if is_json(call.arguments)]

    @property
    def message(self) -> Message:
        """To append to the conversation."""
        message: Message = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if calls := self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in calls
            ]
        return message

    @property
    def finish(self) -> Finish:
        return FINISHES[self._wait().finish]

    @property
    def tokens(self) -> list[int]:
        """Those generated, with the one that ended the reply."""
        info = self._wait()
        return list(info.tokens[: info.generated_tokens])

    @property
    def logprobs(self) -> list[Logprob]:
        """One for each of `tokens`, if the reply was started with `logprobs=`."""
        return [self._logprob(index) for index in range(self._wait().generated_tokens)]

    @property
    def prompt_tokens(self) -> int:
        return int(self._wait().prompt_tokens)

    @property
    def cached_tokens(self) -> int:
        return int(self._wait().cached_tokens)

    @property
    def seed(self) -> int:
        """Which gives this reply again."""
        return int(self._wait().seed)

    def _logprob(self, index: int) -> Logprob:
        count, status = ctypes.c_size_t(1), c.BUFFER_TOO_SMALL
        while status == c.BUFFER_TOO_SMALL:
            tokens, values = (ctypes.c_int32 * count.value)(), (ctypes.c_float * count.value)()
            status = c.library.sluice_reply_get_logprobs(self._handle, index, tokens, values, len(tokens), count)
        c.check(status)
        return Logprob(tokens[0], values[0], dict(zip(tokens[1:], values[1:], strict=True)))

    @property
    def _handle(self) -> c.Handle:
        return self._own_handle.usable()

    def _read(self, patience_ms: int) -> tuple[int, list[Event]]:
        """Returns the next event's kind, and records and returns the event if it is one for the user."""
        handle, piece = self._handle, c.Event()

        def record() -> None:
            if piece.kind in EVENT_KINDS and len(self._events) == known:
                self._events.append(Event(EVENT_KINDS[piece.kind], ctypes.string_at(piece.text, piece.length).decode()))

        with self._reading:
            known = len(self._events)
            try:
                c.check(c.library.sluice_reply_next(handle, patience_ms, piece))
                record()
            except KeyboardInterrupt:
                self.cancel()
                raise
            finally:
                record()  # a signal's handler may have raised after the library gave the event away
            return piece.kind, self._events[known:]

    def _wait(self) -> c.ReplyInfo:
        for _ in self:
            pass
        info = c.ReplyInfo()
        c.check(c.library.sluice_reply_get_info(self._handle, info))
        return info

    def _joined(self, kind: EventKind) -> str:
        self._wait()
        return "".join(event.text for event in self._events if event.kind == kind)
