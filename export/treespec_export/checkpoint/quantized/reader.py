"""Reading a quantized safetensors checkpoint as if it held floats under transformers' names."""

from pathlib import Path

from treespec_export.checkpoint.quantized.settings import read_quantization
from treespec_export.checkpoint.reader import Checkpoint


def open_checkpoint(folder: Path) -> Checkpoint:
    """Open the safetensors of a checkpoint's folder, whether they are quantized or not."""
    read_quantization(folder)
    return Checkpoint(folder)
