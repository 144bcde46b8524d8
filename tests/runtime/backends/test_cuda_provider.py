"""ONNX Runtime's real CUDA provider, on CUDA libraries that compute nothing. It shows what runs where."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import onnxruntime
import pytest

from assistant_checkpoints import ORDERED, make_assistant
from block_formats import BLOCK_32, export_in_formats, mixed
from checkpoints import make_checkpoint, quick_export
from dflash_checkpoints import SCALED, make_dflash2
from drafter_checkpoints import make_drafter
from eagle_checkpoints import TAPS, make_eagle3
from gemma4_checkpoints import make_gemma4
from gpu_models import wide_checkpoint
from hybrid_checkpoints import FULL, LINEAR, make_hybrid
from treespec.backends.nvidia.buffers import buckets_for

PROVIDER = Path(onnxruntime.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"
SUPPORT = Path(__file__).parents[2] / "support"
_OTHER_HYBRIDS = [("dflash2", "int8", False), ("mtp", "fp16", False), ("dflash2", "fp32", True)]

pytestmark = pytest.mark.skipif(not PROVIDER.exists(), reason="needs onnxruntime-gpu on Linux")

# The simulated driver supplies the buffers and our own kernels, and the provider is the real one.
SCRIPT = """
import ctypes, json, sys, threading
from pathlib import Path
from unittest import mock
import onnxruntime
from caches import cache_of
from simulated import Machine, simulating
from treespec.backends.base import Batch
from treespec.bundle.manifest import Bundle
from treespec.backends.nvidia.startup.prepared import PreparedBackend

runtime, bundle = ctypes.CDLL("libcudart.so.13"), Bundle.open(Path(sys.argv[1]))
count = lambda name: ctypes.c_int.in_dll(runtime, name).value
with simulating(Machine(sys.argv[2]), kernels_only=True), mock.patch.object(onnxruntime, "preload_dlls"):
    graphs = {part: bundle.folder / f"{part}cuda.onnx" for part in bundle.manifest.parts}
    gpu = PreparedBackend("cuda", bundle, 256, graphs).open()
    captured, launches = count("kernels_captured"), [count("graph_launches")]
    for gpu.replays in (True, False):
        gpu._buffers.download_results = lambda part, rows: None  # nothing was computed
        cache_of(gpu).truncate(0)
        thread = threading.Thread(target=gpu.forward, args=[Batch.causal([1] * 20, 0), cache_of(gpu)])
        thread.start()
        thread.join()
        launches.append(count("graph_launches"))
    print(json.dumps([captured, count("kernels_captured"), count("misuses_in_capture"), launches]))
    gpu.close()
"""


@pytest.fixture(scope="module")
def hollow_libraries(host_libraries, tmp_path_factory):
    folder, wanted = (
        tmp_path_factory.mktemp("hollow"),
        defaultdict(list, {"libcublasLt.so.13": [], "libcurand.so.10": []}),
    )
    symbols = subprocess.check_output(["nm", "--dynamic", "--undefined-only", PROVIDER], text=True)
    for name, library in re.findall(r" (_*cu\w+)(?:@+(\S+))?", symbols):
        wanted[library or "libcuda.so.1"].append(name)
    for library, names in wanted.items():
        (folder / "nothing.c").write_text(
            "".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in names)
        )
        sources = ["nothing.c", *[SUPPORT / "simulated" / "hollow_cudart.cpp"] * library.startswith("libcudart")]
        linking = f"-Wl,-soname,{library},--default-symver"
        subprocess.run(
            ["gcc", "-shared", "-fPIC", "-fno-exceptions", *sources, linking, "-o", library], cwd=folder, check=True
        )
    return folder


@pytest.mark.parametrize(
    ("family", "precision", "drafter"),
    [("qwen3", "int4", "domino"), ("qwen2", "int8", None), ("mistral", "fp16", "dspark"), ("llama", "fp32", None)],
)
def test_it_takes_every_node_and_captures_each_size_once(
    hollow_libraries, host_libraries, tmp_path, family, precision, drafter
):
    """With graphs on, it refuses a model that has a node on the CPU."""
    target = wide_checkpoint(tmp_path / "model", family)
    drafter = drafter and make_drafter(tmp_path / "drafter", target, drafter)
    bundle = quick_export(target, precision, backends=["cuda"], drafter=drafter)
    assert_captured(bundle, hollow_libraries, host_libraries)


@pytest.mark.parametrize("precision", ["int4", "int8", "fp16", "fp32"])
def test_it_takes_experts_and_their_router(hollow_libraries, host_libraries, tmp_path, data, precision):
    bundle = quick_export(shutil.copytree(data / "sorters/large", tmp_path / "model"), precision, backends=["cuda"])
    assert_captured(bundle, hollow_libraries, host_libraries)


@pytest.mark.parametrize(
    ("drafter", "precision", "moe"),
    [("mtp", "int4", True), *(pytest.param(*case, marks=pytest.mark.large) for case in _OTHER_HYBRIDS)],
)
def test_it_takes_recurrent_layers_and_their_drafters(
    hollow_libraries, host_libraries, tmp_path, drafter, precision, moe
):
    target = make_hybrid(tmp_path / "model", moe, mtp=True, layer_types=[LINEAR, FULL], max_position_embeddings=256)
    block = make_dflash2(tmp_path / "drafter", target, SCALED) if drafter == "dflash2" else None
    assert_captured(quick_export(target, precision, backends=["cuda"], drafter=block), hollow_libraries, host_libraries)


def test_it_takes_blocks_of_32_and_minima(hollow_libraries, host_libraries, tmp_path):
    bundle = export_in_formats(wide_checkpoint(tmp_path / "model", "qwen3"), mixed, backends=["cuda"])
    assert_captured(bundle, hollow_libraries, host_libraries)


@pytest.mark.large
def test_it_takes_experts_with_blocks_of_32(hollow_libraries, host_libraries, tmp_path):
    folder = make_checkpoint(tmp_path / "model", "qwen3_moe", hidden_size=128, num_experts=8, moe_intermediate_size=64)
    assert_captured(export_in_formats(folder, BLOCK_32, backends=["cuda"]), hollow_libraries, host_libraries)


@pytest.mark.large
@pytest.mark.parametrize(("variant", "precision"), [("per_layer", "int4"), ("wide_heads", "fp16")])
def test_it_takes_gemma4_and_its_drafters(hollow_libraries, host_libraries, tmp_path, variant, precision):
    target, folder = make_gemma4(tmp_path / "model", variant, max_position_embeddings=256), tmp_path / "drafter"
    if variant == "per_layer":
        make_assistant(folder, target, **ORDERED)
    else:
        make_eagle3(folder, target, embedding="own", **{TAPS: [0, 1]})
    assert_captured(
        quick_export(target, precision, backends=["cuda"], drafter=folder), hollow_libraries, host_libraries
    )


def assert_captured(bundle, hollow_libraries, host_libraries):
    environment = os.environ | {"LD_LIBRARY_PATH": str(hollow_libraries), "PYTHONPATH": str(SUPPORT)}
    command = [sys.executable, "-c", SCRIPT, bundle.folder, host_libraries]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    captured_at_load, captured_in_all, misuses, launches = json.loads(result.stdout)
    assert captured_in_all == captured_at_load > 8 * 20
    sizes = sum(size <= 256 for part in bundle.manifest.parts for size in buckets_for(bundle.manifest, part))
    assert (misuses, launches) == (0, [sizes, sizes + 1, sizes + 1])
