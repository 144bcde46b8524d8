"""`BackendSpec`: all that the runtime and the exporter need to know about one GPU backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from treespec.backends.nvidia.footprint import cache_and_logits_size, stored_weights_size
from treespec.backends.nvidia.kernel_support import replay_refusal
from treespec.bundle.manifest import Bundle, graph_file
from treespec.bundle.schema import GPU_RINGS, FloatType, Manifest

if TYPE_CHECKING:
    from treespec.backends.nvidia.backend import Executor
    from treespec_trt.driver import Device

ExecutorOpener = Callable[[str, "Device"], "Executor"]  # called with each part of one model
Packages = Mapping[str, tuple[int, ...]]  # each package's name, and the oldest version that works

TURING = 75  # the oldest compute capability that CUDA 13 serves
KERNEL_PACKAGES: Packages = {"cuda-bindings": (13,), "nvidia-cuda-nvrtc": (13,)}

# A tolerance is a multiple of an error that the export measured on the CPU. docs/internals/gpu-backends.md has more.
_FP16_MARGIN = 10  # a library rounds to fp16 in more places than the export's measurement does
_FP16_SUMS_MARGIN = 40  # sums in fp16 give 12 times that error at a width of 960, and more in wider models
_INT8_MARGIN = 3  # treespec's kernels round activations to int8 in the same places as the measurement
_LEAST_TOLERANCE = 0.01
_BUILD_FACTOR = 5.5  # a build's peak RAM, divided by the size of the weights in the engine


class Engine(Enum):
    """What has to be built from the bundle's graph before a backend can run it."""

    NONE = auto()
    PORTABLE = auto()  # built without a GPU, for a list of compute capabilities and any system
    PER_GPU = auto()  # built on the GPU that will run it, with treespec's plugins


class BackendSpec(ABC):
    """The description of a backend, which does not import its library. Sizes are estimates, in bytes."""

    name: str  # as in --backend
    extra: str  # the pip extra that installs it
    packages: ClassVar[Packages]  # the main one first
    engine = Engine.NONE
    reads_whole_cache = False  # if so, every forward pass costs as much as one at the full context
    max_sequences = 1  # how many sequences its executor can put into one forward pass
    takes_valid_length = False  # whether its engine's attention can be told how many slots are in use

    @property
    def builds_engine(self) -> bool:
        return self.engine is not Engine.NONE

    def program_file(self, part: str) -> str:
        """Return the name of the bundle's file that the backend runs, or builds its engine from."""
        return graph_file(self.name, part)

    def uses_own_kernels(self, manifest: Manifest) -> bool:
        """Tell whether the whole model runs in treespec's kernels, which take the weights as they are stored."""
        return False

    def has_rings(self, manifest: Manifest) -> bool:
        """Tell whether sliding layers keep only a ring. In the programs of earlier releases they keep every slot."""
        return self.uses_own_kernels(manifest) and (manifest.gpu is None or GPU_RINGS in manifest.requires)

    def supports_gpu(self, capability: int) -> bool:
        return capability >= TURING

    def sums_in_fp32(self, capability: int) -> bool:
        """Tell whether the backend can accumulate fp16 products in fp32 on a GPU of this compute capability."""
        return True

    def model_refusal(self, manifest: Manifest, capability: int | None) -> str | None:
        """Return a sentence on why the backend cannot run this model, or None. The caller adds the remedy.

        `capability` is None if the GPU is unknown. The exporter calls this too, with a manifest that has no files or
        GPU graphs yet.
        """
        return replay_refusal(manifest)

    def cache_type(self, manifest: Manifest, attention_overflows: bool) -> FloatType:
        """Return the type that the exporter gives the backend's attention and KV cache."""
        needs_fp32 = manifest.precision == "fp32" or attention_overflows
        return "fp32" if needs_fp32 and not self.uses_own_kernels(manifest) else "fp16"

    def video_memory(self, manifest: Manifest, cache_type: FloatType, capacity: int) -> float:
        """Return the video memory that all the bundle's parts take, beyond a process's fixed overhead.

        This default is for treespec's own kernels.
        """
        return stored_weights_size(manifest) + cache_and_logits_size(
            manifest, "fp16", capacity, self.has_rings(manifest)
        )

    def build_memory(self, manifest: Manifest, part: str) -> float:
        """Return the RAM that the weights take while the part's engine is built."""
        if not self.builds_engine or self.uses_own_kernels(manifest):
            return 0
        return _BUILD_FACTOR * manifest.matrices_size(part)

    def tolerance(self, manifest: Manifest, capability: int | None = None) -> float:
        """Return how far the backend's logits may be from the bundle's reference, in the check on first use."""
        assert manifest.gpu
        if self.uses_own_kernels(manifest):
            assert manifest.gpu.int8_rounding is not None
            return max(_INT8_MARGIN * manifest.gpu.int8_rounding, _LEAST_TOLERANCE)
        margin = _FP16_MARGIN if capability is None or self.sums_in_fp32(capability) else _FP16_SUMS_MARGIN
        return max(margin * manifest.gpu.rounding, _LEAST_TOLERANCE)

    @abstractmethod
    def opener(self, bundle: Bundle, programs: Mapping[str, Path]) -> ExecutorOpener:
        """Return a function that opens the executor of each part.

        It is called once for each load of a model, so that the parts can share weights on the GPU. `programs` has each
        part's engine, or its `program_file` if the backend builds none.
        """
