"""What a request gives back."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "context", "cancelled"]

MASK = "\N{LIGHT SHADE}"  # in provisional text, a token that is not yet chosen


@dataclass(frozen=True)
class Logprob:
    """A token, and the natural logarithm of the probability that the model gave it."""

    token_id: int
    utf8: bytes  # which may be part of a character
    logprob: float
    top: tuple["Logprob", ...] = ()  # the likeliest tokens at its place, best first

    @property
    def text(self) -> str:
        return self.utf8.decode(errors="replace")


@dataclass(frozen=True)
class ToolCall:
    """A function that the model wants to have called. treespec never calls it."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Reply:
    """A finished reply, with the fields of `treespec run --json`."""

    text: str  # all that the model wrote
    token_ids: list[int]  # with the end token, if one ended the reply
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int  # prompt tokens that an earlier request had left in the cache
    accepted: list[int]  # tokens that each round emitted; the first token comes from the prefill
    tree_sizes: list[int]  # rows that each round verified, the root included
    prefill_s: float
    decode_s: float
    backend: str
    thinking: str = ""
    answer: str = ""  # the text without its thinking and its tool calls
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)  # for each of `token_ids`, if they were asked for
    # A diffusion model has these in place of `accepted` and `tree_sizes`.
    passes: int | None = None  # of the last stage
    draft_passes: int | None = None
    draft: str | None = None  # the text before it was refined


@dataclass(frozen=True)
class Event:
    """What one round adds to a reply. A text is empty while a character, a stop string or a tag is undecided."""

    text: str
    token_ids: list[int]
    reply: Reply | None = None  # on the last event only
    thinking: str = ""
    answer: str = ""
    logprobs: list[Logprob] = field(default_factory=list)
    provisional: str = ""  # a diffusion model's guess at what follows the text so far. The next event's replaces it
    draft: str | None = None  # while a whole draft is being refined
