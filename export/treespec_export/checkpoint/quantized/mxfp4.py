"""The layout of gpt-oss's experts in MXFP4, in which a matrix has `blocks` and `scales`."""

from treespec_export.checkpoint.quantized.matrices import Matrix, Mxfp4Matrix
from treespec_export.checkpoint.quantized.parts import Parts
from treespec_export.checkpoint.quantized.settings import Quantization


def open_mxfp4(parts: Parts, quantization: Quantization) -> Matrix:
    blocks = parts.take("blocks", ["U8"], [None, None, 16])
    outputs, count, _ = blocks.shape
    scales = parts.take("scales", ["U8"], [outputs, count])
    return Mxfp4Matrix(parts, (outputs, 32 * count), lambda rows: blocks.read(rows).reshape(len(rows), -1), scales.read)
