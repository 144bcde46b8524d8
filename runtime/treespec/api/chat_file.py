"""Saving and loading a chat's messages. docs/chat.md gives the file's format."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treespec.errors import TreespecError
from treespec.text.messages import Message, check_messages
from treespec.utils.files import MAX_TEXT_BYTES, write_atomically
from treespec.utils.records import FileFormat, read_versioned

_FORMAT = FileFormat("treespec-chat", 1, "a saved chat")
_REMEDY = "Name a file that /save or Chat.save wrote."


@dataclass(frozen=True)
class _SavedChat:
    messages: list[Any]


def write_chat(path: Path, model: str, messages: Sequence[Message]) -> None:
    """Save the messages. An earlier saved chat at `path` is replaced, but any other file there is refused."""
    try:
        with suppress(OSError, ValueError):  # if the path is unusable, the write below reports it
            if path.is_dir() or (path.is_file() and path.stat().st_size):
                read_chat(path)
    except TreespecError:
        raise TreespecError(
            f"{path} exists, and is not a chat that this treespec can read. Choose another name."
        ) from None
    stored = _FORMAT.header | {"model": model}
    try:
        text = json.dumps(stored | {"messages": messages and check_messages(messages)}, indent=1, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise TreespecError(f"The messages cannot be saved as JSON ({error}). Keep only plain data in them.") from None
    content = f"{text}\n".encode(errors="backslashreplace")
    if len(content) > MAX_TEXT_BYTES:
        raise TreespecError(f"The chat is larger than the limit of {MAX_TEXT_BYTES >> 20} MB. Save fewer messages.")
    write_atomically(path, memoryview(content))


def read_chat(path: Path) -> list[dict[str, Any]]:
    """Return the messages of a saved chat."""
    messages = read_versioned(_SavedChat, path, _FORMAT, _REMEDY).messages
    try:
        return check_messages(messages) if messages else []
    except TreespecError as error:
        raise TreespecError(f"{path} is damaged. {error}") from None
