"""The requests of `/v1/messages` and `/v1/messages/count_tokens`."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from treespec.engine.engine import LLMEngine
from treespec.server.anthropic.responder import MessagesResponder
from treespec.server.blocks import Blocks
from treespec.server.counting import prompt_ids
from treespec.server.errors import ApiError
from treespec.server.responder import CallFilter, Json, Responder
from treespec.server.transcript import Transcript, ends_with_prefill
from treespec.server.translation import (
    MAX_MESSAGES,
    Fields,
    GenerationRequest,
    Objects,
    Query,
    Stops,
    Translation,
    translate,
)

# Claude Code begins its system prompt with this line. It differs in every request, so no prefix would ever be cached.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Any


class Thinking(Fields):
    type: str
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: str | None = None


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def as_option(self) -> str:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if not self.name:
            raise ApiError(400, "tool_choice lacks the tool's name. Add it.", param="tool_choice")
        return self.name


class OutputFormat(Fields):
    type: Literal["json_schema"]
    body: Json = Field(alias="schema")


class OutputConfig(Fields):
    format: OutputFormat | None = None
    effort: str | None = None


class MessagesRequest(GenerationRequest):
    field_of_option: ClassVar[Mapping[str, str]] = {"schema": "output_config.format", "stop": "stop_sequences"}
    overflow_words: ClassVar[str] = "prompt is too long: the maximum is {context} tokens, as set by --context."

    messages: list[Message] = Field(max_length=MAX_MESSAGES, fail_fast=True)
    max_tokens: int
    system: Any = None
    stop_sequences: Stops | None = None
    tools: Objects | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # where the format was at first
    chat_template_kwargs: Json | None = None

    def translate(self, engine: LLMEngine, defaults: Mapping[str, Any]) -> Translation:
        if not (self.messages or (self.system and self.max_tokens == 0)):  # a system text may be prefilled alone
            raise ApiError(400, "messages is empty. Send at least one.", param="messages")
        transcript = self._transcript()
        messages, warnings, config = transcript.messages(), transcript.warnings, self.output_config or OutputConfig()
        form = config.format or self.output_format
        options = {
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": self._functions(warnings) or None,
            "tool_choice": self.tool_choice and self.tool_choice.as_option(),
            "schema": form and form.body,
            "continue_final_message": ends_with_prefill(messages) or None,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        extra = self.extra | {f"output_config.{name}": value for name, value in config.extra.items()}
        if self.thinking and self.thinking.type != "disabled":
            extra["thinking"] = {"enabled": True, "budget_tokens": self.thinking.budget_tokens, "effort": config.effort}
        elif not self.thinking and config.effort and engine.loaded.encoder.is_harmony:  # its effort is all thinking
            extra["thinking"] = {"effort": config.effort}
        else:
            extra |= {"thinking": False if self.thinking else None, "output_config.effort": config.effort}
        # In this protocol a model thinks only when asked to.
        if defaults.get("think") is None and not defaults.get("reasoning_effort") and engine.can_think:
            defaults = {**defaults, "think": False}
        return translate(engine, defaults, [messages], options, extra, warnings)

    def new_responder(self) -> Responder:
        calls = CallFilter(is_parallel=not (self.tool_choice and self.tool_choice.disable_parallel_tool_use))
        gives_thinking = not (self.thinking and self.thinking.display == "omitted")
        return MessagesResponder(self.model, self.stream, Blocks(calls, gives_thinking))

    def _transcript(self) -> Transcript:
        transcript = Transcript(_text_of)
        if self.system:
            transcript.add_text("system", _without_billing_line(self.system), "system")
        for number, message in enumerate(self.messages):
            where = f"messages.{number}.content"
            if isinstance(message.content, list) and message.content:
                for at, block in enumerate(message.content):
                    _add_block(transcript, message.role, block, f"{where}.{at}")
            else:
                transcript.add_text(message.role, message.content, where, starts_turn=False)
        return transcript

    def _functions(self, warnings: list[str]) -> list[Json]:
        functions = []
        for tool in self.tools or ():
            match tool:
                case {"name": str(name), "input_schema": dict(schema)}:
                    described = {"description": tool["description"]} if tool.get("description") else {}
                    strict = {"strict": True} if tool.get("strict") is True else {}
                    functions.append({"name": name, **described, "parameters": schema, **strict})
                case {"type": str(kind)} if kind not in ("custom", "function"):
                    warnings.append(f"The model is not shown the tool of type {kind!r:.40}, which is Anthropic's own.")
                case _:
                    raise ApiError(400, "Each of tools needs a name and an input_schema. Add them.", param="tools")
        return functions


class CountTokensQuery(Query):
    def answer(self, engine: LLMEngine, defaults: Mapping[str, Any]) -> Json:
        return {"input_tokens": len(prompt_ids(MessagesRequest.of(self.extra | {"max_tokens": 1}), engine, defaults))}


def _add_block(transcript: Transcript, role: str, block: object, where: str) -> None:
    match role, block:
        case "assistant", {"type": "thinking", "thinking": str(text)}:
            transcript.add_thinking(text)
        case "assistant", {"type": "redacted_thinking"}:
            transcript.add_thinking("")  # only Anthropic can read it
        case "assistant", {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
            transcript.add_call(call_id, name, arguments)
        case "user", {"type": "tool_result", "tool_use_id": str(call_id), **rest}:
            transcript.add_result(call_id, rest.get("content") or "", f"{where}.content", rest.get("is_error") is True)
        case _, {"type": "thinking" | "tool_use" | "tool_result"}:
            message = (
                f"{where} is incomplete or has the wrong role. An assistant's tool_use needs id, name and input, "
                "its thinking needs thinking, and a user's tool_result needs tool_use_id."
            )
            raise ApiError(400, message, param=where)
        case _:
            transcript.add_text(role, [block], where, starts_turn=False)


def _text_of(block: object) -> str | None:
    match block:
        case {"type": "text", "text": str(text)} | {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return text
    return None


def _without_billing_line(system: object) -> object:
    match system:
        case str():
            return _BILLING_LINE.sub("", system)
        case [{"type": "text", "text": str(text)}, *rest]:
            return [{"type": "text", "text": _BILLING_LINE.sub("", text)}, *rest]
    return system
