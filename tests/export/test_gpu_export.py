"""The GPU graphs: run on the CPU against transformers, and built by the real TensorRT-RTX, which needs no GPU."""

import json
import shutil
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import onnx
import psutil
import pytest

import treespec
from caches import cache_of
from checkpoints import edit_tensors, quick_export, random_ids, reference_logits, reference_model
from commands import assert_one_error, run_export, run_treespec, succeeded
from gpu_models import FAMILIES, PRECISIONS, logits_on_cpu, scaled_checkpoint, wide_checkpoint, without_own_kernels
from internals import loaded_of
from stored_weights import model_with_stored_weights
from treespec import TreespecError
from treespec.backends.base import Batch
from treespec.backends.nvidia.startup.engines import EngineKey, build_engine, find_engine_problem
from treespec.backends.nvidia.startup.prepared import PreparedBackend
from treespec.bundle.manifest import Bundle
from treespec.utils.progress import no_progress
from treespec_export.pipeline import export
from treespec_trt.attention import AttentionSettings

pytest.importorskip("tensorrt_rtx")


def engine_capabilities(bundle):
    return sorted(json.loads(path.read_text())["key"]["capabilities"] for path in bundle.folder.glob("*.engine.json"))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_graphs_match_transformers_and_tensorrt_rtx_builds_one(tmp_path, family, precision):
    folder, ids = wide_checkpoint(tmp_path / "model", family), random_ids(40)
    bundle = quick_export(folder, precision, backends=["tensorrt-rtx"])
    assert engine_capabilities(bundle) == [[75]] * (precision == "fp16") + [[86, 89, 120]]
    assert (bundle.folder / "tensorrt-rtx.engine").stat().st_size > (bundle.folder / "weights.bin").stat().st_size
    expected = reference_logits(model_with_stored_weights(folder, bundle), ids)[:, :258]
    for backend in ("tensorrt-rtx", "cuda"):
        onnx.checker.check_model(bundle.folder / f"{backend}.onnx", full_check=True)
        found = logits_on_cpu(bundle, backend, ids)
        np.testing.assert_allclose(found, expected, atol=3e-4 if precision == "fp32" else 0.08)


def test_int4_keeps_to_the_rules_of_tensorrt(tmp_path):
    with without_own_kernels():
        bundle = quick_export(wide_checkpoint(tmp_path / "model"), "int4", backends=["tensorrt"])
    graph = onnx.load(bundle.folder / "tensorrt.onnx").graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    nodes = [node for node in graph.node if node.op_type == "DequantizeLinear"]
    blocks = [next((each.i for each in node.attribute if each.name == "block_size"), None) for node in nodes]
    assert blocks == [64, None, 64, 64, 64, 64] * 2 + [None]  # the values and the head have a scale for each output
    for node, block in zip(nodes, blocks, strict=True):
        integers, scales = (stored[name] for name in node.input)  # and no zero point
        assert integers.data_type == (onnx.TensorProto.INT4 if block else onnx.TensorProto.INT8)
        assert (onnx.numpy_helper.to_array(scales) > 0).all()


def test_the_plugins_graph_is_written_without_tensorrt_and_its_engine_is_left_for_later(tmp_path, simulate, caplog):
    simulate(packages={})
    bundle = quick_export(wide_checkpoint(tmp_path / "model", "qwen2"), "fp16", backends=["tensorrt"])
    nodes = [node for node in onnx.load(bundle.folder / "tensorrt.onnx").graph.node if node.domain]
    settings = [AttentionSettings.from_json(onnx.helper.get_node_attr_value(node, "settings")) for node in nodes]
    assert [(node.op_type, each.window) for node, each in zip(nodes, settings, strict=True)] == [
        ("TreeAttention", 0),
        ("TreeAttention", 12),
    ]
    assert not list(bundle.folder.glob("*.engine"))
    assert "built where the bundle is first used. tensorrt is not installed" in caplog.text


def test_a_head_size_that_the_plugin_lacks_is_refused_by_name_and_served_by_the_others(tmp_path):
    folder = wide_checkpoint(tmp_path / "model", "qwen3", head_dim=24, intermediate_size=100)
    with pytest.raises(TreespecError, match=r"head size is 24.*tensorrt-rtx"):
        quick_export(folder, "int4", backends=["tensorrt"])
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    bundle = quick_export(folder, "int4", backends=["tensorrt-rtx"])
    assert (list(bundle.manifest.gpu.caches), list(bundle.manifest.gpu.refusals)) == (
        ["tensorrt-rtx", "cuda"],
        ["cuda-native", "tensorrt"],
    )


def test_an_input_that_tensorrt_would_drop_fails_the_build(tmp_path):
    bundle = quick_export(wide_checkpoint(tmp_path / "model"), "fp16", backends=["cuda"])
    key, path = EngineKey.of("tensorrt-rtx", bundle, 256, [86]), bundle.folder / "tensorrt-rtx.onnx"
    model = onnx.load(path, load_external_data=False)
    model.graph.input.append(onnx.helper.make_tensor_value_info("valid_length", onnx.TensorProto.INT64, [1]))
    next(node for node in model.graph.node if node.op_type == "Attention").input.extend(["", "", "valid_length"])
    path.write_bytes(model.SerializeToString())
    with pytest.raises(TreespecError, match=r"would ignore part of the graph.*valid_length"):
        build_engine(key, bundle, tmp_path / "out.engine", no_progress)
    assert not (tmp_path / "out.engine").exists()


def test_the_command_builds_in_any_folder_and_a_new_export_drops_the_old_engine(tmp_path, stories, data):
    bundle = tmp_path / "modèle 模型" / "bundle"
    result = run_export(data / "storyteller", "-o", bundle, "--backend", "tensorrt-rtx", "--precision", "fp16")
    assert "Building the engine" in result.stderr, result.stderr
    moved = Bundle.open(shutil.copytree(bundle, tmp_path / "moved"))
    assert (
        find_engine_problem(moved.folder / "tensorrt-rtx.engine", EngineKey.of("tensorrt-rtx", moved, 512, [89]))
        is None
    )
    with (moved.folder / "tensorrt-rtx.engine").open("r+b") as engine:  # it is a cache, so the bundle stays whole
        engine.seek(5000)  # between two of the sampled places
        engine.write(b"damage")
    assert (
        find_engine_problem(moved.folder / "tensorrt-rtx.engine", EngineKey.of("tensorrt-rtx", moved, 512, [89]))
        == "is damaged"
    )
    assert "Ada" in succeeded(run_treespec("run", moved.folder, stories[0]["prompt"], "--backend", "cpu"))
    (moved.folder / "reference.npz").unlink()
    assert_one_error(run_treespec("run", moved.folder, "Hi"), "reference.npz is missing")
    export(data / "storyteller", bundle, backends=["cpu"], warm_prompts=0)
    assert not list(bundle.glob("tensorrt*"))


def test_a_build_that_is_stopped_leaves_no_file_and_no_process(gpu_story_bundle, tmp_path):
    def interrupt(stage, done, total):
        (tmp_path / ".out.engine.1234.partial").write_text("as far as it came")
        raise KeyboardInterrupt

    key, before = EngineKey.of("tensorrt-rtx", gpu_story_bundle, 256, [86]), psutil.Process().children()
    with pytest.raises(KeyboardInterrupt):
        build_engine(key, gpu_story_bundle, tmp_path / "out.engine", interrupt)
    assert (list(tmp_path.iterdir()), psutil.Process().children()) == ([], before)


def test_a_worker_ends_when_its_parent_is_killed():
    worker = (
        "from treespec.utils.subprocesses import *; end_with_parent(); print(os.getpid(), flush=True); time.sleep(60)"
    )
    script = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {worker!r}])"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        orphan = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
        parent.wait()
        assert parent.communicate(timeout=20)[0] == b"", orphan  # the pipe closes with the worker


def test_a_build_that_would_not_fit_in_ram_is_refused_first(tmp_path, monkeypatch):
    folder = wide_checkpoint(tmp_path / "model")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500_000))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=0))
    stages = []
    with pytest.raises(TreespecError, match=r"GB of RAM.*cuda-native backend"):
        quick_export(folder, "int4", backends=["tensorrt-rtx"], progress=lambda *report: stages.append(report))
    assert not stages


def test_products_that_would_overflow_fp16_run_in_fp32(tmp_path, simulate, caplog):
    folder, ids = scaled_checkpoint(tmp_path / "model", mlp__up_proj=300, mlp__down_proj=300), random_ids(30)
    bundle = quick_export(folder, "fp16", backends=["tensorrt-rtx"])
    assert bundle.manifest.gpu.fp32_matrices == ["layers.0.down"]
    assert "fp16 would overflow: layers.0.down" in caplog.text
    assert engine_capabilities(bundle) == [[86, 89, 120]]
    simulate()
    with closing(treespec.load(quick_export(folder, "fp16", backends=["cuda"]).folder, backend="tensorrt")) as model:
        scores = loaded_of(model).backend.forward(Batch.causal(ids, 0), cache_of(loaded_of(model).backend))
        found = [scores.full(row) for row in range(30)]
    np.testing.assert_allclose(found, reference_logits(reference_model(folder), ids), atol=0.08)


def test_attention_that_would_overflow_fp16_runs_in_fp32_or_is_refused(tmp_path):
    folder = scaled_checkpoint(tmp_path / "model", self_attn__v_proj=3e4, self_attn__o_proj=1e-4)
    with pytest.raises(TreespecError, match=r"attention overflows fp16.*fp32"):
        quick_export(folder, "int4", backends=["tensorrt"])
    bundle, ids = quick_export(folder, "int4", backends=["tensorrt-rtx"]), random_ids(30)
    assert bundle.manifest.gpu.caches == {"tensorrt-rtx": "fp32", "cuda": "fp32"}
    expected = reference_logits(model_with_stored_weights(folder, bundle), ids)
    np.testing.assert_allclose(logits_on_cpu(bundle, "tensorrt-rtx", ids), expected, atol=0.08)


def test_an_overflow_that_export_did_not_foresee_is_reported_and_leaves_the_model_usable(tmp_path, simulate):
    def plant(tensors):  # only token 255, which the probe's text lacks, excites the first coordinate
        tensors["model.embed_tokens.weight"][:, 0] = 0
        tensors["model.embed_tokens.weight"][255, 0] = 100
        tensors["model.layers.0.self_attn.v_proj.weight"][:, 0] = 3e4

    simulate()
    edit_tensors(folder := wide_checkpoint(tmp_path / "model", "mistral"), plant)
    bundle = quick_export(folder, "fp16", backends=["tensorrt-rtx"])
    with closing(
        PreparedBackend("tensorrt-rtx", bundle, 512, {"": bundle.folder / "tensorrt-rtx.engine"}).open()
    ) as backend:
        with pytest.raises(TreespecError, match=r"not finite.*--precision fp32"):
            backend.forward(Batch.causal([1, 2, 3, 4, 5, 255], 0), cache_of(backend))
        found = backend.forward(Batch.causal([1, 2], 0), cache_of(backend)).full(1)
    np.testing.assert_allclose(found, reference_logits(reference_model(folder), [1, 2])[1], atol=0.08)
