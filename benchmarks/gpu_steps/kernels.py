"""Runs the kernels' tests on the GPU twice: with its own instructions, and with Turing's, which it also has."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from gpu_steps import IS_SIMULATED, ROOT, Result

# The CPU operators' tests cannot even be collected in a clone that has not been installed.
_TESTS = ["tests/plugins", "--ignore-glob=*/test_cpu_*.py"]
_FEW = ["-k", "largest_sums or compaction"]


def run(work: Path, output: Path) -> Iterator[Result]:
    runs = {}
    # Both run at once, since compiling takes most of the time.
    for name, force_turing in {"own": "", "turing": "1"}.items():
        options = ["-q", "-m", "gpu and not large", "-p", "no:cacheprovider", f"--basetemp={work / f'tests-{name}'}"]
        with (work / f"tests-{name}.log").open("wb") as log:
            runs[name] = subprocess.Popen(
                [sys.executable, "-m", "pytest", *options, *_TESTS, *_FEW * IS_SIMULATED],
                cwd=ROOT,
                env=os.environ | {"FORCE_TURING": force_turing},
                stdout=log,
                stderr=subprocess.STDOUT,
            )
    for name, tests in runs.items():
        status, report = tests.wait(), (work / f"tests-{name}.log").read_text("utf-8", "replace")
        passed = status == 0 and bool(re.search(r"\d+ passed", report))  # a run that skips every test does not count
        if not passed:
            print(report, file=sys.stderr)
        failures = re.findall(r"^(?:FAILED|ERROR) .*", report, re.MULTILINE)
        yield {
            "instructions": name,
            "summary": report.strip().rpartition("\n")[2],
            "failures": failures,
            "passed": passed,
        }
