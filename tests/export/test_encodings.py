"""Which matrices of a quantized checkpoint keep their integers, and that they keep them exactly."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from block_formats import (
    BLOCK_32,
    BLOCK_64,
    EIGHT_BITS,
    INT4_FORMATS,
    INT8,
    MINIMA_32,
    MINIMA_64,
    SIX_BITS,
    FormattedCheckpoint,
    export_in_formats,
    mixed,
    quantize,
    quantized_as,
)
from checkpoints import edit_tensors, make_checkpoint
from drafter_checkpoints import make_drafter
from hybrid_checkpoints import make_hybrid
from stored_weights import dequantized, stored_tensor
from treespec import TreespecError
from treespec.bundle.hashing import describe_file
from treespec.bundle.manifest import Bundle
from treespec.utils.progress import no_progress
from treespec_export.checkpoint import reader
from treespec_export.quantization.blocks import common_format
from treespec_export.steps.sources import read_source

LAYER = ("qkv", "attention_out", "gate", "up", "down")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("qwen2") / "model", "qwen2", hidden_size=128)


@pytest.fixture(scope="module")
def drafter(model):
    return make_drafter(model.parent / "drafter", model, "dspark")


def only(default, **formats):
    """Return the formats of a checkpoint in which the modules of these names differ from the rest."""
    return lambda name: formats.get(name.split(".")[-2], default)


def planned(model, formats, precision=None, drafter=None, drafter_formats=None):
    with quantized_as(formats, drafter, drafter_formats):
        return read_source(model, drafter, precision, None, no_progress)


def matrices(manifest, prefix="layers.0."):
    """Return a layer's matrices, each with its encoding, or for int4 the name of its format."""
    names = {(each.block, each.has_minima): name for name, each in INT4_FORMATS.items()}
    return {
        name.removeprefix(prefix): names[each.block, bool(each.minima_offset)]
        if each.encoding == "int4"
        else each.encoding
        for name, each in manifest.tensors.items()
        if name.startswith(prefix) and len(each.shape) == 2
    }


def alike(encoding, **others):
    return {name: each for name, each in (dict.fromkeys(LAYER, encoding) | others).items() if each}


ROUNDED = alike("block-64", qkv=None, qk="block-64", v="int8")


@pytest.mark.parametrize(
    ("formats", "precision", "expected", "overall"),
    [
        (None, None, ROUNDED, "int4"),
        (BLOCK_32, None, alike("block-32"), "int4"),
        (MINIMA_32, "int4", alike("minima-32"), "int4"),
        (MINIMA_32, "int8", alike("int8"), "int8"),
        (MINIMA_32, "fp16", alike("fp16"), "fp16"),
        (EIGHT_BITS, None, alike("int8"), "int8"),
        (EIGHT_BITS, "int4", ROUNDED, "int4"),
        (INT8, "int4", ROUNDED, "int4"),
        (SIX_BITS, "int4", alike("int8"), "int8"),
        (only(EIGHT_BITS, o_proj=BLOCK_32), "int4", alike("int8", attention_out="block-32"), "int4"),
        (only(BLOCK_64, down_proj=None), None, alike("block-64", down="int8"), "int4"),
        (only(BLOCK_32, v_proj=SIX_BITS), None, alike("block-32", qkv=None, qk="block-32", v="int8"), "int4"),
        (only(BLOCK_32, k_proj=SIX_BITS), None, alike("block-32", qkv=None, qk="int8", v="block-32"), "int4"),
        (only(BLOCK_32, up_proj=SIX_BITS), None, alike("block-32", gate="int8", up="int8"), "int4"),
        (only(BLOCK_32, up_proj=MINIMA_64), None, alike("block-32", gate="minima-32", up="minima-32"), "int4"),
    ],
)
def test_each_matrix_gets_the_encoding_that_loses_least(model, formats, precision, expected, overall):
    manifest = planned(model, formats, precision).manifest
    assert (matrices(manifest), manifest.precision) == (expected, overall)
    assert {manifest.tensors[name].encoding for name in ("embedding", "head")} == {overall.replace("int4", "int8")}


@pytest.mark.parametrize(
    ("formats", "drafter_formats", "precision", "expected"),
    [
        (EIGHT_BITS, None, None, ("int8", "block-64")),
        (None, EIGHT_BITS, None, ("block-64", "int8")),
        (None, EIGHT_BITS, "int4", ("block-64", "block-64")),
        (SIX_BITS, None, "int4", ("int8", "block-64")),
        (EIGHT_BITS, MINIMA_32, "int4", ("block-64", "minima-32")),
        (BLOCK_32, None, "int8", ("int8", "int8")),
    ],
)
def test_a_drafter_is_judged_apart_and_an_update_keeps_both(
    model, drafter, tmp_path, formats, drafter_formats, precision, expected
):
    manifest = planned(model, formats, precision, drafter, drafter_formats).manifest
    assert (matrices(manifest)["down"], matrices(manifest, "drafter.layers.0.")["down"]) == expected
    assert manifest.tensors["drafter.fuse"].encoding == "int8"
    again = manifest.precision_flags[1] if manifest.precision_flags else None
    assert planned(model, formats, again, drafter, drafter_formats).manifest.tensors == manifest.tensors

    (draft_model := tmp_path / "small").symlink_to(model)
    pair = planned(model, formats, precision, draft_model, drafter_formats)
    assert (matrices(pair.manifest)["down"], matrices(pair.draft_model.manifest)["down"]) == expected


@given(st.lists(st.sampled_from(list(INT4_FORMATS.values())), min_size=1, max_size=3), st.integers(0, 999))
def test_widening_changes_no_weight(formats, seed):
    generator, wider = np.random.default_rng(seed), common_format(formats)
    rows, weights = quantize(generator.normal(0, 10 ** generator.uniform(-6, 2), (3, 128)), formats[0], seed)
    widened = rows.widen(wider)
    assert widened.format == wider
    assert np.array_equal(dequantized(widened.integers, widened.scales, [3, 128], 4, widened.minima), weights)


def assert_keeps_weights(bundle, folder, formats, drafter=None):
    """Check every matrix that kept its integers against the float weights of its source. Return their names."""
    assert Bundle.open(bundle.folder).manifest.files["weights.bin"] == describe_file(bundle.folder / "weights.bin")
    plan = planned(folder, formats, None, drafter, formats).plan
    kept = [each for each in plan if bundle.manifest.tensors[each.name].encoding == "int4"]
    for tensor in kept:
        assert np.array_equal(stored_tensor(bundle, tensor.name), np.concatenate(list(tensor.slices()))), tensor.name
    return {each.name for each in kept}


def test_a_stack_of_several_formats_is_exact(model, drafter, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_SLICE_ELEMENTS", 1000)  # so that each matrix is written in many pieces
    formats = only(BLOCK_64, q_proj=BLOCK_32, k_proj=MINIMA_64, up_proj=MINIMA_64)
    bundle = export_in_formats(model, formats, tmp_path / "bundle", drafter)
    assert {"layers.0.qk", "layers.1.gate", "drafter.layers.1.qkv"} <= assert_keeps_weights(
        bundle, model, formats, drafter
    )
    source = FormattedCheckpoint(drafter, formats)
    keys_and_values = [source.read(f"layers.1.self_attn.{name}_proj.weight") for name in "kv"]
    assert np.array_equal(stored_tensor(bundle, "drafter.layers.1.kv"), np.concatenate(keys_and_values))


@pytest.mark.parametrize("formats", [BLOCK_32, MINIMA_32, mixed])
def test_interleaved_and_padded_experts_are_exact(tmp_path, formats):
    sizes = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
    folder = make_checkpoint(tmp_path / "model", "qwen3_moe", **sizes)
    kept = assert_keeps_weights(export_in_formats(folder, formats), folder, formats)
    assert "layers.0.experts.gate_up" in kept and (formats is mixed or "layers.0.experts.down" in kept)


def test_a_hybrid_and_its_mtp_head_are_exact(tmp_path):
    folder = make_hybrid(tmp_path / "model", moe=True, mtp=True)
    kept = assert_keeps_weights(export_in_formats(folder, MINIMA_32), folder, MINIMA_32)
    assert {"layers.0.attention_in", "drafter.layers.0.attention_gate", "drafter.layers.0.experts.down"} <= kept


def test_int8_by_row_is_kept_even_in_the_head(model, tmp_path):
    bundle, source = export_in_formats(model, INT8, tmp_path / "bundle"), FormattedCheckpoint(model, INT8)
    for name, module in (("head", "lm_head"), ("layers.1.down", "model.layers.1.mlp.down_proj")):
        assert np.array_equal(stored_tensor(bundle, name), source.read(f"{module}.weight"))


def test_a_minimum_that_fp16_cannot_hold_is_refused(tmp_path):
    folder = make_checkpoint(tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors["model.layers.0.mlp.gate_proj.weight"].mul_(2e5))
    with pytest.raises(TreespecError, match=r"layers\.0\.gate has weights too large"):
        export_in_formats(folder, only(BLOCK_32, up_proj=MINIMA_32))
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("formats", "requires"),
    [
        (BLOCK_64, []),
        (INT8, []),
        (BLOCK_32, ["int4-block-32"]),
        (MINIMA_64, ["int4-minima"]),
        (only(BLOCK_64, v_proj=MINIMA_32), ["int4-block-32", "int4-minima"]),
    ],
)
def test_only_new_encodings_make_the_first_release_refuse_a_bundle(model, tmp_path, formats, requires):
    """That release refuses every format_version above 1, and knows nothing of `requires`."""
    values = json.loads((export_in_formats(model, formats, tmp_path / "bundle").folder / "manifest.json").read_text())
    assert (values["requires"], values["format_version"]) == (requires, 2 if requires else 1)
