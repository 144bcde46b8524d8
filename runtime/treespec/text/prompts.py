"""From a caller's text or messages to token ids."""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from treespec.bundle.schema import TextSettings
from treespec.core.boundaries import NO_BOUNDARIES, Boundaries
from treespec.core.options import EFFORTS, Options
from treespec.errors import ContextOverflowError, InvalidRequestError, OptionError, TreespecError
from treespec.text import harmony
from treespec.text.boundaries import find_boundaries
from treespec.text.call_syntax import HARMONY, HERMES, CallSyntax
from treespec.text.chat_template import ChatTemplate, TextTooLongError
from treespec.text.messages import Message, calls_in, check_messages
from treespec.text.special_tokens import Escape, SpecialTokens, map_strings
from treespec.text.tags import CHANNEL_TAGS, HARMONY_THINKING, THINKING_TAGS, tags_in
from treespec.utils.files import read_text

Prompt = str | Sequence[Message] | Sequence[int]

MAX_COUNTED = 1 << 18  # the most tokens that are counted for a caller, unless the context is larger

_CHUNK = 16_384  # a longer text is counted this many characters at a time, before it is tokenized whole
_ROOM_FOR_MARKERS = 32  # characters that escaping, or a trial of the template, may add for each token
_CONTINUATION = "TREESPEC_CONTINUES_HERE "  # with a space, which shows whether the template trims a message

logger = logging.getLogger(__name__)


def load_tokenizer(path: Path) -> Tokenizer:
    text = read_text(path)
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises plain exceptions
        raise TreespecError(f"{path} cannot be read as a tokenizer ({error}). Get the file again.") from None
    tokenizer.no_truncation()  # the file may ask for truncation, but a prompt must never be cut unnoticed
    tokenizer.no_padding()
    return tokenizer


class EncodedPrompt(NamedTuple):
    """A prompt's ids, and what they imply for the reply."""

    ids: list[int]
    is_raw: bool = True
    continues_text: bool = True  # whether the reply goes on in the middle of a text, instead of starting a turn
    is_thinking: bool = False  # whether the prompt leaves a thinking block open
    has_thought: bool = False  # whether it ends with a closed one, as when thinking is switched off
    syntax: CallSyntax = HERMES
    after_thinking: str = ""  # what the template puts between thinking and an answer or a call
    before_answer: str = ""  # the header that an answer needs, unless the prompt has it
    before_call: str = ""  # what closes the message that the prompt leaves open, so that a call can follow


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, settings: TextSettings, context: int, think: bool | None = None) -> None:
        """`think` is the default for requests that do not set it."""
        self._tokenizer = tokenizer
        self._settings = settings
        self._context = context
        max_characters = _CHUNK + context * (settings.longest_token + _ROOM_FOR_MARKERS)
        self._template, self._tool_use_template = (
            None if source is None else ChatTemplate(source, settings.special_tokens, max_characters)
            for source in (settings.chat_template, settings.tool_use_template)
        )
        source = settings.chat_template or ""
        known = [tags for tags in THINKING_TAGS if tags[1] in source]
        known += [tags for tags in THINKING_TAGS if tokenizer.token_to_id(tags[1]) is not None]
        has_tags = all(tokenizer.token_to_id(tag) is not None for tag in CHANNEL_TAGS[HARMONY_THINKING])
        self.is_harmony = has_tags and HARMONY.is_taught_by(source)
        known = [HARMONY_THINKING] if self.is_harmony else known
        self.thinking_tags = (known or THINKING_TAGS)[0]
        self.can_think = bool(known) or self.thinking_tags[0] in source or self.reads("enable_thinking")
        self._think = None if self.is_harmony else think  # gpt-oss is trained with thinking alone, as are its drafters

    def reads(self, variable: str) -> bool:
        """Tell whether the chat template mentions a variable."""
        return any(variable in each.source for each in (self._template, self._tool_use_template) if each)

    def nearest_effort(self, level: str) -> str:
        """Return the `reasoning_effort` that the template accepts and that is nearest to `level`, the higher of two."""
        if level not in EFFORTS or not (template := self._template):
            return level
        known = harmony.EFFORTS if self.is_harmony else EFFORTS
        nearest = sorted(known, key=lambda each: (abs((up := EFFORTS.index(each)) - EFFORTS.index(level)), -up))
        return next(
            (each for each in nearest if template.accepts({"enable_thinking": True, "reasoning_effort": each})), level
        )

    @cached_property
    def chat_end_ids(self) -> list[int]:
        """The checkpoint's end tokens, and the one with which its template closes a turn, which fine-tunes forget."""
        after = self._template.turn_markup[1].lstrip() if self._template else ""
        closers = [token for text, token in self._special.ids.items() if after.startswith(text)]
        closers += self.special_ids(self._template.call_syntax.end_tags) if self._template else []
        ends = {*self._settings.end_ids, *(token for token in closers if token < self._settings.token_count)}
        return sorted(ends - {*self.special_ids([harmony.END] * self.is_harmony)})  # more messages follow that one

    def special_ids(self, texts: Sequence[str]) -> list[int]:
        """Return the ids of those texts that spell a special token."""
        return [self._special.ids[text] for text in texts if text in self._special.ids]

    @cached_property
    def for_counting(self) -> "PromptEncoder":
        """An encoder that takes prompts past the context too, for a caller who asks how long they are."""
        return PromptEncoder(self._tokenizer, self._settings, max(self._context, MAX_COUNTED) + 1, self._think)

    def encode_text(self, text: str, add_special_tokens: bool) -> list[int]:
        """Return the ids of text as it stands, which may be empty. A special token's spelling is that token."""
        self._refuse_if_far_too_long(text)
        if len(ids := self._guard(partial(self._tokenize, text, add_special_tokens))) >= self._context:
            raise self._overflow(str(len(ids)))
        return ids

    def require_template(self) -> ChatTemplate:
        if self._template is None:
            raise InvalidRequestError(
                "This model has no chat template. Send it a raw prompt, or use an instruct model."
            )
        return self._template

    def encode(self, prompt: Prompt, options: Options) -> list[int]:
        """Return the prompt's ids. A prompt that leaves no room for a reply is refused."""
        return self.prepare(prompt, options).ids

    def prepare(self, prompt: Prompt, options: Options) -> EncodedPrompt:
        """Encode a prompt. It skips the chat template if it is raw, or if it is bare text and there is none."""
        is_bare = isinstance(prompt, str) and options.system is None and not options.tools
        if not (options.raw or (self._template is None and is_bare)):
            return self._encode_messages(self._messages_of(prompt, options), options)
        if not options.raw:
            logger.warning("This model has no chat template, so it continues the prompt as raw text.")
        if isinstance(prompt, str):
            start = self._settings.special_tokens.get("bos_token")
            self._refuse_if_far_too_long(prompt)
            return EncodedPrompt(self._check(partial(self._tokenize, prompt, not (start and prompt.startswith(start)))))
        ids: list[Any] = list(prompt[: self._context]) if isinstance(prompt, list | tuple) else [None]
        if not all(type(token) is int and 0 <= token < self._settings.token_count for token in ids):
            raise InvalidRequestError(
                f"A raw prompt must be a string, or a list of token ids below {self._settings.token_count}. "
                "Pass text, or drop the raw option."
            )
        if len(prompt) >= self._context:
            raise self._overflow(str(len(prompt)))
        return EncodedPrompt(self._check(lambda: ids))

    def find_boundaries(self, prompt: Prompt, encoded: EncodedPrompt, options: Options) -> Boundaries:
        """Return where later prompts are likely to part from this one, which `prepare` has encoded."""
        if encoded.is_raw:
            return NO_BOUNDARIES
        messages, escape = self._messages_of(prompt, options), self._escape_for(options)

        def render(other: list[dict[str, Any]], has_header: bool) -> str:
            changed = replace(options, add_generation_prompt=has_header, continue_final_message=False)
            with suppress(InvalidRequestError, TextTooLongError):
                return self._render(other, changed, escape)[0]
            return ""

        text, _ = self._render(messages, options, escape)
        count_tokens = partial(self._special.count_tokens, text, encoded.ids)
        thinking_end = self._tokenizer.token_to_id(self.thinking_tags[1])
        return find_boundaries(messages, text, render, count_tokens, thinking_end, bool(options.tools))

    @cached_property
    def _special(self) -> SpecialTokens:
        return SpecialTokens(
            self._tokenizer,
            "".join(self._template.turn_markup if self._template else ()),
            () if self.is_harmony else tags_in(*self.thinking_tags),
            self._context,
            CHANNEL_TAGS.get(self.thinking_tags, ()),
        )

    def _messages_of(self, prompt: Prompt, options: Options) -> list[dict[str, Any]]:
        self.require_template()
        if isinstance(prompt, list | tuple):  # each message and each call takes at least a token
            fewest = len(prompt) + sum(1 for _ in calls_in(prompt[: self._context]))
            if fewest >= self._context:
                raise self._overflow(f"at least {fewest}")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else check_messages(prompt)
        if options.system is not None:
            if messages[0]["role"] == "system":
                raise InvalidRequestError(
                    "The messages already begin with a system prompt. Drop it or the system option."
                )
            messages = [{"role": "system", "content": options.system}, *messages]
        elif self._settings.default_system and messages[0]["role"] not in ("system", "developer"):
            messages = [{"role": "system", "content": self._settings.default_system}, *messages]
        # Templates drop an assistant's old thinking and may summarize a schema, so those count little or nothing here.
        tools = json.dumps(options.tools, ensure_ascii=False) if options.tools else ""
        texts = [each["content"] for each in messages if each["role"] != "assistant"]
        self._refuse_if_far_too_long(*texts, tools[: len(tools) // 4])
        return messages

    def _encode_messages(self, messages: list[dict[str, Any]], options: Options) -> EncodedPrompt:
        start, end = self.thinking_tags
        begun = messages[-1]["content"] if options.continue_final_message else ""
        try:
            text, template = self._render_safely(messages, options)
        except TextTooLongError:
            raise self._overflow(f"at least {self._context}") from None
        encode = partial(self._tokenize, text, False) if options.parse_special else partial(self._special.encode, text)
        if self.is_harmony:
            return self._harmony_prompt(self._check(encode), text, bool(begun), options)
        is_thinking = text.rstrip().endswith(start) or begun.rfind(start) > begun.rfind(end)
        syntax = template.call_syntax if options.tools else HERMES
        ids, has_thought = self._check(encode), text.rstrip().endswith(end)
        return EncodedPrompt(ids, False, bool(begun), is_thinking, has_thought, syntax, template.after_thinking)

    def _harmony_prompt(self, ids: list[int], text: str, continues_text: bool, options: Options) -> EncodedPrompt:
        is_answering = options.continue_final_message or text.endswith(harmony.FINAL_HEADER)
        return EncodedPrompt(
            ids,
            is_raw=False,
            continues_text=continues_text or is_answering,
            has_thought=self._thinks(options) is False,
            syntax=HARMONY,
            after_thinking=harmony.NEW_MESSAGE,
            before_answer="" if is_answering else harmony.FINAL_HEADER,
            before_call=harmony.NEXT_MESSAGE if is_answering else "",
        )

    def _thinks(self, options: Options) -> bool | None:
        """Return whether the model is to think. None leaves it to the template."""
        return (False if options.is_constrained else self._think) if options.think is None else options.think

    def _effort(self, options: Options) -> str | None:
        if self._thinks(options) is False:
            return harmony.EFFORTS[0] if self.is_harmony else None
        level = options.reasoning_effort
        return self.nearest_effort(level) if level in EFFORTS and level else None

    def _render_safely(self, messages: list[dict[str, Any]], options: Options) -> tuple[str, ChatTemplate]:
        """Return the prompt's text, in which only the template's own special tokens are whole, and that template."""
        special = self._special
        text, template = self._render(messages, options, self._escape_for(options))
        self._refuse_if_far_too_long(special.unescape(text))
        if not options.parse_special and special.has_brackets([messages, options.tools, options.chat_template_kwargs]):
            with suppress(InvalidRequestError):
                if special.count(text) > special.count(self._render(messages, options, special.without_brackets)[0]):
                    return self._render(messages, options, special.escape_brackets)
        return text, template

    def _escape_for(self, options: Options) -> Escape:
        return (lambda text, _: text) if options.parse_special else self._special.escape

    def _render(self, messages: list[dict[str, Any]], options: Options, escape: Escape) -> tuple[str, ChatTemplate]:
        messages = [map_strings(escape, message, message["role"] == "assistant") for message in messages]
        tools, variables = map_strings(escape, options.tools), dict(options.chat_template_kwargs)
        variables |= map_strings(
            escape, {key: variables[key] for key in variables.keys() - self._settings.special_tokens}
        )
        think = self._thinks(options)
        if effort := self._effort(options):
            variables.setdefault("reasoning_effort", effort)
        variables |= {} if think is None else {"enable_thinking": think}
        variables["add_generation_prompt"] = options.add_generation_prompt and not options.continue_final_message
        if options.continue_final_message:
            if "tool_calls" in messages[-1]:
                raise OptionError("continue_final_message", "needs a last message without tool calls. Drop one.")
            messages = [*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + _CONTINUATION}]
        finish: Callable[[str], str] = str
        if options.continue_final_message:
            finish = _cut_at_continuation
        elif self.is_harmony and think is False:
            finish = partial(_skip_analysis, may_call=options.may_call)
        if tools and self._tool_use_template:
            with suppress(InvalidRequestError):  # these templates fail on many schemas. The tools are then described
                return finish(self._tool_use_template.render(messages, tools, variables)), self._tool_use_template
        template = self.require_template()
        return finish(template.render(messages, tools, variables)), template

    def _refuse_if_far_too_long(self, *texts: str) -> None:
        """Refuse text that is far past the context, without the seconds and the memory of tokenizing all of it."""
        longest, characters = self._settings.longest_token, sum(map(len, texts))
        fewest = characters // longest
        if fewest < self._context and characters > max(_CHUNK, self._context // 4):
            text, fewest = "".join(texts), 0
            for start in range(0, characters, _CHUNK):
                chunk = text[start : start + _CHUNK]
                # Each end of a chunk may split what would have been one token.
                fewest += len(self._guard(partial(self._tokenize, chunk, False))) - 2 * longest
                if fewest >= self._context:
                    break
        if fewest >= self._context:
            raise self._overflow(f"at least {fewest}")

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
        return ids

    def _guard(self, tokenize: Callable[[], list[int]]) -> list[int]:
        try:
            return tokenize()
        except (TypeError, UnicodeError):  # the library's answer to a lone surrogate
            raise InvalidRequestError(
                "The prompt holds characters that are not valid Unicode. Pass it as UTF-8."
            ) from None
        except Exception as error:  # the library raises plain exceptions
            raise InvalidRequestError(
                f"The model's tokenizer cannot encode the prompt ({error}). Change the text."
            ) from None

    def _check(self, tokenize: Callable[[], list[int]]) -> list[int]:
        if not (ids := self._guard(tokenize)):
            raise InvalidRequestError("The prompt is empty. Give the model some text.")
        if len(ids) >= self._context:
            raise self._overflow(str(len(ids)))
        if max(ids) >= self._settings.token_count:
            token = self._tokenizer.id_to_token(max(ids))
            raise InvalidRequestError(f"The model has no embedding for the token {token!r}. Take it out of the prompt.")
        return ids

    def _overflow(self, size: str) -> ContextOverflowError:
        return ContextOverflowError(
            f"The prompt has {size} tokens, which leaves no room for a reply in a context of {self._context}. "
            "Shorten the prompt or choose a larger context."
        )


def _skip_analysis(text: str, may_call: bool) -> str:
    """Switch thinking off in harmony, whose template cannot: begin the reply with an empty analysis."""
    if not text.endswith(harmony.NEW_MESSAGE):
        return text
    return text + HARMONY_THINKING[0] + harmony.NEXT_MESSAGE + harmony.FINAL_HEADER * (not may_call)


def _cut_at_continuation(text: str) -> str:
    """Cut a prompt at the end of its last message. If the template trims a message's white space, so does this."""
    before, found, after = text.rpartition(_CONTINUATION.strip())
    if not found:
        raise OptionError("continue_final_message", "cannot be used, as the chat template drops that message. Drop it.")
    return before if after.startswith(" ") else before.rstrip()
