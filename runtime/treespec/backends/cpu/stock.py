"""The cache and masks of ONNX Runtime's own operators."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treespec.backends.cpu.pages import cache_zeros
from treespec.bundle.manifest import Manifest
from treespec.utils.arrays import Bools, Ints

_HIDDEN = np.float32(-1e30)  # finite, so that a fully hidden stretch of keys cannot make a NaN


class StockOperators:
    library: Path | None = None

    def __init__(self, manifest: Manifest, slots: int, graphs: str) -> None:
        self.graphs, self._window = graphs, manifest.window
        self._caches = {
            part: cache_zeros((shape.layers, 2, 1, shape.kv_heads, slots, shape.head_dim), np.float32)
            for part, shape in manifest.parts.items()
        }

    def resident(self, name: str) -> NDArray[Any] | None:
        kind, _, place = name.partition(".")
        part, layer = place.rstrip("0123456789"), place.rpartition(".")[2]
        if kind not in ("past_keys", "past_values") or int(layer) >= len(self._caches.get(part, ())):
            return None
        array: NDArray[Any] = self._caches[part][int(layer), int(kind == "past_values")]
        return array

    def attention_inputs(self, part: str, committed: int, positions: Ints, visible: Bools) -> dict[str, NDArray[Any]]:
        rows, slots = len(visible), committed + len(positions)
        mask = np.zeros((1, 1, rows, slots), np.float32)  # attention adds it to its scores
        mask[0, 0, :, committed:][~visible] = _HIDDEN
        inputs: dict[str, NDArray[Any]] = {"positions": positions[-rows:].astype(np.int64)}
        inputs["slots"] = np.array([slots], np.int32)
        if self._window is None:
            return {**inputs, f"{part}mask": mask}
        # By position, not by slot: a node's slot lies further out than its position.
        too_old = positions[-rows:, None] - np.concatenate([np.arange(committed), positions]) >= self._window
        return {**inputs, f"{part}mask": mask, f"{part}window_mask": np.where(too_old, _HIDDEN, mask)}

    def move(self, source: int, destination: int) -> None:
        for cache in self._caches.values():
            cache[..., destination, :] = cache[..., source, :]

    def overwrite(self, count: int, value: float) -> None:
        for cache in self._caches.values():
            cache[..., :count, :] = value
