"""Everything that is worth running in ten minutes on an NVIDIA card. docs/gpu.md says what each step asks.

It runs from a clone, with no install, network or TensorRT. Each step has a process of its own, since a fault on the
card spoils the whole process, and writes DIR/N-NAME.json as it goes. The exit status is 1 if there is no card, if a
step fails, or if a speed is missed. Under tests/on-simulated-gpu the sizes are tiny and no speed is judged.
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
STEPS = {"kernels": 130, "bits": 70, "models": 110, "products": 70, "attention": 50, "passes": 100, "reply": 50}
_SIMULATED_PATIENCE = 10  # times as many seconds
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
    card = describe_card()
    print(f"{card['name']}, compute capability {card['capability'] / 10}", flush=True)
    if card["simulated"]:
        print("The kernels run on the CPU, so no time or speed below means anything.", flush=True)
    try:
        output.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as work:
            verdicts = [run_step(step, output, Path(work), card) for step in arguments.step or STEPS]
    except OSError as error:
        sys.exit(f"Cannot use {error.filename}: {error.strerror}. Choose another folder with -o, or make room.")
    return int(any(verdict != "passed" for verdict in verdicts))


def describe_card() -> dict[str, Any]:
    """Exit if there is none."""
    from gpu_steps import IS_SIMULATED

    from treespec_trt import CudaError
    from treespec_trt.driver import Driver

    try:
        driver = Driver()
    except ImportError:
        sys.exit('No GPU can be used, since cuda-bindings is not installed. Run pip install ".[gpu]".')
    except CudaError as error:
        sys.exit(f"There is no usable GPU: {error}. This needs an NVIDIA card, and a driver from R580 on.")
    sizes = {"capability": driver.capability, "multiprocessors": driver.multiprocessors}
    return {"name": driver.text("cuDeviceGetName"), **sizes, "simulated": IS_SIMULATED}


def run_step(step: str, output: Path, work: Path, card: dict[str, Any]) -> str:
    """Run it in a process of its own, add the verdict to its file, and return that."""
    path, log = _file_of(step, output), work / f"{step}.log"
    _write(path, {"step": step, "card": card, "verdict": "running", "results": []})
    search_path = os.pathsep.join(filter(None, [*SOURCES, os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path, "TREESPEC_HOME": str(work / "home")}
    command = [sys.executable, __file__, "-o", str(output), "--step", step, "--work", str(work)]
    started, failure = time.perf_counter(), None
    with log.open("wb") as errors, subprocess.Popen(command, env=environment, stderr=errors) as process:
        try:
            if status := process.wait(STEPS[step] * (_SIMULATED_PATIENCE if card["simulated"] else 1)):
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
    """The step's own process: add each result to the file as it comes."""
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
    """A test run or a sanitizer that outlived its step would disturb the next one's timing."""
    if process.poll() is None:
        import psutil

        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()


if __name__ == "__main__":
    sys.exit(main())
