"""Parsing OpenAI's requests into prompts and options. `Options.of` checks the options, as for the Python API."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from starlette.requests import Request

from treespec.core.options import DIFFUSION_OPTIONS, SAMPLING_OPTIONS
from treespec.server.errors import ApiError
from treespec.text.prompts import Prompt

_COMPLETION_TOKENS = 16  # OpenAI's default
_MAX_MESSAGES = 10_000
# Fields that are not implemented, each with the values that are accepted because they change nothing. Ignoring any
# other value would give a wrong reply. Unknown fields that are not listed here are ignored.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "logit_bias": ({},),
    "echo": (False,),
    "suffix": ("",),
    "functions": ([],),
    "modalities": (["text"],),
}

Stop = Annotated[str, Field(min_length=1, max_length=256)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


class StreamOptions(_Strict):
    include_usage: bool | None = None


class JsonSchema(_Strict):
    body: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[TextPart] | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: object) -> object:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def as_dict(self) -> dict[str, Any]:
        content = None if self.content is None else "\n".join(part.text for part in self.content)
        given = {name: value for name, value in (self.model_extra or {}).items() if value not in (None, [])}
        return given | {"role": self.role.replace("developer", "system"), "content": content}


class CommonRequest(_Strict):
    """The fields of both routes. The sampling and diffusion options arrive as extra fields, under their own names."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    stop: list[Stop] | None = Field(None, max_length=16)
    response_format: ResponseFormat | None = None
    regex: str | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    def _merge_options(self, defaults: Mapping[str, Any], **further: object) -> dict[str, Any]:
        """Merge the request's options, and a route's `further` ones, over the server's defaults."""
        for name, neutral in _UNSUPPORTED.items():
            if (self.model_extra or {}).get(name) not in (None, *neutral):
                raise ApiError(
                    400, f"This server does not implement {name}. Leave it out.", "unsupported_parameter", name
                )
        own = self.model_dump(include={"max_tokens", "stop", "regex"})
        own |= {name: (self.model_extra or {}).get(name) for name in (*SAMPLING_OPTIONS, *DIFFUSION_OPTIONS)}
        own |= {name: value for name, value in further.items() if value is not None}
        options = {**defaults, **({"schema": None, "regex": None} if self.response_format or self.regex else {})}
        options |= {name: value for name, value in own.items() if value is not None}
        match self.response_format:
            case ResponseFormat(type="json_object"):
                options["schema"] = {"type": "object"}
            case ResponseFormat(type="json_schema", json_schema=JsonSchema(body=body)):
                options["schema"] = body
            case ResponseFormat(type="json_schema"):
                raise ApiError(400, "response_format lacks json_schema.schema. Add it.", param="response_format")
        return options


class ChatRequest(CommonRequest):
    messages: list[Message] = Field(min_length=1, max_length=_MAX_MESSAGES)
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def prompt_and_options(self, defaults: Mapping[str, Any]) -> tuple[Prompt, dict[str, Any]]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true. Set it.", param="top_logprobs")
        messages, choice = [message.as_dict() for message in self.messages], self.tool_choice
        match choice:
            case {"function": {"name": str(name)}}:
                choice = name
        options = self._merge_options(
            {**defaults, "system": None} if messages[0]["role"] == "system" else defaults,
            max_tokens=self.max_completion_tokens,
            logprobs=self.top_logprobs or 0 if self.logprobs else None,
            tools=self.tools,
            tool_choice=choice,
            chat_template_kwargs=self.chat_template_kwargs,
        )
        return messages, options


class CompletionRequest(CommonRequest):
    prompt: str
    logprobs: int | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _only_one(cls, prompt: object) -> object:
        return prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt

    def prompt_and_options(self, defaults: Mapping[str, Any]) -> tuple[Prompt, dict[str, Any]]:
        defaults = {**defaults, "system": None, "max_tokens": defaults.get("max_tokens") or _COMPLETION_TOKENS}
        return self.prompt, self._merge_options(defaults, raw=True, logprobs=self.logprobs)


Parsed = TypeVar("Parsed", bound=CommonRequest)


async def read_request(kind: type[Parsed], request: Request, max_body: int) -> Parsed:
    """Read and validate a request's body, refusing it as soon as it is over `max_body` bytes."""
    too_large = ApiError(
        413, f"The body is over {max_body:,} bytes. Shorten it, or raise --max-body.", "body_too_large"
    )
    if int(request.headers.get("content-length", 0)) > max_body:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        if len(body) + len(chunk) > max_body:
            raise too_large
        body += chunk
    try:
        if not isinstance(fields := json.loads(body), dict):
            raise ApiError(400, "The body must be a JSON object. Correct the request.")
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        field = ".".join(map(str, first["loc"])) or None
        raise ApiError(400, f"{field or 'The body'}: {first['msg']}. Correct the request.", param=field) from None
    except (RecursionError, ValueError) as error:
        raise ApiError(400, f"The body is not valid JSON ({error}). Correct the request.") from None
