"""The child process for GPU work that may exhaust memory or crash. It takes a job's name and a JSON request."""

import json
import sys
from contextlib import closing
from typing import Any

from treespec.errors import BackendError, ResourceError
from treespec.utils.progress import Progress
from treespec.utils.subprocesses import end_with_parent, report, reporting
from treespec_trt import CudaError, CudaOutOfMemoryError


def run_job(job: str, request: dict[str, Any], progress: Progress) -> object:
    """Do one job, "build", "check", "profile" or "kernels", and return its result as JSON data."""
    if job == "build":
        from treespec.backends.nvidia.startup.builder import build

        build(**request, progress=progress)
        return None
    if job == "check":
        from treespec.backends.nvidia.startup.check import measure_errors

        return measure_errors(**request, progress=progress)
    if job == "profile":
        from treespec.profiling.timing import run_measurement

        return run_measurement(**request, progress=progress)

    from treespec_trt.driver import Device
    from treespec_trt.selfcheck import check_kernels

    with closing(Device()) as device:
        return check_kernels(device)


def main(job: str, request: str) -> None:
    end_with_parent()
    with reporting() as progress:
        try:
            report(result=run_job(job, json.loads(request), progress))
        except CudaOutOfMemoryError as error:
            remedy = "Close other programs that use the GPU, or choose a smaller context."
            raise ResourceError(f"{error}. {remedy}") from None
        except CudaError as error:
            raise BackendError(f"{error}. Run `treespec doctor --self-test`, or choose another backend.") from None


if __name__ == "__main__":
    main(*sys.argv[1:])
