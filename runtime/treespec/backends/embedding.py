"""Looking tokens up in the weights file, outside any graph, so that graphs can share one table."""

import numpy as np

from treespec.bundle.manifest import Bundle
from treespec.bundle.weights_file import WeightsFile
from treespec.utils.arrays import Floats, Ints

_CACHE_BYTES = 16 << 20


class Embedding:
    """A table whose rows are read as they are needed, and then cached. A text uses few of a vocabulary's tokens."""

    def __init__(self, bundle: Bundle, name: str | None = None) -> None:
        """Open the target's embedding, or the matrix that `name` gives."""
        stored = bundle.manifest.tensors[name or bundle.manifest.embedding]
        self._file, self._offset, (vocab, hidden) = WeightsFile(bundle), stored.offset, stored.shape
        dtype = np.dtype({"fp32": np.float32, "fp16": np.float16, "int8": np.int8}[stored.encoding])
        self._row_bytes = hidden * dtype.itemsize
        self._rows = np.empty((min(vocab, _CACHE_BYTES // self._row_bytes + 1), hidden), dtype)
        self._indices: dict[int, int] = {}  # each cached token's index in `_rows`
        scales = np.ones((vocab, 1), np.float16)
        if stored.scales_offset is not None:
            self._file.read([(stored.scales_offset, scales)])
        self._scales = scales.astype(np.float32)

    def __call__(self, tokens: Ints | list[int], out: Floats | None = None) -> Floats:
        # For a tree's few tokens, Python's containers are faster than arrays.
        wanted = tokens if isinstance(tokens, list) else tokens.tolist()
        if missing := set(wanted).difference(self._indices):
            self._read_rows(missing, wanted)
        rows = self._rows.take([self._indices[token] for token in wanted], axis=0)
        vectors: Floats = np.multiply(rows, self._scales.take(tokens, axis=0), out=out)
        return vectors

    def _read_rows(self, missing: set[int], wanted: list[int]) -> None:
        """Add the missing tokens' rows to the cache. If they do not fit, fill it anew with those that are wanted."""
        if len(self._indices) + len(missing) > len(self._rows):
            self._indices, missing = {}, set(wanted)
            if len(missing) > len(self._rows):
                self._rows = np.empty((len(missing), self._rows.shape[1]), self._rows.dtype)
        added = {token: index for index, token in enumerate(missing, len(self._indices))}
        self._file.read([(self._offset + token * self._row_bytes, self._rows[index]) for token, index in added.items()])
        self._indices |= added
