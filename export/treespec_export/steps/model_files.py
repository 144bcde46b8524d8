"""What an export reads from a model's files, whichever format they have, and how it reads a checkpoint's folder."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from treespec.bundle.manifest import TOKENIZER
from treespec.bundle.schema import TextSettings
from treespec_export.checkpoint.config import Config
from treespec_export.checkpoint.lora import MergedCheckpoint
from treespec_export.checkpoint.quantized.reader import open_checkpoint
from treespec_export.checkpoint.quantized.settings import read_quantization
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.checkpoint.tokenizer import (
    override_text_settings,
    read_sampling_defaults,
    read_text_settings,
    read_tokenizer,
)
from treespec_export.models.architecture import Architecture, read_architecture, read_config
from treespec_export.steps.originals import original_of_folder
from treespec_export.weights.mapping import plan_tensors


class ModelFiles(ABC):
    """The files of a model or a drafter. Only `checkpoint` needs the weights, so the rest may precede a download."""

    path: Path  # names them in messages
    adapter: Path | None = None  # the folder of a LoRA that is merged into the model

    @abstractmethod
    def check(self, as_drafter: bool = False) -> None:
        """Raise for any fault that shows without the weights, and that `architecture` would not report."""

    @abstractmethod
    def config(self) -> Config:
        """Return the config, with transformers' keys."""

    @abstractmethod
    def architecture(self, context: int | None = None, vocab: int | None = None) -> Architecture:
        """Return the architecture of a model or a draft model. The arguments are as for `read_architecture`."""

    @abstractmethod
    def checkpoint(self) -> Checkpoint: ...

    @abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @abstractmethod
    def drafter_tokenizer(self) -> Tokenizer | None:
        """Return the tokenizer that a block drafter was trained with, if it brings one."""

    @abstractmethod
    def text_settings(self, tokenizer: Tokenizer, embedding_rows: int) -> TextSettings: ...

    @abstractmethod
    def sampling_defaults(self) -> dict[str, float]: ...

    @abstractmethod
    def original(self) -> str | None:
        """Return the id or name of the model that this is a quantized or converted copy of, if it is one."""


@dataclass(frozen=True)
class CheckpointFolder(ModelFiles):
    """A folder with a config.json and safetensors, and any adapter of it."""

    path: Path
    adapter: Path | None = None

    def check(self, as_drafter: bool = False) -> None:
        read_quantization(self.path)

    def config(self) -> Config:
        return read_config(self.path)

    def architecture(self, context: int | None = None, vocab: int | None = None) -> Architecture:
        return read_architecture(self.path, context, vocab)

    def checkpoint(self) -> Checkpoint:
        base = open_checkpoint(self.path)
        if not self.adapter:
            return base
        architecture = self.architecture()
        plan_tensors(architecture, base, "fp32")  # so that a fault of the base is not blamed on the adapter
        embedding = architecture.family.checkpoint_name("embed_tokens")
        return MergedCheckpoint(
            base, self.adapter, embedding, architecture.tied, architecture.family.interleaves_experts
        )

    def tokenizer(self) -> Tokenizer:
        return read_tokenizer(self.path, self.adapter)

    def drafter_tokenizer(self) -> Tokenizer | None:
        return self.tokenizer() if (self.path / TOKENIZER).is_file() else None

    def text_settings(self, tokenizer: Tokenizer, embedding_rows: int) -> TextSettings:
        text = read_text_settings(self.path, tokenizer, embedding_rows)
        if self.adapter:
            return override_text_settings(text, read_text_settings(self.adapter, tokenizer, embedding_rows))
        return text

    def sampling_defaults(self) -> dict[str, float]:
        return read_sampling_defaults(self.path, self.adapter)

    def original(self) -> str | None:
        return original_of_folder(self.path) if read_quantization(self.path) and not self.adapter else None
