"""Run a language model locally, decoding through speculation trees that are sized for this device."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from treespec.errors import ContextOverflowError, TreespecError

if TYPE_CHECKING:
    from treespec.chat import Chat
    from treespec.children import freeze_support
    from treespec.model import Model, load
    from treespec.reply import Event, Logprob, Reply, ToolCall
    from treespec.stream import Stream

__version__ = "0.1.0"
__all__ = [
    "Chat",
    "ContextOverflowError",
    "Event",
    "Logprob",
    "Model",
    "Reply",
    "Stream",
    "ToolCall",
    "TreespecError",
    "freeze_support",
    "load",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())

# Imported on first use, so that `treespec --help` does not wait for NumPy and ONNX Runtime.
_MODULES = {"Chat": "chat", "Model": "model", "Stream": "stream", "freeze_support": "children", "load": "model"}
_MODULES |= dict.fromkeys(["Event", "Logprob", "Reply", "ToolCall"], "reply")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'treespec' has no attribute {name!r}")
    return getattr(import_module(f"treespec.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
