"""A backend's own failure is remembered, and a shortage of memory or disk space is not. All on the simulated GPU."""

import os

import pytest

import treespec
from treespec.backends.nvidia.startup import check, engines
from treespec.engine.skip_reasons import SkipReason, describe_skipped
from treespec.errors import BackendError, ResourceError
from treespec.utils.subprocesses import run_child

# The real worker, with its job replaced by the statement in FAULT.
FAULTY_WORKER = """
import errno, os, signal, sys
from treespec.engine import gpu_worker
from treespec_trt import CudaError, CudaOutOfMemoryError

print("A library has mentioned memory.", file=sys.stderr, flush=True)
gpu_worker.run_job = lambda *_: exec(os.environ["FAULT"])
gpu_worker.main(*sys.argv[1:])
"""


@pytest.mark.parametrize("step", [engines, check], ids=["build", "check"])
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("os.abort()", BackendError),
        ("raise CudaError('an illegal memory access')", BackendError),
        ("os.kill(os.getpid(), signal.SIGKILL)", ResourceError),
        ("raise CudaOutOfMemoryError('cuMemAlloc failed')", ResourceError),
        ("raise OSError(errno.ENOSPC, 'No space')", ResourceError),
    ],
)
def test_auto_tries_again_only_after_a_shortage(
    simulate, gpu_story_bundle, empty_home, tmp_path, monkeypatch, step, fault, expected
):
    attempts = []

    def run_faulty_child(module, *rest):
        attempts.append(module)
        return run_child("faulty_worker", *rest)

    def load(**settings):
        with treespec.load(gpu_story_bundle.folder, context=8, **settings) as model:
            return model.backend

    simulate(packages={"tensorrt": "11.4.0"})
    (tmp_path / "faulty_worker.py").write_text(FAULTY_WORKER)
    monkeypatch.setenv("FAULT", fault)
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        patch.setattr(step, "run_child", run_faulty_child)
        assert [load(), load()] == ["cpu", "cpu"]
        assert len(attempts) == (1 if expected is BackendError else 2)
        with pytest.raises(expected, match="tensorrt backend cannot start"):
            load(backend="tensorrt")


def test_backends_share_a_line_only_if_they_were_skipped_for_the_same_reason():
    reasons = {
        "cuda-native": SkipReason("It needs 9 GB.", needed_memory=9e9),
        "tensorrt": SkipReason("Its check ended with status 1.", is_failure=True),
        "tensorrt-rtx": SkipReason("Its check ended with status 3.", is_failure=True),
        "cuda": SkipReason("It needs 8 GB, and --context 512 would fit.", needed_memory=8e9),
    }
    assert describe_skipped(reasons) == [
        "Skipped cuda-native, cuda: It needs 8 GB, and --context 512 would fit.",
        "Skipped tensorrt: Its check ended with status 1.",
        "Skipped tensorrt-rtx: Its check ended with status 3.",
    ]
