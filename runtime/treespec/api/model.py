"""The Python API's entry point."""

import os
from types import TracebackType
from typing import Self, Unpack

from treespec.api.chat import Chat
from treespec.api.stream import Stream, run_to_end
from treespec.core.options import OptionArguments, Options
from treespec.core.outputs import Reply
from treespec.engine.engine import LLMEngine
from treespec.engine.loader import LoadedModel
from treespec.text.prompts import Prompt
from treespec.utils.progress import Progress, no_progress


def load(
    model: str | os.PathLike[str],
    *,
    drafter: str | os.PathLike[str] | None = "auto",
    backend: str = "auto",
    context: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    parallel: int | None = None,
    cache_ram: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> "Model":
    """Load a bundle, or export and cache a checkpoint folder, a GGUF file, a Hugging Face id or `ollama:NAME:TAG`.

    `drafter` names a drafter that was trained for the model, a small model, or "mtp" for the model's own MTP
    head. "auto" takes a bundle's own drafter, and for a checkpoint the catalogue's choice, which it downloads, or the
    MTP head. None takes only a bundle's own drafter or the MTP head, and "none" not even those.
    `progress` is called with a stage's name, the work done and the total, during anything that takes a while.

    At most `parallel` requests run at a time. The KV caches of running and finished conversations together get
    `cache_ram` MiB, and with `cache_dir` their prefixes are also kept on disk for later processes.
    """
    progress = progress or no_progress
    loaded = LoadedModel.open(model, backend, context, threads, progress, drafter, parallel, cache_ram, cache_dir)
    return Model(LLMEngine(loaded))


class Model:
    """A loaded model, which `load` makes. Any number of threads and streams may use it, and they run together."""

    def __init__(self, engine: LLMEngine) -> None:
        self.name = engine.name  # the model's id, its name in Ollama, or the name of its folder or file
        self.drafter = engine.drafter_name  # the same for its neural drafter, if it has one, or "mtp" for its MTP head
        self.context = engine.context  # the most tokens of prompt and reply together
        self.backend, self.device = engine.backend_name, engine.device  # the backend that was chosen, and its hardware
        self.is_diffusion = engine.is_diffusion
        self._engine = engine

    def generate(self, prompt: Prompt, **options: Unpack[OptionArguments]) -> Reply:
        """Answer a user's message, or the last of a list of {"role": ..., "content": ...} messages."""
        return run_to_end(self._engine, self._engine.prepare(prompt, self._engine.resolve_options(options)))

    def stream(self, prompt: Prompt, **options: Unpack[OptionArguments]) -> Stream:
        """Answer like `generate`, with an event for each round. Bad input is refused here, before the first event."""
        return Stream(self._engine, self._engine.prepare(prompt, self._engine.resolve_options(options)))

    def prefill(self, prompt: Prompt, **options: Unpack[OptionArguments]) -> Reply:
        """Compute a prompt without answering, so that later requests which begin like it start sooner."""
        request = self._engine.prepare(prompt, self._engine.resolve_options(options, {"max_tokens": 0}))
        return run_to_end(self._engine, request)

    def chat(self, **options: Unpack[OptionArguments]) -> Chat:
        """Start a conversation. The options apply to every turn, and `system` becomes its first message."""
        return Chat(self._engine, options)

    def tokenize(self, prompt: Prompt, **options: Unpack[OptionArguments]) -> list[int]:
        """Return the ids that `generate` would give the model for this prompt."""
        return self._engine.loaded.encoder.encode(prompt, Options.of(options))

    def reset(self) -> None:
        """Forget every text seen so far: the cached prefixes, on disk too, and all that drafting has learned."""
        self._engine.reset()

    def close(self) -> None:
        """Free the model's memory. Closing twice is harmless."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()
