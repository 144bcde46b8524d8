"""Parsing OpenAI's requests into prompts and options. `Options.of` checks the options, as for the Python API."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from treespec.engine.engine import LLMEngine
from treespec.server.body import parse_json
from treespec.server.errors import ApiError
from treespec.server.fields import MAX_STOP_LENGTH, MAX_STOPS, ExtraFields
from treespec.text.prompts import Prompt

_COMPLETION_TOKENS = 16  # OpenAI's default
_MAX_MESSAGES = 10_000
_MAX_PROMPTS = 64

Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class Translation(NamedTuple):
    """A request in the engine's terms. Each prompt gets a reply of its own."""

    prompts: list[Prompt]
    options: dict[str, Any]
    warnings: list[str]


# Every list has `fail_fast`, since describing each of a million bad items would take gigabytes.
class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


class StreamOptions(_Strict):
    include_usage: bool | None = None


class JsonSchema(_Strict):
    body: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class ResponseFormat(JsonSchema):
    """llama.cpp also takes the schema at this level."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def as_options(self) -> dict[str, Any]:
        if self.type == "text":
            return {}
        if self.type == "json_schema" and self.json_schema is None and self.body is None:
            raise ApiError(400, "response_format lacks json_schema.schema. Add it.", param="response_format")
        holder = self.json_schema or self
        schema = holder.body if holder.body is not None else self.body
        if schema is None and (holder.model_extra or {}).keys() & {"type", "properties", "anyOf", "$ref"}:
            schema = holder.model_extra  # the schema itself, without OpenAI's wrapper
        return {"schema": {"type": "object"} if schema is None else schema, "strict": holder.strict or self.strict}


class Message(_Strict):
    """The engine checks the rest of a message."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]

    def as_dict(self) -> dict[str, Any]:
        given = {name: value for name, value in (self.model_extra or {}).items() if value is not None}
        return given | {"role": self.role.replace("developer", "system")}


class CommonRequest(_Strict):
    """The fields of both routes. All others arrive as extra fields, for fields.py."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True)] | None = None
    response_format: ResponseFormat | None = None
    regex: str | None = None

    @classmethod
    def parse(cls, body: bytearray) -> Self:
        if not isinstance(fields := parse_json(body), dict):
            raise ApiError(400, "The body must be a JSON object. Correct the request.")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            field = ".".join(map(str, first["loc"]))[:100] or None
            raise ApiError(400, f"{field or 'The body'}: {first['msg']}. Correct the request.", param=field) from None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: object) -> object:
        return [stop] * bool(stop) if isinstance(stop, str) else stop

    def translate(self, engine: LLMEngine, defaults: Mapping[str, Any]) -> Translation:
        """Merge the request's options over the server's `defaults`."""
        raise NotImplementedError

    def _translate(
        self, engine: LLMEngine, prompts: list[Prompt], defaults: Mapping[str, Any], **further: object
    ) -> Translation:
        """`further` are the options of a route's own fields."""
        own: dict[str, object] = {"max_tokens": self.max_tokens, "stop": self.stop, "regex": self.regex or None}
        own |= self.response_format.as_options() if self.response_format else {}
        own |= {name: value for name, value in further.items() if value is not None}
        extra = ExtraFields(self.model_extra or {}, engine, own)
        extra.translate(is_chat=not further.get("raw"))
        if self.response_format or extra.options.keys() & {"schema", "regex", "grammar"}:
            defaults = {**defaults, "schema": None, "regex": None}
        if defaults.get("schema") is None:  # OpenAI promises a client's schema only with `strict`
            defaults = {**defaults, "strict": False}
        return Translation(prompts, {**defaults, **extra.options}, extra.warnings)


class ChatRequest(CommonRequest):
    messages: list[Message] = Field(min_length=1, max_length=_MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    include_reasoning: Any = None

    @property
    def custom_tools(self) -> list[Any]:
        """The names of the tools that take free text. The model sees each as a function with one argument, `input`."""
        return [tool["custom"].get("name") for tool in self.tools or () if isinstance(tool.get("custom"), dict)]

    def translate(self, engine: LLMEngine, defaults: Mapping[str, Any]) -> Translation:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true. Set it.", param="top_logprobs")
        messages, warnings = [message.as_dict() for message in self.messages], list[str]()
        if any(message.get("images") or message.get("audio") for message in messages):
            warnings.append("The messages' images and audio are ignored, since treespec reads text alone.")
        is_prefix = messages[-1]["role"] == "assistant" and (messages[-1].get("prefix") or messages[-1].get("partial"))
        tools, choice = _choose_tools([_as_function(tool, warnings) for tool in self.tools or ()], self.tool_choice)
        translation = self._translate(
            engine,
            [messages],
            {**defaults, "system": None} if messages[0]["role"] == "system" else defaults,
            max_tokens=self.max_completion_tokens,
            logprobs=self.top_logprobs or 0 if self.logprobs else None,
            tools=tools or None,
            tool_choice=choice,
            continue_final_message=True if is_prefix else None,  # as Mistral and Moonshot ask for it
            chat_template_kwargs=self.chat_template_kwargs,
        )
        return translation._replace(warnings=translation.warnings + list(dict.fromkeys(warnings)))


def _as_function(tool: dict[str, Any], warnings: list[str]) -> dict[str, Any]:
    if not isinstance(custom := tool.get("custom"), dict):
        return tool
    text: dict[str, object] = {"type": "string"}
    match custom.get("format"):
        case {"grammar": {"syntax": "regex", "definition": str(regex)}}:
            text["pattern"] = f"^(?:{regex})$"
        case {"grammar": {"definition": str(grammar)}}:
            text["description"] = f"Text in this grammar:\n{grammar}"
            warnings.append("A custom tool's Lark grammar is shown to the model, but not enforced.")
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    described = {"name": custom.get("name"), "description": custom.get("description") or ""}
    return {"type": "function", "function": described | {"parameters": parameters, "strict": True}}


def _choose_tools(tools: list[dict[str, Any]], choice: object) -> tuple[list[dict[str, Any]], object]:
    """Return the tools that the model is shown, and `tool_choice` as the Python API takes it."""
    match choice:
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            names = set(map(_name_of, allowed))
            return [tool for tool in tools if _name_of(tool) in names], mode
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return tools, name
        case "any" if "any" not in map(_name_of, tools):  # Mistral's word
            return tools, "required"
    return tools, choice


def _name_of(tool: object) -> str | None:
    match tool:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}} | {"name": str(name)}:
            return name
    return None


class CompletionRequest(CommonRequest):
    prompt: Any
    logprobs: int | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_off(cls, logprobs: object) -> object:
        return None if logprobs is False else logprobs

    def translate(self, engine: LLMEngine, defaults: Mapping[str, Any]) -> Translation:
        is_batch = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        prompts = self.prompt if is_batch else [self.prompt]
        if len(prompts) > _MAX_PROMPTS or not all(isinstance(prompt, str | list) for prompt in prompts):
            message = f"prompt must be a string or a list of token ids, or a list of up to {_MAX_PROMPTS} of those."
            raise ApiError(400, message, param="prompt")
        defaults = {**defaults, "system": None, "max_tokens": defaults.get("max_tokens") or _COMPLETION_TOKENS}
        return self._translate(engine, prompts, defaults, raw=True, logprobs=self.logprobs)
