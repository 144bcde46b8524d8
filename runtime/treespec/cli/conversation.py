"""What a chat does with each line: a command, or a turn."""

import os
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path
from statistics import fmean
from textwrap import shorten
from typing import Any

import click

from treespec import Model, Reply
from treespec.api.chat import Messages, all_messages
from treespec.cli.last_chat import ChatKeeper, last_chat_path
from treespec.cli.multiline import FENCE, is_unfinished, strip_fence
from treespec.cli.output import draw, follow, format_speedup, report_cut, statistics_line
from treespec.cli.terminal import is_styled, say
from treespec.core.options import CAUSAL_OPTIONS, DIFFUSION_OPTIONS, SPECS
from treespec.engine.engine import LLMEngine
from treespec.errors import TreespecError
from treespec.utils.files import read_text, strip_blank_lines

# Each has a method of its name.
COMMANDS = {
    "/help": ("", "Show this"),
    "/clear": ("", "Forget the turns, and keep the system prompt"),
    "/retry": ("", "Answer the last message again"),
    "/undo": ("", "Take back the last turn"),
    "/system": ("[TEXT]", 'Show or set the system prompt. "" removes it'),
    "/set": ("[NAME VALUE]", "Show the options in force, or set one. `default` resets it"),
    "/think": ("[on|off]", "Let the model think before it answers, or not"),
    "/file": ("PATH [TEXT]", "Attach a text file to TEXT, or to the next message"),
    "/save": ("PATH", "Write the chat to a file"),
    "/load": ("PATH", "Go on with a saved chat"),
    "/keep": ("", "Keep this chat from now on, for `treespec chat --continue`"),
    "/stats": ("", "Show the figures of the last reply and of all"),
    "/exit": ("", "Leave, as Ctrl-D does"),
}

_KEYS = 'Ctrl-C stops a reply. For several lines, paste them, press Alt-Enter, or put them between """.'
_COMMAND = re.compile(r"\s*(/[A-Za-z]+)(?:\s+(.*?))?\s*", re.DOTALL)
_RECAP_LENGTH = 300  # characters that are shown of each of the last two messages, when a conversation goes on
_MAX_PATH_WORDS = 32  # the most that a path without quotes may have
# Every option that has a flag, except those that have a command of their own or need a file.
_SETTABLE = [name for name, spec in SPECS.items() if spec.help and name not in ("system", "think", "schema")]


class Conversation:
    """The state of `treespec chat`. Each command is carried out by the method of the same name."""

    def __init__(
        self, engine: LLMEngine, options: dict[str, Any], interactive: bool, keeper: ChatKeeper | None = None
    ) -> None:
        self.has_ended = False
        self._keeper = keeper or ChatKeeper(engine.name, is_on=False)
        self._engine, self._model, self._interactive = engine, Model(engine), interactive
        self._chat = self._model.chat(system=options["system"])
        self._options: dict[str, Any] = options | {"system": None}
        engine.check_options(self._options)
        self._attached: list[str] = []
        self._replies: list[Reply] = []

    def resume(self, messages: Messages) -> None:
        """Go on from these messages. A system prompt that was given for this chat replaces theirs."""
        has_system = bool(messages) and messages[0]["role"] == "system"
        self._chat.messages += messages[has_system:] if self._chat.messages else messages
        say(f"Going on with the last conversation. Turns: {self._count_turns()}.")
        for message in messages[has_system:][-2:] if self._interactive else ():
            text = shorten(message["content"] or "", _RECAP_LENGTH, placeholder=" ...")
            say(f">>> {text}" if message["role"] == "user" else text, dim=True)

    def take(self, line: str) -> None:
        """Run a command, or send a message. If that raises a TreespecError, the conversation is unchanged."""
        try:
            self._dispatch(line)
        finally:  # a reply that Ctrl-C cut short is kept too
            self._keeper.update(all_messages(self._chat))

    def _dispatch(self, line: str) -> None:
        if command := _COMMAND.fullmatch(line.rstrip()):
            name, argument = command[1].lower().replace("/quit", "/exit"), command[2] or ""
            if name not in COMMANDS:
                raise TreespecError(
                    f"There is no command {name}. /help lists them. To send it as text, put it between {FENCE}."
                )
            if bool(argument) != bool(usage := COMMANDS[name][0]) and not usage.startswith("["):
                raise TreespecError(f"Write it as: {name} {usage}")
            getattr(self, f"_{name[1:]}")(*[argument] * bool(usage))
        elif is_unfinished(line):
            raise TreespecError(f"A message begins with {FENCE} and never ends. Close it with another.")
        elif text := strip_fence(line).rstrip():
            self._send(text)

    def _send(self, text: str) -> None:
        attached, self._attached = self._attached, []  # so that a file that is too long fails only this message
        try:
            self._answer("\n\n".join([text, *attached]))
        except TreespecError as error:
            raise TreespecError(f"{error} The files are no longer attached." if attached else error) from None

    def _answer(self, text: str) -> Reply:
        stream = self._chat.stream(text, **self._options)
        reply = draw(stream) if is_styled() else follow(stream)
        self._replies.append(reply)
        report_cut(reply, "/set max_tokens")
        if self._interactive:
            say(statistics_line(reply, self._model.context) + "\n", dim=True)
        elif reply.finish_reason == "cancelled":
            raise click.Abort
        return reply

    def _last_turn(self) -> int:
        turns = [at for at, message in enumerate(self._chat.messages) if message["role"] == "user"]
        if not turns:
            raise TreespecError("There is no turn yet. Send a message first.")
        return turns[-1]

    def _count_turns(self) -> int:
        return sum(message["role"] == "user" for message in self._chat.messages)

    def _help(self) -> None:
        say("\n".join([*(f"{name + ' ' + usage:<20}{does}" for name, (usage, does) in COMMANDS.items()), _KEYS]))

    def _clear(self) -> None:
        self._chat.clear()
        self._attached.clear()
        say("The conversation is cleared.")

    def _retry(self) -> None:
        messages, start = self._chat.messages, self._last_turn()
        before = messages[:]
        del messages[start:]
        try:
            reply = self._answer(before[start]["content"])
        except BaseException:
            messages[:] = before
            raise
        if reply.finish_reason == "cancelled" and not reply.text:
            messages[self._last_turn() :] = before[start:]
            say("The earlier reply stays.")
        elif messages[-1:] == before[-1:] and self._interactive:
            say("That is the same reply. `/set temperature 0.7` varies it, unless a seed is set.")

    def _undo(self) -> None:
        del self._chat.messages[self._last_turn() :]
        say("The last turn is taken back.")

    def _system(self, text: str) -> None:
        messages = self._chat.messages
        held = int(bool(messages) and messages[0]["role"] == "system")
        if not text:
            say(messages[0]["content"] if held else "There is no system prompt.")
            return
        changed = [] if text in ('""', "''") else [{"role": "system", "content": strip_fence(text)}]
        self._model.tokenize([*changed, {"role": "user", "content": "?"}])  # some templates refuse a system prompt
        messages[:held] = changed
        say(f"The system prompt is {'set' if changed else 'removed'}.")

    def _set(self, argument: str) -> None:
        word, *value = re.split(r"\s*=\s*|\s+", argument, maxsplit=1)
        name = word.lower().lstrip("-").replace("-", "_")
        refused = CAUSAL_OPTIONS if self._model.is_diffusion else DIFFUSION_OPTIONS
        applicable = [each for each in _SETTABLE if each not in refused]
        if name and name not in _SETTABLE:
            raise TreespecError(f"There is no option {word!r}. The options are {', '.join(applicable)}.")
        if value:
            options: dict[str, Any] = self._options | {name: _parse_value(name, value[0])}
            options |= {"think": None} if name == "reasoning_effort" else {}  # the level says whether to think
            self._engine.check_options(options)
            self._options = options
        in_force = self._engine.resolve_options(self._options)
        for each in [name] if name else applicable:
            shown = (
                _format_value(each, getattr(in_force, each)) if each in applicable else "does not apply to this model"
            )
            say(f"{each:<20}{shown}")

    def _think(self, argument: str) -> None:
        if argument.lower() not in ("", "on", "off"):
            raise TreespecError("Write it as: /think [on|off]")
        think = self._engine.resolve_options(self._options).think
        was_on = think or (think is None and any(reply.thinking for reply in self._replies))
        self._options["think"] = argument.lower() == "on" if argument else not was_on
        if self._engine.can_think:
            say(f"Thinking is {'on' if self._options['think'] else 'off'}.")
        else:
            say("This model cannot think: its chat template has no thinking mode.")

    def _file(self, argument: str) -> None:
        name, text = _split_path_from_text(argument)
        if not (content := strip_blank_lines(read_text(path := _parse_path(name)))):
            raise TreespecError(f"{path} is empty. Attach a file with text in it.")
        system = [message for message in self._chat.messages[:1] if message["role"] == "system"]
        turn = {"role": "user", "content": "\n\n".join([text or "?", *self._attached, content])}
        tokens = len(self._model.tokenize([*system, turn]))  # this refuses a file that is too long
        self._attached.append(content)
        if text:
            self._send(text)
        else:
            say(f"{path.name} goes with your next message, whose prompt will have about {tokens:,} tokens.")

    def _save(self, argument: str) -> None:
        self._chat.save(path := _parse_path(argument))
        say(f"The chat is saved in {path}.")

    def _load(self, argument: str) -> None:
        self._chat.load(path := _parse_path(argument))
        self._attached.clear()
        say(f"{path} is loaded. Turns: {self._count_turns()}.")

    def _keep(self) -> None:
        self._keeper.is_on = True
        say(f"From now on, this chat is kept in {last_chat_path()}.")

    def _stats(self) -> None:
        model, replies = self._model, self._replies
        say(f"{model.name}{f' with {model.drafter}' if model.drafter else ''}, on {model.device} ({model.backend})")
        if not replies:
            say(f"There is no reply yet. The context holds {model.context:,} tokens.")
            return
        say(f"Last reply: {statistics_line(replies[-1], model.context)}")
        say(f"Its prompt: {replies[-1].prompt_tokens:,} tokens, of which {replies[-1].cached_tokens:,} were cached")
        rounds, seconds = [each for reply in replies for each in reply.accepted], sum(r.decode_s for r in replies)
        speed = f", {sum(rounds) / seconds:.1f} tokens/s, {sum(rounds) / len(rounds):.2f} per round" if rounds else ""
        if estimated := [(each.estimated_speedup, each.decode_s) for each in replies if each.estimated_speedup]:
            speed += f", {format_speedup(fmean(*zip(*estimated, strict=True)))}"  # each weighted by its time
        say(f"All {len(replies)}: {sum(len(reply.token_ids) for reply in replies):,} tokens{speed}")

    def _exit(self) -> None:
        self.has_ended = True


def _format_value(name: str, value: object) -> str:
    """Format an option's value for /set. An option without one is described as in its flag's help."""
    if value in (None, ()):
        return SPECS[name].help.partition("[default: ")[2].removesuffix("]") or "none"
    return ", ".join(map(repr, value)) if isinstance(value, tuple) else str(value)


def _parse_value(name: str, text: str) -> object:
    """Convert the value of a /set. Text that is no number is passed on as it is, for `Options.of` to refuse."""
    if text == "default":
        return None
    for kind in (int, float) if SPECS[name].type in (int, float) else ():
        with suppress(ValueError):
            return kind(text)
    return _unquote(text)


def _unquote(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] in "\"'" else text


def _split_path_from_text(argument: str) -> tuple[str, str]:
    """Split the argument of /file into a path and the text after it.

    A path may have spaces, so it is the longest run of words that names a file. If none does, it is the first word, or
    the first quoted string.
    """
    ends = [word.end() for word in islice(re.finditer(r"\S+", argument), _MAX_PATH_WORDS)]
    found = (end for end in reversed(ends) if os.path.isfile(_parse_path(argument[:end])))  # noqa: PTH113 (never raises)
    first = re.match(r"""("[^"]+"|'[^']+'|\S+)""", argument)
    end = next(found, first.end() if first else 0)
    return argument[:end], argument[end:].lstrip()


def _parse_path(text: str) -> Path:
    """Read a path as a terminal writes it when a file is dropped there: quoted, or with its spaces escaped."""
    # On Windows a backslash separates folders, and escapes nothing.
    text = text if os.sep == "\\" else re.sub(r"\\([ ()'&])", r"\1", text)
    return Path(os.path.expanduser(_unquote(text)))  # noqa: PTH111 (the method raises for an unknown user)
