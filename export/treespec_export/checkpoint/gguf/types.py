"""The types of GGUF tensors, as the `gguf` package lists them."""

import re
from dataclasses import dataclass

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from treespec.errors import TreespecError

USE_A_COMMON_TYPE = "Use a file of a common type, such as Q4_K_M or Q8_0."
_OLLAMAS_FIRST_MXFP4 = 4


@dataclass(frozen=True)
class TensorType:
    """A way to store weights, in which each row consists of whole blocks."""

    name: str
    block: int  # the weights in a block, which is 1 for floats
    block_bytes: int

    @property
    def bits(self) -> int | None:
        """The bits of each quantized weight, without the scales, as the name gives them. None for floats."""
        return int(re.findall(r"\d", self.name)[0]) if self.block > 1 else None

    def nbytes(self, weights: int) -> int:
        return weights // self.block * self.block_bytes


def find_type(number: int, tensor: str, origin: str) -> TensorType:
    """Return the type that a header gives a tensor."""
    try:
        known = GGMLQuantizationType(number)
    except ValueError:
        if number == _OLLAMAS_FIRST_MXFP4 and "_exps" in tensor:
            raise TreespecError(
                f"{origin} holds MXFP4 in the layout of Ollama's first gpt-oss files, which treespec does not read. "
                "Run `ollama pull` for the model again."
            ) from None
        raise TreespecError(
            f"In {origin}, the tensor {tensor!r:.80} has the type {number}, which treespec does not know. "
            + USE_A_COMMON_TYPE
        ) from None
    return TensorType(known.name, *GGML_QUANT_SIZES[known])
