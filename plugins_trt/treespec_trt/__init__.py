"""The CUDA kernels of treespec, the code that launches them, and the TensorRT plugins that wrap them.

docs/internals/kernels.md and docs/internals/plugin.md describe the design. Importing a module of this package loads no
NVIDIA library: each library is imported when it is first used.
"""


class CudaError(Exception):
    """A call to the driver, to NVRTC or to TensorRT failed."""


class CudaOutOfMemoryError(CudaError):
    """The driver could not allocate memory."""
