"""Runs open-weight language models in this process.

with sluice.Model("model.gguf") as model:
    print(model.chat("Why is the sky blue?").text)
"""

from sluice._library import Error, LoadError, OptionError, PromptTooLongError, version
from sluice._model import Model
from sluice._options import ModelOptions, Sampling
from sluice._reply import Event, Logprob, Reply, ToolCall
from sluice._requests import Message, Tool

__version__ = version()
__all__ = [
    "Error",
    "Event",
    "LoadError",
    "Logprob",
    "Message",
    "Model",
    "ModelOptions",
    "OptionError",
    "PromptTooLongError",
    "Reply",
    "Sampling",
    "Tool",
    "ToolCall",
]
