"""The backend for ONNX Runtime's CPU provider, with treespec's operators or with the provider's own."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from treespec.backends.base import FILLER_TOKEN, Batch, BlockLogits, TreeBatch
from treespec.backends.cpu.native import KERNELS_VARIABLE, STOCK, NativeOperators, kernels_for
from treespec.backends.cpu.stock import StockOperators
from treespec.backends.embedding import Embedding
from treespec.backends.logits import HostLogits
from treespec.backends.ort import open_cpu_session
from treespec.bundle.manifest import DRAFTER, NATIVE, TARGET, Bundle, graph_file
from treespec.core.beam_search import BeamSearchConfig
from treespec.core.options import MAX_BLOCK_LENGTH
from treespec.errors import TreespecError
from treespec.utils.arrays import Bools, Ints
from treespec_cpu import OVERFLOW

_PASS_INPUTS = ("embeddings", "first_scored", "positions", "slots", "mask", "window_mask", "layout", "visible")


class CacheOverflowError(TreespecError):
    pass


class Operators(Protocol):
    """What the two sets of operators lay out differently."""

    graphs: str  # the name of their graph files
    library: Path | None

    def resident(self, name: str) -> NDArray[Any] | None:
        """A graph's input that is the same memory in every pass."""

    def attention_inputs(self, part: str, committed: int, positions: Ints, visible: Bools) -> dict[str, NDArray[Any]]:
        """`positions` are those of the pending and the new rows."""

    def move(self, source: int, destination: int) -> None:
        """Copy a slot, in every cache."""

    def overwrite(self, count: int, value: float) -> None:
        """Set the first slots, and perhaps some after them."""


class CpuBackend:
    name = "cpu"
    prefill_chunk = 128
    max_batch_tokens = 2048 + MAX_BLOCK_LENGTH  # not enforced, but the logits of more would take gigabytes
    buckets: Sequence[int] = ()
    max_tree_depth: int | None = None

    def __init__(self, bundle: Bundle, capacity: int, threads: int, graphs: str | None = None) -> None:
        """`graphs` names a variant, with further `outputs`. Unless it ends in NATIVE, its operators are stock."""
        manifest = bundle.manifest
        self.capacity = capacity
        self.committed: list[int] = []
        self.outputs: dict[str, NDArray[Any]] = {}
        self._drafter = manifest.block_drafter
        self._pending: list[int] = []
        self._pending_positions: Ints = np.zeros(0, np.int64)
        slots, kernels = capacity + (self._drafter.rows if self._drafter else 0), kernels_for(manifest)
        graphs = graphs or ("cpu" if kernels == STOCK else NATIVE)
        self._operators: Operators = (
            NativeOperators(bundle, slots, kernels, threads, graphs)
            if graphs.endswith(NATIVE)
            else StockOperators(manifest, slots, graphs)
        )
        self._graphs = {part: _Graph(bundle, part, self._operators, threads) for part in manifest.parts}
        self._embed = {TARGET: Embedding(bundle)}
        if self._drafter:
            self._embed[DRAFTER] = Embedding(bundle, self._drafter.embedding)

    def run(self, rows: Batch | TreeBatch) -> HostLogits:
        positions = np.concatenate([self._pending_positions, rows.positions])
        end = len(self.committed) + len(positions)
        assert end <= self.capacity
        outputs = self._run(TARGET, rows.tokens, positions, rows.attention_mask, rows.logits_start)
        if not np.isfinite(outputs["top_logits"]).all():
            self._operators.overwrite(end, 0)  # it would spoil even rows that do not see it
            self.rewind(0)
            raise TreespecError(
                "The model produced logits that are not finite. Check the checkpoint and export it again."
            )
        self._pending, self._pending_positions = self._pending + rows.tokens.tolist(), positions
        return HostLogits(outputs["top_ids"], outputs["top_logits"], outputs["logits"], rows.temperature)

    def draft(self, root: int, search: BeamSearchConfig) -> BlockLogits:
        """A shallower search gets a shorter block, since here every row costs."""
        assert self._drafter and not self._pending
        size = self._drafter.first_row + search.depth
        tokens = np.array([root] + [self._drafter.mask_token] * (size - 1))
        outputs = self._run(DRAFTER, tokens, len(self.committed) + np.arange(size), np.ones((size, size), np.bool_), 0)
        ids, logits, logsumexps, full, hidden = (
            outputs[DRAFTER + name] for name in ("top_ids", "top_logits", "log_totals", "logits", "hidden")
        )
        return BlockLogits(ids.astype(np.int32), logits, logsumexps[:, 0], full.__getitem__, lambda: hidden, None)

    def _run(
        self, part: str, tokens: Ints, positions: Ints, visible: Bools, logits_start: int
    ) -> dict[str, NDArray[Any]]:
        inputs = self._operators.attention_inputs(part, len(self.committed), positions, visible)
        inputs |= {"embeddings": self._embed[part](tokens)[None], "first_scored": np.array([logits_start], np.int64)}
        if len(tokens) == self.prefill_chunk:
            self._embed[part].release()
        self.outputs = self._graphs[part].run(inputs)
        return self.outputs

    def keep(self, path: Sequence[int]) -> None:
        start = len(self.committed)
        # Keys were rotated for their position, which is the slot they move to. Sources never lie before their
        # destinations, so copying in order overwrites nothing that is still needed.
        for destination, source in enumerate(path):
            if destination != source:
                self._operators.move(start + source, start + destination)
        self.committed += [self._pending[row] for row in path]
        self._drop_pending()

    def rewind(self, length: int) -> None:
        del self.committed[length:]
        self._drop_pending()

    def _drop_pending(self) -> None:
        self._pending, self._pending_positions = [], self._pending_positions[:0]

    def fill(self, length: int) -> None:
        self.rewind(0)
        self._operators.overwrite(length, 0.01)  # untouched pages would all be one page, and too quick to read
        self.committed += [FILLER_TOKEN] * length

    def close(self) -> None:
        del self._graphs, self._operators, self._embed, self.outputs


class _Graph:
    """A session with its resident inputs bound."""

    def __init__(self, bundle: Bundle, part: str, operators: Operators, threads: int) -> None:
        self._session = open_cpu_session(bundle.folder / graph_file(operators.graphs, part), threads, operators.library)
        self._inputs = {graph_input.name: graph_input.shape for graph_input in self._session.get_inputs()}
        self._outputs = [output.name for output in self._session.get_outputs() if "present_" not in output.name]
        self._binding = self._session.io_binding()
        for name, sizes in self._inputs.items():
            if name.removeprefix(part) in _PASS_INPUTS:
                continue
            array = operators.resident(name)
            if array is None or any(
                want != size for want, size in zip(sizes, array.shape, strict=False) if type(want) is int
            ):
                raise TreespecError(
                    f"The manifest of {bundle.folder} is damaged: its shape is not the graph's. Export again."
                )
            memory = ("cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
            self._binding.bind_input(name, *memory)
            if name.startswith("past_"):  # one address for both makes attention write in place
                self._binding.bind_output(name.replace("past_", "present_"), *memory)

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """Inputs that the graph lacks are left out. The outputs lose their first axis."""
        for name, array in inputs.items():
            if name in self._inputs:
                self._binding.bind_cpu_input(name, array)
        for name in self._outputs:
            self._binding.bind_output(name)  # anew for each pass, since the shapes change
        try:
            self._session.run_with_iobinding(self._binding)
        except RuntimeError as error:
            if OVERFLOW in str(error):
                raise CacheOverflowError(
                    f"This model's {OVERFLOW}, in which treespec's CPU operators cache them. "
                    f"Set {KERNELS_VARIABLE}={STOCK}, which is slower."
                ) from None
            raise TreespecError(
                f"ONNX Runtime failed in a pass: {error}. If memory is short, choose a smaller model or context."
            ) from None
        outputs = self._binding.get_outputs_as_ortvaluevector()
        first = len(outputs) - len(self._outputs)  # any caches were bound before them
        return {name: outputs[index].numpy()[0] for index, name in enumerate(self._outputs, first)}
