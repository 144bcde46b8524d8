"""The `Executor` protocol: what runs a forward pass for the CPU backend."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from treespec.backends.cpu.kv_cache import CpuKVCache
from treespec.utils.arrays import Floats


class PassInputs(NamedTuple):
    """A batch as `Batch.as_lists` gives it. Every call of NumPy is slow after a pass has emptied the CPU's caches."""

    tokens: list[int]
    embeddings: Floats  # [tokens, hidden]
    positions: list[int]  # of the pending tokens and then of the new ones
    mask: list[int]  # for each new token, with a bit for each of `positions`
    logits_start: int
    reduced_head: bool  # as in `Batch`
    parents: Sequence[int] = ()  # for a recurrent state: of each of `positions`, with -1 for the last committed token
    lookups: Mapping[str, Floats] = MappingProxyType({})  # the tokens' rows of each of `Manifest.lookups`

    def packed_mask(self) -> tuple[bytes, int]:
        """Return the mask as rows of little-endian 32-bit words, and the number of words in a row."""
        words = -(-len(self.positions) // 32)
        return b"".join([row.to_bytes(4 * words, "little") for row in self.mask]), words


class Executor(Protocol):
    def run(self, part: str, inputs: PassInputs, cache: CpuKVCache) -> Mapping[str, NDArray[Any]]:
        """Run one part, and return its outputs by the names that its ONNX graph gives them.

        A failure, an overflow of the cache included, is a RuntimeError.
        """
