"""The name of this machine's processor, and how much of it this process may use."""

import ctypes
import math
import platform
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

MAX_THREADS = 256


def default_threads() -> int:
    """Count the physical cores that this process may use. A second thread on a core would only slow the first."""
    limits = [psutil.cpu_count(logical=False) or psutil.cpu_count() or 1, MAX_THREADS]
    with suppress(AttributeError):  # macOS has no affinity
        limits.append(len(psutil.Process().cpu_affinity()))
    with suppress(OSError, ValueError):  # a container's CPU quota, which reads "max" if there is none
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    return int(min(limits))


def cpu_name() -> str:
    """Return a name that tells this processor from others, for the key of a latency profile."""
    with suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "linux":
            return _linux_cpu_name()
        if sys.platform == "darwin":
            return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    return platform.processor() or platform.machine()


def _linux_cpu_name() -> str:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    fields = {key.strip(): value.strip() for key, _, value in lines}
    # Virtual machines give one name to several generations, and Arm boards give none.
    details = ", ".join(f"{key} {fields[key]}" for key in ("cpu family", "model", "CPU part") if key in fields)
    return fields.get("model name", platform.machine()) + (f" ({details})" if details else "")


def return_freed_memory() -> None:
    """Give freed heap memory back to the system. After a model is closed, glibc would keep tens of megabytes."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
