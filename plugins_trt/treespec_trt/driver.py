"""The CUDA driver, with every return code checked and every resource owned."""

import ctypes
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from treespec_trt import CudaError, CudaOutOfMemoryError
from treespec_trt.compiler import cached_cubin

ALIGNMENT = 256  # of an allocation, and what TensorRT asks of every tensor

Grid = tuple[int, int, int]
Launch = Callable[[int], None]  # a kernel with its grid and arguments, to be put on a stream


class Driver:
    """The first GPU that CUDA_VISIBLE_DEVICES leaves. Asking about it takes none of its memory."""

    def __init__(self) -> None:
        self.api: Any = import_module("cuda.bindings.driver")
        try:
            self.call("cuInit", 0)
        except RuntimeError:  # there is no library to return a code
            raise CudaError("no NVIDIA driver is installed") from None
        self.handle = self.call("cuDeviceGet", 0)
        self.capability = 10 * self.attribute("COMPUTE_CAPABILITY_MAJOR") + self.attribute("COMPUTE_CAPABILITY_MINOR")
        self.multiprocessors = self.attribute("MULTIPROCESSOR_COUNT")
        self.shared_memory = self.attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR")

    def call(self, name: str, *arguments: object) -> Any:
        status, *results = getattr(self.api, name)(*arguments)
        if status:
            kind = CudaOutOfMemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else CudaError
            raise kind(f"{name} failed with {status.name}")
        return results[0] if len(results) == 1 else results

    def attribute(self, name: str) -> int:
        attribute = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call("cuDeviceGetAttribute", attribute, self.handle))

    def text(self, name: str) -> str:
        return bytes(self.call(name, 256, self.handle)).partition(b"\0")[0].decode(errors="replace")


class Device(Driver):
    """The GPU's primary context, which TensorRT and ONNX Runtime use too, and one stream. `close` frees everything."""

    def __init__(self, kernel_cache: Path | None = None, force_turing: bool = False) -> None:
        """`force_turing` compiles the kernels with Turing's instructions, to test those on a later card."""
        super().__init__()
        self.tiles: dict[str, str] = {}  # the fastest tile of each product that has been timed
        self._kernel_cache = kernel_cache
        self._defines = {"FORCE_TURING": 1} if force_turing else {}
        self._modules: dict[str, Any] = {}
        self._kernels: dict[tuple[str, str, int], Kernel] = {}
        self._owned = self._scope = ExitStack()
        self._context = self.call("cuDevicePrimaryCtxRetain", self.handle)
        self._own("cuDevicePrimaryCtxRelease", self.handle)
        try:
            self.activate()
            stream = self.call("cuStreamCreate", self.api.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self.stream = int(self._own("cuStreamDestroy", stream))
        except CudaError:
            self._owned.close()
            raise

    def _own(self, release: str, resource: Any) -> Any:
        self._scope.callback(self.call, release, resource)
        return resource

    @contextmanager
    def temporary(self) -> Iterator[None]:
        """Free the memory and graphs that are made within the block at its end, once the stream is done with them."""
        outer = self._scope
        with ExitStack() as self._scope:
            try:
                yield
            finally:
                self._scope = outer
                self.synchronize()

    def activate(self) -> None:
        """A context is current for one thread, so each entry from outside begins with this."""
        self.call("cuCtxSetCurrent", self._context)

    def free_memory(self) -> int:
        """Return the bytes of video memory that the driver could still give this process."""
        return int(self.call("cuMemGetInfo")[0])

    def allocate(self, size: int) -> int:
        """The address of that many bytes, which the stream fills with zeros."""
        address = int(self._own("cuMemFree", self.call("cuMemAlloc", max(size, 1))))
        self.zero(address, size)
        return address

    def pinned(self, shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
        """Zeros in host memory that the GPU copies from and to on its own. The array is invalid after `close`."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        address = int(self._own("cuMemFreeHost", self.call("cuMemAllocHost", size)))
        array = np.frombuffer(memoryview((ctypes.c_byte * size).from_address(address)), dtype).reshape(shape)
        array[...] = 0
        return array

    def zero(self, address: int, size: int) -> None:
        self.call("cuMemsetD8Async", address, 0, size, self.stream)

    def copy(self, destination: int, source: int, size: int) -> None:
        self.call("cuMemcpyDtoDAsync", destination, source, size, self.stream)

    def upload(self, address: int, pinned: NDArray[Any]) -> None:
        self.call("cuMemcpyHtoDAsync", address, pinned.ctypes.data, pinned.nbytes, self.stream)

    def download(self, pinned: NDArray[Any], address: int) -> None:
        self.call("cuMemcpyDtoHAsync", pinned.ctypes.data, address, pinned.nbytes, self.stream)

    def synchronize(self) -> None:
        self.call("cuStreamSynchronize", self.stream)

    def kernel(self, file: str, defines: Mapping[str, object], name: str, threads: int) -> "Kernel":
        """Compile and load it on first use, which may not be during a capture."""
        if (key := repr((file, defines))) not in self._modules:
            cubin = cached_cubin(file, {**defines, **self._defines}, self.capability, self._kernel_cache)
            self._modules[key] = self.call("cuModuleLoadData", cubin)
            self._owned.callback(self.call, "cuModuleUnload", self._modules[key])
        if (key, name, threads) not in self._kernels:
            function = self.call("cuModuleGetFunction", self._modules[key], name.encode())
            self._kernels[key, name, threads] = Kernel(self, function, threads)
        return self._kernels[key, name, threads]

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Record what `enqueue` puts on the stream, without running it. Return what replays it in one launch."""
        self.call("cuStreamBeginCapture", self.stream, self.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            enqueue()
        except BaseException:
            with suppress(CudaError):  # the stream is of no use until its capture has ended
                self.call("cuGraphDestroy", self.call("cuStreamEndCapture", self.stream))
            raise
        graph = self.call("cuStreamEndCapture", self.stream)
        try:
            executable = self._own("cuGraphExecDestroy", self.call("cuGraphInstantiate", graph, 0))
        finally:
            self.call("cuGraphDestroy", graph)
        return lambda: self.call("cuGraphLaunch", executable, self.stream)

    def close(self) -> None:
        """After a fault on the device every call fails. Each is still made, and the error is raised at the end."""
        with self._owned:
            self.activate()
            self.synchronize()


class Kernel:
    """A kernel that takes addresses, and then 32-bit numbers: a float for each Python float, and else an int."""

    def __init__(self, device: Device, function: object, threads: int) -> None:
        self._device, self._function, self._threads = device, function, threads

    def __call__(self, grid: Grid, addresses: Sequence[int], numbers: Sequence[float], stream: int) -> None:
        types = [ctypes.c_float if isinstance(number, float) else ctypes.c_int for number in numbers]
        arguments = ((*addresses, *numbers), (*[ctypes.c_void_p] * len(addresses), *types))
        self._device.call("cuLaunchKernel", self._function, *grid, self._threads, 1, 1, 0, stream, arguments, 0)

    def launch(self, grid: Grid, addresses: Sequence[int], numbers: Sequence[float]) -> Launch:
        """Return the launch, without making it."""
        return partial(self, grid, addresses, numbers)


def enqueue_all(launches: Iterable[Launch], stream: int) -> None:
    for launch in launches:
        launch(stream)


def blocks_for(work: int, per_block: int) -> int:
    return -(-work // per_block)


def aligned(size: int) -> int:
    return blocks_for(size, ALIGNMENT) * ALIGNMENT
