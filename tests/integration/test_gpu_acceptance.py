"""benchmarks/gpu_acceptance.py under emulation, so that on a card the script itself is not what fails."""

import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from treespec.profiling.profile import Profile

ROOT = Path(__file__).parents[2]
SCRIPT, ON_SIMULATED_GPU = ROOT / "benchmarks/gpu_acceptance.py", ROOT / "tests/on-simulated-gpu"
STEPS = ["1-kernels", "2-bits", "3-models", "4-products", "5-attention", "6-passes", "7-reply", "8-sharing"]
STEPS += ["9-recurrent"]


@pytest.fixture
def run(host_libraries, tmp_path):
    """Run a command on the simulated GPU, without the packages that a bare machine with PyTorch lacks."""
    (absent := tmp_path / "absent").mkdir()
    for package in ("hatchling", "llguidance", "prompt_toolkit", "fastapi"):
        (absent / f"{package}.py").write_text("raise ImportError")

    def run(*command, **machine):
        environment = os.environ | {
            "SIMULATED_GPU": json.dumps({"libraries": host_libraries, "packages": {}, **machine})
        }
        environment["PYTHONPATH"] = os.pathsep.join([str(absent), os.environ.get("PYTHONPATH", "")])
        environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        return subprocess.run(
            [ON_SIMULATED_GPU, *command], env=environment, capture_output=True, text=True, cwd=tmp_path
        )

    return run


def read_steps(folder):
    return {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("?-*.json"))}


def test_every_step_runs_and_writes_its_results(run, tmp_path):
    result = run("python", SCRIPT, "-o", "out")
    steps = read_steps(tmp_path / "out")
    assert {name: step["verdict"] for name, step in steps.items()} == dict.fromkeys(STEPS, "passed"), result.stderr
    assert result.returncode == 0
    assert all(step["card"]["simulated"] and step["results"] for step in steps.values())
    assert not any("reached" in each for step in steps.values() for each in step["results"])  # no speed is judged
    timed = {each["format"] for each in steps["4-products"]["results"] if "time_per_byte" in each}
    assert len(timed) == 4 and timed < {each["format"] for each in steps["2-bits"]["results"]}
    assert Profile.read(tmp_path / "out" / steps["6-passes"]["results"][-1]["profile"]).setup.backend == "cuda-native"


def test_the_steps_limits_add_up_to_ten_minutes(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    assert sum(import_module("gpu_acceptance").STEPS.values()) == 600


def test_it_goes_on_after_a_step_that_fails(run, tmp_path):
    result = run("python", SCRIPT, "-o", "out", "--step", "passes", "--step", "bits", memory=1_000_000)
    steps = read_steps(tmp_path / "out")
    assert (result.returncode, steps["6-passes"]["verdict"], steps["2-bits"]["verdict"]) == (1, "failed", "passed")
    assert "allocating" in "".join(steps["6-passes"]["log"])
    assert "copy_gb_per_s" in steps["6-passes"]["results"][0]  # what came before the failure is kept


@pytest.mark.large
def test_the_models_run_again_under_a_sanitizer_and_its_findings_fail_the_step(run, tmp_path, monkeypatch):
    (sanitizer := tmp_path / "bin" / "compute-sanitizer").parent.mkdir()  # a double, in which racecheck finds a fault
    sanitizer.write_text('#!/bin/sh\n[ "$2" = racecheck ] && exit "$4"\nshift 8\nexec "$@"\n')
    sanitizer.chmod(0o755)
    monkeypatch.setenv("PATH", f"{sanitizer.parent}{os.pathsep}{os.environ['PATH']}")
    assert run("python", SCRIPT, "-o", "out", "--step", "models").returncode == 1
    results = read_steps(tmp_path / "out")["3-models"]["results"]
    expected = [(tool, tool != "racecheck") for tool in (None, "memcheck", "racecheck") for _ in range(6)]
    assert [(result.get("sanitizer"), result["passed"]) for result in results] == expected


def test_without_a_card_it_says_so_and_writes_nothing(tmp_path):
    command, hidden = [sys.executable, SCRIPT, "-o", tmp_path / "out"], os.environ | {"CUDA_VISIBLE_DEVICES": "-1"}
    hidden.pop("SIMULATED_GPU", None)
    result = subprocess.run(command, env=hidden, capture_output=True, text=True)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    assert "GPU" in result.stderr and not (tmp_path / "out").exists()


def test_pytorch_accepts_the_shapes_and_types_of_its_int4_product_for_cuda(monkeypatch):
    """On the simulated GPU the peer is the CPU's, so this one is run on tensors that have no data."""
    import torch
    from torch._subclasses import FakeTensorMode

    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    random_int4_peer = import_module("gpu_steps.products").random_int4_peer
    with FakeTensorMode():
        assert random_int4_peer(5120, 2560, "meta")(torch.empty(8, 2560, device="meta").bfloat16()).shape == (8, 5120)


def test_the_simulated_gpu_passes_on_a_status_and_names_a_command_that_is_missing(run):
    assert run("sh", "-c", "exit 3").returncode == 3
    missing = run("no-such-command")
    assert (missing.returncode, missing.stderr.count("\n"), "no-such-command" in missing.stderr) == (127, 1, True)
