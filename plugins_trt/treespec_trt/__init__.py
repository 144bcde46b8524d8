"""The TreeAttention plugin for TensorRT, its CUDA kernels, and the driver calls that launch them.

Importing a module here loads no NVIDIA library. Each is imported when it is first used.
"""


class CudaError(Exception):
    """A call to the driver, to NVRTC or to TensorRT failed."""


class CudaOutOfMemoryError(CudaError):
    """The driver could not allocate memory."""
