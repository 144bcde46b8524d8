"""The checkpoints that other libraries quantized, in tests/data/quantized, and what those libraries read from them."""

import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from checkpoints import write_byte_tokenizer

QUANTIZED = Path(__file__).parents[1] / "data" / "quantized"
REFERENCE = "reference.safetensors"
LOGIT_IDS = [5, 200, 17, 99, 3, 141, 77, 250]


def copy_quantized(name, parent):
    """Copy a checkpoint into `parent`, and give it its tokenizer."""
    return write_byte_tokenizer(shutil.copytree(QUANTIZED / name, parent / name))


def project(weights):
    """Multiply a matrix by a fixed vector. The result is small, and changes if any weight is wrong or misplaced."""
    vector = 1 + np.arange(weights.shape[-1]) * 0.6180339887 % 1
    return (weights.astype(np.float64) @ vector).astype(np.float32)


def read_reference(name):
    """Return `project` of each matrix as the library dequantized it, and for MLX the "logits" of `LOGIT_IDS`."""
    return load_file(QUANTIZED / name / REFERENCE)
