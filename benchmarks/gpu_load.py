"""Measures the RAM that loading a bundle for cuda-native takes, and the video memory that the model then holds.

The check on first use is skipped. It loads the bundle in the same way, but in a child process that has ended by then.
Under tests/on-simulated-gpu, video memory is part of this process's RAM. So the resident size is read at every call to
the driver, and the simulated GPU's allocations are subtracted.
"""

from pathlib import Path
from typing import Any
from unittest import mock

import click
import psutil

import treespec
from treespec.backends.nvidia.startup.check import Errors
from treespec.backends.nvidia.startup.gpu_info import find_gpu
from treespec.backends.nvidia.startup.prepared import estimate_video_memory
from treespec.bundle.resolve import open_bundle
from treespec.cli.terminal import progress_bars, run_program, write
from treespec_trt.driver import Driver


@click.command()
@click.argument("bundle", type=click.Path(exists=True, path_type=Path))
@click.option("--context", default=8192)
def measure(bundle: Path, context: int) -> None:
    process, peak, call = psutil.Process(), 0, Driver.call

    def sampled_call(driver: Driver, name: str, *arguments: object) -> Any:
        nonlocal peak
        on_gpu = sum(len(each.data) for each in getattr(driver.api, "device_memory", {}).values())
        peak = max(peak, process.memory_info().rss - on_gpu)
        return call(driver, name, *arguments)

    free = find_gpu().free_memory
    with (
        mock.patch.object(Driver, "call", sampled_call),
        mock.patch("treespec.backends.nvidia.startup.check._check_once", return_value=Errors(0, 0)),
        treespec.load(bundle, backend="cuda-native", context=context, progress=progress_bars()) as model,
    ):
        held, device = free - find_gpu().free_memory, model.device
    estimate = estimate_video_memory("cuda-native", open_bundle(bundle, progress_bars()).manifest, context)
    write(f"{device}: at most {peak / 1e9:.2f} GB of RAM\n")
    write(f"{held / 1e9:.2f} GB of video memory, against an estimate of {estimate / 1e9:.2f} GB\n")


if __name__ == "__main__":
    run_program(measure)
