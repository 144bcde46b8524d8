"""Chat templates, rendered as transformers renders them. They come from checkpoints, so they run sandboxed."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property, reduce
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from treespec.errors import InvalidRequestError, TreespecError
from treespec.text.call_syntax import GEMMA, HARMONY, CallSyntax, syntax_of
from treespec.text.conversation import (
    REWRITES,
    Conversation,
    Rewrite,
    attach_results,
    describe_tools,
    pair_results,
    put_tools_in_system_message,
    split_parallel_calls,
    with_preamble_as_thinking,
    with_standard_names,
    with_thinking_apart,
    write_calls_as_text,
)
from treespec.text.messages import Message
from treespec.text.tags import THINKING_TAGS

Variables = Mapping[str, Any]

_MARKER = "treespec_probe"
_NUMBERED_MARKER = re.compile(rf"{_MARKER}\d+_")
_RESULT = "31415926"
_QUESTION = {"role": "user", "content": "?"}
_PARAMETERS = {"type": "object", "properties": {}}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "", "parameters": _PARAMETERS}}]


class TextTooLongError(Exception):
    """A prompt's text is too long for any tokenization of it to fit the context."""


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], max_characters: float = math.inf) -> None:
        """Rendering stops with a `TextTooLongError` past `max_characters`, since a template can repeat its input."""
        self.source, self._max_characters = source, max_characters
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            special_tokens,
            tools=None,
            documents=None,
            add_generation_prompt=True,
            raise_exception=_refuse,
            strftime_now=lambda pattern: datetime.now().strftime(pattern),
        )
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise TreespecError(
                f"The model's chat template has an error on line {error.lineno}: {error.message}. "
                "Correct it in the checkpoint and export again."
            ) from None

    @cached_property
    def call_syntax(self) -> CallSyntax:
        """The syntax in which this model writes tool calls, judged by its template."""
        return HARMONY if HARMONY.is_taught_by(self.source) else syntax_of(self.source, self._shows_tools)

    @cached_property
    def turn_markup(self) -> tuple[str, str]:
        """The text of short conversations: what comes before an assistant's message, and what comes after it."""
        before, _, after = self._probe([_QUESTION, {"role": "assistant", "content": _MARKER}, _QUESTION]).partition(
            _MARKER
        )
        return self._probe([{"role": "system", "content": "?"}, _QUESTION]) + before, after

    @cached_property
    def after_thinking(self) -> str:
        """The line breaks that it writes between an assistant's thinking and its answer."""
        if "reasoning_content" not in self.source:
            return ""
        text = self._probe([_QUESTION, {"role": "assistant", "content": _MARKER, "reasoning_content": "?"}])
        found = re.search(rf"{THINKING_TAGS[0][1]}(\n+){_MARKER}", text)
        return found[1] if found else ""

    def accepts(self, variables: Variables) -> bool:
        """Tell whether it renders a question with these variables."""
        return bool(self._probe([_QUESTION], variables=variables))

    def render(
        self, messages: Sequence[Message], tools: Sequence[Message] = (), variables: Variables | None = None
    ) -> str:
        """Return the prompt. The conversation is rewritten only as far as the template would refuse it or lose text."""
        conversation, variables = Conversation(list(map(with_standard_names, messages)), tools), variables or {}
        if self._needs_thinking_apart:
            conversation = replace(conversation, messages=list(map(with_thinking_apart, conversation.messages)))
        has_calls = any(message["role"] == "tool" or "tool_calls" in message for message in conversation.messages)
        if tools or has_calls:
            conversation = replace(conversation, syntax=self.call_syntax)
        if has_calls:
            conversation = self._fit_calls(conversation)
        if tools and not self._shows_tools:
            conversation = (put_tools_in_system_message if self._takes_tools_in_system else describe_tools)(
                conversation
            )
        if not (has_calls or any(message["role"] == "system" for message in conversation.messages)):
            with suppress(InvalidRequestError):  # there is nothing that a template is known to drop
                return self._render(conversation, variables)
        return self._render(_apply(self._choose_rewrites(conversation, variables), conversation), variables)

    def _fit_calls(self, conversation: Conversation) -> Conversation:
        """Rewrite calls for a template that would drop or misplace some of them, or of the text beside them."""
        if not self._shows_calls:
            return write_calls_as_text(conversation)
        if self.call_syntax in (GEMMA, HARMONY):  # a result is shown under the name of its call
            conversation = pair_results(conversation)
        if self._needs_results_attached:
            return attach_results(conversation)
        if self._needs_preamble_as_thinking:
            conversation = replace(conversation, messages=list(map(with_preamble_as_thinking, conversation.messages)))
        return split_parallel_calls(conversation) if self._drops_later_calls else conversation

    def _choose_rewrites(self, conversation: Conversation, variables: Variables) -> list[Rewrite]:
        """Return the fewest rewrites with which the template shows the tools, all system text and all results.

        It starts from all of them, and leaves out each that proves unnecessary, the most drastic first. The trials have
        a numbered marker for each text, which is quicker to render and cannot be mistaken for another.
        """
        marked = [
            {**message, "content": f"{_MARKER}{number}_"} if message["content"] else message
            for number, message in enumerate(conversation.messages)
        ]
        wanted = {message["content"] for message in marked if message["role"] in ("system", "tool")} - {""}
        trial = replace(conversation, messages=marked)
        if conversation.tools:
            first, name = conversation.tools[0], f"{_MARKER}{len(marked)}_"
            trial = replace(trial, tools=[{**first, "function": {**first["function"], "name": name}}, *trial.tools[1:]])
            wanted.add(name)

        def losses(rewrites: Sequence[Rewrite]) -> float:
            try:
                return len(wanted - set(_NUMBERED_MARKER.findall(self._render(_apply(rewrites, trial), variables))))
            except InvalidRequestError:
                return float("inf")

        if (unchanged := losses([])) == 0:
            return []
        chosen = list(REWRITES)
        least = losses(chosen)
        for rewrite in REWRITES:
            fewer = [each for each in chosen if each is not rewrite]
            if _apply(fewer, trial) == _apply(chosen, trial):
                chosen = fewer
            elif (lost := losses(fewer)) <= least and lost < float("inf"):
                chosen, least = fewer, lost
        return chosen if least < unchanged else []

    @cached_property
    def _needs_thinking_apart(self) -> bool:
        """Whether it reads thinking only from its field, and would show a second block if the text had one."""
        start, end = THINKING_TAGS[0]
        if "reasoning_content" not in self.source:
            return False
        answer = {"role": "assistant", "content": f"{start}?{end}{_MARKER}"}
        return self._probe([_QUESTION, answer]).partition(_MARKER)[0].count(end) > 1

    @cached_property
    def _shows_tools(self) -> bool:
        tool = {"type": "function", "function": {"name": _MARKER, "description": "", "parameters": _PARAMETERS}}
        return _MARKER in self._probe([_QUESTION], [tool])

    @cached_property
    def _takes_tools_in_system(self) -> bool:
        return _MARKER in self._probe([{"role": "system", "content": "", "tools": _MARKER}, _QUESTION])

    @cached_property
    def _shows_calls(self) -> bool:
        return _MARKER in self._probe_calls([_MARKER])

    @cached_property
    def _drops_later_calls(self) -> bool:
        text = self._probe_calls(["probe", _MARKER])
        return bool(text) and _MARKER not in text

    @cached_property
    def _needs_results_attached(self) -> bool:
        """Whether it marks a result as one only in the field `tool_responses`."""
        tag, results = "<|tool_response>", [{"name": "probe", "response": "1"}]
        return tag not in self._probe_calls(["probe"]) and tag in self._probe_calls(["probe"], tool_responses=results)

    @cached_property
    def _needs_preamble_as_thinking(self) -> bool:
        """Whether it shows thinking beside calls, but refuses further text there or shows that after the results."""
        if _MARKER not in self._probe_calls(["probe"], thinking=_MARKER, reasoning_content=_MARKER):
            return False
        text = self._probe_calls(["probe"], content=_MARKER, thinking="?", reasoning_content="?")
        return not text or _MARKER in text.partition(_RESULT)[2]

    def _probe_calls(self, names: Sequence[str], **fields: object) -> str:
        """Render an assistant's message with calls of these names and with these fields, and the calls' results."""
        calls = [
            {"id": f"12345678{at}", "type": "function", "function": {"name": name, "arguments": {}}}
            for at, name in enumerate(names)
        ]
        results = [{"role": "tool", "content": _RESULT, "tool_call_id": call["id"]} for call in calls]
        message = {"role": "assistant", "content": "", "tool_calls": calls, **fields}
        return self._probe([_QUESTION, message, *results], _TOOLS)

    def _probe(
        self, messages: Sequence[Message], tools: Sequence[Message] = (), variables: Variables | None = None
    ) -> str:
        """Render a conversation as it is. The result is empty if the template refuses it."""
        try:
            return self._render(Conversation(messages, tools), variables or {})
        except (InvalidRequestError, TextTooLongError):
            return ""

    def _render(self, conversation: Conversation, variables: Variables) -> str:
        tools = {"tools": list(conversation.tools)} if conversation.tools else {}
        pieces, length = [], 0
        try:
            for piece in self._template.generate({**variables, **tools, "messages": list(conversation.messages)}):
                if (length := length + len(piece)) > self._max_characters:
                    raise TextTooLongError
                pieces.append(piece)
            return "".join(pieces)
        except TextTooLongError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            reason = f"{error!s:.300}".rstrip(".")
            raise InvalidRequestError(
                f"The model's chat template refused these messages: {reason}. Change them, or send a raw prompt."
            ) from None


def _apply(rewrites: Sequence[Rewrite], conversation: Conversation) -> Conversation:
    return reduce(lambda result, rewrite: rewrite(result), rewrites, conversation)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **layout: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys.
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
