"""Checking a caller's messages. Every conversation that OpenAI's API allows is accepted, as far as it is text."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from treespec.errors import InvalidRequestError
from treespec.utils.json_limits import MAX_VALUES, check_nesting, count_values

Message = Mapping[str, Any]


def check_messages(messages: object) -> list[dict[str, Any]]:
    """Return copies of the messages, each with a string as its `content`, and with its calls' arguments parsed."""
    if not isinstance(messages, list | tuple) or not messages:
        kind = "an empty list" if isinstance(messages, list | tuple) else type(messages).__name__
        raise InvalidRequestError(f"A prompt must be a string or a list of messages, not {kind}.")
    if sum(count_values(text) for text in _argument_texts(messages)) > MAX_VALUES:
        raise InvalidRequestError(f"Calls' arguments have more than the limit of {MAX_VALUES:,} values. Send fewer.")
    return [_check_message(message, number) for number, message in enumerate(messages, 1)]


def calls_in(messages: Iterable[object]) -> Iterator[object]:
    """Yield the tool calls of messages that have not been checked yet."""
    for message in messages:
        match message:
            case {"tool_calls": [_, *_] as calls}:
                yield from calls
            case {"function_call": {} as function}:
                yield {"function": function}


def _argument_texts(messages: Iterable[object]) -> Iterator[str]:
    for call in calls_in(messages):
        match call:
            case {"function": {"arguments": str(text)}}:
                yield text


def _check_message(message: object, number: int) -> dict[str, Any]:
    if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
        raise _not_a_message(number)
    checked = dict(message)
    if len(checked) == 2 and isinstance(checked.get("content"), str):
        return checked
    try:
        check_nesting(checked)
    except ValueError as error:
        raise InvalidRequestError(f"Message {number} {error}. Simplify it.") from None
    if (content := checked.get("content")) is None and checked["role"] in ("assistant", "tool", "function"):
        content = checked.get("refusal") or ""
    checked["content"] = _join_parts(content, number) if isinstance(content, list) else content
    if not isinstance(checked["content"], str):
        raise _not_a_message(number)
    if calls := checked.pop("tool_calls", None):  # some templates take even an empty list for a call
        checked["tool_calls"] = _check_calls(calls, number)
    elif isinstance(call := checked.pop("function_call", None), Mapping) and call.get("name"):  # the older form
        checked["tool_calls"] = _check_calls([{"function": call}], number)
    return checked


def _not_a_message(number: int) -> InvalidRequestError:
    return InvalidRequestError(f"Message {number} must be a dict with the strings 'role' and 'content'.")


def _join_parts(parts: list[Any], number: int) -> str:
    texts = []
    for part in parts:
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case _:
                raise InvalidRequestError(
                    f"Message {number} has a part that is not like {{'type': 'text', 'text': ...}}. "
                    "treespec reads text alone, so leave it out."
                )
    return "\n".join(texts)


def _check_calls(calls: object, number: int) -> list[dict[str, Any]]:
    checked = []
    for call in calls if isinstance(calls, list | tuple) else [{}]:
        match call:
            case {"function": {"name": str(name)} as function}:
                arguments = function.get("arguments")
            case {"custom": {"name": str(name), "input": str(text)}}:  # a tool that takes free text
                arguments = {"input": text}
            case _:
                arguments = name = NotImplemented
        try:
            function = {"name": name, "arguments": _parse_arguments(arguments)}
        except (TypeError, ValueError):
            raise InvalidRequestError(
                f"The tool_calls of message {number} must be a list like "
                '[{"id": ..., "function": {"name": ..., "arguments": a JSON object}}].'
            ) from None
        checked.append({**call, "type": "function", "function": function})
    return checked


def _parse_arguments(arguments: object) -> dict[str, Any] | str:
    """Return arguments as a dict, as templates take them. Text that is no JSON object, as if cut off, stays text."""
    if not isinstance(arguments, str):
        if not isinstance(arguments, dict | None):
            raise TypeError
        return dict(json.loads(json.dumps(arguments or {})))
    with suppress(RecursionError, ValueError):
        parsed = json.loads(arguments.strip() or "{}")
        check_nesting([[[[parsed]]]])  # the depth that it has within a message
        if isinstance(parsed, dict | None):
            return parsed or {}
    return arguments
