"""What the builder changes in a graph, by the real TensorRT-RTX, and how engines run, on the simulated device."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

trt = pytest.importorskip("tensorrt_rtx")

import treespec
from caches import cache_of
from checkpoints import quick_export
from gpu_models import wide_checkpoint
from simulated.evaluation import evaluator_of
from treespec import TreespecError
from treespec.backends.base import Batch
from treespec.backends.nvidia.buffers import BUCKETS
from treespec.backends.nvidia.executors.tensorrt import PORTABLE_PROFILES
from treespec.backends.nvidia.startup import builder
from treespec.backends.nvidia.startup.check import (
    Errors,
    prepare_and_check,
    prepare_checked_backend,
    tolerance_for,
)
from treespec.backends.nvidia.startup.engines import EngineKey, find_engine_problem, provide_engine, record_path
from treespec.backends.nvidia.startup.gpu_info import GpuInfo, find_gpu
from treespec.backends.nvidia.startup.prepared import PreparedBackend
from treespec.backends.nvidia.startup.rewrites import rewrite_for_tensorrt
from treespec.bundle.manifest import Bundle
from treespec.utils.progress import no_progress

RTX_ONLY = {"tensorrt-rtx": "1.7.1"}


def build_here(bundle, engine, capability, monkeypatch, inspect=lambda network: None):
    """Build with the real compiler in this process, and return what `inspect` makes of the network that it is given."""
    real_build, seen = trt.Builder.build_serialized_network, []

    def build(self, network, config):
        seen.append(inspect(network))
        return real_build(self, network, config)

    with monkeypatch.context() as patch:
        patch.chdir(bundle.folder)  # so that the builder's change of folder is undone
        patch.setattr(trt.Builder, "build_serialized_network", build)
        graph = str(bundle.folder / "tensorrt-rtx.onnx")
        builder.build("tensorrt-rtx", graph, str(engine), 384, PORTABLE_PROFILES, [capability], True, True, no_progress)
    return seen[0]


@pytest.mark.parametrize(("capability", "operands"), [(86, "FLOAT"), (75, "HALF")])
def test_the_real_compiler_gets_wide_sums_bare_keys_and_a_valid_length(
    gpu_story_bundle, tmp_path, monkeypatch, capability, operands
):
    def inspect(network):
        layers = [network.get_layer(index) for index in range(network.num_layers)]
        products = [layer for layer in layers if layer.type == trt.LayerType.MATRIX_MULTIPLY]
        attentions = list(builder.attentions_of(trt, network))
        inputs = {each.name: each for each in map(network.get_input, range(network.num_inputs))}
        return {
            "operands": {product.get_input(side).dtype.name for product in products for side in (0, 1)},
            "keys": [attention.get_input(1).name for attention in attentions],
            "lengths": {attention.key_value_lengths.dtype.name for attention in attentions},
            "on the host": inputs["used_slots"].is_shape_tensor,  # a CUDA graph would record such an input's value
        }

    assert build_here(gpu_story_bundle, tmp_path / "engine", capability, monkeypatch, inspect) == {
        "operands": {operands},
        "keys": [f"present_keys.{layer}" for layer in range(gpu_story_bundle.manifest.shape.layers)],
        "lengths": {"INT32"},
        "on the host": False,
    }


def test_the_real_compiler_builds_a_graph_of_the_first_release(data, tmp_path, monkeypatch):
    build_here(Bundle.open(data / "format-1" / "gpu-bundle"), tmp_path / "engine", 86, monkeypatch)
    assert (tmp_path / "engine").stat().st_size


def test_the_casts_and_profiles_leave_one_narrow_copy_of_the_weights(tmp_path, monkeypatch):
    sizes = []
    for width in (192, 8384):  # an engine also holds some megabytes of code
        folder = wide_checkpoint(tmp_path / str(width) / "model", intermediate_size=width, hidden_size=256)
        bundle = quick_export(folder, "fp16", backends=["cuda"])
        build_here(bundle, tmp_path / "engine", 86, monkeypatch)
        sizes.append([(tmp_path / "engine").stat().st_size, bundle.manifest.files["weights.bin"].size])
    engine_growth, weights_growth = np.diff(sizes, axis=0)[0]
    assert engine_growth < 1.2 * weights_growth


def test_sums_in_fp32_keep_a_wide_products_error_near_that_of_its_rounding():
    generator = np.random.default_rng(0)
    rows, weights = (generator.normal(size=shape).astype(np.float16) for shape in [(8, 4096), (4096, 16)])
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT16, None)] for name in ("rows", "sums")]
    product = helper.make_node("MatMul", ["rows", "weights"], ["sums"])
    errors = []
    for fp32_sums in (False, True):
        model = helper.make_model(
            helper.make_graph([product], "", *ends, [numpy_helper.from_array(weights, "weights")])
        )
        rewrite_for_tensorrt(model, fp32_sums)
        sums = evaluator_of(model, None)({"rows": rows})["sums"]
        errors.append(np.std(sums - rows.astype(float) @ weights.astype(float)))
    assert errors[0] > 8 * errors[1]


def test_the_tolerance_allows_for_sums_in_fp16_only_where_they_cannot_be_avoided(gpu_story_bundle):
    usual = tolerance_for("tensorrt-rtx", gpu_story_bundle)
    factors = [
        tolerance_for(backend, gpu_story_bundle, GpuInfo("", capability, 0, 0, "", 13000)) / usual
        for backend, capability in [("tensorrt-rtx", 75), ("tensorrt-rtx", 86), ("tensorrt", 75), ("cuda", 75)]
    ]
    assert factors == pytest.approx([4, 1, 1, 1])


def test_an_engine_that_fails_with_the_valid_length_is_built_without_it_from_then_on(
    simulate, gpu_story_bundle, empty_home, caplog
):
    def reads_used_slots(context):
        def passed(target):
            return Errors(0, 0)

        target, _ = prepare_and_check("tensorrt-rtx", gpu_story_bundle, context, find_gpu(), no_progress, passed)
        return b"used_slots" in target.programs[""].read_bytes()

    simulate(faults={"tensorrt-rtx": "wrong length"}, packages=RTX_ONLY)
    with treespec.load(gpu_story_bundle.folder, context=8) as model:
        assert model.backend == "tensorrt-rtx"
    assert not reads_used_slots(300)
    assert caplog.text.count("built again to read them all") == 1
    simulate(packages={"tensorrt-rtx": "1.8.0"})  # a new library gets another chance
    assert reads_used_slots(8)


def test_a_portable_engine_of_the_first_release_serves_until_it_fails_its_check(simulate, data, empty_home, caplog):
    simulate()
    bundle, gpu_info = Bundle.open(data / "format-1" / "gpu-bundle"), find_gpu()
    key = EngineKey.of("tensorrt-rtx", bundle, 256, gpu_info, valid_length=False)
    engine = provide_engine(replace(key, profiles=[[1, 32, 128], [129, 256, 256]]), bundle, no_progress)
    record = json.loads(record_path(engine).read_text())
    del record["key"]["valid_length"], record["key"]["builder"]
    record_path(engine).write_text(json.dumps(record))
    stages = set()
    prepare_checked_backend(
        "tensorrt-rtx", bundle, 256, gpu_info, lambda stage, *_: stages.add(stage)
    )  # at every batch size
    assert stages == {"Checking the GPU's logits"}

    assert provide_engine(key, bundle, no_progress) == engine  # as after a failed check
    assert "was built for another release of treespec, so a new one is built" in caplog.text
    assert find_engine_problem(engine, key) is None


def opened(bundle, capacity=4):
    return closing(PreparedBackend.prepare("tensorrt", bundle, capacity, find_gpu(), no_progress).open())


def test_plain_steps_small_trees_large_trees_and_prefill_have_a_profile_each(simulate, gpu_story_bundle):
    simulate()
    with opened(gpu_story_bundle, 256) as gpu:
        most_rows = [gpu._executors[""]._contexts[rows]._profile["embeddings"][1][1] for rows in BUCKETS]
    assert most_rows == [2, 16, 16, 16, 128, 128, 128, 256]


def test_a_copied_cache_is_one_clear_failure(simulate, gpu_story_bundle, empty_home):
    simulate(faults={"tensorrt": "staged cache"})
    with pytest.raises(TreespecError, match=r"tensorrt backend failed: .* a copy of the cache.*choose another backend"):
        treespec.load(gpu_story_bundle.folder, backend="tensorrt", context=4)


def test_a_context_may_make_plugins_of_its_own(simulate, gpu_story_bundle):
    simulate(faults={"tensorrt": "late plugins"})
    with opened(gpu_story_bundle) as gpu:
        assert np.isfinite(gpu.forward(Batch.causal([1, 2], 0), cache_of(gpu)).values).all()
