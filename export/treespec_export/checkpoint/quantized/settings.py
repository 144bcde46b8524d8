"""Reading from a checkpoint's configs how its safetensors are quantized."""

from dataclasses import dataclass
from pathlib import Path

from treespec.bundle.checkpoint_files import CONFIG
from treespec_export.checkpoint.config import Config


@dataclass(frozen=True)
class Quantization:
    """What the configs say about a quantized checkpoint."""

    name: str  # what its users call it, like AWQ
    bits: int  # of most of its matrices


def read_quantization(folder: Path) -> Quantization | None:
    """Return how the checkpoint is quantized, if it is, and refuse what treespec cannot read. No weights are needed."""
    config = Config.read(folder / CONFIG)
    for key in ("quantization_config", "quantization", "compression_config"):
        if config.get(key):
            config.refuse(key, "Export the unquantised checkpoint; treespec quantises it itself.")
    return None
