"""Runs llama.cpp's converter so that it writes random quantized weights, and reads none of the checkpoint's.

The arguments are llama.cpp's folder, the type of the layers' matrices, and then the converter's own. Experts in MXFP4
keep that type, and the matrices outside the layers are Q8_0.
"""

import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

_DRAWN_BLOCKS = 65_521  # a tensor repeats this many blocks. It is a prime, so that rows differ


@cache
def draw_blocks(kind: Any) -> bytes:
    weights = np.random.default_rng(0).normal(0, 0.02, (_DRAWN_BLOCKS, 32)).astype(np.float32)
    return bytes(gguf.quantize(weights, kind).tobytes())


class RandomBlocks:
    """Stands in for the bytes of a quantized tensor until they are written."""

    dtype = np.dtype(np.uint8)

    def __init__(self, shape: tuple[int, ...], kind: Any) -> None:
        self.shape, self.nbytes, self._kind = shape, int(np.prod(shape)), kind

    def tofile(self, file: BinaryIO) -> None:
        blocks = draw_blocks(self._kind)
        for start in range(0, self.nbytes, len(blocks)):
            file.write(blocks[: self.nbytes - start])


def add_random_tensor(writer: Any, name: str, tensor: Any, raw_dtype: Any) -> None:
    if raw_dtype.name == "MXFP4":
        tensor = RandomBlocks(tensor.shape, raw_dtype)
    elif raw_dtype.name != "F32":
        raw_dtype = gguf.GGMLQuantizationType[layers_type if name.startswith("blk.") else "Q8_0"]
        tensor = RandomBlocks(gguf.quant_shape_to_byte_shape(tensor.shape, raw_dtype), raw_dtype)
    elif not name.startswith("rope_freqs"):
        mean = "norm" in name or "scale" in name
        tensor = generator.normal(mean, 0.02, tensor.shape).astype(np.float32)
    add_tensor(writer, name, tensor, raw_dtype=raw_dtype)


if __name__ == "__main__":
    source, layers_type = sys.argv.pop(1), sys.argv.pop(1)
    sys.path[:1] = [source, str(Path(source, "gguf-py"))]
    gguf, generator = import_module("gguf"), np.random.default_rng(0)
    add_tensor, gguf.GGUFWriter.add_tensor = gguf.GGUFWriter.add_tensor, add_random_tensor
    import_module("convert_hf_to_gguf").main()
