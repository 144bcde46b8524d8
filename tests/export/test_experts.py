"""Mixtures of experts: the checkpoints' layouts, each backend's operators, and trees over Qwen3-MoE."""

import json
import shutil
from contextlib import closing

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax

import treespec
from caches import cache_of
from checkpoints import (
    assert_matches_transformers,
    bundle_logits,
    edit_json,
    edit_tensors,
    make_checkpoint,
    quick_export,
    random_ids,
    reference_logits,
    reference_model,
)
from cpu_nodes import LIBRARY, random_matrix, round_to_int8, run
from gpu_models import logits_on_cpu
from stored_weights import stored_tensor
from treespec import TreespecError
from treespec.backends.base import Batch
from treespec.backends.cpu import native as cpu_native
from treespec.backends.cpu.backend import CpuBackend
from treespec.bundle.schema import Experts, ModelDims
from treespec_cpu import FORMATS
from treespec_export.pipeline import export

EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}


def moe_checkpoint(folder, **changes):
    return make_checkpoint(folder, "qwen3_moe", **EXPERTS | changes)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"norm_topk_prob": True, "head_dim": 32, "moe_intermediate_size": 64},
        {"num_experts_per_tok": 1, "use_sliding_window": True, "sliding_window": 12},
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], "num_experts_per_tok": 6},
        {"mlp_only_layers": [0, 1]},
    ],
    ids=str,
)
def test_qwen3_moe_matches_transformers(tmp_path, changes):
    assert_matches_transformers(moe_checkpoint(tmp_path / "model", **changes))


@pytest.mark.parametrize("fused", [False, True])
def test_stacked_experts_make_the_same_bundle(tmp_path, data, fused):
    def stack(tensors):
        for layer in (1, 2, 3):
            prefix = f"model.layers.{layer}.mlp.experts"
            for name in ("gate_proj", "up_proj", "down_proj"):
                tensors[f"{prefix}.{name}"] = torch.stack(
                    [tensors.pop(f"{prefix}.{e}.{name}.weight") for e in range(12)]
                )
            if fused:
                halves = [tensors.pop(f"{prefix}.{name}") for name in ("gate_proj", "up_proj")]
                tensors[f"{prefix}.gate_up_proj"] = torch.cat(halves, dim=1)

    folder = shutil.copytree(data / "sorters/large", tmp_path / "model")
    expected = quick_export(folder, "int4", name="expected").manifest.files
    edit_tensors(folder, stack)
    edit_json(folder / "config.json", model_type="llada2_moe_veomni")
    assert quick_export(folder, "int4", verify=True).manifest.files == expected


def with_stored_weights(folder, bundle):
    """Return a Qwen3-MoE in transformers with the bundle's dequantized weights. Its experts must need no padding."""
    model, hidden = reference_model(folder), bundle.manifest.shape.hidden
    parameters, names = model.state_dict(), bundle.manifest.tensors

    def stored(name):
        return torch.tensor(stored_tensor(bundle, name))

    parameters["model.embed_tokens.weight"].copy_(stored("embedding"))
    parameters["lm_head.weight"].copy_(stored("head"))
    for index, layer in enumerate(model.model.layers):
        prefix, attention, experts = f"layers.{index}", layer.self_attn, layer.mlp.experts
        packed = torch.cat([stored(f"{prefix}.{each}") for each in ("qkv", "qk", "v") if f"{prefix}.{each}" in names])
        parts = [attention.q_proj.weight.data, attention.k_proj.weight.data, attention.v_proj.weight.data]
        for part, values in zip(parts, packed.split(list(map(len, parts))), strict=True):
            part.copy_(values)
        attention.o_proj.weight.data.copy_(stored(f"{prefix}.attention_out"))
        interleaved = stored(f"{prefix}.experts.gate_up").reshape(6, -1, 2, hidden)
        experts.gate_up_proj.data.copy_(interleaved.transpose(1, 2).reshape(6, -1, hidden))
        experts.down_proj.data.copy_(stored(f"{prefix}.experts.down").reshape(6, hidden, -1))
    return model


@pytest.mark.parametrize("precision", ["int4", "int8", "fp16", "fp32"])
def test_every_set_of_operators_computes_the_stored_model(tmp_path, monkeypatch, precision):
    folder, ids = moe_checkpoint(tmp_path / "model", hidden_size=128, moe_intermediate_size=64), random_ids(40)
    bundle = quick_export(folder, precision, backends=["cuda"])
    expected = reference_logits(with_stored_weights(folder, bundle), ids)
    operators = {node.op_type for node in onnx.load(bundle.folder / "cuda.onnx", load_external_data=False).graph.node}
    assert ("QMoE" if precision.startswith("int") else "MoE") in operators

    def error(logits):  # of the median token, since rounding may send a token to another expert
        return np.median(np.abs(logits - expected).mean(axis=1)) / expected.std()

    assert error(logits_on_cpu(bundle, "cuda", ids)) < 0.01
    assert error(bundle_logits(bundle, ids)) < 0.05
    monkeypatch.setenv(cpu_native.KERNELS_VARIABLE, cpu_native.STOCK)
    assert error(bundle_logits(bundle, ids)) < 0.05


@pytest.mark.parametrize("kernels", LIBRARY.kernels)
@settings(max_examples=15)
@given(
    rows=st.integers(1, 45),
    formats=st.tuples(*[st.sampled_from(FORMATS)] * 2),
    groups=st.sampled_from([(1, 1), (3, 2), (6, 4)]),
    chosen=st.integers(1, 8),
    flags=st.tuples(st.booleans(), st.booleans()),
)
def test_the_native_node_matches_numpy_and_is_batch_invariant(kernels, rows, formats, groups, chosen, flags):
    generator, (groups, kept), (sigmoid, normalises) = np.random.default_rng(rows), groups, flags
    (up, up_weights), (down, down_weights) = (
        random_matrix(generator, 12 * 128, width, each) for width, each in zip((128, 64), formats, strict=True)
    )
    inputs, router, bias = (generator.normal(0, 0.4, shape).astype("f") for shape in [(1, rows, 128), (12, 128), 12])
    attributes = {"width": 64, "experts": 12, "chosen": chosen, "groups": groups, "kept_groups": kept, "scale": 2.5}
    attributes |= {"sigmoid": int(sigmoid), "normalises": int(normalises)}

    isa_variant = np.array([LIBRARY.kernels[kernels]], np.int32)

    def mixed(activations):
        return run("Experts", isa_variant, activations, router, up, down, bias if sigmoid else None, **attributes)

    results = mixed(inputs)
    assert mixed(inputs[:, -1:].copy()).tobytes() == results[-1].tobytes()
    for row, result in zip(inputs[0], results, strict=True):
        scores = (expit if sigmoid else softmax)(router @ row)
        choice_scores = (scores + sigmoid * bias).reshape(groups, -1)
        choice_scores[np.argsort(np.sort(choice_scores)[:, -2:].sum(axis=1))[: groups - kept]] = -np.inf
        picked, expected = np.argsort(-choice_scores.ravel())[:chosen], 0
        for expert in picked:
            rounded = round_to_int8(row, formats[0], isa_variant)
            gates, values = (up_weights[128 * expert :][:128] @ rounded).reshape(-1, 2).T
            weight = 2.5 * scores[expert] / (scores[picked].sum() if normalises else 1)
            expected += (
                weight
                * down_weights[128 * expert :][:128]
                @ round_to_int8(gates * expit(gates) * values, formats[1], isa_variant)
            )
        np.testing.assert_allclose(result, expected, atol=5e-3 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("place", "change", "words"),
    [
        (1, np.ones((1, 2, 100), "f"), "multiple of 64"),
        (2, np.ones((5, 64), "f"), "router must"),
        (3, np.ones((15, 1, 1088), np.uint8), "does not fit"),
        (4, np.ones((8, 2, 1088), np.uint8), "does not fit"),
        (5, np.ones(3, "f"), "bias must"),
        ("chosen", 3, "chosen is out"),
        ("groups", 4, "groups is out"),
        ("kept_groups", 0, "out of range"),
        ("experts", 2000, "out of range"),
        ("width", 100, "width is out"),
    ],
)
def test_the_native_node_checks_its_shapes(place, change, words):
    matrices = [np.zeros((panels, 1, 1088), np.uint8) for panels in (16, 8)]
    inputs = [np.array([LIBRARY.kernels["plain"]], np.int32), np.full((1, 2, 64), np.nan, "f"), np.ones((4, 64), "f")]
    inputs += [*matrices, np.ones(4, "f")]
    attributes = {"width": 64, "experts": 4, "chosen": 2, "groups": 2, "kept_groups": 1, "scale": 1.0}
    attributes |= {"sigmoid": 1, "normalises": 1}
    assert np.isnan(run("Experts", *inputs, **attributes)).all()
    (attributes if isinstance(place, str) else inputs)[place] = change
    with pytest.raises(Exception, match=words):
        run("Experts", *inputs, **attributes)


@pytest.mark.parametrize("precision", ["int4", "fp32"])
def test_trees_over_experts_give_the_ids_of_plain_decoding(tmp_path, precision):
    bundle = quick_export(moe_checkpoint(tmp_path / "model"), precision)
    with treespec.load(bundle.folder) as model:
        for sampling in ({}, {"temperature": 0.3, "seed": 1}):
            options = {"raw": True, "max_tokens": 60, **sampling}
            plain = model.generate("abc abc abc", tree="off", **options)
            for tree in ({}, {"budget": 24}, {"tree": "goose"}):
                assert model.generate("abc abc abc", **tree, **options).token_ids == plain.token_ids
    if precision == "int4":
        ids = random_ids(30)
        with closing(CpuBackend(bundle, 30, 2)) as backend:
            assert (
                backend.forward(Batch.causal(ids, 0), cache_of(backend)).all_logits.tobytes()
                == bundle_logits(bundle, ids).tobytes()
            )


@pytest.mark.parametrize("backend", ["tensorrt", "tensorrt-rtx"])
def test_tensorrt_refuses_experts_by_name(tmp_path, simulate, backend):
    simulate()
    folder = moe_checkpoint(tmp_path / "sparse")
    with pytest.raises(TreespecError, match=r"sparse is a mixture of experts.*cuda backend"):
        quick_export(folder, backends=[backend])
    assert not (tmp_path / "bundle").exists()
    with pytest.raises(TreespecError, match=r"sparse is a mixture of experts.*cuda backend"):
        treespec.load(quick_export(folder).folder, backend=backend)


def test_auto_falls_back_and_names_the_extra(tmp_path, simulate, caplog):
    simulate(packages={"tensorrt-rtx": "1.7.1"})
    bundle = quick_export(moe_checkpoint(tmp_path / "model"), "fp16", backends=["auto"])  # which cuda-native refuses
    caplog.clear()
    with treespec.load(bundle.folder) as model:
        assert model.backend == "cpu"
    assert 'no usable operator. Use the cuda backend. Run pip install ".[cuda]"' in caplog.text
    simulate()
    with treespec.load(bundle.folder) as model:
        replies = [model.generate("abc abc", raw=True, max_tokens=9, budget=budget) for budget in (0, 7)]
        assert (model.backend, replies[0].token_ids) == ("cuda", replies[1].token_ids)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"score_function": "softmax"}, "score_function"),
        ({"use_qkv_bias": True}, "use_qkv_bias"),
        ({"n_group": 5}, "n_group"),
        ({"topk_group": 4}, "topk_group"),
        ({"num_experts_per_tok": 9}, "at most 8"),
        ({"num_experts": 10**9}, "at most 1024"),
        ({"num_experts": 15}, r"lacks.*experts\.12"),
        ({"moe_intermediate_size": 32}, "config.json implies"),
        ({"first_k_dense_replace": 4}, "first_k_dense_replace"),
    ],
    ids=str,
)
def test_a_config_that_is_wrong_or_not_implemented_is_refused(tmp_path, data, changes, words):
    folder = shutil.copytree(data / "sorters/large", tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(TreespecError, match=words):
        quick_export(folder)


def test_calibration_is_refused(tmp_path, data):
    with pytest.raises(TreespecError, match="does not reach experts"):
        export(data / "sorters/large", tmp_path / "bundle", calibrate=True)


def test_a_manifest_with_impossible_experts_is_refused(tmp_path):
    path = quick_export(moe_checkpoint(tmp_path / "model")).folder / "manifest.json"
    shape = json.loads(path.read_text())["shape"]
    edit_json(path, shape=shape | {"experts": shape["experts"] | {"count": 0}})
    with pytest.raises(TreespecError, match=r"experts\.count is too small"):
        treespec.load(path.parent)


def test_sizes_count_all_experts_or_those_that_a_pass_reads():
    mini = ModelDims(20, 2048, 5120, 16, 4, 128, 157_184, Experts(19, 256, 8, 512, 512))
    held, read = (layers + 2 * head for layers, head in (mini.matrix_weights(), mini.matrix_weights(batch_size=1)))
    assert (held, read) == pytest.approx((16.26e9, 1.43e9), rel=0.01)  # LLaDA2-mini's parameters, all and active
