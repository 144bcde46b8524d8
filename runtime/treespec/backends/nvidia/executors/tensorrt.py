"""Running an engine of TensorRT or TensorRT-RTX."""

import logging
from collections import deque
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from treespec.backends.nvidia.buffers import MTP_BUCKETS, TREE_BUCKETS, Tensor, buckets_for
from treespec.backends.nvidia.executors.kernel_model import KernelModel
from treespec.bundle.hashing import sampled_hash
from treespec.bundle.schema import DRAFTER, Manifest
from treespec.errors import BackendError, TreespecError
from treespec.utils.files import write_atomically
from treespec.utils.paths import home
from treespec_trt import CudaError, plugin
from treespec_trt.attention import EXACT_DEPTH
from treespec_trt.driver import Device
from treespec_trt.layout import MAX_BATCH_TOKENS

# The smallest, usual and largest batch size of each optimisation profile. TensorRT picks kernels for the usual size,
# and the best ones differ between one token, a small tree, a large tree and a prefill.
_PREFILL = (TREE_BUCKETS[-1] + 1, MAX_BATCH_TOKENS, MAX_BATCH_TOKENS)
PROFILES = ((1, 1, 2), (3, 8, 16), (17, 32, TREE_BUCKETS[-1]), _PREFILL)
# TensorRT-RTX compiles kernels for each size on the GPU, so more profiles would only make its engines larger.
PORTABLE_PROFILES = ((1, 32, TREE_BUCKETS[-1]), _PREFILL)

Result = TypeVar("Result")

logger = logging.getLogger(__name__)


def profiles_for(manifest: Manifest, part: str, uses_own_kernels: bool, portable: bool) -> list[list[int]]:
    """Return the optimisation profiles of a part's engine. With treespec's kernels, one serves every batch size."""
    if part == DRAFTER and manifest.mtp:
        return [[1, 8, MTP_BUCKETS[-1]]]
    if uses_own_kernels:
        return [[1, 32, buckets_for(manifest)[-1]]]
    return [list(profile) for profile in (PORTABLE_PROFILES if portable else PROFILES)]


class Library:
    """TensorRT or TensorRT-RTX, with the messages that it has logged.

    Both report a failure by logging an error and returning None or False.
    """

    def __init__(self, trt: Any) -> None:
        self.trt = trt
        self.is_rtx = trt.__name__ == "tensorrt_rtx"
        self.warnings: deque[str] = deque(maxlen=100)
        self.errors: deque[str] = deque(maxlen=100)
        library = self

        class Logger(trt.ILogger):
            def __init__(self) -> None:
                trt.ILogger.__init__(self)

            def log(self, severity: Any, message: str) -> None:
                logger.debug("%s", message)
                if int(severity) <= int(trt.ILogger.WARNING):
                    (library.warnings if int(severity) == int(trt.ILogger.WARNING) else library.errors).append(message)

        self.logger = Logger()

    def require(self, result: Result | None, action: str, plugin_faults: list[str] | None = None) -> Result:
        """Return `result`, or raise the logged error if the call failed. A plugin's fault is raised in any case."""
        if plugin_faults:  # TensorRT's own error would say at most that a plugin failed
            fault = plugin_faults[0]
            plugin_faults.clear()
            self.errors.clear()
            raise CudaError(fault)
        if result is None or result is False:
            reason = " ".join(self.errors[0].split()) if self.errors else "it gives no reason"
            self.errors.clear()
            raise CudaError(f"TensorRT cannot {action} ({reason})")
        return result

    def plugins_on(self, device: Device | None, faults: list[str]) -> AbstractContextManager[None]:
        """Return a context in which TensorRT can create treespec's plugins. They add their errors to `faults`."""
        return nullcontext() if self.is_rtx or device is None else plugin.provide_plugins(self.trt, device, faults)


def load_library(backend: str) -> Library:
    """Import the backend's TensorRT."""
    try:
        return _library_of(import_module(backend.replace("-", "_")))
    except (ImportError, OSError) as error:
        remedy = "Install it again. If this process has used the other TensorRT, use a new process."
        raise BackendError(f"{backend} is installed but cannot be imported ({error}). {remedy}") from None


_library_of = cache(Library)  # TensorRT keeps the first logger that it is given, for as long as the process lives


class EngineExecutor:
    """Runs one part's engine.

    Each batch size has its own execution context, since a context that a CUDA graph has recorded must never change. The
    contexts never run at once, so they share one scratch buffer.
    """

    needs_warm_up = True
    max_tree_depth: int | None = None

    def __init__(self, backend: str, engine: Path, device: Device) -> None:
        self._library = library = load_library(backend)
        self._device = device
        # TensorRT-RTX compiles for the GPU as it starts, and keeps the result here.
        self._compiled_kernels = home() / "kernels" / f"{sampled_hash(engine)[:24]}.rtx"
        self._contexts: dict[int, Any] = {}
        self._plugin_faults: list[str] = []
        self._runtime = library.require(library.trt.Runtime(library.logger), "start")
        with library.plugins_on(device, self._plugin_faults):
            loaded = self._runtime.deserialize_cuda_engine(np.memmap(engine, np.uint8, "r"))
        self._engine = library.require(loaded, f"load {engine}", self._plugin_faults)
        self.names = [self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)]
        self._scratch_size = self._engine.device_memory_size_v2
        self._scratch = device.allocate(self._scratch_size)
        self._settings = library.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._runtime_cache: Any = None
        if library.is_rtx:
            self._settings = self._runtime_config()

    def _runtime_config(self) -> Any:
        require, trt = self._library.require, self._library.trt
        config = require(self._engine.create_runtime_config(), "configure its runtime")
        config.set_execution_context_allocation_strategy(self._settings)
        # By default it would run generic kernels at first, and those are what a CUDA graph would record for good.
        config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        self._runtime_cache = require(config.create_runtime_cache(), "make a runtime cache")
        self._loaded_size = 0
        with suppress(OSError):
            if self._runtime_cache.deserialize(stored := self._compiled_kernels.read_bytes()):  # TensorRT validates it
                self._loaded_size = len(stored)
        self._library.errors.clear()
        require(config.set_runtime_cache(self._runtime_cache), "use its runtime cache")
        return config

    def bind(self, rows: int, tensors: Mapping[str, Tensor]) -> None:
        with self._library.plugins_on(self._device, self._plugin_faults):  # a new context may make plugins of its own
            self._make_context(rows, tensors)

    def _make_context(self, rows: int, tensors: Mapping[str, Tensor]) -> None:
        require, trt, engine = self._library.require, self._library.trt, self._engine
        made = engine.create_execution_context(self._settings)
        context = self._contexts[rows] = require(made, "make a context", self._plugin_faults)
        # An engine has either all of its library's profiles or a single one.
        profiles = PORTABLE_PROFILES if self._library.is_rtx else PROFILES
        profile = min(sum(rows > most for *_, most in profiles), engine.num_optimization_profiles - 1)
        chosen = False
        with suppress(RuntimeError):  # unlike TensorRT's other calls, this one raises when it fails
            chosen = context.set_optimization_profile_async(profile, self._device.stream)
        require(chosen, "choose a profile")
        context.set_device_memory(self._scratch, self._scratch_size)
        for name, tensor in tensors.items():
            if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
                require(context.set_input_shape(name, tensor.shape), f"give {name} the shape {tensor.shape}")
            require(context.set_tensor_address(name, tensor.address), f"bind {name}")
        for name, tensor in tensors.items():  # a mismatch would be a write out of bounds
            found = (np.dtype(trt.nptype(engine.get_tensor_dtype(name))), tuple(context.get_tensor_shape(name)))
            if found != (tensor.dtype, tensor.shape) or engine.get_tensor_location(name) != trt.TensorLocation.DEVICE:
                raise CudaError(f"the engine's {name} is not {tensor.dtype} {list(tensor.shape)} on the device")

    def enqueue(self, rows: int, may_replay: bool) -> None:
        succeeded = self._contexts[rows].execute_async_v3(self._device.stream)
        self._library.require(succeeded, "run the engine", self._plugin_faults)

    def can_capture(self, rows: int) -> bool:
        return not self._library.is_rtx or bool(self._contexts[rows].is_stream_capturable(self._device.stream))

    def save_caches(self) -> None:
        compiled = self._runtime_cache.serialize() if self._runtime_cache is not None else None
        if compiled is not None and compiled.nbytes > self._loaded_size:
            with suppress(TreespecError):  # then the next start compiles again
                write_atomically(self._compiled_kernels, memoryview(compiled))

    def close(self) -> None:
        # Each is freed with its last reference, and must be freed before the object that created it.
        self._contexts.clear()
        del self._settings, self._runtime_cache, self._engine, self._runtime


class KernelEngineExecutor(EngineExecutor):
    """Runs an engine whose nodes are all treespec's kernels. The weights are its inputs, and not a part of it."""

    max_tree_depth: int | None = EXACT_DEPTH

    def __init__(self, backend: str, engine: Path, device: Device, model: KernelModel, part: str) -> None:
        super().__init__(backend, engine, device)
        self._model, self._part = model, part
        program = model.programs[part]
        self._weights = {
            name: Tensor(model.addresses[name], np.dtype(tensor.dtype), tensor.dimensions(rows=0))
            for name, tensor in program.tensors.items()
            if name in program.weights
        }
        self.names = [name for name in self.names if name not in self._weights]

    def bind(self, rows: int, tensors: Mapping[str, Tensor]) -> None:
        self._model.choose_tiles(self._part, rows)  # stored in `Device.tiles`, where the plugins look them up
        super().bind(rows, {**tensors, **self._weights})

    def save_caches(self) -> None:
        self._model.save_tiles()
