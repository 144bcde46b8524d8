"""Checkpoints that other libraries quantized are read as those libraries read them, and exported without loss."""

import json
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from checkpoints import bundle_logits, edit_json, edit_tensors, quick_export, random_ids, reference_logits
from mock_hub import files_of, serve_hub, use_environment
from quantized_checkpoints import LOGIT_IDS, QUANTIZED, copy_quantized, project, read_reference
from stored_weights import stored_as_planned
from treespec.utils.progress import no_progress
from treespec_export.checkpoint import reader
from treespec_export.checkpoint.quantized.matrices import unpack
from treespec_export.checkpoint.quantized.reader import open_checkpoint
from treespec_export.models.architecture import read_architecture
from treespec_export.quantization.blocks import BlockFormat
from treespec_export.steps.reference_models import load_reference
from treespec_export.steps.sources import read_source
from treespec_export.weights.mapping import plan_tensors

NAMES = sorted(path.name for path in QUANTIZED.iterdir())
Q, K, V, O = (f"model.layers.0.self_attn.{name}_proj" for name in "qkvo")  # noqa: E741
GATE, UP, DOWN = (f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down"))
INT4_32, INT4_64 = BlockFormat(4, 32), BlockFormat(4, 64)
MINIMA_32, MINIMA_64 = BlockFormat(4, 32, has_minima=True), BlockFormat(4, 64, has_minima=True)


@cache
def opened(name):
    return open_checkpoint(QUANTIZED / name)


def kept_weights(checkpoint, name, rows=None):
    pieces = list(checkpoint.quantized_slices(name, rows))
    assert {piece.format for piece in pieces} == {checkpoint.tensors[name].block_format}
    return np.concatenate([piece.dequantize() for piece in pieces])


def assert_kept(found, weights):
    """The weights differ at most by the rounding of their minima to fp16."""
    np.testing.assert_allclose(found.reshape(weights.shape), weights, rtol=0, atol=np.abs(weights).max() * 2**-10)


@pytest.mark.parametrize("name", NAMES)
def test_weights_equal_the_librarys_dequantization(name):
    checkpoint, reference = opened(name), read_reference(name)
    assert {each for each, tensor in checkpoint.tensors.items() if tensor.bits} == reference.keys() - {"logits"}
    for each in reference.keys() - {"logits"}:
        weights = checkpoint.read(each)
        np.testing.assert_allclose(project(weights), reference[each], rtol=0, atol=1e-5, err_msg=each)
        if checkpoint.tensors[each].block_format:
            assert_kept(kept_weights(checkpoint, each), weights)
    assert plan_tensors(read_architecture(checkpoint.folder), checkpoint, None)  # it accounts for every tensor


@pytest.mark.parametrize(
    ("name", "label", "formats"),
    [
        ("gptq", "GPTQ", {Q: INT4_32, K: INT4_64, V: BlockFormat(8, 128), O: INT4_64, GATE: INT4_64, DOWN: INT4_64}),
        ("gptq-asymmetric", "GPTQ", {Q: MINIMA_32, V: None, UP: MINIMA_64, DOWN: MINIMA_32}),
        ("gptq-v2-shuffled", "GPTQ", {Q: None, DOWN: None}),
        ("auto-round", "AutoRound", {Q: INT4_32}),  # its scales have either sign
        ("awq", "AWQ", {DOWN: MINIMA_64}),
        ("compressed-integers", "W3A16", {Q: MINIMA_32, K: BlockFormat(8, 128), UP: INT4_64, DOWN: MINIMA_64}),
        ("modelopt-nvfp4", "NVFP4", {Q: None}),
        ("mlx", "MLX-4bit", {Q: MINIMA_32, K: None, DOWN: MINIMA_64}),
    ],
)
def test_integers_that_fit_are_kept(name, label, formats):
    checkpoint = opened(name)
    assert checkpoint.quantization == label
    assert {module: checkpoint.tensors[f"{module}.weight"].block_format for module in formats} == formats


@settings(max_examples=150)
@given(st.sampled_from(NAMES), st.data())
def test_any_rows_in_slices_of_any_size(name, data):
    checkpoint = opened(name)
    tensor = data.draw(st.sampled_from([each for each, found in checkpoint.tensors.items() if found.bits]))
    whole = checkpoint.read(tensor)
    start = data.draw(st.integers(0, len(whole) - 1))
    stop = data.draw(st.integers(start + 1, len(whole)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "_SLICE_ELEMENTS", data.draw(st.sampled_from([1, 400, 5000])))
        np.testing.assert_array_equal(checkpoint.read(tensor, range(start, stop)), whole[start:stop])
        if checkpoint.tensors[tensor].block_format:
            assert_kept(kept_weights(checkpoint, tensor, range(start, stop)), whole[start:stop])


@given(st.integers(2, 8), st.binary(min_size=1, max_size=40))
def test_unpacking_follows_the_stream_of_bits(bits, stream):
    number, count = int.from_bytes(stream, "little"), len(stream) * 8 // bits
    found = unpack(np.frombuffer(stream, np.uint8)[None], bits)[0, :count]
    assert found.tolist() == [(number >> bits * index) % 2**bits for index in range(count)]


@pytest.mark.parametrize(
    "name", ["gptq", "auto-round", "awq", "compressed-integers", "mlx-hybrid-experts", "mlx-gpt-oss", "fp8-experts"]
)
def test_a_bundle_holds_the_checkpoints_weights_and_runs_them(name, tmp_path):
    folder = copy_quantized(name, tmp_path)
    bundle, checkpoint = quick_export(folder, None), opened(name)
    assert bundle.manifest.precision == ("int8" if "fp8" in name else "int4")
    for tensor in plan_tensors(read_architecture(folder), checkpoint, "fp32"):
        weights, found = np.concatenate(list(tensor.slices())), stored_as_planned(bundle, tensor)
        stored = bundle.manifest.tensors.get(tensor.name)
        if "gpt-oss" in name and tensor.name.endswith(("experts.gate_up", "experts.down")):
            assert stored.encoding == "mxfp4" and np.array_equal(found, weights)
        elif stored and stored.encoding == "int4":
            assert_kept(found, weights)
        else:
            np.testing.assert_allclose(found, weights, rtol=0, atol=np.abs(weights).max() / 200, err_msg=tensor.name)
    ids = random_ids(24)
    expected = reference_logits(load_reference(checkpoint), ids)
    errors = np.linalg.norm(bundle_logits(bundle, ids) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.median(errors) < 0.06  # activations are rounded to int8


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("mlx")])
def test_logits_equal_those_of_mlx(name, tmp_path):
    bundle = quick_export(copy_quantized(name, tmp_path), "fp32")
    np.testing.assert_allclose(bundle_logits(bundle, LOGIT_IDS), read_reference(name)["logits"], atol=2e-3)


def test_what_mlx_changed_is_undone_without_quantization_too(tmp_path):
    source, folder = opened("mlx-hybrid-experts"), copy_quantized("mlx-hybrid-experts", tmp_path)

    def widen(tensors):
        for module in [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]:
            name = module.replace("switch_mlp", "experts") if "switch_mlp" in module else f"{module}.weight"
            tensors[f"{module}.weight"] = torch.tensor(source.read(name))
            del tensors[f"{module}.scales"], tensors[f"{module}.biases"]

    edit_tensors(folder, widen)
    edit_json(folder / "config.json", drop=("quantization", "quantization_config"))
    checkpoint = open_checkpoint(folder)
    assert checkpoint.quantization is None and checkpoint.tensors.keys() == source.tensors.keys()
    assert all(np.array_equal(checkpoint.read(name), source.read(name)) for name in source.tensors)


@pytest.mark.parametrize(
    ("first", "others", "kept"),
    [(1e-9, 1, INT4_32), (1e-4, 1, INT4_64), (-1, 1, INT4_32), (1e7, 1, None), (1e-5, 1e-5, None)],
)
def test_integers_are_kept_only_if_fp16_holds_their_scales(first, others, kept, tmp_path):
    def change(tensors):
        tensors[f"{UP}.weight_scale"][0] *= first
        tensors[f"{UP}.weight_scale"][1:] *= others

    edit_tensors(folder := copy_quantized("compressed-integers", tmp_path), change)
    checkpoint, name = open_checkpoint(folder), f"{UP}.weight"
    assert checkpoint.tensors[name].block_format == kept
    factors = np.array([first] + [others] * 255, np.float32)[:, None]
    np.testing.assert_allclose(checkpoint.read(name), factors * opened("compressed-integers").read(name), rtol=2**-7)
    if kept:
        assert_kept(kept_weights(checkpoint, name), checkpoint.read(name))


def test_the_shuffled_groups_of_earlier_compressed_tensors(tmp_path):
    def swap_groups(tensors):
        tensors[f"{O}.weight_g_idx"] = 1 - torch.arange(128, dtype=torch.int32) // 64
        tensors[f"{UP}.weight_g_idx"] = torch.full([128], -1, dtype=torch.int32)
        for part in ("scale", "zero_point"):
            tensors[f"{O}.weight_{part}"] = tensors[f"{O}.weight_{part}"].flip(1)

    edit_tensors(folder := copy_quantized("compressed-integers", tmp_path), swap_groups)
    checkpoint = open_checkpoint(folder)
    assert [checkpoint.tensors[f"{module}.weight"].block_format for module in (O, UP)] == [None, INT4_64]
    assert checkpoint.are_equal(f"{O}.weight", opened("compressed-integers"), f"{O}.weight")


def test_the_files_and_biases_as_early_autogptq_saved_them(tmp_path):
    folder = copy_quantized("gptq", tmp_path)
    edit_json(folder / "config.json", drop=["quantization_config"])
    edit_json(folder / "quantize_config.json", drop=["quant_method", "method", "format", "checkpoint_format"])
    edit_tensors(folder, lambda tensors: tensors.update({f"{Q}.bias": torch.zeros(128)}))
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-128g.safetensors")
    checkpoint = open_checkpoint(folder)
    assert plan_tensors(read_architecture(folder), checkpoint, None)
    assert checkpoint.are_equal(f"{Q}.weight", opened("gptq"), f"{Q}.weight")


@pytest.mark.parametrize("listed", [2, 5])
def test_a_matrix_in_two_shards_even_if_the_index_is_the_originals(listed, tmp_path, monkeypatch):
    folder, index = copy_quantized("mlx", tmp_path), {}

    def split(tensors):
        for shard, names in enumerate((sorted(tensors)[::2], sorted(tensors)[1::2]), 1):
            save_file({name: tensors[name] for name in names}, folder / f"model-{shard:05}-of-00002.safetensors")
            index.update(dict.fromkeys(names, f"model-{shard:05}-of-{listed:05}.safetensors"))

    edit_tensors(folder, split)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    with serve_hub({"acme/mlx": files_of(folder)}, tmp_path / "hf") as server:
        use_environment(monkeypatch, server.online)
        checkpoint = read_source("acme/mlx", None, None, None, no_progress).checkpoint
    assert all(checkpoint.are_equal(name, opened("mlx"), name) for name in opened("mlx").tensors)
