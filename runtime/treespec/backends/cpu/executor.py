"""The `Executor` protocol: what runs a forward pass for the CPU backend."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from treespec.backends.cpu.kv_cache import CpuKVCache
from treespec.utils.arrays import Bools, Floats, Ints


class PassInputs(NamedTuple):
    tokens: Ints
    embeddings: Floats  # [tokens, hidden]
    positions: Ints  # [pending + tokens]
    attention_mask: Bools  # [tokens, pending + tokens]
    logits_start: int
    reduced_head: bool  # as in `Batch`


class Executor(Protocol):
    def run(self, part: str, inputs: PassInputs, cache: CpuKVCache) -> Mapping[str, NDArray[Any]]:
        """Run one part, and return its outputs by the names that its ONNX graph gives them.

        A failure, an overflow of the cache included, is a RuntimeError.
        """
