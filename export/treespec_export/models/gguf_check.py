"""Refusing a GGUF model from its headers alone, so before it is downloaded or anything is written."""

from treespec_export.checkpoint.config import is_block_drafter
from treespec_export.checkpoint.gguf.model import GgufModel
from treespec_export.checkpoint.gguf.reader import GgufCheckpoint
from treespec_export.checkpoint.gguf.tokenizer import check_tokenizer
from treespec_export.models.architecture import read_gguf_architecture
from treespec_export.models.block_config import read_block_layout


def check_gguf(model: GgufModel, as_drafter: bool = False) -> None:
    """Raise unless the model can be exported. With `as_drafter`, it may also be a block drafter."""
    if as_drafter and is_block_drafter(config := GgufCheckpoint(model).config):
        read_block_layout(config, model.origin)
    else:
        read_gguf_architecture(model)
        check_tokenizer(model.metadata)
