"""Chat templates, rendered as transformers renders them. They come from checkpoints, so they run sandboxed."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from treespec.errors import InvalidRequestError, TreespecError
from treespec.text.tool_calls import CALL_TAGS, CallFormat, describe_tools, write_calls_as_text

Message = Mapping[str, Any]

_MARKER = "treespec_probe"
_QUESTION = {"role": "user", "content": "?"}


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source = source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            special_tokens,
            tools=None,
            documents=None,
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
    def call_format(self) -> CallFormat:
        """The syntax in which this model writes tool calls, judged by its template."""
        if CALL_TAGS[0] in self._source or not self._renders_tools:
            return CallFormat()
        return CallFormat(False, "parameters" if '"parameters": ' in self._source else "arguments")

    def render(
        self,
        messages: Sequence[Message],
        think: bool | None = None,
        tools: Sequence[Message] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Return the prompt that asks for the assistant's next turn.

        If the template cannot show tools, calls or results, they are written into the messages' text.
        """
        turns = list(map(dict, messages))
        if any(turn["role"] == "tool" or turn.get("tool_calls") for turn in turns) and not self._renders_calls:
            turns = write_calls_as_text(turns)
        if tools and not self._renders_tools:
            takes_system = self._renders_marker({"role": "system", "content": _MARKER}, _QUESTION)
            turns, tools = describe_tools(turns, tools, "system" if takes_system else "user"), ()
        chosen = ({} if think is None else {"enable_thinking": think}) | ({"tools": list(tools)} if tools else {})
        return self._render(turns, {**(variables or {}), **chosen})

    @cached_property
    def _renders_tools(self) -> bool:
        parameters = {"type": "object", "properties": {}}
        tool = {"type": "function", "function": {"name": _MARKER, "description": "", "parameters": parameters}}
        return self._renders_marker(_QUESTION, tools=[tool])

    @cached_property
    def _renders_calls(self) -> bool:
        call = {"id": "123456789", "type": "function", "function": {"name": _MARKER, "arguments": {}}}
        result = {"role": "tool", "content": "1", "tool_call_id": call["id"]}
        return self._renders_marker(_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result)

    def _renders_marker(self, *messages: Message, **variables: object) -> bool:
        """Tell whether the marker, placed somewhere in these arguments, appears in the rendered prompt."""
        try:
            return _MARKER in self._render(messages, variables)
        except InvalidRequestError:
            return False

    def _render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**variables, "messages": list(messages), "add_generation_prompt": True})
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidRequestError(
                f"The model's chat template refused these messages: {error}. Change them, or send a raw prompt."
            ) from None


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
