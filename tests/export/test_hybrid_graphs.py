"""Recurrent layers, MTP heads and DFlash 2 in NumPy, and in the GPU graphs of standard operators."""

from contextlib import closing

import onnx
import pytest

from checkpoints import quick_export, reference_model
from dflash_checkpoints import SCALED, ReferenceDflash, make_dflash2, make_sliding_dflash
from dflash_checks import authors_chain, cache_after_a_tree, drafted_tree, likeliest_paths, paths_of
from hybrid_checkpoints import FULL, LINEAR, make_hybrid
from hybrid_checks import repeated_token_script, script_errors
from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.nvidia.startup.gpu_info import find_gpu
from treespec.backends.nvidia.startup.prepared import PreparedBackend
from treespec.backends.nvidia.startup.reference import Reference, beam_search_error
from treespec.bundle.manifest import REFERENCE
from treespec.bundle.schema import TARGET
from treespec.utils.progress import no_progress
from treespec_export.graph.gpu_graphs import make_graph_writer

pytest.importorskip("tensorrt_rtx")

DRAFTERS = {
    "mtp": None,
    "dflash2": lambda folder, target: make_dflash2(folder, target, SCALED | {"selector_top_k": 3}),
    "sliding dflash": make_sliding_dflash,
}


def export_hybrid(folder, drafter, precision="fp32", backend="cuda", **changes):
    target = make_hybrid(folder / "target", mtp=drafter == "mtp", **{"layer_types": [LINEAR, FULL]} | changes)
    settings = {"drafter": make(folder / "drafter", target)} if (make := DRAFTERS.get(drafter)) else {}
    return target, quick_export(target, precision, backends=[backend], **settings)


def opened(backend, bundle):
    return closing(PreparedBackend.prepare(backend, bundle, 512, find_gpu(), no_progress).open())


@pytest.mark.parametrize(("drafter", "moe"), [("mtp", True), ("dflash2", False), ("sliding dflash", False)])
def test_the_walk_in_numpy_agrees_with_the_chunked_form(tmp_path, drafter, moe):
    _, bundle = export_hybrid(tmp_path, drafter, moe=moe)
    reference = Reference.load(bundle.folder / REFERENCE)
    assert reference.probe.within(512).drafts.any()
    with closing(CpuBackend(bundle, 512, 1)) as backend:
        assert reference.error_of(backend, backend.new_cache()) < 1e-4


def test_a_gpus_largest_batch_of_one_repeated_key_stays_accurate(tmp_path, simulate):
    target, bundle = export_hybrid(tmp_path, drafter=None)
    simulate()
    with opened("cuda", bundle) as backend:
        assert max(script_errors(backend, repeated_token_script(reference_model(target), 256))) < 1e-4


def test_the_search_on_a_gpu_keeps_to_the_selectors_candidates(tmp_path, simulate):
    target, bundle = export_hybrid(tmp_path, "dflash2")
    reference = ReferenceDflash(tmp_path / "drafter", reference_model(target))
    simulate()
    with opened("cuda", bundle) as backend:
        cache, text = cache_after_a_tree(backend, 30)
        assert drafted_tree(backend, bundle, "chain", cache, text, 16).tokens[1:] == authors_chain(reference, text)
        tree = drafted_tree(backend, bundle, "dominotree", cache, text, 30)
        assert paths_of(tree) == pytest.approx(likeliest_paths(reference, text, 31, children=8), abs=1e-3)
        assert beam_search_error(backend, cache, bundle) < 1e-4


def test_tensorrt_gets_no_scatter_into_a_log_since_its_compiler_would_crash(tmp_path):
    manifest = export_hybrid(tmp_path, "mtp", backend="cpu")[1].manifest
    for backend in ("tensorrt", "tensorrt-rtx"):
        graph = onnx.load_from_string(make_graph_writer(backend, manifest).serialize(TARGET, "fp16", ())).graph
        writers = {node.output[0]: node.op_type for node in graph.node}
        assert "TensorScatter" not in (writers["present_log.0"], writers["present_hidden_log"])


@pytest.mark.large
@pytest.mark.parametrize(
    ("drafter", "precision"), [("mtp", "int4"), ("dflash2", "int8"), ("sliding dflash", "fp16"), ("mtp", "fp32")]
)
def test_the_real_compiler_builds_layers_of_the_published_sizes(tmp_path, drafter, precision):
    sizes = {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "head_dim": 256}
    sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "layer_types": [LINEAR, FULL] * 2}
    _, bundle = export_hybrid(tmp_path, drafter, precision, "tensorrt-rtx", **sizes)
    assert len(list(bundle.folder.glob("*.engine"))) == 2
    for graph in (*bundle.folder.glob("*tensorrt-rtx*.onnx"), *bundle.folder.glob("*cuda*.onnx")):
        onnx.checker.check_model(graph, full_check=True)
