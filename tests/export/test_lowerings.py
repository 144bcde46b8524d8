"""Gemma 4, gpt-oss and their drafters in NumPy and in graphs of standard operators."""

from contextlib import closing

import numpy as np
import onnx
import pytest

from assistant_checkpoints import ORDERED, ReferenceAssistant, make_assistant
from checkpoints import quick_export, random_ids, reference_logits, reference_model
from eagle_checkpoints import TAPS, VARIANTS, ReferenceEagle3, make_eagle3
from gemma4_checkpoints import make_gemma4
from gpt_oss_checkpoints import make_gpt_oss, make_mxfp4_gpt_oss
from gpu_models import logits_on_cpu
from hybrid_checks import make_mtp_drafts, make_script, mtp_errors, prefill, script_errors
from treespec.backends.base import TreeBatch
from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.cpu.native import STOCK
from treespec.backends.forward_pass import UNSCORED
from treespec.backends.masks import MaskSpec
from treespec.backends.nvidia.startup.gpu_info import find_gpu
from treespec.backends.nvidia.startup.prepared import PreparedBackend
from treespec.backends.nvidia.startup.probe import Probe
from treespec.backends.nvidia.startup.reference import Reference, backend_error
from treespec.core.tree import Tree
from treespec.utils.progress import no_progress
from treespec_export.graph.gpu_graphs import graph_refusals
from treespec_export.graph.lowering.cpu import CpuLowering
from treespec_export.graph.rounding import Rounding
from treespec_export.steps.numerics import run_probe
from treespec_export.steps.sources import read_source
from treespec_export.steps.verify import sample_ids

CAPACITY = 320  # which leaves out the long passes of the probe


def make_model(folder, variant):
    if variant == "gpt_oss":
        return make_gpt_oss(folder, max_position_embeddings=CAPACITY)
    return make_gemma4(folder, variant, max_position_embeddings=CAPACITY)


def eager_reference(bundle):
    probe = Probe.over(sample_ids(bundle), bundle.manifest)
    return Reference(probe, *run_probe(bundle, probe, Rounding())[:3])


def stock_backend(bundle):
    return closing(CpuBackend(bundle, CAPACITY, 1, STOCK))


@pytest.mark.parametrize("variant", ["per_layer", "experts", "wide_heads", "gpt_oss"])
def test_the_cpu_graph_matches_transformers_in_forests_and_numpy_matches_the_graph(tmp_path, variant):
    bundle = quick_export(folder := make_model(tmp_path / "model", variant))
    with stock_backend(bundle) as backend:
        assert max(script_errors(backend, make_script(reference_model(folder), context=30))) < 1e-4
        assert eager_reference(bundle).error_of(backend, backend.new_cache()) < 1e-4


def test_the_cpu_graph_computes_mxfp4_exactly_and_keeps_it_narrow(tmp_path, monkeypatch):
    monkeypatch.setattr(CpuLowering, "accuracy_level", 0)
    folder, _ = make_mxfp4_gpt_oss(tmp_path / "model", max_position_embeddings=CAPACITY)
    bundle = quick_export(folder, None)
    with stock_backend(bundle) as backend:
        assert eager_reference(bundle).error_of(backend, backend.new_cache()) < 1e-4
    graph = onnx.load(bundle.folder / "cpu.onnx", load_external_data=False).graph
    stacks = {each.name for each in graph.initializer if ".experts." in each.name and "bias" not in each.name}
    assert {node.op_type for node in graph.node if stacks & {*node.input}} == {"BitwiseXor"}


@pytest.mark.parametrize("variant", ["per_layer", "wide_heads"])
def test_the_gpu_graph_of_a_dense_gemma4_matches_transformers(tmp_path, variant):
    folder, ids = make_model(tmp_path / "model", variant), random_ids(40)
    found = logits_on_cpu(quick_export(folder, backends=["cuda"]), "cuda", ids)
    np.testing.assert_allclose(found, reference_logits(reference_model(folder), ids), atol=1e-3)


DRAFTED = [("per_layer", "clusters"), ("wide_heads", "assistant"), ("per_layer", "qwen3"), ("wide_heads", "sliding")]


def export_drafted(folder, variant, kind, precision, backend):
    """Export Gemma 4 with an assistant or one of EAGLE-3's variants. Return the bundle, and the drafter's reference."""
    target = make_model(folder / "model", variant)
    if kind in VARIANTS:
        settings = VARIANTS[kind] | {TAPS: [0, 1], "embedding": "own"}
        drafter, reference = make_eagle3(folder / kind, target, **settings), ReferenceEagle3
    else:
        drafter = make_assistant(folder / kind, target, **(ORDERED if kind == "clusters" else {}))
        reference = ReferenceAssistant
    bundle = quick_export(target, precision, backends=[backend], drafter=drafter)
    return bundle, reference(reference_model(target), drafter)


def opened(backend, bundle):
    return closing(PreparedBackend.prepare(backend, bundle, CAPACITY, find_gpu(), no_progress).open())


@pytest.mark.parametrize(("variant", "kind"), DRAFTED)
def test_a_drafters_gpu_graph_matches_its_reference_and_numpy_matches_the_graph(tmp_path, simulate, variant, kind):
    bundle, reference = export_drafted(tmp_path, variant, kind, "fp32", "cuda")
    script, drafts = make_script(reference.target, context=30, shapes=[(1, [9], 99), (2, [3, 8], 2)]), []
    for draft in make_mtp_drafts(reference, script):
        by_token = np.full((len(draft.tree), bundle.manifest.shape.vocab), UNSCORED, np.float32)
        by_token[:, reference.token_ids] = draft.logits
        drafts.append(draft._replace(logits=by_token))
    simulate()
    with opened("cuda", bundle) as backend:
        assert np.concatenate(mtp_errors(backend, script, drafts)).max() < 1e-4
        assert backend_error(backend, bundle) < 1e-4
    assert bundle.manifest.gpu.rounding < 0.1


def test_with_nothing_committed_an_assistant_reads_no_stale_slot(tmp_path):
    bundle, _ = export_drafted(tmp_path, "per_layer", "assistant", "fp32", "cpu")
    with stock_backend(bundle) as backend:
        prefill(backend, used := backend.new_cache(), random_ids(9))
        used.truncate(0)
        batch = TreeBatch(Tree.root(5), 0, 1.0)
        fresh, stale = (backend.forward_mtp(batch, cache).full(0).copy() for cache in (backend.new_cache(), used))
    assert np.isfinite(fresh).all() and fresh.std() > 0 and (fresh == stale).all()


@pytest.mark.large
@pytest.mark.parametrize(("variant", "kind"), DRAFTED)
def test_the_real_compiler_builds_gemma4_and_its_drafters(tmp_path, variant, kind):
    pytest.importorskip("tensorrt_rtx")
    bundle, _ = export_drafted(tmp_path, variant, kind, "int4" if variant == "per_layer" else "fp16", "tensorrt-rtx")
    assert len(list(bundle.folder.glob("*tensorrt-rtx.engine"))) == 2 and bundle.manifest.gpu.rounding < 0.1
    for graph in (*bundle.folder.glob("*tensorrt-rtx*.onnx"), *bundle.folder.glob("*cuda*.onnx")):
        onnx.checker.check_model(graph, full_check=True)


@pytest.mark.parametrize(
    ("variant", "backend", "cause"),
    [
        ("experts", "cuda", "experts use GELU"),
        ("gpt_oss", "cuda", "experts use gpt-oss's SwiGLU"),
        ("per_layer", "tensorrt", "share keys and values"),
    ],
)
def test_what_a_gpu_graph_lacks_is_refused_by_name(tmp_path, variant, backend, cause):
    manifest = read_source(make_model(tmp_path / "model", variant), None, "fp16", None, no_progress).manifest
    refusal = graph_refusals(manifest, ())[backend]
    assert cause in refusal and "Export it in fp16" not in refusal


@pytest.mark.parametrize(
    ("spec", "visible"),
    [
        (MaskSpec(3), [[2, 3, 4], [3, 4, 5], [4, 5, 6]]),
        (MaskSpec(3, window_from_root=True), [[2, 3, 4], [2, 3, 4, 5], [2, 3, 4, 5, 6]]),
        (MaskSpec(committed_only=True), [[0, 1, 2, 3]] * 3),
    ],
)
def test_a_mask_counts_its_window_from_the_token_or_from_the_root(spec, visible):
    positions, attended = np.arange(4, 7), np.arange(7)
    seen = ~spec.hides(positions, attended, committed=4) & (attended <= positions[:, None])
    assert [np.flatnonzero(row).tolist() for row in seen] == visible


def test_the_check_allows_a_drafter_to_score_other_clusters_but_not_to_be_wrong():
    one, nothing = np.ones(1, np.int64), np.zeros(0, np.int64)
    probe = Probe(one, one, -one, one.astype(bool), one, 0 * one, 0 * one, nothing, nothing)  # a row for each part
    logits = np.tile([4.0, 3, 2, 1], (2, 1))
    reference = Reference(probe, np.tile(np.arange(4), (2, 1)), logits, np.zeros(2))

    def errors(found):
        found = np.tile(found, (2, 1))
        return reference.errors_of_rows(0, found, -np.sort(-found), np.zeros(2), has_clusters=True).tolist()

    target, drafter = errors([4, UNSCORED, 2, 1])
    assert target > 1e20 and drafter == 0
    assert errors([4.5, UNSCORED, 2.5, 1.5])[1] == pytest.approx(0.5)
    assert errors([UNSCORED] * 4)[1] == np.inf and not errors([np.nan, 3, 2, 1])[1] < np.inf
