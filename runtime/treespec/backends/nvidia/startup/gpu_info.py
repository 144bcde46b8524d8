"""Finding this machine's NVIDIA GPU, without taking any of its memory."""

import ctypes
import math
import sys
from dataclasses import dataclass
from importlib import import_module

from treespec_trt import CudaError
from treespec_trt.driver import Driver


@dataclass(frozen=True)
class GpuInfo:
    name: str
    capability: int  # the compute capability: 86 for 8.6
    memory: int  # bytes
    free_memory: int
    driver: str
    cuda: int  # the newest CUDA version that the driver supports: 13000 for 13.0
    multiprocessors: int = 0


def find_gpu() -> GpuInfo:
    """Describe the GPU. Raise CudaError if there is no driver or GPU, and ImportError without cuda-bindings."""
    driver = Driver()
    name, memory = driver.query_string("cuDeviceGetName"), int(driver.call("cuDeviceTotalMem", driver.handle))
    if driver.attribute("INTEGRATED"):  # every Jetson module of a generation has one name
        name += f" {2 ** math.ceil(math.log2(memory / 2**30))} GB"
    version, free = _ask_nvml(driver) or ("unknown", memory)
    cuda = int(driver.call("cuDriverGetVersion"))
    return GpuInfo(name, driver.capability, memory, free, version, cuda, driver.multiprocessors)


def _ask_nvml(driver: Driver) -> tuple[str, int] | None:
    """Return the driver's version and the free video memory, or None on a system without NVML."""
    try:
        nvml = import_module("pynvml")
    except ImportError:
        return None
    try:
        nvml.nvmlInit()
        try:  # look it up by its bus id, since NVML numbers GPUs differently from CUDA
            handle = nvml.nvmlDeviceGetHandleByPciBusId(driver.query_string("cuDeviceGetPCIBusId"))
            return str(nvml.nvmlSystemGetDriverVersion()), int(nvml.nvmlDeviceGetMemoryInfo(handle).free)
        finally:
            nvml.nvmlShutdown()
    except (nvml.NVMLError, CudaError):
        return None


def has_driver() -> bool:
    """Tell whether NVIDIA's driver is installed. This works without cuda-bindings."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True
