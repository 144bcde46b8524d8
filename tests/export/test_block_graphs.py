"""int4 with blocks of 32 and with minima, in ONNX Runtime's own operators and in NumPy."""

import re
import shutil
from contextlib import closing

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import treespec
from block_formats import (
    BLOCK_32,
    BLOCK_64,
    INT4_FORMATS,
    INT8,
    MINIMA_32,
    MINIMA_64,
    FormattedCheckpoint,
    export_in_formats,
    mixed,
    quantized_as,
)
from checkpoints import bundle_logits, edit_tensors, make_checkpoint, random_ids, reference_logits, reference_model
from drafter_checkpoints import make_drafter
from gpu_models import logits_on_cpu, wide_checkpoint, without_own_kernels
from hybrid_checkpoints import FULL, LINEAR, make_hybrid
from hybrid_checks import prefill
from stored_weights import dequantized
from treespec import TreespecError
from treespec.backends.correction_head import CorrectionHead
from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.cpu.native import KERNELS_VARIABLE, STOCK
from treespec.backends.forward_pass import build_part
from treespec.backends.ort import open_cpu_session
from treespec.bundle.manifest import WEIGHTS
from treespec.bundle.schema import TARGET, StoredTensor
from treespec.core.beam_search import BeamSearchConfig
from treespec.utils.progress import no_progress
from treespec_export.graph.builder import FLOAT, HALF, Graph
from treespec_export.graph.gpu_graphs import graph_refusals
from treespec_export.graph.logit_summary import LogitSummary
from treespec_export.graph.lowering.cpu import CpuLowering
from treespec_export.graph.lowering.eager import EagerBatch, EagerLowering
from treespec_export.graph.quantized_matmul import NBitsMatrix
from treespec_export.graph.rounding import Rounding
from treespec_export.graph.weight_reader import WeightReader
from treespec_export.pipeline import export
from treespec_export.steps.sources import read_source

IDS = random_ids(40)


def multiply(folder, integers, scales, minima, inputs, dtype):
    """Store one int4 matrix, and multiply by it in a graph."""
    arrays = [integers, scales] if minima is None else [integers, scales, minima]
    (folder / WEIGHTS).write_bytes(b"".join(array.tobytes() for array in arrays))
    shape, starts = [len(integers), inputs.shape[-1]], np.cumsum([array.nbytes for array in arrays[:-1]]).tolist()
    graph = Graph({"matrix": StoredTensor("int4", shape, 0, shape[1] // scales.shape[1], *starts)})
    narrowed = graph.cast(graph.input("inputs", FLOAT, [1, "rows", shape[1]]), FLOAT, dtype)
    product = graph.cast(NBitsMatrix.of(graph, "matrix", dtype).multiply(narrowed), dtype, FLOAT)
    graph.output(product, "product", FLOAT, [1, "rows", shape[0]])
    return open_cpu_session(folder / "g.onnx", 1, serialized=graph.serialize()).run(None, {"inputs": inputs})[0]


@settings(max_examples=40)
@given(
    chosen=st.sampled_from(list(INT4_FORMATS.values())),
    sizes=st.tuples(st.integers(0, 20), st.integers(1, 40), st.sampled_from([64, 192])),
    dtype=st.sampled_from([FLOAT, HALF]),
    mean=st.sampled_from([0, 3000]),  # a block's sum of the latter is beyond fp16
)
def test_a_product_is_right_for_scales_of_either_sign_and_zero(tmp_path_factory, chosen, sizes, dtype, mean):
    generator, (rows, outputs, width) = np.random.default_rng(sizes), sizes
    integers = generator.integers(0, 256, (outputs, width // 2), np.uint8)
    scales, minima = generator.normal(0, 0.002, (2, outputs, width // chosen.block)).astype(np.float16)
    scales[generator.random(scales.shape) < 0.2] = 0
    minima, inputs = minima if chosen.has_minima else None, generator.normal(mean, 1, (1, rows, width)).astype("f")
    matrix = dequantized(integers, scales, [outputs, width], 4, minima)
    found = multiply(tmp_path_factory.mktemp("product"), integers, scales, minima, inputs, dtype)
    bound = (np.abs(inputs).sum(axis=2, keepdims=True) * 0.01) * (1e-3 if dtype == HALF else 1e-5)
    assert found.shape == (1, rows, outputs) and (np.abs(found - inputs @ matrix.T) <= bound).all()


def with_int8_tables(formats):
    """Give the matrices that a bundle never has in int4 the one format in which it keeps them exactly."""
    choose = formats if callable(formats) else lambda name: formats
    return lambda name: INT8 if re.search(r"embed_tokens|lm_head|^fc\.|embed_proj\.2", name) else choose(name)


def expected_logits(folder, formats):
    """Run transformers on a copy of the checkpoint that holds its dequantized weights."""
    checkpoint, copy = FormattedCheckpoint(folder, formats), shutil.copytree(folder, folder.parent / "dequantized")
    edit_tensors(copy, lambda tensors: tensors.update({name: torch.tensor(checkpoint.read(name)) for name in tensors}))
    return reference_logits(reference_model(copy), IDS)


def eager_logits(bundle):
    manifest, places = bundle.manifest, np.arange(len(IDS))
    batch = EagerBatch(np.array(IDS), places, places[:0], places[:, None] >= places, places)
    summary = LogitSummary(len(IDS), 1, 1, np.tile(np.arange(manifest.shape.vocab), (len(IDS), 1)))
    with (bundle.folder / WEIGHTS).open("rb") as file:
        weights = WeightReader(file, manifest.tensors)
        lowering = EagerLowering(manifest, TARGET, weights, Rounding(), batch, summary, lambda: None)
        build_part(manifest, TARGET, lambda part: lowering)
    return summary.wanted_logits


def error(found, expected):
    """That of the median token, since rounding may send a token to another expert."""
    return np.median(np.abs(found - expected).mean(axis=1)) / expected.std()


@pytest.fixture
def exact_stock_operators(monkeypatch):
    """Run on ONNX Runtime's own CPU operators, without their rounding of activations to int8."""
    monkeypatch.setenv(KERNELS_VARIABLE, STOCK)
    monkeypatch.setattr(CpuLowering, "accuracy_level", 0)


def test_every_lowering_computes_a_model_that_mixes_all_formats(tmp_path, exact_stock_operators):
    folder, formats = wide_checkpoint(tmp_path / "model", "qwen2", num_hidden_layers=3), with_int8_tables(mixed)
    bundle, expected = export_in_formats(folder, formats, backends=["cuda"]), expected_logits(folder, formats)
    stored = bundle.manifest.layer_matrices(TARGET).values()
    assert len({(each.encoding, min(each.block, 65), bool(each.minima_offset)) for each in stored}) == 5
    np.testing.assert_allclose(eager_logits(bundle), expected, atol=1e-3)
    np.testing.assert_allclose(bundle_logits(bundle, IDS), expected, atol=1e-3)
    assert error(logits_on_cpu(bundle, "cuda", IDS), expected) < 0.01


def test_the_cpu_graph_as_it_is_shipped_rounds_no_worse_with_minima(tmp_path, monkeypatch):
    monkeypatch.setenv(KERNELS_VARIABLE, STOCK)
    errors = {}
    for chosen in (BLOCK_64, MINIMA_32):
        folder, formats = wide_checkpoint(tmp_path / str(chosen.block) / "model", "qwen2"), with_int8_tables(chosen)
        errors[chosen] = error(bundle_logits(export_in_formats(folder, formats), IDS), expected_logits(folder, formats))
    assert errors[MINIMA_32] < 1.2 * errors[BLOCK_64] < 0.1


def moe_checkpoint(folder, **changes):
    sizes = {"hidden_size": 128, "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    return make_checkpoint(folder, "qwen3_moe", **sizes | changes)


def expert_formats(gate_up, down):
    return with_int8_tables(lambda name: down if "down_proj" in name else gate_up)


@pytest.mark.parametrize(
    ("gate_up", "down", "operator"),
    [
        (BLOCK_32, BLOCK_32, "QMoE"),
        (MINIMA_32, MINIMA_32, "Loop"),
        (MINIMA_64, INT8, "Loop"),
        (INT8, BLOCK_32, "Loop"),
        (BLOCK_32, BLOCK_64, "Loop"),
    ],
    ids=str,
)
def test_experts_run_in_any_pair_of_formats(tmp_path, exact_stock_operators, gate_up, down, operator):
    folder = moe_checkpoint(tmp_path / "model", norm_topk_prob=down == INT8)
    formats, backend = expert_formats(gate_up, down), "cuda" if operator == "QMoE" else "cpu"
    bundle, expected = export_in_formats(folder, formats, backends=[backend]), expected_logits(folder, formats)
    graph = onnx.load(bundle.folder / "cpu.onnx", load_external_data=False).graph
    assert {node.op_type for node in graph.node} & {"QMoE", "Loop"} == {operator}
    np.testing.assert_allclose(eager_logits(bundle), expected, atol=1e-3)
    np.testing.assert_allclose(bundle_logits(bundle, IDS), expected, atol=1e-3)
    if backend == "cuda":
        assert error(logits_on_cpu(bundle, "cuda", IDS), expected) < 0.01


def test_a_drafter_with_minima_drafts_as_its_dequantized_copy_does(tmp_path, exact_stock_operators):
    target = wide_checkpoint(tmp_path / "model", "qwen3")
    drafter, formats, results = make_drafter(tmp_path / "drafter", target, "domino"), with_int8_tables(MINIMA_32), {}
    for precision in ("int4", "fp32"):
        bundle = export_in_formats(target, formats, tmp_path / precision, drafter, precision=precision)
        assert bool(bundle.manifest.tensors["drafter.layers.0.kv"].minima_offset) == (precision == "int4")
        with closing(CpuBackend(bundle, 64, 1)) as backend:
            prefill(backend, cache := backend.new_cache(), IDS)
            block = backend.draft(1, BeamSearchConfig(1, 3), cache)
            expand = CorrectionHead(bundle).expansion(block, exact=False)
            steps = [expand(depth, np.array([0]), np.array([depth]))[1] for depth in range(3)]
            results[precision] = np.concatenate([block.full(2), *steps], axis=None)
    np.testing.assert_allclose(results["int4"], results["fp32"], atol=0.01)


def refusals_of(folder, formats):
    with quantized_as(formats):
        return graph_refusals(read_source(folder, None, None, None, no_progress).manifest, ())


@pytest.mark.parametrize("chosen", INT4_FORMATS.values(), ids=INT4_FORMATS)
def test_tensorrts_own_operators_are_refused_the_formats_that_they_lack(tmp_path, chosen):
    folder = wide_checkpoint(tmp_path / "model", "qwen3")
    assert set(refusals_of(folder, chosen)) == (set() if chosen == BLOCK_64 else {"tensorrt-rtx"})
    with without_own_kernels():
        refusals = refusals_of(folder, chosen)
    assert ("TensorRT's own operators lack. Use the cuda backend." in refusals.get("tensorrt", "")) == (
        chosen != BLOCK_64
    )


def test_a_named_backend_that_cannot_run_the_experts_is_refused_before_anything_is_written(tmp_path):
    folder = moe_checkpoint(tmp_path / "model")
    with quantized_as(MINIMA_32), pytest.raises(TreespecError, match=r"experts have minima.*Use the cuda-native"):
        export(folder, tmp_path / "bundle", backends=["cuda"])
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.large
def test_the_cuda_backend_passes_its_check_on_a_hybrid_that_mixes_all_formats(tmp_path, simulate):
    simulate()
    folder = make_hybrid(tmp_path / "model", False, mtp=True, layer_types=[LINEAR, FULL], max_position_embeddings=256)
    bundle = export_in_formats(folder, mixed, backends=["cuda"], engines=False)
    assert "minima" in bundle.manifest.gpu.refusals["tensorrt-rtx"]
    with treespec.load(bundle.folder, backend="cuda", drafter="mtp") as model:
        assert len(model.generate("Hi", max_tokens=4, temperature=0, budget=4).token_ids) == 4
