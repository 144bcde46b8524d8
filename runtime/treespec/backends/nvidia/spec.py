"""`BackendSpec`: all that the runtime and the exporter need to know about one GPU backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from treespec.backends.nvidia.footprint import kernel_buffers_size, stored_weights_size
from treespec.bundle.manifest import Bundle, FloatType, Manifest, graph_file

if TYPE_CHECKING:
    from treespec.backends.nvidia.backend import Executor
    from treespec_trt.driver import Device

ExecutorOpener = Callable[[str, "Device"], "Executor"]  # called with each part of one model
Packages = Mapping[str, tuple[int, ...]]  # each with its oldest version

TURING = 75  # the oldest compute capability that CUDA 13 serves
KERNEL_PACKAGES: Packages = {"cuda-bindings": (13,), "nvidia-cuda-nvrtc": (13,)}

# A tolerance is a multiple of an error that the export measured on the CPU. docs/gpu.md has the figures.
_FP16_MARGIN = 10  # a library rounds to fp16 in more places than the export's measurement does
_FP16_SUMS_MARGIN = 40  # sums in fp16 give 12 times that error at a width of 960, and more in wider models
_INT8_MARGIN = 3  # treespec's kernels round activations to int8 just where the measurement does
_LEAST_TOLERANCE = 0.01
_BUILD_FACTOR = 5.5  # a build's peak RAM over the size of the weights in the engine


class Engine(Enum):
    """What has to be built from the bundle's graph before a backend can run it."""

    NONE = auto()
    PORTABLE = auto()  # built without a GPU, for a list of compute capabilities and any system
    PER_CARD = auto()  # built on the card that will run it, with treespec's plugins


class BackendSpec(ABC):
    """Describes a backend without importing its library. Sizes are estimates, in bytes."""

    name: str  # as in --backend
    extra: str  # of pip, that installs it
    packages: ClassVar[Packages]  # the main one first
    engine = Engine.NONE
    reads_whole_cache = False  # if so, a pass costs as much as at the full context
    always_uses_own_kernels = False  # whatever the bundle
    takes_valid_length = False  # whether its engine's attention can be told how many slots are in use

    @property
    def builds_engine(self) -> bool:
        return self.engine is not Engine.NONE

    def program_file(self, part: str) -> str:
        """The bundle's file that it runs, or builds its engine from."""
        return graph_file(self.name, part)

    def uses_own_kernels(self, manifest: Manifest) -> bool:
        """Whether the whole model runs in treespec's kernels, which take the weights as they are stored."""
        return self.always_uses_own_kernels

    def supports_card(self, capability: int) -> bool:
        return capability >= TURING

    def sums_in_fp32(self, capability: int) -> bool:
        """Whether it can add up the products of fp16 numbers in fp32 on such a card."""
        return True

    def model_refusal(self, manifest: Manifest, capability: int | None) -> str | None:
        """A sentence on why it cannot run this model, on such a card if one is given. The caller adds the remedy.

        The exporter asks too, with a manifest that has no tensors, files or GPU graphs yet.
        """
        return None

    def cache_type(self, manifest: Manifest, attention_overflows: bool) -> FloatType:
        """The type that the exporter gives its attention and cache."""
        needs_fp32 = manifest.precision == "fp32" or attention_overflows
        return "fp32" if needs_fp32 and not self.uses_own_kernels(manifest) else "fp16"

    def video_memory(self, manifest: Manifest, cache_type: FloatType, capacity: int) -> float:
        """What the model and its block drafter take, beyond what any process does. This is for treespec's kernels."""
        return stored_weights_size(manifest) + kernel_buffers_size(manifest, capacity)

    def build_memory(self, manifest: Manifest, part: str) -> float:
        """The RAM that building the part's engine takes for its weights."""
        if not self.builds_engine or self.uses_own_kernels(manifest):
            return 0
        return _BUILD_FACTOR * manifest.parts[part].matrices_size(manifest.precision)

    def tolerance(self, manifest: Manifest, capability: int | None = None) -> float:
        """How far its logits may be from the bundle's reference, as the check on first use measures it."""
        assert manifest.gpu
        if self.uses_own_kernels(manifest):
            assert manifest.gpu.int8_rounding is not None
            return max(_INT8_MARGIN * manifest.gpu.int8_rounding, _LEAST_TOLERANCE)
        margin = _FP16_MARGIN if capability is None or self.sums_in_fp32(capability) else _FP16_SUMS_MARGIN
        return max(margin * manifest.gpu.rounding, _LEAST_TOLERANCE)

    @abstractmethod
    def opener(self, bundle: Bundle, programs: Mapping[str, Path]) -> ExecutorOpener:
        """Called once each time that a model is loaded, so that its parts can share weights on the card.

        `programs` has each part's engine, or without engines its `program_file`.
        """
