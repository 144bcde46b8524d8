"""The GPU's quantized matmul against NumPy, to the bit, on the simulated GPU and on a real one if there is one."""

from contextlib import closing
from itertools import pairwise, permutations

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

from treespec_trt.driver import Device
from treespec_trt.matmul import GENERAL_TILES, MXFP4_TILES, TILES, Product
from treespec_trt.matmul_check import (
    Quantized,
    _fused_multiply_add,
    expected_matmul,
    fitting_tiles,
    matmul_error,
    run_matmul,
)
from treespec_trt.packing import INT4_FORMATS, Format

FORMATS = [*INT4_FORMATS, Format.INT8]


def for_formats(*formats):
    return pytest.mark.parametrize("encoding", formats, ids=lambda each: each.name)


@for_formats(*FORMATS, Format.MXFP4)
def test_the_reference_is_the_plain_matmul_up_to_rounding(encoding):
    generator = np.random.default_rng(int(encoding))
    matrix, activations = (
        Quantized.random_matrix(generator, 9, 832, encoding),
        Quantized.random_activations(generator, 5, 832),
    )
    np.testing.assert_allclose(
        expected_matmul(activations, matrix), activations.dequantized() @ matrix.dequantized().T, atol=1e-6
    )


def test_the_reference_rounds_once_where_float64_would_round_twice():
    integer, scale, total = np.array([641.0]), np.float32([6700417 * 2.0**-56]), np.float32([1])
    assert 641 * 6700417 == 2**32 + 1  # so the sum lies just above the middle between 1 and the next float32
    assert (integer * scale + total).astype(np.float32) == 1
    assert _fused_multiply_add(integer, scale, total) == 1 + 2**-23


def assert_exact(device, generator, tile, formats, blocks):
    """Multiply by matrices of random widths, with any number of rows that the tile can take."""
    min_rows = TILES[tile].rows if TILES[tile].rows > 8 else 1
    rows, widths = int(generator.integers(min_rows, 70)), generator.integers(1, 90, len(formats)).tolist()
    matrices = [
        Quantized.random_matrix(generator, width, 64 * blocks, encoding)
        for width, encoding in zip(widths, formats, strict=True)
    ]
    activations = Quantized.random_activations(generator, rows, 64 * blocks)
    packed = {port: matrix.pack_on(device) for port, matrix in zip(("first", "second"), matrices, strict=False)}
    matmul = Product(64 * blocks, tuple(widths), formats)
    found = run_matmul(device, matmul, tile, activations, **packed)
    np.testing.assert_array_equal(found, np.hstack([expected_matmul(activations, matrix) for matrix in matrices]))


@pytest.mark.parametrize("tile", TILES)
def test_every_tile_gives_the_bits_of_numpy(device, tile):
    """The cases have fewer blocks than warps, blocks that divide unevenly among them, and partly filled tiles."""
    generator = np.random.default_rng(0)
    for blocks in (1, 3, 8, 9, 40, 77):
        assert_exact(device, generator, tile, (Format.INT4, Format.INT8), blocks)


@pytest.mark.parametrize("tile", GENERAL_TILES)
def test_every_pair_of_formats_gives_the_bits_of_numpy(device, tile):
    generator = np.random.default_rng(TILES[tile].rows + TILES[tile].outputs)
    for formats in permutations(FORMATS, 2):
        assert_exact(device, generator, tile, formats, int(generator.choice([1, 3, 8, 9, 27, 43])))


@for_formats(Format.INT4_BLOCK_32, Format.INT4_MINIMA, Format.INT4_BLOCK_32_MINIMA)
def test_each_input_meets_its_own_scale_and_minimum_at_the_ends_of_their_range(device, encoding):
    generator = np.random.default_rng(5)
    matrix = Quantized.random_matrix(generator, 16, 128, encoding)
    for coefficients in (matrix.scales, matrix.minima)[: 1 + encoding.has_minima]:
        coefficients[:] = generator.choice([65504, -65504, 2**-24, -(2**-24), 0, -0.0, 1], coefficients.shape)
    one_hot = Quantized(np.eye(128, dtype=np.int8), np.ones((128, 2), np.float32))
    found = run_matmul(device, Product(128, (16,), (encoding,)), "32x32", one_hot, first=matrix.pack_on(device))
    np.testing.assert_array_equal(found.T, matrix.dequantized().astype(np.float32))


@pytest.mark.parametrize("tile", MXFP4_TILES)
def test_mxfp4_gives_the_bits_of_numpy(device, tile):
    generator = np.random.default_rng(0)
    for blocks in (1, 3, 9, 45, 77):
        assert_exact(device, generator, tile, (Format.MXFP4,), blocks)


def test_every_mxfp4_code_meets_every_scale_exactly(device):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    codes = np.random.default_rng(0).permuted(np.tile(np.arange(32, dtype=np.int8) % 16, (255, 2, 1)), axis=2)
    exponents = np.stack([np.arange(255), np.arange(255)[::-1]], axis=1).astype(np.uint8)
    packed = Quantized(codes.reshape(255, 64), exponents, Format.MXFP4).pack_on(device)
    values, scales = codes.view(ml_dtypes.float4_e2m1fn), exponents.view(ml_dtypes.float8_e8m0fnu)
    weights = (values.astype(float) * scales.astype(float)[..., None]).reshape(255, 64)
    # With this activation, the largest products fit fp32, and the smallest are subnormal.
    one_hot = Quantized(127 * np.eye(64, dtype=np.int8), np.full((64, 1), 2.0**-12, np.float32))
    found = run_matmul(device, Product(64, (255,), (Format.MXFP4,)), "32x8", one_hot, first=packed)
    np.testing.assert_array_equal(found.T, weights * 127 * 2.0**-12)


@pytest.mark.parametrize(("bits", "weight"), [(4, -8), (4, 7), (8, -127)])
def test_the_largest_sums_are_exact(device, bits, weight):
    matrix = Quantized(np.full((16, 64), weight, np.int8), np.ones((16, 1), np.float16), Format(bits))
    activations = Quantized(np.array([[127] * 64, [-127] * 64], np.int8), np.ones((2, 1), np.float32))
    found = run_matmul(device, Product(64, (16,), (bits,)), "16x8", activations, first=matrix.pack_on(device))
    assert found.tolist() == [[64 * 127 * weight] * 16, [-64 * 127 * weight] * 16]


@for_formats(Format.INT4, Format.INT4_BLOCK_32_MINIMA)
def test_a_row_gets_the_same_bits_among_1_to_256_others_that_are_nan(device, encoding):
    generator, matmul = np.random.default_rng(1), Product(576, (64,), (encoding,))
    matrix, row = Quantized.random_matrix(generator, 64, 576, encoding), Quantized.random_activations(generator, 1, 576)
    packed, expected = matrix.pack_on(device), expected_matmul(row, matrix)[0]
    for rows in (1, 2, 8, 9, 16, 31, 32, 33, 129, 256):
        activations, place = Quantized.random_activations(generator, rows, 576), generator.integers(rows)
        activations.scales[:] = np.nan
        activations.integers[place], activations.scales[place] = row.integers[0], row.scales[0]
        assert set(matmul.tiles_for(rows)) <= set(fitting_tiles(matmul, rows))
        for tile in fitting_tiles(matmul, rows):
            found = run_matmul(device, matmul, tile, activations, first=packed)
            np.testing.assert_array_equal(found[place], expected)
            assert np.isnan(np.delete(found, place, axis=0)).all()


@pytest.mark.parametrize(
    ("settings", "finish"),
    [
        ({}, lambda x: x),
        ({"cap": 0.7}, lambda x: 0.7 * np.tanh(x / 0.7)),
        ({"gate": "silu"}, lambda x: x[:, 0::2] / (1 + np.exp(-x[:, 0::2])) * x[:, 1::2]),
        (
            {"gate": "gelu"},
            lambda x: (g := x[:, 0::2]) / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (g + 0.044715 * g**3))) * x[:, 1::2],
        ),
    ],
    ids=["bias", "cap", "silu", "gelu"],
)
@for_formats(Format.INT4, Format.INT4_BLOCK_32_MINIMA)
def test_a_bias_comes_before_the_cap_or_the_gate(device, settings, finish, encoding):
    generator = np.random.default_rng(2)
    matrix, activations = (
        Quantized.random_matrix(generator, 100, 128, encoding),
        Quantized.random_activations(generator, 35, 128),
    )
    bias, packed = generator.normal(size=100).astype(np.float32), matrix.pack_on(device)
    matmul = Product(128, (100,), (encoding,), **settings)
    tiles = fitting_tiles(matmul, 35)
    found, *others = (run_matmul(device, matmul, tile, activations, first=packed, bias=bias) for tile in tiles)
    np.testing.assert_allclose(found, finish(activations.dequantized() @ matrix.dequantized().T + bias), atol=1e-5)
    assert all(np.array_equal(found, other) for other in others)


@pytest.mark.parametrize("tile", TILES)
def test_tiles_before_the_first_row_that_needs_logits_are_skipped(device, tile):
    generator = np.random.default_rng(3)
    matrix, activations = (
        Quantized.random_matrix(generator, 20, 64, Format.INT8),
        Quantized.random_activations(generator, 70, 64),
    )
    tensors = {"first": matrix.pack_on(device), "first_scored": np.int32([63])}
    found = run_matmul(device, Product(64, (20,), (8,)), tile, activations, **tensors)
    np.testing.assert_array_equal(found[63:], expected_matmul(activations[63:], matrix))
    assert np.isnan(found[:32]).all()


@pytest.mark.parametrize("tile", TILES)
def test_skipped_panels_leave_the_others_exact(device, tile):
    generator = np.random.default_rng(4)
    matrix, activations = (
        Quantized.random_matrix(generator, 600, 64, Format.INT8),
        Quantized.random_activations(generator, 33, 64),
    )
    is_skipped = generator.random(64) < 0.8
    tensors = {"first": matrix.pack_on(device), "skipped": np.packbits(is_skipped, bitorder="little").view(np.int32)}
    found = run_matmul(device, Product(64, (600,), (8,)), tile, activations, **tensors)
    width = TILES[tile].outputs
    is_dropped = is_skipped.reshape(-1, width // 16).all(axis=1).repeat(width)[:600]
    assert 0 < is_dropped.sum() < 600
    np.testing.assert_array_equal(found[:, ~is_dropped], expected_matmul(activations, matrix)[:, ~is_dropped])
    np.testing.assert_allclose(found[:, is_dropped], -1e30, rtol=1e-6)


def test_turings_instructions_give_the_same_bits(simulate):
    simulate(kernels_only=True, capability=75)
    generator = np.random.default_rng(6)
    with closing(Device()) as device:
        for tile in TILES:
            assert_exact(device, generator, tile, (Format.INT4, Format.INT8), 41)
        for formats in pairwise(INT4_FORMATS):
            assert_exact(device, generator, "16x8", formats, 11)


@pytest.mark.large
def test_turings_instructions_pass_the_self_test(simulate):
    simulate(kernels_only=True, capability=75)
    with closing(Device()) as device:
        assert matmul_error(device) == 0
