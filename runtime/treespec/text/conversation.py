"""A conversation on its way to a chat template, and the rewrites that make it fit a template with narrow rules.

OpenAI's API allows any order of roles, while each template expects only what its model was trained on. It refuses the
rest, or drops it unnoticed. No rewrite loses text.
"""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from typing import Any

from treespec.text.call_syntax import HERMES, CallSyntax
from treespec.text.messages import Message
from treespec.text.tags import THINKING_TAGS

_ROLES = {"developer": "system", "function": "tool"}
_THINKING_KEYS = ("reasoning_content", "thinking", "reasoning")
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")
_EXAMPLE_CALL = {
    "id": "123456789",
    "function": {"name": "the function's name", "arguments": {"an argument's name": "its value"}},
}
_INSTRUCTIONS = "You can call these functions:\n<tools>\n{tools}\n</tools>\n\nTo call one, reply with:\n{example}"


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Message] = ()
    syntax: CallSyntax = HERMES  # for calls that are written as text


def with_standard_names(message: Message) -> Message:
    """Give a message the role that templates know, and its thinking under both names that they read."""
    if message["role"] in _ROLES:
        message = {**message, "role": _ROLES[message["role"]]}
    thinking = next((message[key] for key in _THINKING_KEYS if isinstance(message.get(key), str)), None)
    if message.get("thinking", "") is None:  # gpt-oss's template would search it
        message = {key: value for key, value in message.items() if key != "thinking"}
    return message if thinking is None else {"thinking": thinking, **message, "reasoning_content": thinking}


def with_preamble_as_thinking(message: Message) -> Message:
    """Move the text beside an assistant's calls to the end of its thinking."""
    if not (message.get("tool_calls") and message["content"]):
        return message
    thinking = "\n\n".join(filter(None, [message.get("reasoning_content"), message["content"].strip()]))
    return {**message, "content": "", **dict.fromkeys(_THINKING_KEYS, thinking)}


def with_thinking_apart(message: Message) -> Message:
    """Move the thinking at the start of an assistant's text into the field for it. Its opening tag may be missing."""
    start, end = THINKING_TAGS[0]
    if message["role"] != "assistant" or "reasoning_content" in message or end not in message["content"]:
        return message
    thinking, _, answer = message["content"].partition(end)
    return {
        **message,
        "content": answer.lstrip("\n"),
        "reasoning_content": thinking.strip().removeprefix(start).strip(),
    }


def describe_tools(conversation: Conversation) -> Conversation:
    """Describe the tools in the system prompt, for a template that cannot show them."""
    if not conversation.tools:
        return conversation
    tools = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in conversation.tools)
    text = _INSTRUCTIONS.format(tools=tools, example=conversation.syntax.write([_EXAMPLE_CALL]))
    system, rest = _split_system(conversation.messages)
    return replace(conversation, messages=[_merge([*system, {"role": "system", "content": text}]), *rest], tools=())


def put_tools_in_system_message(conversation: Conversation) -> Conversation:
    """Pass the tools as Phi-4-mini's template takes them: as JSON, in a field of the system message."""
    tools = json.dumps([tool["function"] for tool in conversation.tools], ensure_ascii=False)
    system, rest = _split_system(conversation.messages)
    first = _merge(system) if system else {"role": "system", "content": "You are a helpful assistant with some tools."}
    return replace(conversation, messages=[{**first, "tools": tools}, *rest], tools=())


def complete_tools(conversation: Conversation) -> Conversation:
    """Give each tool the optional fields, which some templates take for granted."""
    tools = []
    for function in (tool["function"] for tool in conversation.tools):
        parameters = {"type": "object", "properties": {}, **(function.get("parameters") or {})}
        function = {**function, "description": function.get("description") or "", "parameters": parameters}
        tools.append({"type": "function", "function": function})
    return replace(conversation, tools=tools)


def wrap_text_arguments(conversation: Conversation) -> Conversation:
    """Make arguments that are no JSON object the value of one."""

    def wrap(call: Message) -> Message:
        text = call["function"]["arguments"]
        function = {**call["function"], "arguments": {"arguments": text}}
        return {**call, "function": function} if isinstance(text, str) else call

    return replace(conversation, messages=[_map_calls(message, wrap) for message in conversation.messages])


def shorten_call_ids(conversation: Conversation) -> Conversation:
    """Give calls and their results ids of nine letters and digits, as Mistral's templates demand."""

    def shorten(call_id: object) -> str:
        text = str(call_id)
        return text if _MISTRAL_ID.fullmatch(text) else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]

    messages = [
        {**message, "tool_call_id": shorten(message.get("tool_call_id"))}
        if message["role"] == "tool"
        else _map_calls(message, lambda call: {**call, "id": shorten(call.get("id"))})
        for message in conversation.messages
    ]
    return replace(conversation, messages=messages)


def pair_results(conversation: Conversation) -> Conversation:
    """Give calls distinct ids, and each result that of its call: the one with its id, or name, or else the next."""
    messages: list[Message] = []
    unanswered: list[tuple[Message, str]] = []  # calls as they were given, with their new ids
    for number, message in enumerate(conversation.messages):
        if message["role"] != "tool":
            unanswered = [(call, f"{number}_{at}") for at, call in enumerate(message.get("tool_calls", ()))]
            if unanswered:
                message = {**message, "tool_calls": [{**call, "id": new_id} for call, new_id in unanswered]}
        elif unanswered:
            by_id = [each for each in unanswered if each[0].get("id") and each[0]["id"] == message.get("tool_call_id")]
            by_name = [each for each in unanswered if each[0]["function"]["name"] == message.get("name")]
            unanswered.remove(answered := (by_id or by_name or unanswered)[0])
            message = {**message, "tool_call_id": answered[1]}
        messages.append(message)
    return replace(conversation, messages=messages)


def attach_results(conversation: Conversation) -> Conversation:
    """Put results, and the answer after them, into the message of their calls, as Gemma 4's first template wants."""
    messages: list[Message] = []
    for message in conversation.messages:
        last = messages[-1] if messages and not messages[-1]["content"] else {}
        names = {str(call.get("id")): call["function"]["name"] for call in last.get("tool_calls", ())}
        if message["role"] == "tool" and (name := names.get(str(message.get("tool_call_id")))):
            result = {"name": name, "response": message["content"]}
            messages[-1] = {**last, "tool_responses": [*last.get("tool_responses", ()), result]}
        elif message.get("tool_calls") and message["content"]:  # the template would show this text after the results
            messages += [{"role": message["role"], "content": message["content"]}, {**message, "content": ""}]
        elif message["role"] == "assistant" and "tool_responses" in last and not message.get("tool_calls"):
            messages[-1] = {**last, "content": message["content"]}
        else:
            messages.append(message)
    return replace(conversation, messages=messages)


def split_parallel_calls(conversation: Conversation) -> Conversation:
    """Give each call a turn of its own, followed by its result."""
    messages: list[Message] = []
    pending = list(reversed(conversation.messages))
    while pending:
        if len((message := pending.pop()).get("tool_calls", ())) < 2:
            messages.append(message)
            continue
        results = []
        while pending and pending[-1]["role"] == "tool":
            results.append(pending.pop())
        # Results may come in any order. They are paired by their ids, unless some have none.
        places = {str(call.get("id")): at for at, call in enumerate(message["tool_calls"])}
        result_ids = [str(result.get("tool_call_id")) for result in results]
        has_ids = len(places) == len(message["tool_calls"]) and places.keys() >= set(result_ids)
        turns: list[tuple[int, Message]] = [
            (at, {**(message if at == 0 else {"role": "assistant", "content": ""}), "tool_calls": [call]})
            for at, call in enumerate(message["tool_calls"])
        ]
        turns += [(places[result_ids[at]] if has_ids else at, result) for at, result in enumerate(results)]
        messages += [turn for _, turn in sorted(turns, key=lambda each: each[0])]
    return replace(conversation, messages=messages)


def write_calls_as_text(conversation: Conversation) -> Conversation:
    """Rewrite tool calls as an assistant's text, and their results as a user's."""
    messages: list[Message] = []
    for is_result, group in groupby(conversation.messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if is_result:
            blocks = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            messages.append({"role": "user", "content": "\n".join(blocks)})
            continue
        for message in run:
            if calls := message.get("tool_calls"):
                content = "\n".join(filter(None, [message["content"], conversation.syntax.write(calls)]))
                message = {"role": message["role"], "content": content}
            messages.append(message)
    return replace(conversation, messages=messages)


def join_system_messages(conversation: Conversation) -> Conversation:
    """Make one message of the system messages at the start."""
    system, rest = _split_system(conversation.messages)
    return replace(conversation, messages=[_merge(system), *rest]) if system else conversation


def move_later_system_messages(conversation: Conversation) -> Conversation:
    """Move the text of each system message after the start into a user's turn at the same place."""
    system, rest = _split_system(conversation.messages)
    return replace(conversation, messages=[*system, *_system_as_user(rest)])


def move_all_system_messages(conversation: Conversation) -> Conversation:
    """Move all system text into users' turns. The system prompt comes before the first user's text."""
    return replace(conversation, messages=_system_as_user(conversation.messages))


def alternate_roles(conversation: Conversation) -> Conversation:
    """Make user and assistant take turns: merge neighbours of one role, and add an empty turn where one is missing."""
    system, rest = _split_system(conversation.messages)
    merged: list[Message] = []
    for role, group in groupby(rest, lambda message: None if message.get("tool_calls") else message["role"]):
        run = list(group)
        merged += [_merge(run)] if role in ("user", "assistant") else run
    messages, last = list(system), "assistant"  # `last` is the role of the last turn that is no call or result
    for message in merged:
        is_turn = message["role"] in ("user", "assistant") and not message.get("tool_calls")
        if (is_turn and message["role"] == last) or (not is_turn and len(messages) == len(system)):
            last = "assistant" if last == "user" else "user"
            messages.append({"role": last, "content": ""})
        messages.append(message)
        last = message["role"] if is_turn else last
    return replace(conversation, messages=messages if merged else [*system, {"role": "user", "content": ""}])


def fill_empty_turns(conversation: Conversation) -> Conversation:
    """Put a space in each turn that has nothing in it."""
    messages = [
        message if message["content"] or message.get("tool_calls") else {**message, "content": " "}
        for message in conversation.messages
    ]
    return replace(conversation, messages=messages)


Rewrite = Callable[[Conversation], Conversation]

# In the order in which they are applied.
REWRITES: tuple[Rewrite, ...] = (
    describe_tools,
    write_calls_as_text,
    move_all_system_messages,
    move_later_system_messages,
    join_system_messages,
    split_parallel_calls,
    alternate_roles,
    fill_empty_turns,
    wrap_text_arguments,
    shorten_call_ids,
    complete_tools,
)


def _split_system(messages: Sequence[Message]) -> tuple[Sequence[Message], Sequence[Message]]:
    """Return the system messages at the start, and the rest."""
    system = list(takewhile(lambda message: message["role"] == "system", messages))
    return system, messages[len(system) :]


def _system_as_user(messages: Sequence[Message]) -> list[Message]:
    """Make each run of system and user messages that has a system message into one user message."""
    changed: list[Message] = []
    for _, group in groupby(messages, lambda message: message["role"] in ("system", "user")):
        run = list(group)
        changed += [{**_merge(run), "role": "user"}] if any(each["role"] == "system" for each in run) else run
    return changed


def _merge(messages: Sequence[Message]) -> dict[str, Any]:
    fields = {key: value for message in messages for key, value in message.items()}
    return fields | {"content": "\n\n".join(filter(None, (message["content"] for message in messages)))}


def _map_calls(message: Message, change: Callable[[Message], Message]) -> Message:
    return {**message, "tool_calls": list(map(change, message["tool_calls"]))} if "tool_calls" in message else message
