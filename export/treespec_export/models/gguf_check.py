"""Reading a GGUF model's architecture from its headers, so that it can be refused before it is downloaded."""

from treespec_export.checkpoint.config import drafter_kind
from treespec_export.checkpoint.gguf.chat_templates import DEFAULT_KEY, TOOL_USE_KEY, read_template
from treespec_export.checkpoint.gguf.model import GgufModel
from treespec_export.checkpoint.gguf.reader import GgufCheckpoint
from treespec_export.checkpoint.gguf.tokenizer import check_tokenizer
from treespec_export.models.architecture import Architecture, find_family, parse_architecture, refuse_block_drafter
from treespec_export.models.block_config import read_block_layout


def read_gguf_architecture(model: GgufModel, context: int | None = None) -> Architecture:
    """Do what `read_architecture` does for a GGUF file, whose tensors must have the shapes that its metadata gives."""
    config = GgufCheckpoint(model).config
    refuse_block_drafter(config, model.origin)
    return parse_architecture(config, find_family(config), context)


def check_gguf(model: GgufModel, as_drafter: bool = False) -> None:
    """Raise unless the model can be exported. With `as_drafter`, it may also be a block drafter."""
    if as_drafter and drafter_kind(config := GgufCheckpoint(model).config):
        read_block_layout(config, model.origin)
    else:
        read_gguf_architecture(model)
        check_tokenizer(model.metadata)
        for key in (DEFAULT_KEY, TOOL_USE_KEY):
            read_template(model.metadata, key)
