"""What the specs of the GPU backends say, and what importing them costs."""

import subprocess
import sys
from dataclasses import replace

import pytest

from checkpoints import quick_export
from gpu_models import wide_checkpoint
from treespec.backends.nvidia.footprint import cache_and_logits_size
from treespec.backends.nvidia.registry import SPECS, CudaSpec
from treespec.backends.nvidia.startup.gpu_info import find_gpu
from treespec.backends.nvidia.startup.prepared import PreparedBackend
from treespec.bundle.manifest import WEIGHTS
from treespec.bundle.schema import TARGET, Experts
from treespec.utils.progress import no_progress


def imported_by(code):
    script = f"import sys; {code}; print(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )


def test_the_commands_load_no_numpy_and_the_specs_no_executor():
    assert "numpy" not in imported_by("import treespec.cli")
    executors = {f"treespec.backends.nvidia.{name}" for name in ("backend", "executors")} | {"treespec_trt.attention"}
    assert not executors & imported_by("import treespec.engine.loader")


def test_a_graph_of_our_own_kernels_changes_what_its_backend_needs(tmp_path):
    manifest = quick_export(wide_checkpoint(tmp_path / "model"), "int4").manifest
    sparse = replace(manifest, shape=replace(manifest.shape, experts=Experts(2, 4, 2, 64, 0)))
    own, standard = SPECS["tensorrt"], SPECS["tensorrt-rtx"]
    assert own.build_memory(manifest, TARGET) == 0 < standard.build_memory(manifest, TARGET)
    assert own.model_refusal(sparse, 89) is None
    assert "mixture of experts" in standard.model_refusal(sparse, 89)
    weights = own.video_memory(manifest, "fp16", 512) - cache_and_logits_size(manifest, "fp16", 512)
    assert weights == pytest.approx(manifest.files[WEIGHTS].size, rel=0.3)  # the file aligns each tensor


def test_one_opener_serves_all_parts_of_a_model(simulate, drafted_story, monkeypatch):
    bundle, calls, real_opener = drafted_story("dspark", "cuda"), [], CudaSpec.opener

    def opener(*arguments):
        calls.append("opener")
        open_executor = real_opener(*arguments)
        return lambda part, device: calls.append(part) or open_executor(part, device)

    simulate()
    monkeypatch.setattr(CudaSpec, "opener", opener)
    PreparedBackend.prepare("cuda", bundle, 4, find_gpu(), no_progress).open().close()
    assert calls == ["opener", "", "drafter."]
