"""What an export reads from a GGUF model."""

from functools import cached_property
from pathlib import Path

from tokenizers import Tokenizer

from treespec.bundle.ollama_store import OllamaModel
from treespec.bundle.schema import TextSettings
from treespec_export.checkpoint.config import Config, drafter_kind
from treespec_export.checkpoint.gguf.chat_templates import DEFAULT_KEY, TOOL_USE_KEY, read_template
from treespec_export.checkpoint.gguf.model import GgufModel
from treespec_export.checkpoint.gguf.reader import GgufCheckpoint
from treespec_export.checkpoint.gguf.sampling import read_sampling_defaults
from treespec_export.checkpoint.gguf.text_settings import read_text_settings
from treespec_export.checkpoint.gguf.tokenizer import build_tokenizer, check_tokenizer
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.models.architecture import Architecture, find_family, parse_architecture, refuse_drafter
from treespec_export.steps.model_files import ModelFiles
from treespec_export.steps.originals import original_of_file, original_of_ollama


class GgufFiles(ModelFiles):
    """A GGUF model's parts, and the defaults that Ollama keeps beside them if the model is from its store."""

    def __init__(self, model: GgufModel, ollama: OllamaModel | None = None) -> None:
        self.model, self.path = model, Path(model.origin)
        self._ollama = ollama
        self._params = ollama.params if ollama else None
        self._system = ollama.system if ollama else None

    @classmethod
    def open(cls, path: Path, ollama: OllamaModel | None = None) -> "GgufFiles":
        return cls(GgufModel(path), ollama)

    @cached_property
    def _checkpoint(self) -> GgufCheckpoint:
        return GgufCheckpoint(self.model)

    def check(self, as_drafter: bool = False) -> None:
        """Raise for any fault that the headers show, so that a file can be refused before it is downloaded."""
        if as_drafter and drafter_kind(self.config()):
            return
        self.architecture()
        check_tokenizer(self.model.metadata)
        for key in (DEFAULT_KEY, TOOL_USE_KEY):
            read_template(self.model.metadata, key)

    def config(self) -> Config:
        return self._checkpoint.config

    def architecture(self, context: int | None = None, vocab: int | None = None) -> Architecture:
        refuse_drafter(config := self.config(), self.model.origin)
        return parse_architecture(config, find_family(config), context)

    def checkpoint(self) -> Checkpoint:
        return self._checkpoint

    def tokenizer(self) -> Tokenizer:
        return build_tokenizer(self.model.metadata, self.config().count("vocab_size"))

    def drafter_tokenizer(self) -> None:
        """Return none: the converter copies a drafter's tokenizer from whichever model it is shown."""

    def text_settings(self, tokenizer: Tokenizer, embedding_rows: int) -> TextSettings:
        return read_text_settings(self.model.metadata, tokenizer, embedding_rows, self._params, self._system)

    def sampling_defaults(self) -> dict[str, float]:
        return read_sampling_defaults(self.model.metadata, self._params)

    def original(self) -> str:
        identity = self.model.identity
        return original_of_ollama(identity, self._ollama) if self._ollama else original_of_file(identity, self.path)
