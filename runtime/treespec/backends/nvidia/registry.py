"""The spec of each GPU backend. To add a backend, add its class here and its name to `options.GPU_BACKENDS`.

A run on the CPU imports this module too, so executors and kernel launchers are imported only when they are needed.
"""

from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import ClassVar

from treespec.backends.nvidia.buffers import buckets_for
from treespec.backends.nvidia.footprint import cache_and_logits_size, graph_weights_size, standard_attention_size
from treespec.backends.nvidia.kernel_support import kernel_refusal
from treespec.backends.nvidia.spec import KERNEL_PACKAGES, TURING, BackendSpec, Engine, ExecutorOpener, Packages
from treespec.bundle.manifest import Bundle
from treespec.bundle.schema import FloatType, Manifest
from treespec.core.options import GPU_BACKENDS
from treespec_trt.layout import MAX_SEQUENCES

_RTX_CAPABILITIES = (TURING, 80, 86, 89, 120, 121)
_CUDA_EXPANSION = 450e6  # ONNX Runtime dequantizes matrices for large batches, and took this much for Qwen3-4B


class CudaNativeSpec(BackendSpec):
    """treespec's own kernels, launched directly."""

    name, extra = "cuda-native", "gpu"
    packages: ClassVar[Packages] = KERNEL_PACKAGES
    max_sequences = MAX_SEQUENCES

    def uses_own_kernels(self, manifest: Manifest) -> bool:
        return True

    def model_refusal(self, manifest: Manifest, capability: int | None) -> str | None:
        return kernel_refusal(manifest)

    def opener(self, bundle: Bundle, programs: Mapping[str, Path]) -> ExecutorOpener:
        from treespec.backends.nvidia.executors.cuda_native import KernelExecutor
        from treespec.backends.nvidia.executors.kernel_model import KernelModel

        model_on = cache(partial(KernelModel, bundle, programs))
        return lambda part, device: KernelExecutor(
            model_on(device), part, buckets_for(bundle.manifest, part)[-1], device
        )


class _EngineSpec(BackendSpec):
    """What the two TensorRTs have in common."""

    def model_refusal(self, manifest: Manifest, capability: int | None) -> str | None:
        if manifest.shape.experts and not self.uses_own_kernels(manifest):
            return f"{manifest.source} is a mixture of experts, for which TensorRT has no usable operator."
        return super().model_refusal(manifest, capability)

    def opener(self, bundle: Bundle, programs: Mapping[str, Path]) -> ExecutorOpener:
        from treespec.backends.nvidia.executors.tensorrt import EngineExecutor

        return lambda part, device: EngineExecutor(self.name, programs[part], device)


class TensorRtSpec(_EngineSpec):
    """TensorRT with treespec's plugins: for every operation if the kernels can run the model, else for attention."""

    name, extra = "tensorrt", "tensorrt"
    packages: ClassVar[Packages] = {"tensorrt": (10, 15), **KERNEL_PACKAGES}  # Jetson boards come with TensorRT 10
    engine = Engine.PER_GPU

    def uses_own_kernels(self, manifest: Manifest) -> bool:
        if manifest.gpu:
            return manifest.gpu.int8_rounding is not None
        return not kernel_refusal(manifest)  # the export has not written the GPU graphs yet

    def cache_type(self, manifest: Manifest, attention_overflows: bool) -> FloatType:
        return "fp16"  # the plugins support no other type

    def video_memory(self, manifest: Manifest, cache_type: FloatType, capacity: int) -> float:
        if self.uses_own_kernels(manifest):
            return super().video_memory(manifest, cache_type, capacity)
        # TensorRT multiplies by int4 weights as they are, but widens int8 ones.
        return graph_weights_size(manifest, int8_bytes=2) + cache_and_logits_size(manifest, cache_type, capacity)

    def opener(self, bundle: Bundle, programs: Mapping[str, Path]) -> ExecutorOpener:
        if not self.uses_own_kernels(bundle.manifest):
            return super().opener(bundle, programs)
        from treespec.backends.nvidia.executors.kernel_model import KernelModel
        from treespec.backends.nvidia.executors.tensorrt import KernelEngineExecutor

        model_on = cache(partial(KernelModel, bundle, programs))
        return lambda part, device: KernelEngineExecutor(self.name, programs[part], device, model_on(device), part)


class TensorRtRtxSpec(_EngineSpec):
    """TensorRT-RTX with standard operators."""

    name, extra = "tensorrt-rtx", "gpu"
    packages: ClassVar[Packages] = {"tensorrt-rtx": (1, 7), **KERNEL_PACKAGES}
    engine = Engine.PORTABLE
    reads_whole_cache = True  # its kernels may stop at the valid length, but that is unconfirmed on a GPU
    takes_valid_length = True

    def supports_gpu(self, capability: int) -> bool:
        return capability in _RTX_CAPABILITIES

    def sums_in_fp32(self, capability: int) -> bool:
        return capability != TURING  # for Turing, its compiler refuses the casts that ask for fp32 sums

    def model_refusal(self, manifest: Manifest, capability: int | None) -> str | None:
        if refused := super().model_refusal(manifest, capability):
            return refused
        overflows = manifest.gpu and (manifest.gpu.fp32_matrices or manifest.gpu.caches.get(self.name) == "fp32")
        needs_fp32 = overflows or manifest.shape.linear  # a recurrent state is multiplied in fp32
        if capability == TURING and (needs_fp32 or manifest.precision != "fp16"):
            lacking = "fp32" if needs_fp32 else manifest.precision
            return f"On GTX 16 and RTX 20 cards TensorRT-RTX has fp16, but no {lacking}."
        return None

    def video_memory(self, manifest: Manifest, cache_type: FloatType, capacity: int) -> float:
        return _standard_graph_memory(manifest, cache_type, capacity)


class CudaSpec(BackendSpec):
    """ONNX Runtime's CUDA provider."""

    name, extra = "cuda", "cuda"
    packages: ClassVar[Packages] = {"onnxruntime-gpu": (1, 32), "nvidia-cublas": (13,), **KERNEL_PACKAGES}

    def video_memory(self, manifest: Manifest, cache_type: FloatType, capacity: int) -> float:
        expanded = _CUDA_EXPANSION * len(manifest.parts) if manifest.precision in ("int4", "int8") else 0
        return expanded + _standard_graph_memory(manifest, cache_type, capacity)

    def opener(self, bundle: Bundle, programs: Mapping[str, Path]) -> ExecutorOpener:
        from treespec.backends.nvidia.executors.cuda_provider import CudaExecutor

        return lambda part, device: CudaExecutor(programs[part], device)


def _standard_graph_memory(manifest: Manifest, cache_type: FloatType, capacity: int) -> float:
    attention = standard_attention_size(manifest, cache_type, capacity)
    return graph_weights_size(manifest) + cache_and_logits_size(manifest, cache_type, capacity) + attention


_BY_NAME = {spec.name: spec for spec in (CudaNativeSpec(), TensorRtSpec(), TensorRtRtxSpec(), CudaSpec())}
SPECS: Mapping[str, BackendSpec] = {name: _BY_NAME[name] for name in GPU_BACKENDS}  # in auto's default order
