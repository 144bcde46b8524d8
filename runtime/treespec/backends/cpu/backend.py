"""The backend for ONNX Runtime's CPU provider, with treespec's operators or with the provider's own."""

import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from treespec.backends.base import Batch, BlockLogits, TreeBatch
from treespec.backends.cpu.initializers import read_initializers
from treespec.backends.cpu.kv_cache import CpuKVCache
from treespec.backends.cpu.native import KERNELS_VARIABLE, STOCK, NativeOperators, kernels_for
from treespec.backends.cpu.stock import StockOperators
from treespec.backends.embedding import Embedding
from treespec.backends.kv_cache import KVCache
from treespec.backends.logits import HostLogits
from treespec.backends.ort import open_cpu_session
from treespec.bundle.manifest import Bundle, graph_file
from treespec.bundle.schema import DRAFTER, TARGET
from treespec.bundle.weights_file import WeightsFile
from treespec.core.beam_search import BeamSearchConfig
from treespec.core.options import MAX_BLOCK_LENGTH
from treespec.errors import BackendError, TreespecError
from treespec.utils.arrays import Bools, Ints

# The graph inputs that change with every forward pass. All others are weights or the KV cache.
_BATCH_INPUTS = ("embeddings", "first_scored", "positions", "slots", "mask", "window_mask", "layout", "visible")


class CacheOverflowError(BackendError):
    """The model's keys or values are too large for the fp16 cache of treespec's CPU operators."""


class Operators(Protocol):
    """What differs between treespec's operators and ONNX Runtime's own."""

    variant: str  # names the bundle's graph files for these operators
    library: Path | None  # the shared library that ONNX Runtime must load for them
    constant_inputs: dict[str, NDArray[Any]]  # graph inputs that never change, such as packed weights

    def new_cache(self, capacity: int, slots: int) -> CpuKVCache:
        """Make an empty cache. It has more `slots` than `capacity` if a block drafter needs room for its block."""

    def attention_inputs(self, part: str, committed: int, positions: Ints, mask: Bools) -> dict[str, NDArray[Any]]:
        """Convert a batch's mask to graph inputs. `positions` are those of the pending and the new tokens."""


class CpuBackend:
    name = "cpu"
    prefill_chunk = 128
    max_batch_tokens = 2048 + MAX_BLOCK_LENGTH  # not enforced, but the logits of more would take gigabytes
    buckets: Sequence[int] = ()
    max_tree_depth: int | None = None

    def __init__(
        self,
        bundle: Bundle,
        capacity: int,
        threads: int,
        kernels: str | None = None,
        graphs: Mapping[str, bytes] | None = None,
    ) -> None:
        """Load the bundle. `kernels` overrides the choice of `kernels_for`.

        `graphs` replaces each part's graph with a serialised one, whose further outputs appear in `self.outputs`.
        """
        manifest = bundle.manifest
        self.capacity = capacity
        self.outputs: dict[str, NDArray[Any]] = {}  # of the last forward pass
        self._drafter = manifest.block_drafter
        kernels = kernels or kernels_for(manifest)
        self._operators: Operators = (
            StockOperators(manifest) if kernels == STOCK else NativeOperators(bundle, kernels, threads)
        )
        cache = self.new_cache()  # so that a context too large for memory is refused now, and the shapes are checked
        self._weights = WeightsFile(bundle)
        initializers = read_initializers(manifest, self._weights)
        self._sessions = {
            part: _Session(bundle, part, self._operators, initializers, cache, threads, (graphs or {}).get(part))
            for part in manifest.parts
        }
        self._embed = {TARGET: Embedding(bundle)}
        if self._drafter:
            self._embed[DRAFTER] = Embedding(bundle, self._drafter.embedding)

    def new_cache(self) -> CpuKVCache:
        return self._operators.new_cache(self.capacity, self.capacity + (self._drafter.rows if self._drafter else 0))

    def forward(self, batch: Batch | TreeBatch, cache: KVCache) -> HostLogits:
        assert isinstance(cache, CpuKVCache)
        tokens, new_positions = batch.tokens, batch.positions.tolist()
        positions = np.array(cache.pending_positions + new_positions)
        end = len(cache.tokens) + len(positions)
        assert end <= self.capacity
        outputs = self._run(TARGET, cache, tokens, positions, batch.attention_mask, batch.logits_start)
        if not np.isfinite(outputs["top_logits"]).all():
            _erase(cache, end)
            raise BackendError(
                "The model produced logits that are not finite. Check the checkpoint and export it again."
            )
        cache.add_pending(tokens.tolist(), new_positions)
        return HostLogits(outputs["top_ids"], outputs["top_logits"], outputs["logits"], batch.temperature)

    def draft(self, root: int, search: BeamSearchConfig, cache: KVCache) -> BlockLogits:
        """Run the block drafter. The block is only as long as the search is deep, since on a CPU every token costs."""
        assert self._drafter and isinstance(cache, CpuKVCache) and not cache.pending_tokens
        size = self._drafter.first_row + search.depth
        tokens, positions = np.array([root] + [self._drafter.mask_token] * (size - 1)), np.arange(size)
        outputs = self._run(DRAFTER, cache, tokens, len(cache.tokens) + positions, np.ones((size, size), np.bool_), 0)
        ids, values, logsumexps, full, hidden = (
            outputs[DRAFTER + name] for name in ("top_ids", "top_logits", "log_totals", "logits", "hidden")
        )
        return BlockLogits(ids.astype(np.int32), values, logsumexps[:, 0], full.__getitem__, lambda: hidden, None)

    def _run(
        self, part: str, cache: CpuKVCache, tokens: Ints, positions: Ints, mask: Bools, logits_start: int
    ) -> dict[str, NDArray[Any]]:
        # On a processor for which ONNX Runtime has no packed format, its matrices stay mapped from the file.
        self._weights.require_unchanged()
        inputs = self._operators.attention_inputs(part, len(cache.tokens), positions, mask)
        inputs |= {"embeddings": self._embed[part](tokens)[None], "first_scored": np.array([logits_start], np.int64)}
        try:
            self.outputs = self._sessions[part].run(inputs, cache)
        except RuntimeError as error:
            if cache.has_overflowed(end := len(cache.tokens) + len(positions)):
                _erase(cache, end)
                raise CacheOverflowError(
                    "This model's keys or values overflow fp16, in which treespec's CPU operators cache them. "
                    f"Set {KERNELS_VARIABLE}={STOCK}, which is slower."
                ) from None
            raise BackendError(
                f"ONNX Runtime failed in a forward pass: {error}. "
                "If memory is short, choose a smaller model or context."
            ) from None
        return self.outputs

    def close(self) -> None:
        del self._sessions, self._operators, self._embed, self._weights, self.outputs


def _erase(cache: CpuKVCache, slots: int) -> None:
    """Empty a cache after a failed pass. A NaN left in it would spoil even the tokens that do not attend to it."""
    cache.overwrite(slots, 0)
    cache.truncate(0)


class _Session:
    """An ONNX Runtime session whose weights and KV cache stay bound from one forward pass to the next."""

    def __init__(
        self,
        bundle: Bundle,
        part: str,
        operators: Operators,
        initializers: Mapping[str, NDArray[Any]],
        cache: CpuKVCache,
        threads: int,
        graph: bytes | None,
    ) -> None:
        path = bundle.folder / graph_file(operators.variant, part)
        self._session = open_cpu_session(path, threads, operators.library, graph, initializers)
        self._inputs = {graph_input.name: graph_input.shape for graph_input in self._session.get_inputs()}
        self._outputs = [output.name for output in self._session.get_outputs() if "present_" not in output.name]
        arrays = operators.constant_inputs | cache.graph_inputs
        for name, sizes in self._inputs.items():
            if name.removeprefix(part) not in _BATCH_INPUTS and not (name in arrays and _fits(arrays[name], sizes)):
                raise TreespecError(
                    f"The manifest of {bundle.folder} is damaged: its shape is not the graph's. Export again."
                )
        self._binding = self._session.io_binding()
        self._bind(arrays)
        self._bound_cache = weakref.ref(cache)  # weak, so that a cache that is dropped frees its memory

    def _bind(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        for name, array in arrays.items():
            if name in self._inputs:
                memory = ("cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
                self._binding.bind_input(name, *memory)
                if name.startswith("past_"):  # one address for input and output makes attention write in place
                    self._binding.bind_output(name.replace("past_", "present_"), *memory)

    def run(self, inputs: Mapping[str, NDArray[Any]], cache: CpuKVCache) -> dict[str, NDArray[Any]]:
        """Run the graph, ignoring any inputs that it lacks. Return its outputs without their batch axis."""
        if cache is not self._bound_cache():
            self._bind(cache.graph_inputs)
            self._bound_cache = weakref.ref(cache)
        for name, array in inputs.items():
            if name in self._inputs:
                self._binding.bind_cpu_input(name, array)
        for name in self._outputs:
            self._binding.bind_output(name)  # anew for each pass, since the shapes change
        self._session.run_with_iobinding(self._binding)
        outputs = self._binding.get_outputs_as_ortvaluevector()
        first = len(outputs) - len(self._outputs)  # the cache's outputs, if any, were bound before these
        return {name: outputs[index].numpy()[0] for index, name in enumerate(self._outputs, first)}


def _fits(array: NDArray[Any], sizes: Sequence[int | str | None]) -> bool:
    """Tell whether the array has every size that the graph fixes."""
    return all(wanted == size for wanted, size in zip(sizes, array.shape, strict=False) if type(wanted) is int)
