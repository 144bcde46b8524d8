"""Running a forward pass as a program, which launches treespec's CPU kernels without ONNX Runtime.

ONNX Runtime spends microseconds on each node and on waking its threads, which is half of a small model's pass.
"""

import struct
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treespec.backends.base import DRAFT_LOGITS, TOP_LOGITS
from treespec.backends.cpu.executor import PassInputs
from treespec.backends.cpu.kv_cache import CpuKVCache
from treespec.backends.cpu.lowering import lower_part
from treespec.backends.cpu.native import NativeKVCache, NativeOperators
from treespec.backends.cpu.recurrent_state import NativeRecurrentState
from treespec.backends.cpu.reduced_head import CpuReducedHead
from treespec.backends.cpu.threads import CpuThreads
from treespec.bundle.schema import DRAFT_TOKEN_IDS, DRAFTER, Manifest
from treespec.utils.arrays import Floats, Ints
from treespec_cpu import MAX_SLOTS
from treespec_cpu.program import Batch, Head, Pass, Program

_FIRST_ROWS = 128  # a part is lowered for batches of this many tokens, and again when a larger one comes


class DirectExecutor:
    def __init__(
        self, manifest: Manifest, operators: NativeOperators, floats: Mapping[str, Floats], threads: CpuThreads
    ) -> None:
        """`floats` are the fp32 tensors. An `UnsupportedModelError` means that the model needs its ONNX graphs."""
        self._manifest, self._variant, self._threads = manifest, operators.variant_index, threads
        self._weights: dict[str, NDArray[Any]] = {**operators.matrices, **floats}
        self._parts = {part: lower_part(manifest, part, self._weights, _FIRST_ROWS) for part in manifest.parts}
        self._draft_token_ids = floats[DRAFT_TOKEN_IDS].astype(np.int32) if DRAFT_TOKEN_IDS in floats else None

    def run(self, part: str, inputs: PassInputs, cache: CpuKVCache) -> Mapping[str, NDArray[Any]]:
        return self.run_many(part, [(inputs, cache)])

    def run_many(self, part: str, batches: Sequence[tuple[PassInputs, CpuKVCache]]) -> Mapping[str, NDArray[Any]]:
        """Run one pass over the batches of several sequences. Their rows follow each other in the outputs.

        The output head takes one stretch of rows, so it obeys only the first batch's `logits_start` and `reduced_head`.
        """
        manifest, (inputs, cache) = self._manifest, batches[0]
        assert isinstance(cache, NativeKVCache)
        rows = sum([len(each.tokens) for each, _ in batches])
        if rows > self._parts[part].rows:
            self._parts[part] = lower_part(manifest, part, self._weights, 1 << (rows - 1).bit_length())
        lowered, drafter = self._parts[part], manifest.block_drafter if part == DRAFTER else None
        row = 0
        for each, _ in batches:
            own = slice(row, row := row + len(each.tokens))
            lowered.embeddings[own] = each.embeddings
            for table, array in lowered.lookups.items():
                array[own] = each.lookups[table]
        if (scale := lowered.spec.embedding_scale) != 1:
            lowered.embeddings[:rows] *= scale

        program, first = lowered.program, min(drafter.first_row if drafter else inputs.logits_start, rows)
        if first and (split := lowered.split):
            self._launch(split.before, batches, Head(lowered.head))
            for array in split.arrays:
                array[: rows - first] = array[first:rows]
            batches = [(inputs._replace(tokens=inputs.tokens[first:], mask=inputs.mask[first:]), cache), *batches[1:]]
            program, rows, first = split.after, rows - first, 0
        head, new_head = Head(lowered.head, lowered.clusters), partial(self._new_reduced_head, part)
        token_ids: Ints | None = self._draft_token_ids if part == DRAFTER else None
        may_reduce = inputs.reduced_head and token_ids is None
        reduced = cache.reduced_head.for_pass(cache.tokens, inputs.tokens, may_reduce, new_head)
        matmul, scored = head.matmul, rows - first
        if reduced:
            reduced.apply(matmul)
            token_ids = reduced.token_ids
        count = matmul.matrix.outputs + matmul.further.outputs
        top = min(DRAFT_LOGITS if drafter else TOP_LOGITS, count)
        logits, matmul.results = _new_array((scored, count), np.float32)
        ids, head.ids = _new_array((scored, top), np.int32)
        values, head.values = _new_array((scored, top), np.float32)
        matmul.activations += 4 * first * matmul.inputs
        head.rows, head.top, head.softcap = scored, top, lowered.softcap
        if drafter:
            logsumexps, head.logsumexps = _new_array((scored, 1), np.float32)

        self._launch(program, batches, head)
        outputs = {"top_ids": ids if token_ids is None else token_ids.take(ids), "top_logits": values, "logits": logits}
        if drafter:
            outputs |= {"log_totals": logsumexps, "hidden": lowered.hidden[first:rows].copy()}
        return {part + name: array for name, array in outputs.items()}

    def _launch(self, program: Program, batches: Sequence[tuple[PassInputs, CpuKVCache]], head: Head) -> None:
        described = [_describe(*batch) for batch in batches]  # they own the memory that the pass points to
        whole = Pass((Batch * len(described))(*described), len(described), sum([batch.rows for batch in described]))
        if failure := self._threads.run(self._variant, program, whole, head):
            raise RuntimeError(failure.name.lower().replace("_", " "))

    def _new_reduced_head(self, part: str) -> CpuReducedHead:
        lowered = self._parts[part]
        return CpuReducedHead(self._weights[lowered.spec.head], lowered.head.matrix.outputs)


def _describe(inputs: PassInputs, cache: CpuKVCache) -> Batch:
    assert isinstance(cache, NativeKVCache)
    rows, uncommitted = len(inputs.tokens), len(inputs.positions)
    if len(cache.tokens) + uncommitted > min(cache.slots, MAX_SLOTS):
        raise RuntimeError("the tokens do not fit the cache")
    positions, (mask, words) = struct.pack(f"{uncommitted}i", *inputs.positions), inputs.packed_mask()
    batch = Batch(rows, len(cache.tokens), uncommitted - rows, words, positions, mask, cache.table_address)
    if inputs.parents:
        assert isinstance(cache.state, NativeRecurrentState) and uncommitted <= cache.state.rows
        batch.parents, batch.recurrent = struct.pack(f"{uncommitted}i", *inputs.parents), cache.state.pointer
    return batch


def _new_array(shape: tuple[int, int], dtype: type) -> tuple[NDArray[Any], int]:
    """Return an uninitialized array and its address."""
    array: NDArray[Any] = np.empty(shape, dtype)
    return array, array.__array_interface__["data"][0]
