"""Estimating what a drafter would cost in time and memory, from sizes alone, before it is downloaded."""

import math
from dataclasses import dataclass, replace

import psutil

from treespec.bundle.catalogue import Entry
from treespec.bundle.schema import BYTES_PER_NUMBER, Manifest, ModelDims, Precision

# A drafter that takes a pass for each depth is not expected to pay if one costs more than this share of the model's.
MAX_PASS_SHARE = 1 / 6

# On a GPU, a layer's ten launches of about 3 µs take as long as reading this many bytes at 500 GB/s. It is an estimate.
_LAUNCH_BYTES = 15e6
_OVERHEAD = 600e6  # an allowance for the libraries and the activations
_LOG_ROWS = 256  # the uncommitted tokens that a GPU keeps a recurrent state's log for


@dataclass(frozen=True)
class Target:
    """A model on the device that it is expected to run on."""

    manifest: Manifest
    context: int
    free_video_memory: int | None  # None on the CPU

    @classmethod
    def of(cls, manifest: Manifest, context: int | None, free_video_memory: int | None) -> "Target":
        """Place the model on the GPU, if there is a usable one and the model fits in its free memory."""
        context = context or manifest.default_context
        needed = _OVERHEAD + manifest.matrices_size() + manifest.cache_bytes(context) + _state_size(manifest.shape)
        if manifest.mtp and manifest.has_own_mtp:
            needed += replace(manifest.mtp.shape, vocab=0).matrices_size(manifest.precision)  # the head is shared
        return cls(manifest, context, free_video_memory if needed <= (free_video_memory or 0) else None)

    @property
    def is_on_gpu(self) -> bool:
        return self.free_video_memory is not None

    def pass_share(self, drafter: ModelDims, precision: Precision, is_paired: bool = False) -> float:
        """Estimate the time of a drafter's forward pass over one token, as a share of this model's."""
        # On the CPU, a draft model's pass goes by its layers alone. Beside a few layers, a head is most of the cost.
        with_head = self.is_on_gpu or is_paired

        def cost(dims: ModelDims, width: float) -> float:
            in_layers, in_head = dims.matrix_weights(batch_size=1)
            read = in_layers * width + with_head * in_head * max(width, 1)
            return read + self.is_on_gpu * dims.layers * _LAUNCH_BYTES

        return cost(drafter, BYTES_PER_NUMBER[precision]) / cost(self.manifest.shape, self._bytes_per_weight)

    @property
    def _bytes_per_weight(self) -> float:
        """Those of the model's precision, and whatever an import's encodings take beyond the exporter's own."""
        dims, precision = self.manifest.shape, self.manifest.precision
        excess = self.manifest.matrices_size() - dims.matrices_size(precision)
        return BYTES_PER_NUMBER[precision] + excess / dims.matrix_weights()[0]

    def promises_gain(self, drafter: Entry, precision: Precision = "int4") -> bool:
        """Tell whether a drafter is likely to pay. A block drafter is, since one pass gives its whole draft."""
        if self.manifest.diffusion:  # its drafter would change the text
            return False
        if self.manifest.has_own_mtp:  # it costs far less than any draft model, and reads the model's hidden states
            return drafter.is_block
        return drafter.is_block or self.pass_share(drafter.dims, precision, drafter.is_paired) <= MAX_PASS_SHARE

    def describe_shortage(self, drafter: Entry) -> str | None:
        """Return sentences on why the drafter does not fit in free memory beside this model, or None if it does."""
        # On the CPU, a KV cache takes memory only as it fills.
        context = self.context if self.is_on_gpu else 0
        needed = _OVERHEAD + self.manifest.matrices_size() + self.manifest.cache_bytes(context)
        needed += _state_size(self.manifest.shape) + _size(drafter.dims, "int4", context)
        free = psutil.virtual_memory().available if self.free_video_memory is None else self.free_video_memory
        if needed <= free:
            return None
        return (
            f"With it, the model needs about {needed / 1e9:.1f} GB of {'video ' * self.is_on_gpu}memory, and "
            f"{free / 1e9:.1f} GB are free. Close other programs, or choose a smaller --context."
        )


def _size(dims: ModelDims, precision: Precision, context: int) -> float:
    """Estimate the bytes of a drafter's weights and caches."""
    return dims.matrices_size(precision) + 4 * dims.value_width * context + _state_size(dims)


def _state_size(dims: ModelDims) -> int:
    """Return the bytes of any recurrent state with its log."""
    if not (linear := dims.linear):
        return 0
    state = math.prod(linear.spec.state_shape) + math.prod(linear.spec.conv_state_shape)
    return 4 * linear.count * (state + _LOG_ROWS * linear.spec.log_width)
