import ctypes
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Self, Unpack

from sluice import _library as c
from sluice._options import AnyPath, ModelOptions, Sampling, reply_options, setting_array, strings
from sluice._reply import Reply
from sluice._requests import Json, Message, Tool, json_text, message_struct, read_tool_choice, token_array, tool_struct

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


def open_model(settings: Any) -> c.Handle:
    """Not on the main thread, which would meet Ctrl-C in a callback, where exceptions are lost."""
    handle, abandoned = c.Handle(c.library.sluice_model_free), threading.Event()

    def load() -> None:
        cancelled = c.CancelCallback(lambda _: abandoned.is_set())
        c.check(c.library.sluice_model_open_cancellable(settings, len(settings), cancelled, None, handle.pointer))

    main = threading.main_thread()
    if threading.current_thread() is not main or not main.is_alive():  # as Python exits, it starts no thread
        load()
        return handle
    loader = ThreadPoolExecutor(1)
    try:
        loading = loader.submit(load)
        loader.shutdown()
    finally:
        abandoned.set()
        loader.shutdown(wait=False)
    loading.result()
    return handle


class Model:
    """A GGUF file or model folder, or a repository of the hub. Any number of threads may use it at once."""

    def __init__(
        self, path: AnyPath | None = None, *, repository: str | None = None, **options: Unpack[ModelOptions]
    ) -> None:
        handle = open_model(setting_array({"path": path, "repository": repository, **options}))
        info = c.ModelInfo()
        c.check(c.library.sluice_model_get_info(handle, info))
        self._open_handle: c.Handle | None = handle
        self.name: str = info.name.decode(errors="replace")
        self.family: str = info.family.decode()
        self.device: str = info.device.decode()
        self.vocabulary: int = info.vocabulary
        self.context: int = info.context
        self.dimensions: int = info.dimensions  # of an embedding model's vectors, and otherwise 0
        self.reranks: bool = info.reranks != 0
        self.max_images: int = info.max_images  # in a conversation; 0 if it cannot see

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees its memory, once its replies are gone too."""
        self._open_handle = None

    def chat(
        self,
        messages: str | Sequence[Message],
        *,
        tools: Sequence[Tool] = (),
        tool_choice: str | Json | None = None,
        json_schema: Json | None = None,
        reasoning_effort: str | None = None,
        reasoning_budget: int | None = None,
        template_kwargs: Json | None = None,
        **sampling: Unpack[Sampling],
    ) -> Reply:
        """Starts a reply to a conversation, or to one message of the user's."""
        listed: Sequence[Message] = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        choice, tools = read_tool_choice(tool_choice, tools)
        conversation = c.Conversation(
            messages=c.array_of(c.Message, [message_struct(message) for message in listed]),
            message_count=len(listed),
            tools=c.array_of(c.Tool, [tool_struct(tool) for tool in tools]),
            tool_count=len(tools),
            tool_choice=choice,
            json_schema=json_text(json_schema),
            reasoning_effort=reasoning_effort,
            reasoning_budget=reasoning_budget,
            template_kwargs=json_text(template_kwargs),
        )
        options, reply = reply_options(self._handle, sampling), c.Handle(c.library.sluice_reply_free)
        c.check(c.library.sluice_chat(self._handle, conversation, options, reply.pointer))
        return Reply(reply)

    def generate(self, prompt: str | Sequence[int], **sampling: Unpack[Sampling]) -> Reply:
        """Starts to continue a text or tokens, without the chat template."""
        tokens = self._tokens_of(prompt)
        options, reply = reply_options(self._handle, sampling), c.Handle(c.library.sluice_reply_free)
        c.check(c.library.sluice_generate(self._handle, token_array(tokens), len(tokens), options, reply.pointer))
        return Reply(reply)

    def logits(self, prompt: str | Sequence[int], first: int = 0) -> "NDArray[np.float32]":
        """[positions, vocabulary], from position `first` on. A negative one counts from the end."""
        import numpy as np

        tokens = self._tokens_of(prompt)
        if not -len(tokens) <= first < len(tokens):
            raise IndexError(f"first is {first}, and there are {len(tokens)} tokens")
        first %= len(tokens)
        out = np.empty((len(tokens) - first, self.vocabulary), np.float32)
        c.check(
            c.library.sluice_logits(self._handle, token_array(tokens), len(tokens), first, out.ctypes.data, out.size)
        )
        return out

    def embed(self, texts: str | Sequence[str], *, dimensions: int | None = None) -> "NDArray[np.float32]":
        """[texts, dimensions], or for one string its vector."""
        import numpy as np

        if isinstance(texts, str):
            return self.embed([texts], dimensions=dimensions).reshape(-1)
        if dimensions is not None and not 1 <= dimensions <= self.dimensions:
            raise ValueError(f"dimensions is {dimensions}, and the model's vectors have {self.dimensions}")
        array = strings("a text", texts)
        out = np.empty((len(array), dimensions or self.dimensions), np.float32)
        c.check(c.library.sluice_embed(self._handle, array, len(array), out.shape[1], out.ctypes.data, out.size))
        return out

    def rerank(self, query: str, documents: Sequence[str]) -> "NDArray[np.float32]":
        """A score for each document, in their order. The higher, the better it answers the query."""
        import numpy as np

        if isinstance(documents, str):
            raise TypeError("documents must be a list of strings, not one string")
        asked, array = c.convert("query", query, ctypes.c_char_p), strings("a document", documents)
        out = np.empty(len(array), np.float32)
        c.check(c.library.sluice_rerank(self._handle, asked, array, len(array), out.ctypes.data))
        return out

    def tokenize(self, text: str | bytes, *, add_special: bool = True, parse_special: bool = True) -> list[int]:
        data = text.encode() if isinstance(text, str) else text
        flags = c.ADD_SPECIAL * add_special | c.SPECIAL_TEXT * parse_special
        count, status = ctypes.c_size_t(len(data) + 4), c.BUFFER_TOO_SMALL
        while status == c.BUFFER_TOO_SMALL:
            tokens = (ctypes.c_int32 * count.value)()
            status = c.library.sluice_tokenize(self._tokenizer, data, len(data), flags, tokens, len(tokens), count)
        c.check(status)
        return list(tokens[: count.value])

    def detokenize(self, tokens: Sequence[int], *, keep_special: bool = True) -> str:
        """U+FFFD stands for bytes that are not a whole character."""
        ids, flags = token_array(tokens), c.SPECIAL_TEXT * keep_special
        length, status = ctypes.c_size_t(8 * len(ids)), c.BUFFER_TOO_SMALL
        while status == c.BUFFER_TOO_SMALL:
            text = ctypes.create_string_buffer(length.value)
            status = c.library.sluice_detokenize(self._tokenizer, ids, len(ids), flags, text, len(text), length)
        c.check(status)
        return text.raw[: length.value].decode(errors="replace")

    @property
    def _handle(self) -> c.Handle:
        return self._tokenizer.usable()

    @property
    def _tokenizer(self) -> c.Handle:
        """The same handle, for what also works after fork."""
        if (handle := self._open_handle) is None:
            raise ValueError("the model is closed")
        return handle

    def _tokens_of(self, prompt: str | Sequence[int]) -> Sequence[int]:
        return self.tokenize(prompt) if isinstance(prompt, str | bytes) else prompt
