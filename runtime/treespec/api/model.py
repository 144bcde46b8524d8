"""The Python API's entry point."""

import os
import threading
from collections.abc import Generator
from types import TracebackType
from typing import Self, Unpack

from treespec.api.chat import Chat
from treespec.api.stream import Stream, final_reply, iter_events
from treespec.core.options import OptionArguments, Options, require_drafter_for
from treespec.core.outputs import Event, Reply
from treespec.decoding.diffusion.events import with_provisional_text
from treespec.decoding.diffusion.sequence import DEFAULT_CANVAS, DiffusionRequest
from treespec.engine.loader import LoadedModel
from treespec.engine.scheduler import Session, Step
from treespec.sampling.logprobs import Logprobs
from treespec.sampling.sampler import Sampler
from treespec.text.detokenizer import Detokenizer, OutputProcessor
from treespec.text.output_parser import THINKING_TAGS, ReasoningAndToolParser
from treespec.text.prompts import Prompt
from treespec.text.tool_calls import CallFormat, callable_tools
from treespec.utils.progress import Progress, no_progress


def load(
    model: str | os.PathLike[str],
    *,
    drafter: str | os.PathLike[str] | None = None,
    backend: str = "auto",
    context: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> "Model":
    """Load a bundle, a checkpoint folder or a Hugging Face id. The last two are exported once and then cached.

    `drafter` names a block drafter that was trained for the model, or a small model with its tokenizer.
    `progress` is called with a stage's name, the work done and the total, during anything that takes a while.
    """
    return Model(LoadedModel.open(model, backend, context, threads, progress or no_progress, drafter))


class Model:
    """Made by `load`. Requests from several threads, and streams that overlap, take turns."""

    def __init__(self, loaded: LoadedModel) -> None:
        self.context = loaded.backend.capacity  # tokens of prompt and reply together
        self.backend, self.device = loaded.backend.name, loaded.setup.device  # what `auto` came to, and on what
        self.drafter = loaded.drafter_name  # its id or its folder's name, if there is one
        self.name = loaded.bundle.manifest.source  # the same for the model
        self.is_diffusion = loaded.bundle.manifest.diffusion is not None
        self._session = Session(loaded)

    def generate(self, prompt: Prompt, **options: Unpack[OptionArguments]) -> Reply:
        """Answer a user's message, or the last of a list of {"role": ..., "content": ...} messages."""
        with self._session.turn(threading.Event()):
            return final_reply(self.stream(prompt, **options))

    def stream(self, prompt: Prompt, **options: Unpack[OptionArguments]) -> Stream:
        """Like `generate`, with an event for each round. Bad input is refused here, before the first event."""
        loaded = self._session.loaded
        manifest = loaded.bundle.manifest
        checked = self._checked(options)
        ids = loaded.encoder.encode(prompt, checked)
        is_raw = loaded.encoder.is_raw(prompt, checked)
        is_thinking = not is_raw and loaded.tokenizer.decode(ids[-12:]).rstrip().endswith(THINKING_TAGS[0])
        constraint = logprobs = None
        if checked.is_constrained:
            calls = loaded.encoder.require_template().call_format if checked.tools else CallFormat()
            constraint = loaded.grammars.constraint(checked, calls, is_thinking)
        if checked.logprobs is not None:
            logprobs = Logprobs(checked.logprobs, loaded.grammars.bytes_of)
        may_think = constraint.is_free if constraint else not is_raw
        parts = ReasoningAndToolParser(
            may_think, may_think and is_thinking, [tool["name"] for tool in callable_tools(checked)]
        )
        detokenizer = Detokenizer(loaded.tokenizer, ids if is_raw else ())
        end_ids = {*manifest.text.end_ids, *loaded.encoder.special_ids(checked.stop)}  # those never become text
        max_tokens = checked.max_tokens or (DEFAULT_CANVAS if manifest.diffusion else None)
        writer = OutputProcessor(detokenizer, end_ids, checked.stop, max_tokens, self.context - len(ids))
        cancelled, entries = threading.Event(), logprobs.entries if logprobs else []

        def events_of(steps: Generator[Step, None, None]) -> Generator[Event, None, None]:
            return iter_events(steps, writer, parts, entries, cancelled, len(ids), self.backend)

        if special := manifest.diffusion:
            request = DiffusionRequest(loaded.span_caches, special, end_ids, ids, writer.limit, checked)
            events = events_of(self._session.diffusion_steps(request, cancelled))
            events = with_provisional_text(events, request, loaded.tokenizer, special.mask_token, end_ids, writer)
        else:
            sampler = Sampler(checked, ids, constraint, logprobs)
            events = events_of(self._session.steps(ids, writer.limit, checked, sampler, cancelled))
        return Stream(events, cancelled.set)

    def _checked(self, options: OptionArguments) -> Options:
        Options.of(options).require_kind(self.is_diffusion)  # the checkpoint's defaults are no mistake of the caller's
        checked = Options.of(self._session.loaded.bundle.manifest.sampling, options)
        require_drafter_for(checked.tree, self.drafter is not None)
        return checked

    def chat(self, **options: Unpack[OptionArguments]) -> Chat:
        """Start a conversation, with `system` text if given."""
        self._session.loaded.encoder.require_template()
        self._checked(options)
        return Chat(self, options)

    def tokenize(self, prompt: Prompt, **options: Unpack[OptionArguments]) -> list[int]:
        """The ids that `generate` would give the model."""
        return self._session.loaded.encoder.encode(prompt, Options.of(options))

    def reset(self) -> None:
        """Forget every text seen so far: the cached prefix, and all that drafting has learned since loading."""
        self._session.reset()

    def close(self) -> None:
        """Give the memory back. Closing twice is harmless."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()
