"""From a caller's text or messages to token ids."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from treespec.bundle.schema import TextSettings
from treespec.core.options import Options
from treespec.errors import ContextOverflowError, InvalidRequestError, TreespecError
from treespec.text.chat_template import ChatTemplate, Message
from treespec.text.tool_calls import check_tool_calls
from treespec.utils.files import read_text

Prompt = str | Sequence[Message]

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


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, settings: TextSettings, context: int, think: bool | None = None) -> None:
        """`think` is the default for requests that do not set it."""
        self._think = think
        self._tokenizer = tokenizer
        self._settings = settings
        self._context = context
        self._template = None
        if settings.chat_template is not None:
            self._template = ChatTemplate(settings.chat_template, settings.special_tokens)

    def is_raw(self, prompt: Prompt, options: Options) -> bool:
        """Tell whether the prompt skips the chat template, as it must if the model has none."""
        is_bare = isinstance(prompt, str) and options.system is None and not options.tools
        return options.raw or (self._template is None and is_bare)

    def encode(self, prompt: Prompt, options: Options) -> list[int]:
        """Return the prompt's ids. A prompt that leaves no room for a reply is refused."""
        if not self.is_raw(prompt, options):
            return self._encode_text(self._render(prompt, options), add_special_tokens=False)
        if not isinstance(prompt, str):
            raise InvalidRequestError("A raw prompt must be a string. Pass text, or drop the raw option.")
        if not options.raw:
            logger.warning("This model has no chat template, so it continues the prompt as raw text.")
        start = self._settings.special_tokens.get("bos_token")
        return self._encode_text(prompt, add_special_tokens=not (start and prompt.startswith(start)))

    def special_ids(self, texts: Sequence[str]) -> list[int]:
        """Return the ids of those texts that spell a special token."""
        added = self._tokenizer.get_added_tokens_decoder() if texts else {}
        return [token_id for token_id, token in added.items() if token.special and token.content in texts]

    def require_template(self) -> ChatTemplate:
        if self._template is None:
            raise InvalidRequestError(
                "This model has no chat template. Send it a raw prompt, or use an instruct model."
            )
        return self._template

    def _render(self, prompt: Prompt, options: Options) -> str:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else check_messages(prompt)
        if options.system is not None:
            if messages[0]["role"] == "system":
                raise InvalidRequestError(
                    "The messages already begin with a system prompt. Drop it or the system option."
                )
            messages = [{"role": "system", "content": options.system}, *messages]
        think = (False if options.is_constrained else self._think) if options.think is None else options.think
        return self.require_template().render(messages, think, options.tools, options.chat_template_kwargs)

    def _encode_text(self, text: str, add_special_tokens: bool) -> list[int]:
        fewest_tokens = len(text) // self._settings.longest_token
        if fewest_tokens >= self._context:  # so a huge prompt is refused without the seconds of tokenizing it
            raise self._overflow(f"at least {fewest_tokens}")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InvalidRequestError(
                "The prompt holds characters that are not valid Unicode. Pass it as UTF-8."
            ) from None
        try:
            ids: list[int] = self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
        except Exception as error:  # the library raises plain exceptions
            raise InvalidRequestError(
                f"The model's tokenizer cannot encode the prompt ({error}). Change the text."
            ) from None
        if not ids:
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


def check_messages(messages: object) -> list[dict[str, Any]]:
    """Check a list of messages, and return copies of them in the form that chat templates take."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequestError(f"A prompt must be a string or a list of messages, not {messages!r:.60}.")
    checked = []
    for number, message in enumerate(messages, 1):
        if isinstance(message, Mapping) and (calls := message.get("tool_calls")):
            message = {
                **message,
                "content": message.get("content") or "",
                "tool_calls": check_tool_calls(calls, number),
            }
        if not (isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
            raise InvalidRequestError(f"Message {number} must be a dict with the strings 'role' and 'content'.")
        checked.append(dict(message))
    return checked
