"""Runs the checks and benchmarks that fit in ten minutes on an NVIDIA GPU. docs/gpu.md describes each step.

It runs from a clone, and needs no install, network or TensorRT. Each step runs in its own process, since a GPU fault
breaks the whole process, and writes DIR/N-NAME.json as it goes. The exit status is 1 if there is no GPU, if a step
fails, or if a speed target is missed. Under tests/on-simulated-gpu the sizes are tiny and no speed is judged.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

ROOT = Path(__file__).absolute().parents[1]
SOURCES = [str(ROOT / folder) for folder in ("runtime", "export", "plugins_trt", "plugins_cpu")]
sys.path[1:1] = SOURCES

# Each step is a module of gpu_steps, with the seconds after which it is stopped.
STEPS = {"kernels": 130, "bits": 50, "models": 120, "products": 55, "attention": 45, "passes": 75, "reply": 40}
STEPS |= {"sharing": 45, "recurrent": 40}
_SIMULATED_TIME_FACTOR = 10  # the simulated GPU gets this many times as long
_LOG_LINES = 60


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="DIR", help="where the results go")
    parser.add_argument("--step", action="append", choices=STEPS, help="run only this step; may be repeated")
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)  # given to a step's own process
    arguments = parser.parse_args()
    output = arguments.output.absolute()
    if arguments.work:
        record_step(arguments.step[0], output, arguments.work)
        return 0
    gpu = describe_gpu()
    print(f"{gpu['name']}, compute capability {gpu['capability'] / 10}", flush=True)
    if gpu["simulated"]:
        print("The kernels run on the CPU, so no time or speed below means anything.", flush=True)
    try:
        output.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as work:
            verdicts = [run_step(step, output, Path(work), gpu) for step in arguments.step or STEPS]
    except OSError as error:
        sys.exit(f"Cannot use {error.filename}: {error.strerror}. Choose another folder with -o, or make room.")
    return int(any(verdict != "passed" for verdict in verdicts))


def describe_gpu() -> dict[str, Any]:
    """Return the GPU's name and sizes, or exit with a message if there is no usable GPU."""
    from gpu_steps import IS_SIMULATED

    from treespec_trt import CudaError
    from treespec_trt.driver import Driver

    try:
        driver = Driver()
    except ImportError:
        sys.exit('No GPU can be used, since cuda-bindings is not installed. Run pip install ".[gpu]".')
    except CudaError as error:
        sys.exit(f"There is no usable GPU: {error}. This needs an NVIDIA GPU, and a driver from R580 on.")
    sizes = {"capability": driver.capability, "multiprocessors": driver.multiprocessors}
    return {"name": driver.query_string("cuDeviceGetName"), **sizes, "simulated": IS_SIMULATED}


def run_step(step: str, output: Path, work: Path, gpu: dict[str, Any]) -> str:
    """Run a step in its own process, add the verdict to the step's file, and return the verdict."""
    path, log = _file_of(step, output), work / f"{step}.log"
    _write(path, {"step": step, "card": gpu, "verdict": "running", "results": []})
    search_path = os.pathsep.join(filter(None, [*SOURCES, os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path, "TREESPEC_HOME": str(work / "home")}
    command = [sys.executable, __file__, "-o", str(output), "--step", step, "--work", str(work)]
    started, failure = time.perf_counter(), None
    with log.open("wb") as errors, subprocess.Popen(command, env=environment, stderr=errors) as process:
        try:
            if status := process.wait(STEPS[step] * (_SIMULATED_TIME_FACTOR if gpu["simulated"] else 1)):
                failure = f"it ended with status {status}"
        except subprocess.TimeoutExpired:
            failure = "it ran out of time"
        finally:
            _kill_with_children(process)

    record = json.loads(path.read_bytes()) | {"seconds": round(time.perf_counter() - started, 1)}
    if failure or not all(result.get("passed", True) for result in record["results"]):
        last_lines = log.read_text("utf-8", "replace").splitlines()[-_LOG_LINES:]
        record |= {"verdict": "failed", "failure": failure or "a result is wrong", "log": last_lines}
        print(*last_lines[-10:], record["failure"], sep="\n", file=sys.stderr)
    else:
        record["verdict"] = "passed" if all(result.get("reached", True) for result in record["results"]) else "missed"
    _write(path, record)
    print(f"{path.stem}: {record['verdict']} in {record['seconds']:.0f} s", flush=True)
    return str(record["verdict"])


def record_step(step: str, output: Path, work: Path) -> None:
    """Run a step in this process, adding each result to the step's file as it comes."""
    record = json.loads((path := _file_of(step, output)).read_bytes())
    for result in import_module(f"gpu_steps.{step}").run(work, output):
        record["results"].append(result)
        _write(path, record)
        print(" ", json.dumps(result), flush=True)


def _file_of(step: str, output: Path) -> Path:
    return output / f"{list(STEPS).index(step) + 1}-{step}.json"


def _write(path: Path, record: dict[str, Any]) -> None:
    (partial := path.with_suffix(".partial")).write_text(json.dumps(record, indent=1))
    partial.replace(path)


def _kill_with_children(process: "subprocess.Popen[bytes]") -> None:
    """Kill a step that is still running, with its children, which would otherwise disturb the next step's timings."""
    if process.poll() is None:
        import psutil

        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()


if __name__ == "__main__":
    sys.exit(main())
