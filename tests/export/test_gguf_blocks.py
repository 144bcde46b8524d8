"""GGUF's blocks decode as the gguf package decodes them, and 4-bit ones keep their integers."""

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gguf_edits import GGUF, edited_gguf
from gpt_oss_checkpoints import decode_mxfp4
from stored_weights import dequantized
from treespec import TreespecError
from treespec_export.checkpoint import reader
from treespec_export.checkpoint.gguf.blocks import dequantize, unpack
from treespec_export.checkpoint.gguf.model import GgufModel
from treespec_export.checkpoint.gguf.reader import GgufCheckpoint
from treespec_export.checkpoint.gguf.types import find_type
from treespec_export.quantization.blocks import BlockFormat

Type = gguf.GGMLQuantizationType
_SIZES = {"seed": st.integers(0, 2**32), "rows": st.integers(1, 5), "blocks": st.integers(1, 3)}


def open_gguf(name):
    return GgufCheckpoint(GgufModel(GGUF / f"{name}.gguf"))


def random_rows(name, seed, rows, blocks):
    kind = find_type(Type[name], "", "")
    return np.random.default_rng(seed).integers(0, 256, (rows, blocks * kind.block_bytes), np.uint8), kind


@pytest.mark.parametrize(
    "name", ["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "Q3_K"]
)
@settings(max_examples=15)
@given(**_SIZES)
def test_floats_equal_ggufs_to_the_bit(name, seed, rows, blocks):
    stored, kind = random_rows(name, seed, rows, blocks)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(dequantize(stored, kind), gguf.dequantize(stored, Type[name]), strict=True)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q4_K"])
@settings(max_examples=15)
@given(**_SIZES)
def test_unpacked_integers_mean_in_onnx_what_they_mean_in_gguf(name, seed, rows, blocks):
    stored, kind = random_rows(name, seed, rows, blocks)
    factors = stored.reshape(-1, kind.block_bytes)[:, : 2 if name == "Q4_0" else 4].view(np.uint16)
    factors &= 0xBC00 if name == "Q4_K" else 0xBFFF  # finite, and for Q4_K powers of two, whose products are exact
    expected, part = gguf.dequantize(stored, Type[name]), unpack(stored, kind)
    assert part.format == BlockFormat(4, 32, has_minima=name != "Q4_0")
    np.testing.assert_array_equal(dequantized(part.integers, part.scales, expected.shape, 4, part.minima), expected)


@settings(max_examples=15)
@given(**_SIZES)
def test_unpacked_mxfp4_means_in_the_standard_what_it_means_in_gguf(seed, rows, blocks):
    stored, kind = random_rows("MXFP4", seed, rows, blocks)
    stored[:, :: kind.block_bytes] %= 253
    part = unpack(stored, kind)
    found = decode_mxfp4(part.integers.reshape(rows, blocks, 16), part.scales).reshape(rows, -1)
    np.testing.assert_array_equal(found, gguf.dequantize(stored, Type.MXFP4))


@pytest.mark.parametrize(
    "name", ["wide-Q4_0", "wide-Q4_1", "wide-Q4_K_M", "hybrid-Q4_0", "experts-Q4_1", "gpt-oss-mxfp4-BF16"]
)
def test_integers_and_floats_agree_for_any_rows(monkeypatch, name):
    checkpoint, generator = open_gguf(name), np.random.default_rng(0)
    whole = {key: checkpoint.read(key) for key in checkpoint.tensors}
    monkeypatch.setattr(reader, "_SLICE_ELEMENTS", 5000)  # so that slices end within heads
    for key, tensor in checkpoint.tensors.items():
        start = generator.integers(tensor.shape[0])
        rows = range(start, generator.integers(start, tensor.shape[0]) + 1)
        np.testing.assert_array_equal(checkpoint.read(key, rows), whole[key][rows])
        assert (tensor.block_format is not None) == tensor.dtype.startswith(("Q4_", "MXFP4"))
        if tensor.block_format:
            parts = list(checkpoint.quantized_slices(key, rows))
            assert {part.format for part in parts} == {tensor.block_format}
            tolerance = 2**-9 * np.abs(whole[key]).max() if tensor.dtype == "Q4_K" else 0
            found = np.concatenate([part.dequantize() for part in parts])
            np.testing.assert_allclose(found, whole[key][rows].reshape(found.shape), rtol=0, atol=tolerance)


def test_a_files_types_are_told_tensor_by_tensor():
    checkpoint = open_gguf("wide-Q4_K_M")
    kinds = {(tensor.dtype, tensor.bits, tensor.block_format) for tensor in checkpoint.tensors.values()}
    assert kinds == {("F32", None, None), ("Q4_K", 4, BlockFormat(4, 32, True)), ("Q6_K", 6, None)}
    assert (checkpoint.quantization, open_gguf("llama-BF16").quantization) == ("Q4_K_M", None)


@pytest.mark.parametrize("declared", [None, 1, 9999, "Q4", [15]])
def test_without_a_usable_file_type_the_main_tensor_type_names_the_file(tmp_path, declared):
    path = edited_gguf("wide-Q4_K_M", tmp_path / "model.gguf", {"general.file_type": declared})
    assert GgufModel(path).quantization == "Q4_K"


@pytest.mark.parametrize(
    ("name", "stored", "key"),
    [
        ("llama-BF16", "blk.0.attn_q.weight", "self_attn.q_proj"),  # of width 32
        ("qwen35-BF16", "blk.0.ssm_out.weight", "linear_attn.out_proj"),  # whose blocks span two heads that move apart
    ],
)
def test_integers_that_a_bundle_cannot_hold_are_read_as_floats(tmp_path, name, stored, key):
    def quantize(tensors):
        tensors[stored] = gguf.quantize(gguf.dequantize(*tensors[stored]), Type.Q4_0), Type.Q4_0

    checkpoint = GgufCheckpoint(GgufModel(edited_gguf(name, tmp_path / "model.gguf", edit_tensors=quantize)))
    tensor, original = checkpoint.tensors[key := f"model.layers.0.{key}.weight"], open_gguf(name).read(key)
    assert (tensor.bits, tensor.block_format) == (4, None)
    assert np.linalg.norm(checkpoint.read(key) - original) < 0.12 * np.linalg.norm(original)


@pytest.mark.parametrize(
    ("name", "position"), [("wide-Q4_0", 0), ("wide-Q4_1", 2), ("wide-Q4_K_M", 0), ("wide-Q4_K_M", 2)]
)
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_scale_that_is_not_finite_is_an_error(tmp_path, name, position, value):
    content = bytearray((GGUF / f"{name}.gguf").read_bytes())
    start = GgufModel(GGUF / f"{name}.gguf").tensors["blk.1.ffn_up.weight"].offset + position
    content[start : start + 2] = np.float16(value).tobytes()
    (tmp_path / "model.gguf").write_bytes(content)
    checkpoint = GgufCheckpoint(GgufModel(tmp_path / "model.gguf"))
    for read in (checkpoint.slices, checkpoint.quantized_slices):
        with pytest.raises(TreespecError, match=r"blk\.1\.ffn_up\.weight in .*model\.gguf holds values that are not"):
            list(read("model.layers.1.mlp.up_proj.weight"))


def test_an_mxfp4_exponent_that_overflows_is_an_error(tmp_path):
    def spoil(tensors):
        tensors["blk.1.ffn_up_exps.weight"][0][2, 0, 0] = 255

    checkpoint = GgufCheckpoint(GgufModel(edited_gguf("gpt-oss-mxfp4-BF16", tmp_path / "a.gguf", edit_tensors=spoil)))
    for read in (checkpoint.slices, checkpoint.quantized_slices):
        with pytest.raises(TreespecError, match=r"blk\.1\.ffn_up_exps\.weight in .* holds values that are not"):
            list(read("model.layers.1.mlp.experts.2.up_proj.weight"))
