"""Looking tokens up in the weights file, outside any graph, so that graphs can share one table."""

import mmap
import sys
from typing import cast

import numpy as np

from treespec.bundle.manifest import WEIGHTS, Bundle
from treespec.utils.arrays import Floats, Ints


class Embedding:
    def __init__(self, bundle: Bundle, name: str | None = None) -> None:
        """Map the target's embedding, or the matrix that `name` gives."""
        stored = bundle.manifest.tensors[name or bundle.manifest.embedding]
        path, (vocab, hidden) = bundle.folder / WEIGHTS, stored.shape
        dtype = {"fp32": np.float32, "fp16": np.float16, "int8": np.int8}[stored.encoding]
        self._mapped = np.memmap(path, dtype, "r", stored.offset, (vocab, hidden))
        self._rows = np.asarray(self._mapped)
        self._scales = np.ones(vocab, np.float32)
        if stored.scales_offset is not None:
            self._scales = np.fromfile(path, np.float16, vocab, offset=stored.scales_offset).astype(np.float32)

    def __call__(self, tokens: Ints, out: Floats | None = None) -> Floats:
        vectors: Floats = np.multiply(self._rows[tokens], self._scales[tokens, None], out=out)
        return vectors

    def release(self) -> None:
        """Unmap the pages that lookups have touched. Each lookup maps the neighbouring pages too, so they add up."""
        if sys.platform != "win32":
            cast(mmap.mmap, self._mapped.base).madvise(mmap.MADV_DONTNEED)
