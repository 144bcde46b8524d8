"""Typing a chat's messages: line editing, completion and history."""

import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from treespec.cli.multiline import is_unfinished
from treespec.errors import TreespecError
from treespec.utils.files import write_atomically
from treespec.utils.paths import home
from treespec.utils.records import FileFormat, read_versioned

_FORMAT = FileFormat("treespec-history", 1, "a history of typed lines")
_MOST_ENTRIES, _LONGEST_ENTRY = 500, 10_000

logger = logging.getLogger(__name__)


def typed_lines(commands: Mapping[str, tuple[str, str]], keeps_history: bool) -> Iterator[str]:
    """Yield each message that the user types, until Ctrl-D. `commands` has each command's arguments and purpose."""
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if is_unfinished(buffer.text):
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    session: PromptSession[str] = PromptSession(
        ">>> ",
        multiline=True,
        prompt_continuation="... ",
        key_bindings=keys,
        history=_StoredHistory() if keeps_history else InMemoryHistory(),
        completer=_Commands(commands),
        complete_while_typing=False,
        complete_style=CompleteStyle.READLINE_LIKE,
        output=create_output(sys.stderr),
    )
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:  # drops the line being typed
            continue
        except EOFError:
            return


class _Commands(Completer):
    """Completes the names of commands, and the paths that they take."""

    def __init__(self, commands: Mapping[str, tuple[str, str]]) -> None:
        self._commands = commands

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        word, space, rest = document.text_before_cursor.partition(" ")
        if not space:
            return [Completion(name, -len(word)) for name in self._commands if word and name.startswith(word)]
        takes_path = word in self._commands and self._commands[word][0].startswith("PATH")
        return PathCompleter(expanduser=True).get_completions(Document(rest), complete_event) if takes_path else []


@dataclass(frozen=True)
class _HistoryFile:
    entries: list[object]


class _StoredHistory(History):
    """The history in treespec's cache. A file that this release cannot read is left as it is."""

    def __init__(self) -> None:
        super().__init__()
        self._path = home() / "history.json"

    def load_history_strings(self) -> Iterable[str]:
        try:
            return self._read()[::-1]
        except TreespecError as error:
            logger.warning("Typed lines are not kept. %s", error)
            return []

    def store_string(self, string: str) -> None:
        with suppress(TreespecError):
            entries = [entry for entry in (*self._read(), string) if len(entry) <= _LONGEST_ENTRY]
            write_atomically(self._path, json.dumps(_FORMAT.header | {"entries": entries[-_MOST_ENTRIES:]}), mode=0o600)

    def _read(self) -> list[str]:
        if not os.path.exists(self._path):  # noqa: PTH110 (the method may raise)
            return []
        entries = read_versioned(_HistoryFile, self._path, _FORMAT, "Delete it to start a new history.").entries
        return [entry for entry in entries if isinstance(entry, str)]
