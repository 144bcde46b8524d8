"""The CPU backend. It launches treespec's kernels directly if it can, and otherwise runs an ONNX graph."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from treespec.backends.base import Batch, BlockLogits, Logits, TreeBatch
from treespec.backends.cpu.direct import DirectExecutor
from treespec.backends.cpu.executor import Executor, PassInputs
from treespec.backends.cpu.graphs import GraphExecutor, Operators
from treespec.backends.cpu.initializers import read_initializers
from treespec.backends.cpu.kv_cache import CpuKVCache
from treespec.backends.cpu.lowering import UnsupportedModelError
from treespec.backends.cpu.native import KERNELS_VARIABLE, STOCK, NativeOperators, kernels_for
from treespec.backends.cpu.stock import StockOperators
from treespec.backends.cpu.threads import CpuThreads
from treespec.backends.draft_tokens import DraftTokens
from treespec.backends.embedding import Embedding
from treespec.backends.kv_cache import KVCache
from treespec.backends.logits import HostLogits
from treespec.bundle.manifest import Bundle
from treespec.bundle.schema import DRAFTER, TARGET
from treespec.bundle.weights_file import WeightsFile
from treespec.core.beam_search import BeamSearchConfig
from treespec.core.layers import MAX_RING_PENDING
from treespec.core.options import MAX_BLOCK_LENGTH
from treespec.core.tree import parents_of
from treespec.errors import BackendError, TreespecError
from treespec.utils.arrays import Floats


class CacheOverflowError(BackendError):
    """The model's keys or values are too large for the fp16 cache of treespec's CPU operators."""


class CpuBackend:
    name = "cpu"
    prefill_chunk = 128
    max_batch_tokens = 2048 + MAX_BLOCK_LENGTH  # not enforced, but the logits of more would take gigabytes
    buckets: Sequence[int] = ()
    max_tree_depth: int | None = None
    min_turn_s = 0.0

    def __init__(
        self,
        bundle: Bundle,
        capacity: int,
        threads: int | CpuThreads,
        kernels: str | None = None,
        graphs: Mapping[str, bytes] | None = None,
    ) -> None:
        """Load the bundle. `kernels` overrides the choice of `kernels_for`.

        `graphs` replaces each part's graph with a serialised one, whose further outputs appear in `self.outputs`.
        """
        manifest = bundle.manifest
        self.capacity = capacity
        self.outputs: Mapping[str, NDArray[Any]] = {}  # of the last forward pass
        self._drafter = manifest.block_drafter
        kernels = kernels or kernels_for(manifest)
        self._threads = CpuThreads(threads) if isinstance(threads, int) else threads
        self._operators: Operators = (
            StockOperators(manifest) if kernels == STOCK else NativeOperators(bundle, kernels, self._threads.maximum)
        )
        cache = self.new_cache()
        cache.reserve(capacity)  # so that a context too large for memory is refused now, and the shapes are checked
        if cache.ring:
            self.max_batch_tokens = MAX_RING_PENDING
        self._weights = WeightsFile(bundle)
        self._executor = self._open_executor(bundle, cache, graphs or {})
        self.max_sequences = self.prefill_chunk if isinstance(self._executor, DirectExecutor) else 1
        tables = {part: manifest.embedding_of(part) for part in manifest.parts}
        opened = {name: Embedding(bundle, name) for name in {*tables.values(), *manifest.lookups(TARGET)}}
        self._embed = {part: opened[name] for part, name in tables.items()}
        self._lookups = {name: opened[name] for name in manifest.lookups(TARGET)}
        self._draft_tokens = DraftTokens.of(bundle) if self._drafter else None
        self._is_assistant = bool(manifest.mtp and manifest.mtp.family == "assistant")

    def _open_executor(self, bundle: Bundle, cache: CpuKVCache, graphs: Mapping[str, bytes]) -> Executor:
        floats = read_initializers(bundle.manifest, self._weights)
        if isinstance(self._operators, NativeOperators) and bundle.manifest.layers and not graphs:
            with suppress(UnsupportedModelError):
                return DirectExecutor(bundle.manifest, self._operators, floats, self._threads)
        return GraphExecutor(bundle, self._operators, floats, cache, self._threads.maximum, graphs)

    def new_cache(self) -> CpuKVCache:
        return self._operators.new_cache(self.capacity, self.capacity + (self._drafter.rows if self._drafter else 0))

    def forward(self, batch: Batch | TreeBatch, cache: KVCache) -> HostLogits:
        assert isinstance(cache, CpuKVCache)
        inputs = self._make_inputs(batch, cache)
        outputs = self._run(TARGET, inputs, cache)
        if not np.isfinite(outputs["top_logits"]).all():
            _erase(cache, len(cache.tokens) + len(inputs.positions))
            raise BackendError(
                "The model produced logits that are not finite. Check the checkpoint and export it again."
            )
        cache.add_pending(inputs.tokens, inputs.positions[len(cache.pending_tokens) :], inputs.mask)
        return HostLogits(outputs["top_ids"], outputs["top_logits"], outputs["logits"], batch.temperature)

    def forward_many(self, batches: Sequence[tuple[Batch | TreeBatch, KVCache]]) -> list[Logits | TreespecError]:
        if (shared := self._forward_together(batches)) is not None:
            return [*shared]
        # A failed pass does not say whose fault it was. It has written only uncommitted slots, so each batch can run
        # again alone.
        results: list[Logits | TreespecError] = []
        for batch, cache in batches:
            try:
                results.append(self.forward(batch, cache))
            except TreespecError as error:
                results.append(error)
        return results

    def _forward_together(self, batches: Sequence[tuple[Batch | TreeBatch, KVCache]]) -> list[HostLogits] | None:
        """Run the batches in one pass. Return None if anything goes wrong for any of them."""
        assert isinstance(self._executor, DirectExecutor)
        # The output head can skip only the pass's first rows, so the batch that can spare the most goes first.
        order = sorted(range(len(batches)), key=lambda index: -batches[index][0].logits_start)
        ordered = [(batches[index][0], cast(CpuKVCache, batches[index][1])) for index in order]
        try:
            self._weights.require_unchanged()
            inputs = [(self._make_inputs(batch, cache), cache) for batch, cache in ordered]
            outputs = self._executor.run_many(TARGET, inputs)
        except (RuntimeError, TreespecError):
            return None
        ids, values, full = outputs["top_ids"], outputs["top_logits"], outputs["logits"]
        if not np.isfinite(values).all():
            return None
        logits, skipped, end = {}, inputs[0][0].logits_start, 0  # the outputs lack the pass's first `skipped` rows
        for index, (each, cache) in zip(order, inputs, strict=True):
            start, end = end, end + len(each.tokens)
            rows = slice(start + each.logits_start - skipped, end - skipped)
            logits[index] = HostLogits(ids[rows], values[rows], full[rows], batches[index][0].temperature)
            cache.add_pending(each.tokens, each.positions[len(cache.pending_tokens) :], each.mask)
        return [logits[index] for index in range(len(batches))]

    def _make_inputs(self, batch: Batch | TreeBatch, cache: CpuKVCache) -> PassInputs:
        """Convert a batch for the executor, and make room for it in the cache."""
        tokens, positions, mask = batch.as_lists()
        positions = cache.pending_positions + positions
        assert len(cache.tokens) + len(positions) <= self.capacity
        cache.begin_pass(len(tokens))
        cache.occupy(len(cache.tokens) + len(positions))
        parents = []
        if cache.state:
            parents = parents_of(cache.pending_masks + mask)
            cache.reserve_log(len(positions), len(cache.pending_tokens))
        embeddings, lookups = self._embed[TARGET](tokens), {name: rows(tokens) for name, rows in self._lookups.items()}
        return PassInputs(tokens, embeddings, positions, mask, batch.logits_start, batch.reduced_head, parents, lookups)

    def forward_mtp(self, batch: TreeBatch, cache: KVCache) -> HostLogits:
        assert isinstance(cache, CpuKVCache) and cache.state and not cache.pending_tokens
        tree, (tokens, _, mask) = batch.tree, batch.as_lists()
        assert len(cache.tokens) + len(tree) <= self.capacity
        cache.occupy(len(cache.tokens) + len(tree))
        cache.reserve_log(len(tree), batch.first)
        positions = [batch.start + (0 if self._is_assistant else depth) for depth in tree.depths]
        embeddings = self._embed[DRAFTER](tokens)
        inputs = PassInputs(tokens, embeddings, positions, mask, batch.logits_start, batch.reduced_head, tree.parents)
        outputs = self._run(DRAFTER, inputs, cache)
        ids, values, full = (outputs[DRAFTER + name] for name in ("top_ids", "top_logits", "logits"))
        return HostLogits(ids, values, full, batch.temperature)

    def draft(self, root: int, search: BeamSearchConfig, cache: KVCache) -> BlockLogits:
        """Run the block drafter. The block is only as long as the search is deep, since on a CPU every token costs."""
        assert self._drafter and isinstance(cache, CpuKVCache) and not cache.pending_tokens
        size = self._drafter.first_row + search.depth
        tokens, start = [root] + [self._drafter.mask_token] * (size - 1), len(cache.tokens)
        positions, mask = list(range(start, start + size)), [(1 << size) - 1] * size
        cache.occupy(start + size)
        inputs = PassInputs(tokens, self._embed[DRAFTER](tokens), positions, mask, 0, search.reduced_head)
        outputs = self._run(DRAFTER, inputs, cache)
        if search.beams and self._drafter.correction != "none":
            self._threads.dismiss()  # the correction head runs on ONNX Runtime's threads
        ids, values, logsumexps, full, hidden = (
            outputs[DRAFTER + name] for name in ("top_ids", "top_logits", "log_totals", "logits", "hidden")
        )

        def by_token(depth: int) -> Floats:
            return self._draft_tokens.spread(full[depth]) if self._draft_tokens else full[depth]

        return BlockLogits(ids.astype(np.int32), values, logsumexps[:, 0], by_token, lambda: hidden, None)

    def _run(self, part: str, inputs: PassInputs, cache: CpuKVCache) -> Mapping[str, NDArray[Any]]:
        # On a processor for which ONNX Runtime has no packed format, its matrices stay mapped from the file.
        self._weights.require_unchanged()
        try:
            self.outputs = self._executor.run(part, inputs, cache)
        except RuntimeError as error:
            # An MTP head writes only its own uncommitted slots, and its failure must not cost the target's text.
            is_mtp = part == DRAFTER and not self._drafter
            if not is_mtp and cache.has_overflowed(end := len(cache.tokens) + len(inputs.positions)):
                _erase(cache, end)
                raise CacheOverflowError(
                    "This model's keys or values overflow fp16, in which treespec's CPU operators cache them. "
                    f"Set {KERNELS_VARIABLE}={STOCK}, which is slower."
                ) from None
            raise BackendError(
                f"A forward pass failed: {error}. If memory is short, choose a smaller model or context."
            ) from None
        return self.outputs

    def close(self) -> None:
        self._threads.close()
        del self._executor, self._operators, self._embed, self._lookups, self._weights, self.outputs


def _erase(cache: CpuKVCache, slots: int) -> None:
    """Empty a cache after a failed pass. A NaN left in it would spoil even the tokens that do not attend to it."""
    cache.overwrite(slots, 0)
    cache.truncate(0)
    cache.free_log()
