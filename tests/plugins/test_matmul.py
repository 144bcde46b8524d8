"""The GPU's quantized matmul against NumPy, to the bit, on the simulated GPU and on a real one if there is one."""

from contextlib import closing

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

from treespec_trt.driver import Device
from treespec_trt.matmul import TILES, Product, tiles_for
from treespec_trt.matmul_check import (
    Quantized,
    _fused_multiply_add,
    expected_matmul,
    fitting_tiles,
    matmul_error,
    run_matmul,
)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_reference_is_the_plain_matmul_up_to_rounding(bits):
    generator = np.random.default_rng(bits)
    matrix, activations = (
        Quantized.random_matrix(generator, 9, 832, bits),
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


@pytest.mark.parametrize("tile", TILES)
def test_every_tile_gives_the_bits_of_numpy(device, tile):
    """The cases have fewer blocks than warps, blocks that divide unevenly among them, and partly filled tiles."""
    generator, min_rows = np.random.default_rng(0), TILES[tile].rows if TILES[tile].rows > 8 else 1
    for blocks in (1, 3, 8, 9, 40, 77):
        rows, widths = int(generator.integers(min_rows, 70)), generator.integers(1, 90, 2).tolist()
        matrices = [
            Quantized.random_matrix(generator, width, 64 * blocks, bits)
            for width, bits in zip(widths, (4, 8), strict=True)
        ]
        activations = Quantized.random_activations(generator, rows, 64 * blocks)
        first, second = (matrix.pack_on(device) for matrix in matrices)
        found = run_matmul(
            device, Product(64 * blocks, tuple(widths), (4, 8)), tile, activations, first=first, second=second
        )
        np.testing.assert_array_equal(found, np.hstack([expected_matmul(activations, matrix) for matrix in matrices]))


@pytest.mark.parametrize(("bits", "weight"), [(4, -8), (4, 7), (8, -127)])
def test_the_largest_sums_are_exact(device, bits, weight):
    matrix = Quantized(np.full((16, 64), weight, np.int8), np.ones((16, 1), np.float16), bits)
    activations = Quantized(np.array([[127] * 64, [-127] * 64], np.int8), np.ones((2, 1), np.float32))
    found = run_matmul(device, Product(64, (16,), (bits,)), "16x8", activations, first=matrix.pack_on(device))
    assert found.tolist() == [[64 * 127 * weight] * 16, [-64 * 127 * weight] * 16]


def test_a_row_gets_the_same_bits_among_1_to_256_others_that_are_nan(device):
    generator = np.random.default_rng(1)
    matrix, row = Quantized.random_matrix(generator, 64, 576, 4), Quantized.random_activations(generator, 1, 576)
    packed, expected = matrix.pack_on(device), expected_matmul(row, matrix)[0]
    for rows in (1, 2, 8, 9, 16, 31, 32, 33, 129, 256):
        activations, place = Quantized.random_activations(generator, rows, 576), generator.integers(rows)
        activations.scales[:] = np.nan
        activations.integers[place], activations.scales[place] = row.integers[0], row.scales[0]
        assert set(tiles_for(rows)) <= set(fitting_tiles(rows))
        for tile in fitting_tiles(rows):
            found = run_matmul(device, Product(576, (64,), (4,)), tile, activations, first=packed)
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
def test_a_bias_comes_before_the_cap_or_the_gate(device, settings, finish):
    generator = np.random.default_rng(2)
    matrix, activations = (
        Quantized.random_matrix(generator, 100, 128, 4),
        Quantized.random_activations(generator, 35, 128),
    )
    bias, packed = generator.normal(size=100).astype(np.float32), matrix.pack_on(device)
    matmul = Product(128, (100,), (4,), **settings)
    found, *others = (run_matmul(device, matmul, tile, activations, first=packed, bias=bias) for tile in TILES)
    np.testing.assert_allclose(found, finish(activations.dequantized() @ matrix.dequantized().T + bias), atol=1e-5)
    assert all(np.array_equal(found, other) for other in others)


@pytest.mark.parametrize("tile", TILES)
def test_tiles_before_the_first_row_that_needs_logits_are_skipped(device, tile):
    generator = np.random.default_rng(3)
    matrix, activations = Quantized.random_matrix(generator, 20, 64, 8), Quantized.random_activations(generator, 70, 64)
    tensors = {"first": matrix.pack_on(device), "first_scored": np.int32([63])}
    found = run_matmul(device, Product(64, (20,), (8,)), tile, activations, **tensors)
    np.testing.assert_array_equal(found[63:], expected_matmul(activations[63:], matrix))
    assert np.isnan(found[:32]).all()


@pytest.mark.parametrize("tile", TILES)
def test_skipped_panels_leave_the_others_exact(device, tile):
    generator = np.random.default_rng(4)
    matrix, activations = (
        Quantized.random_matrix(generator, 600, 64, 8),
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
    with closing(Device()) as device:
        assert matmul_error(device) == 0
