"""What an export reads from a GGUF model."""

from pathlib import Path

from tokenizers import Tokenizer

from treespec.bundle.ollama_store import OllamaModel
from treespec.bundle.schema import TextSettings
from treespec_export.checkpoint.config import Config
from treespec_export.checkpoint.gguf.config import read_gguf_config
from treespec_export.checkpoint.gguf.model import GgufModel
from treespec_export.checkpoint.gguf.reader import GgufCheckpoint
from treespec_export.checkpoint.gguf.sampling import read_sampling_defaults
from treespec_export.checkpoint.gguf.text_settings import read_text_settings
from treespec_export.checkpoint.gguf.tokenizer import build_tokenizer
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.models.architecture import Architecture
from treespec_export.models.gguf_check import check_gguf, read_gguf_architecture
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

    def check(self, as_drafter: bool = False) -> None:
        check_gguf(self.model, as_drafter)

    def config(self) -> Config:
        return read_gguf_config(self.model)

    def architecture(self, context: int | None = None, vocab: int | None = None) -> Architecture:
        return read_gguf_architecture(self.model, context)

    def checkpoint(self) -> Checkpoint:
        return GgufCheckpoint(self.model)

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
