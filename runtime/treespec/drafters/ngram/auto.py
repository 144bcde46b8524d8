"""The n-gram drafter of `--tree auto`. This module only converts data: native/auto.cpp has the algorithm.

It is in C++ because in Python a tree of 32 nodes takes as long to draft as a GPU takes to verify it.
"""

import ctypes
import struct
import weakref
from collections.abc import Sequence
from ctypes import c_char_p, c_double, c_int
from typing import Any

import numpy as np

from treespec.backends.base import Logits
from treespec.core.beam_search import BeamSearchResult
from treespec.core.tree import Tree
from treespec.drafters.base import Draft, Limits, TreePredictions, Verification
from treespec.drafters.ngram.warm_table import WIDTH, WarmTable
from treespec.utils.arrays import Floats

MAX_RECYCLED_NGRAMS = 60_000  # beyond this many, the older half of the recycled logits is forgotten

NeuralResult = BeamSearchResult | TreePredictions

_MAX_NODES = 128
# The library's `Limits`: nodes, depth, branches and min_probability, and then the noise's seed, position and scale.
_LIMITS = struct.Struct("iiidQid")


class _Tree(ctypes.Structure):
    _fields_ = (("integers", c_int * _MAX_NODES * 4), ("probabilities", c_double * _MAX_NODES))


class _BeamSearchResult(ctypes.Structure):
    _fields_ = (*((name, c_char_p) for name in ("ids", "log_probs", "chosen", "tree")), ("shape", c_int * 3))


class NgramTables:
    """All that the drafter learns: recycled logits, and the weights of its probability model.

    A model's sequences share one, so learning carries over from one request to the next. It is never written to disk.
    """

    def __init__(self, library: ctypes.CDLL, warm_table: WarmTable, max_ngrams: int = MAX_RECYCLED_NGRAMS) -> None:
        # Each reshape checks a size that the library relies on.
        count, calibration = len(warm_table.keys), None
        if warm_table.weights.size:
            both = np.array([warm_table.weights, warm_table.experience], np.float64)
            calibration = both.reshape(2, library.treespec_feature_count()).tobytes()
        arrays = (
            warm_table.keys.astype(np.int64).reshape(count),
            warm_table.counts.astype(np.int32).reshape(count),
            warm_table.tokens.astype(np.int32).reshape(count, WIDTH),
            warm_table.shares.astype(np.float32).reshape(count, WIDTH),
        )
        self.library = library
        self.handle = library.treespec_create_tables(max_ngrams, calibration, count, *(a.tobytes() for a in arrays))
        weakref.finalize(self, library.treespec_destroy_tables, self.handle).atexit = False
        self.spare_buffers: list[_DraftBuffer] = []

    def calibration(self) -> tuple[Floats, Floats]:
        """Return the probability model's present weights, and their AdaGrad accumulators."""
        both = np.empty((2, self.library.treespec_feature_count()))
        self.library.treespec_read_calibration(self.handle, both.ctypes.data)
        return both[0], both[1]


class _DraftBuffer:
    """Memory for the library's `Draft`, which is a `_Tree` followed by the prediction that was made at each node."""

    def __init__(self, library: ctypes.CDLL) -> None:
        memory = np.empty(library.treespec_draft_size(), np.uint8)
        tree, self.address = _Tree.from_buffer(memory.data), memory.ctypes.data
        # In the order of Tree's fields. A memoryview turns into a list faster than a ctypes array does.
        tokens, parents, depths, sources = (memoryview(each).cast("B").cast("i") for each in tree.integers)
        self.columns = tokens, parents, depths, memoryview(tree.probabilities).cast("B").cast("d"), sources


class _DraftState:
    """Holds a buffer for as long as its draft lives. Buffers are reused, since a new one costs page faults."""

    __slots__ = ("_spare", "buffer")

    def __init__(self, tables: NgramTables) -> None:
        self._spare = tables.spare_buffers
        self.buffer = self._spare.pop() if self._spare else _DraftBuffer(tables.library)

    def __del__(self) -> None:
        self._spare.append(self.buffer)


class AutoDrafter:
    needs_prompt_logits = True

    def __init__(self, tables: NgramTables) -> None:
        self._tables, self._library = tables, tables.library

    def begin(self, prompt: Sequence[int], num_cached: int) -> int:
        self._prompt_length = len(prompt)
        self._text = self._library.treespec_create_text(_pack(prompt), len(prompt))
        weakref.finalize(self, self._library.treespec_destroy_text, self._text).atexit = False
        return num_cached

    def observe_prompt(self, start: int, logits: Logits) -> None:
        assert 0 <= start <= self._prompt_length - len(logits.ids)
        self._library.treespec_observe_prompt(self._tables.handle, self._text, start, *_pack_logits(logits))

    def extend(self, tokens: Sequence[int]) -> None:
        self._library.treespec_extend_text(self._text, _pack(tokens), len(tokens))

    def propose(self, limits: Limits, neural: Sequence[NeuralResult] = ()) -> Draft:
        """Propose a tree. Each node also weighs the first of a neural drafter's results that has a beam for it."""
        noise, depth = limits.noise, min(limits.depth, _MAX_NODES)
        noise_fields = (noise.seed % 2**64, noise.position, noise.scale) if noise else (0, 0, 0)
        packed = _LIMITS.pack(limits.nodes, depth, limits.branches, limits.min_probability, *noise_fields)
        results = (_BeamSearchResult * len(neural))(*map(_pack_result, neural)) if neural else None
        state = _DraftState(self._tables)
        size = self._library.treespec_propose(
            self._tables.handle, self._text, packed, results, len(neural), state.buffer.address
        )
        columns: list[Any] = [column[:size].tolist() for column in state.buffer.columns]
        return Draft(Tree(*columns), state)

    def observe(self, draft: Draft, verification: Verification) -> None:
        tree, logits, path, tokens = verification
        assert len(tree) == len(logits.ids) <= _MAX_NODES and len(path) == len(tokens)
        predictions = (draft.state.buffer.address, len(draft.tree.tokens)) if draft.state else (None, 0)
        nodes, steps = _pack(tree.tokens + tree.parents), _pack([*path, *tokens])
        self._library.treespec_observe(
            self._tables.handle, self._text, *predictions, nodes, steps, len(path), *_pack_logits(logits)
        )

    def close(self) -> None:
        pass


def _pack_result(result: NeuralResult) -> _BeamSearchResult:
    ids, log_probs = result.ids, result.log_probs
    assert ids.dtype == np.int32 and log_probs.dtype == np.float32 and log_probs.shape == ids.shape
    if isinstance(result, TreePredictions):
        assert len(result.tokens) == len(result.parents) == len(ids)
        tree = _pack(result.tokens + result.parents)
        return _BeamSearchResult(ids.tobytes(), log_probs.tobytes(), None, tree, (1, *ids.shape))
    chosen = result.chosen
    assert chosen is None or (chosen.dtype == np.int32 and chosen.shape == ids.shape[:2])
    packed_chosen = None if chosen is None else chosen.tobytes()
    return _BeamSearchResult(ids.tobytes(), log_probs.tobytes(), packed_chosen, None, ids.shape)


def _pack(integers: Sequence[int]) -> bytes:
    return struct.pack(f"{len(integers)}i", *integers)


def _pack_logits(logits: Logits) -> tuple[bytes | int, ...]:
    ids, values = np.asarray(logits.ids, np.int32), np.asarray(logits.values, np.float32)
    assert ids.shape == values.shape
    return ids.tobytes(), values.tobytes(), *ids.shape
