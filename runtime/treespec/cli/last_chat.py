"""The last conversation, which `treespec chat` keeps only if the user asks it to. Its file is a saved chat."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from treespec.api.chat_file import SavedChat, encode_chat, read_chat
from treespec.bundle.places import full_name
from treespec.cli.terminal import say
from treespec.errors import NewerFormatError, TreespecError
from treespec.utils.files import write_atomically
from treespec.utils.paths import home

_START_ANEW = "`treespec chat MODEL --keep` starts a new conversation in its place."


def last_chat_path() -> Path:
    return home() / "last-chat.json"


def read_last_chat() -> SavedChat | None:
    """Return the last conversation that was kept, or None if there is none."""
    if not os.path.exists(path := last_chat_path()):  # noqa: PTH110 (the method may raise)
        return None
    try:
        return read_chat(path, remedy="")
    except NewerFormatError:
        raise
    except TreespecError as error:
        raise TreespecError(f"The last conversation cannot go on. {str(error).strip()} {_START_ANEW}") from None


class ChatKeeper:
    """Writes a conversation as the last one, whenever it has changed.

    Each write replaces the whole file at once. So of two chats at a time, the one that changed last is kept, whole.
    """

    def __init__(self, model: str, is_on: bool, continues: bool = False) -> None:
        """`model` is as the user named it. `continues` says that the conversation came from the file."""
        self.is_on = is_on
        self._model, self._has_begun, self._has_failed = model, continues, False
        self._written: bytes | None = None

    def update(self, messages: list[dict[str, Any]]) -> None:
        """Keep the messages, if that was asked for. A failure costs one notice, and the chat goes on."""
        # A new conversation replaces the last one only with its first turn.
        self._has_begun |= self.is_on and any(message["role"] == "user" for message in messages)
        if not (self.is_on and self._has_begun):
            return
        try:
            if self._written is None:
                self._prepare()
            if (content := encode_chat(self._model, messages)) != self._written:
                write_atomically(last_chat_path(), memoryview(content), mode=0o600)
                self._written, self._has_failed = content, False
        except TreespecError as error:
            if not self._has_failed:
                say(f"The conversation is not kept. {error}")
            self._has_failed = True

    def _prepare(self) -> None:
        """Name the model so that it is found from any folder, and refuse to replace a later release's file."""
        with suppress(TreespecError):  # it has been removed since it was loaded
            self._model = full_name(self._model)
        try:
            read_last_chat()
        except NewerFormatError:
            raise
        except TreespecError:  # a damaged file is replaced
            pass
