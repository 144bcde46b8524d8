"""The KV cache and the attention masks that ONNX Runtime's own operators take."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treespec.backends.cpu.executor import PassInputs
from treespec.backends.cpu.graphs import unpack_mask
from treespec.backends.cpu.kv_cache import CacheLayout, CpuKVCache, Stack
from treespec.backends.cpu.pages import allocate_cache
from treespec.backends.cpu.recurrent_state import RecurrentState
from treespec.backends.masks import MaskSpec, mask_specs
from treespec.bundle.schema import Manifest
from treespec.utils.arrays import Floats, Ints

_MASKED = np.float32(-1e30)  # finite, so that a stretch of keys that are all masked cannot make a NaN


class StockOperators:
    variant = "cpu"
    library: Path | None = None

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._masks = {part: mask_specs(manifest, part) for part in manifest.parts}
        self.constant_inputs: dict[str, NDArray[Any]] = {}

    def new_cache(self, capacity: int, slots: int) -> CpuKVCache:
        state = RecurrentState(self._manifest) if self._manifest.state_shapes else None
        return _StockKVCache(CacheLayout.of(self._manifest, None), capacity, slots, state)

    def attention_inputs(self, part: str, committed: int, batch: PassInputs) -> dict[str, NDArray[Any]]:
        positions, count = np.array(batch.positions), len(batch.mask)
        slots = committed + len(positions)
        bias = np.zeros((1, 1, count, slots), np.float32)  # attention adds it to its scores
        bias[0, 0, :, committed:][~unpack_mask(batch)] = _MASKED
        inputs: dict[str, NDArray[Any]] = {
            "positions": positions[-count:].astype(np.int64),
            "slots": np.array([slots], np.int32),
        }
        return inputs | {name: _narrow(bias, spec, positions) for name, spec in self._masks[part].items()}


def _narrow(bias: Floats, spec: MaskSpec, positions: Ints) -> Floats:
    """Also mask what one kind of layer hides. `positions` are those of the uncommitted tokens."""
    if spec == MaskSpec():
        return bias
    count, committed = bias.shape[2], bias.shape[3] - len(positions)
    # Distances are measured in positions. Slots would not do, since a node's slot lies beyond its position.
    attended = np.concatenate([np.arange(committed), positions])
    return np.where(spec.hides(positions[-count:], attended, committed), _MASKED, bias)


class _StockKVCache(CpuKVCache):
    """Each stack has one float32 array: [layers, keys and values, 1, kv_heads, slots, head_dim]. None is a ring."""

    def _allocate(self, stack: Stack, slots: int) -> NDArray[Any]:
        return allocate_cache((len(stack.layers), 2, 1, stack.kv_heads, slots, stack.head_dim), np.float32)

    def _adopt(self, layers: dict[str, list[NDArray[Any]]]) -> None:
        self.graph_inputs = {
            f"{name}.{part}{index}": tensor
            for part, arrays in layers.items()
            for index, array in enumerate(arrays)
            for name, tensor in zip(("past_keys", "past_values"), array, strict=True)
        }

    def _move_slots(self, path: Sequence[int]) -> None:
        # Keys were rotated for their position, which is the slot that they move to. No source lies before its
        # destination, so copying in order overwrites nothing that is still needed.
        start = len(self.tokens)
        for destination, source in enumerate(path):
            for array in self._arrays if destination != source else ():
                array[..., start + destination, :] = array[..., start + source, :]
