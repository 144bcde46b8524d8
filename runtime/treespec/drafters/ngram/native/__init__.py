"""`AutoDrafter`, compiled. In Python a tree of 32 nodes takes as long as a GPU's pass over it."""

import ctypes
import struct
import weakref
from collections.abc import Sequence
from ctypes import c_char_p, c_double, c_int, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from treespec.backends.base import Logits
from treespec.core.beam_search import BeamSearchResult
from treespec.core.tree import Tree
from treespec.drafters.base import Limits
from treespec.drafters.ngram import features
from treespec.drafters.ngram.auto import LIVE_KEYS
from treespec.drafters.ngram.blend import INITIAL_WEIGHTS
from treespec.drafters.ngram.recycled import WIDTH
from treespec.drafters.ngram.warm_table import WarmTable
from treespec_cpu.library import library_path

SOURCE = Path(__file__).with_name("auto.cpp")

_MOST_NODES = 128
_ROWS = [c_char_p, c_char_p, c_int, c_int]
_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "create": (c_void_p, [c_int, c_char_p, c_char_p, c_int, *[c_char_p] * 4]),
    "destroy": (None, [c_void_p]),
    "begin": (None, [c_void_p, c_char_p, c_int]),
    "observe_prompt": (None, [c_void_p, c_int, *_ROWS]),
    "extend": (None, [c_void_p, c_char_p, c_int]),
    "propose": (c_int, [c_void_p, c_char_p, c_void_p, c_int, c_void_p]),
    "observe": (None, [c_void_p, c_char_p, c_char_p, c_int, *_ROWS]),
}
# The library's `Limits`: nodes, depth, branches and floor, and then the noise's seed, position and scale.
_LIMITS = struct.Struct("iiidQid")


class _Tree(ctypes.Structure):
    _fields_ = (("integers", c_int * _MOST_NODES * 4), ("probabilities", c_double * _MOST_NODES))


class _Lattice(ctypes.Structure):
    _fields_ = (*((name, c_char_p) for name in ("ids", "log_probs", "chosen")), ("shape", c_int * 3))


@cache
def load_library() -> ctypes.CDLL | None:
    """None if the install could not build it."""
    try:
        library = ctypes.CDLL(str(library_path(SOURCE)))
    except OSError:
        return None
    for name, (result, parameters) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library


class NativeAutoDrafter:
    reads_prompt = True

    def __init__(self, library: ctypes.CDLL, warm_table: WarmTable, live_keys: int = LIVE_KEYS) -> None:
        arrays, count = warm_table.arrays, len(warm_table.arrays["keys"])
        # Reshaping checks the sizes that the library relies on.
        calibration = np.array([arrays["weights"], arrays["experience"]], np.float64).reshape(2, features.COUNT)
        layout = {
            "keys": (np.int64, 1),
            "counts": (np.int32, 1),
            "tokens": (np.int32, WIDTH),
            "shares": (np.float32, WIDTH),
        }
        table = [arrays[name].astype(dtype).reshape(count, width).tobytes() for name, (dtype, width) in layout.items()]
        weights = calibration.tobytes(), np.array(INITIAL_WEIGHTS, np.float64).tobytes()
        self._library, self._handle = library, library.create(live_keys, *weights, count, *table)
        weakref.finalize(self, library.destroy, self._handle).atexit = False  # another thread may still be drafting
        self._tree = tree = _Tree()
        # In the order of Tree's fields. A memoryview turns into a list faster than a ctypes array does.
        tokens, parents, depths, sources = (memoryview(each).cast("B").cast("i") for each in tree.integers)
        self._columns = tokens, parents, depths, memoryview(tree.probabilities).cast("B").cast("d"), sources

    def begin(self, prompt: Sequence[int], cached: int) -> int:
        self._prompt_length = len(prompt)
        self._library.begin(self._handle, _packed(prompt), len(prompt))
        return cached

    def observe_prompt(self, start: int, scores: Logits) -> None:
        assert 0 <= start <= self._prompt_length - len(scores.ids)
        self._library.observe_prompt(self._handle, start, *_rows(scores))

    def extend(self, tokens: Sequence[int]) -> None:
        self._library.extend(self._handle, _packed(tokens), len(tokens))

    def propose(self, limits: Limits, lattices: Sequence[BeamSearchResult] = ()) -> Tree:
        noise, depth = limits.noise, min(limits.depth, _MOST_NODES)
        draws = (noise.seed % 2**64, noise.position, noise.scale) if noise else (0, 0, 0)
        packed = _LIMITS.pack(limits.nodes, depth, limits.branches, limits.floor, *draws)
        guesses = (_Lattice * len(lattices))(*map(_lattice, lattices)) if lattices else None
        size = self._library.propose(self._handle, packed, guesses, len(lattices), ctypes.addressof(self._tree))
        columns: list[Any] = [column[:size].tolist() for column in self._columns]
        return Tree(*columns)

    def observe(self, tree: Tree, scores: Logits, path: Sequence[int], tokens: Sequence[int]) -> None:
        assert len(tree) == len(scores.ids) <= _MOST_NODES and len(path) == len(tokens)
        nodes, walk = _packed(tree.tokens + tree.parents), _packed([*path, *tokens])
        self._library.observe(self._handle, nodes, walk, len(path), *_rows(scores))


def _lattice(lattice: BeamSearchResult) -> _Lattice:
    ids, log_probs, chosen = lattice.ids, lattice.log_probs, lattice.chosen
    assert ids.dtype == np.int32 and log_probs.dtype == np.float32 and log_probs.shape == ids.shape
    assert chosen is None or (chosen.dtype == np.int32 and chosen.shape == ids.shape[:2])
    return _Lattice(ids.tobytes(), log_probs.tobytes(), None if chosen is None else chosen.tobytes(), ids.shape)


def _packed(integers: Sequence[int]) -> bytes:
    return struct.pack(f"{len(integers)}i", *integers)


def _rows(scores: Logits) -> tuple[bytes | int, ...]:
    ids, logits = np.asarray(scores.ids, np.int32), np.asarray(scores.values, np.float32)
    assert ids.shape == logits.shape
    return ids.tobytes(), logits.tobytes(), *ids.shape
