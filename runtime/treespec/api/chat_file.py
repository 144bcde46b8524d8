"""The file of a saved chat. docs/api.md gives the format."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from treespec.errors import NewerFormatError, TreespecError
from treespec.text.chat_template import Message
from treespec.text.prompts import checked_messages
from treespec.utils.files import read_json_object, write_atomically

_FORMAT, _VERSION = "treespec-chat", 1
_REMEDY = "Name a file that /save or Chat.save wrote."


def write_chat(path: Path, model: str, messages: Sequence[Message]) -> None:
    """It replaces a saved chat, and no other file."""
    try:
        with suppress(OSError, ValueError):  # which writing will report
            if path.is_dir() or path.stat().st_size:
                read_chat(path)
    except TreespecError:
        raise TreespecError(
            f"{path} exists, and is no chat that this treespec can read. Choose another name."
        ) from None
    stored = {"format": _FORMAT, "format_version": _VERSION, "model": model}
    try:
        text = json.dumps(stored | {"messages": messages and checked_messages(messages)}, indent=1, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise TreespecError(f"The messages cannot be saved as JSON ({error}). Keep only plain data in them.") from None
    write_atomically(path, memoryview(f"{text}\n".encode(errors="backslashreplace")))


def read_chat(path: Path) -> list[dict[str, Any]]:
    stored = read_json_object(path, _REMEDY)
    version, messages = stored.get("format_version"), stored.get("messages")
    if stored.get("format") != _FORMAT or type(version) is not int or version < 1 or not isinstance(messages, list):
        raise TreespecError(f"{path} is not a saved chat. {_REMEDY}")
    if version > _VERSION:
        raise NewerFormatError(f"{path} has format version {version}, and this treespec reads {_VERSION}. Upgrade it.")
    try:
        return checked_messages(messages) if messages else []
    except TreespecError as error:
        raise TreespecError(f"{path} is damaged. {error}") from None
