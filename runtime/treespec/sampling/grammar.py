"""Structured output. llguidance says which tokens may come next, and which must.

It is imported on first use, so that replies without a format work where it is not installed.
"""

import json
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from tokenizers import Tokenizer

from treespec.bundle.schema import TextSettings
from treespec.core.options import Options
from treespec.errors import InvalidRequestError
from treespec.text.output_parser import THINKING_TAGS
from treespec.text.tool_calls import CALL_TAGS, CallFormat, callable_tools
from treespec.utils.arrays import Bools

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# JSON gets one fixed layout. The text between values is then forced, and a model cannot write endless white space.
_LAYOUT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}


class Constraint:
    """The state of one reply in its grammar. It depends only on the chosen tokens, so it is the same under any tree."""

    def __init__(
        self, matcher: "LLMatcher", text: TextSettings, opening: Sequence[int], starts_after: int | None
    ) -> None:
        """The reply is forced to begin with `opening`. The grammar applies only after the token `starts_after`."""
        self._matcher, self._end_ids, self._width = matcher, text.end_ids, text.token_count
        self._starts_after = starts_after
        self._has_ended = False
        self.forced = deque(opening)  # the tokens that must come next. The matcher has consumed them already
        self._queue_forced_tokens()

    def allowed(self) -> Bools:
        """Return the mask, over the vocabulary, of the tokens that may follow the forced ones."""
        if self.is_free:
            mask = np.ones(self._width, np.bool_)
            mask[[token for token in self._end_ids if token < self._width]] = False
            return mask
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        mask = np.unpackbits(bits, count=self._width, bitorder="little").view(np.bool_)
        if self._matcher.is_error() or not mask.any():
            raise InvalidRequestError(
                f"The reply cannot go on in its format ({_describe_error(self._matcher)}). Simplify it."
            )
        return mask

    def admits(self, tokens: list[int]) -> bool:
        """Tell whether these tokens may follow the forced ones without ending the reply."""
        if self.is_free:
            return True
        return tokens[-1] not in self._end_ids and self._matcher.validate_tokens(tokens) == len(tokens)

    def accept(self, token: int) -> None:
        """Advance past a token that the sampler has chosen."""
        if self.forced:
            self.forced.popleft()
        elif token in self._end_ids:
            self._has_ended = True
        elif not self.is_free:
            self._matcher.consume_token(token)
            self._queue_forced_tokens()
        elif token == self._starts_after:
            self._starts_after = None
            self._queue_forced_tokens()

    @property
    def is_free(self) -> bool:
        """Whether the grammar does not apply just now, because the model is thinking or has ended its reply."""
        return self._has_ended or self._starts_after is not None

    def _queue_forced_tokens(self) -> None:
        if not self.is_free and (tokens := self._matcher.compute_ff_tokens()):
            self._matcher.consume_tokens(tokens)
            self.forced += tokens


class Grammars:
    """Makes the constraints of one model."""

    def __init__(self, tokenizer: Tokenizer, text: TextSettings) -> None:
        self._tokenizer, self._text = tokenizer, text
        self._end_ids = [token for token in text.end_ids if token < text.token_count] or [0]

    def bytes_of(self, token: int) -> bytes:
        """Return a token's UTF-8 bytes, without the byte by which llguidance marks a special token."""
        return self._vocabulary.decode_bytes([token]).removeprefix(b"\xff" * self._vocabulary.is_special_token(token))

    def new_constraint(self, options: Options, calls: CallFormat, is_thinking: bool) -> Constraint:
        """Compile the grammar that the options ask for. `is_thinking` says that the prompt opens a thinking block."""
        from llguidance import LLMatcher, LLParserLimits

        if not self._text.end_ids:
            raise InvalidRequestError(
                "This model has no end token, so it cannot end a structured reply. Use another model."
            )
        grammar = (
            self._write_lark(options, calls) if options.regex is None else LLMatcher.grammar_from_regex(options.regex)
        )
        matcher = LLMatcher(self._literal_vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if matcher.is_error():
            subject = "regex" if options.regex is not None else "schema"
            raise InvalidRequestError(
                f"The {subject} cannot be enforced: {_describe_error(matcher)}. Correct or simplify it."
            )
        start, end = map(self._tokenizer.token_to_id, THINKING_TAGS)
        thinks = start is not None and end is not None and (is_thinking or options.think)
        opening = [start] if thinks and start is not None and not is_thinking else []
        return Constraint(matcher, self._text, opening, end if thinks else None)

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        size = max(max(self._tokenizer.get_vocab().values()) + 1, self._text.token_count)
        try:
            return LLTokenizer(self._tokenizer.to_str(), n_vocab=size, eos_token=self._end_ids)
        except ValueError as error:
            raise InvalidRequestError(
                f"llguidance cannot read this model's tokenizer ({error}). Do without formats and log-probabilities."
            ) from None

    @cached_property
    def _literal_vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        return LLTokenizer(TokenizerWrapper(_LiteralTokenizer(self._vocabulary)), eos_token=self._end_ids)

    def _write_lark(self, options: Options, calls: CallFormat) -> str:
        """Write the Lark grammar of a reply that is a tool call, or JSON that fits the schema."""
        tools: Collection[Mapping[str, Any]] = callable_tools(options)
        rules = {
            f"call{index}": json.dumps(f'{{"name": "{tool["name"]}", "{calls.arguments_key}": ')
            + f' {_json_rule(_arguments_schema(tool.get("parameters") or {}))} "}}"'
            for index, tool in enumerate(tools)
        }
        choices = [f"({' | '.join(rules)})"] if tools else []
        if tools and calls.is_tagged:
            start, end = map(self._quote, CALL_TAGS)
            choices = [f'{start} "\\n" {choices[0]} "\\n" {end}']
        if options.schema is not None and not options.must_call:
            choices.append(_json_rule(options.schema))
        return "\n".join(f"{name}: {rule}" for name, rule in {"start": " | ".join(choices), **rules}.items())

    def _quote(self, text: str) -> str:
        """Write a text in Lark: by its id if it is a special token, and else as a string."""
        token = self._tokenizer.token_to_id(text)
        return f"<[{token}]>" if token is not None and self._vocabulary.is_special_token(token) else json.dumps(text)


class _LiteralTokenizer:
    """The tokenizer that llguidance uses for forced text. It never turns a special token's spelling into that token."""

    bos_token_id = None

    def __init__(self, vocabulary: "LLTokenizer") -> None:
        self._vocabulary, self.eos_token_id = vocabulary, vocabulary.eos_token
        self.tokens = [vocabulary.decode_bytes([token]) for token in range(vocabulary.vocab_size)]
        self.special_token_ids = list(filter(vocabulary.is_special_token, range(vocabulary.vocab_size)))

    def __call__(self, text: bytes) -> list[int]:
        tokens = []
        for token in self._vocabulary.tokenize_bytes(text):
            spelling = self.tokens[token].removeprefix(b"\xff")
            is_special = self._vocabulary.is_special_token(token) and len(spelling) > 1
            tokens += [*self(spelling[:1]), *self(spelling[1:])] if is_special else [token]
        return tokens


def _arguments_schema(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return the schema of a call's arguments. It admits only the listed ones, unless the tool says otherwise."""
    is_closed = "properties" in parameters or not parameters
    return {"type": "object", **({"additionalProperties": False} if is_closed else {}), **parameters}


def _json_rule(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, **_LAYOUT})}"


def _describe_error(matcher: "LLMatcher") -> str:
    """Return llguidance's error without its listing of the Lark grammar, which the user never wrote."""
    lines = [line.strip() for line in matcher.get_error().splitlines() if "|" not in line[:8]]
    return " ".join(lines).split("): ", 1)[-1].partition(" Enable 'coerce")[0][:300].rstrip(". ^") or "no token fits"
