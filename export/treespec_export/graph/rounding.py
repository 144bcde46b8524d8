"""Where and how GPU backends round activations, for imitating them in float32."""

from collections.abc import Collection

import numpy as np

from treespec.bundle.manifest import StoredTensor
from treespec.utils.arrays import Floats
from treespec_cpu import BLOCK

ATTENTION = "attention"  # a place that is named among the matrices, for all layers at once

_LARGEST_SAFE = 65504 / 2  # half of fp16's range, since other text may go further than the probe's


class Rounding:
    """Rounds nothing. The eager lowering calls each method wherever some backend would round."""

    def graph_value(self, values: Floats, place: str) -> Floats:
        """Round what an ONNX graph has in fp16: the inputs and outputs of a matrix, and attention's inputs."""
        return values

    def product_inputs(self, values: Floats, matrix: StoredTensor) -> Floats:
        """Round the activations that our kernels multiply by this matrix."""
        return values

    def rotated_heads(self, values: Floats) -> Floats:
        """Round queries, keys or values as our kernels store them."""
        return values


class OverflowWatch(Rounding):
    """Rounds nothing, and collects the places whose values come near fp16's limit."""

    def __init__(self) -> None:
        self.places: set[str] = set()
        self.overflowing: set[str] = set()

    def graph_value(self, values: Floats, place: str) -> Floats:
        self.places.add(place)
        if max(values.max(), -values.min()) > _LARGEST_SAFE:
            self.overflowing.add(place)
        return values


class Fp16Rounding(Rounding):
    """Rounds as the ONNX graphs do, at the given places."""

    def __init__(self, places: Collection[str]) -> None:
        self._places = places

    def graph_value(self, values: Floats, place: str) -> Floats:
        return round_to_fp16(values) if place in self._places else values


class Int8Rounding(Rounding):
    """Rounds as treespec's own GPU kernels do. Attention that would overflow fp16 is left as it is."""

    def __init__(self, attention_overflows: bool) -> None:
        self._attention_overflows = attention_overflows

    def product_inputs(self, values: Floats, matrix: StoredTensor) -> Floats:
        if matrix.block:
            return round_to_int8(values)
        return round_to_fp16(values) if matrix.encoding == "fp16" else values

    def rotated_heads(self, values: Floats) -> Floats:
        return values if self._attention_overflows else round_to_fp16(values)


def round_to_fp16(values: Floats) -> Floats:
    return values.astype(np.float16).astype(np.float32)


def round_to_int8(values: Floats) -> Floats:
    """Round [rows, width] to 255 levels, with a scale for each block that takes its largest magnitude to 127."""
    blocks = values.reshape(len(values), -1, BLOCK)
    peaks = np.abs(blocks).max(axis=2, keepdims=True)
    factors = np.divide(127, peaks, out=np.zeros_like(peaks), where=peaks > 1e-30)
    rounded: Floats = np.rint(blocks * factors)
    rounded *= peaks / 127
    return rounded.reshape(values.shape)
