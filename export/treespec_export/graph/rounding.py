"""Where and how GPU backends round activations, for imitating them in float32."""

from collections.abc import Collection

import numpy as np

from treespec.bundle.schema import StoredTensor
from treespec.utils.arrays import Floats
from treespec_cpu import BLOCK

# A site is a point where a backend may round. Each matrix is one, under its name. The attention of all layers together
# is one more, under this name.
ATTENTION = "attention"

_LARGEST_SAFE = 65504 / 2  # half of fp16's range, since other text may give larger values than the probe's


class Rounding:
    """Hooks that the eager lowering calls wherever some backend would round. This base class rounds nothing."""

    def round_graph_value(self, values: Floats, site: str) -> Floats:
        """Round a value that the ONNX graphs hold in fp16: a matrix's inputs or outputs, or attention's inputs."""
        return values

    def round_matmul_inputs(self, values: Floats, matrix: StoredTensor) -> Floats:
        """Round the activations that treespec's kernels multiply by this matrix."""
        return values

    def round_qkv(self, values: Floats) -> Floats:
        """Round the queries, keys and values after RoPE, as treespec's kernels store them."""
        return values


class OverflowDetector(Rounding):
    """Rounds nothing, and collects the sites whose values come near fp16's limit."""

    def __init__(self) -> None:
        self.sites: set[str] = set()
        self.overflowing: set[str] = set()

    def round_graph_value(self, values: Floats, site: str) -> Floats:
        self.sites.add(site)
        if max(values.max(), -values.min()) > _LARGEST_SAFE:
            self.overflowing.add(site)
        return values


class Fp16Rounding(Rounding):
    """Rounds as the ONNX graphs do, at the given sites."""

    def __init__(self, sites: Collection[str]) -> None:
        self._sites = sites

    def round_graph_value(self, values: Floats, site: str) -> Floats:
        return round_to_fp16(values) if site in self._sites else values


class Int8Rounding(Rounding):
    """Rounds as treespec's own GPU kernels do. Attention that would overflow fp16 is left as it is."""

    def __init__(self, attention_overflows: bool) -> None:
        self._attention_overflows = attention_overflows

    def round_matmul_inputs(self, values: Floats, matrix: StoredTensor) -> Floats:
        if matrix.block:
            return round_to_int8(values)
        return round_to_fp16(values) if matrix.encoding == "fp16" else values

    def round_qkv(self, values: Floats) -> Floats:
        return values if self._attention_overflows else round_to_fp16(values)


def round_to_fp16(values: Floats) -> Floats:
    return values.astype(np.float16).astype(np.float32)


def round_to_int8(values: Floats) -> Floats:
    """Round [tokens, width] to int8 and back, scaling each block so that its largest magnitude becomes 127."""
    blocks = values.reshape(len(values), -1, BLOCK)
    peaks = np.abs(blocks).max(axis=2, keepdims=True)
    factors = np.divide(127, peaks, out=np.zeros_like(peaks), where=peaks > 1e-30)
    rounded: Floats = np.rint(blocks * factors)
    rounded *= peaks / 127
    return rounded.reshape(values.shape)
