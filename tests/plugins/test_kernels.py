"""The attention and KV cache kernels against NumPy, on the simulated GPU and on a real one if there is one."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

from planted_faults import plant

from treespec_trt import CudaError, compiler
from treespec_trt.arrays import from_device, to_device
from treespec_trt.attention import Addresses, Attention, AttentionSettings, TreeAttention
from treespec_trt.cache import CacheKernels, CacheShape
from treespec_trt.driver import Device
from treespec_trt.layout import LAYOUT_WORDS, MASK_WORDS
from treespec_trt.selfcheck import (
    BATCH_CASES,
    TOLERANCE,
    VARIANTS,
    BatchCase,
    attention_error,
    compaction_error,
    expected_attention,
    mask_error,
    slot_copy_error,
    upload_layout_and_mask,
)

GROUPED = VARIANTS["head 64, groups of 3"]


def random_case(seed):
    generator = np.random.default_rng(seed)
    rows = int(generator.choice([generator.integers(1, 7), generator.integers(1, 41), generator.integers(1, 129)]))
    committed = int(generator.choice([generator.integers(0, 5), generator.integers(60, 70), generator.integers(600)]))
    pending = int(generator.integers(0, 129)) * (seed % 3 == 0)
    return BatchCase(committed, rows, pending, ["tree", "tree", "prefill", "block"][seed % 4], seed)


@pytest.mark.parametrize("variant", VARIANTS)
def test_attention_matches_numpy(device, variant):
    first_seed = 100 * list(VARIANTS).index(variant)
    for index, case in enumerate([*BATCH_CASES, *map(random_case, range(first_seed, first_seed + 12))]):
        assert attention_error(device, VARIANTS[variant], case, replayed=index % 2) < TOLERANCE, case


@pytest.mark.parametrize("multiprocessors", [1, 20, 170])
def test_any_number_of_splits_gives_the_same_result(device, multiprocessors):
    device.multiprocessors = multiprocessors
    for case in (BatchCase(3, 2), BatchCase(1500, 5, seed=1), BatchCase(900, 20, seed=2)):
        assert attention_error(device, GROUPED, case) < TOLERANCE, case


def test_arbitrary_lengths_stay_inside_the_cache(device):
    """TensorRT's builder may run the plugin on whatever its buffers hold."""
    attention, generator, rows, slots = TreeAttention(GROUPED, device), np.random.default_rng(0), 8, 70
    # The keys and the values lie between two guard regions.
    fenced = np.ones((4, GROUPED.kv_heads, slots, GROUPED.head_dim), np.float16)
    for lengths in [(-5, -5), (2**31 - 1, 2**31 - 1), (60, 60), (0, 300), (-(2**31), 7)]:
        layout, mask_bits = (
            generator.integers(-(2**31), 2**31, size, np.int32) for size in (LAYOUT_WORDS, rows * MASK_WORDS)
        )
        layout[:2] = lengths
        start, size = to_device(device, fenced), fenced[0].nbytes
        packed, attended = (device.allocate(rows * 10 * 64 * 2) for _ in range(2))
        workspace = device.allocate(attention.workspace_size(rows))
        at = Addresses(
            packed,
            to_device(device, layout),
            to_device(device, mask_bits),
            start + size,
            start + 2 * size,
            attended,
            workspace,
        )
        attention.enqueue(at, rows, slots, device.stream)
        written = from_device(device, start, fenced) != 1
        assert written.sum(axis=(1, 2, 3)).tolist() == [0, *[GROUPED.kv_heads * rows * GROUPED.head_dim] * 2, 0]


def test_compaction_moves_the_path_in_every_layer(device):
    generator = np.random.default_rng(0)
    for _ in range(20):
        layers, heads, chunks = generator.integers(1, 6, 3).tolist()
        path = np.flatnonzero(generator.random(128) < generator.choice([0, 0.05, 0.5, 0.95, 1])).tolist()
        shape = CacheShape(layers, heads, 200, 8 * chunks, int(generator.choice([2, 4])))
        assert compaction_error(device, shape, int(generator.integers(72)), path) == 0


def test_compaction_wraps_around_a_ring(device):
    for committed in (190, 400, 999):
        assert compaction_error(device, CacheShape(2, 1, 200, 8, 2, ring=200), committed, [0, 2, 9, 11, 60]) == 0


def test_slots_are_copied_from_the_host_between_caches_and_back(device):
    for start, count, chunks in [(0, 200, 1), (199, 1, 5), (7, 130, 16)]:
        assert slot_copy_error(device, CacheShape(2, 3, 200, 8 * chunks, 2), start, count) == 0


def test_the_expanded_mask_matches_the_mask_bits(device):
    for seed in range(12):
        case = random_case(seed)
        cache = CacheShape(1, 1, (case.end + seed + 1) // 2 * 2, 8, 2 + 2 * (seed % 2))
        assert mask_error(device, cache, case, group=1 + seed % 3, window=[0, 5, 80][seed // 4]) == 0, case


@pytest.mark.parametrize("rule", ["window_from_root", "committed_only"])
def test_the_expanded_mask_follows_a_drafters_rule(device, rule):
    case, mask = BatchCase(30, 16, 4, seed=1), np.empty((16, 50), np.float32)
    kernels, address = CacheKernels(CacheShape(1, 1, 50, 8, 4), device), device.allocate(mask.nbytes)
    kernels.expand_mask(address, *upload_layout_and_mask(device, case), 16, 1, 9, **{rule: True})
    expected = case.full_mask(9, from_root=rule == "window_from_root")
    expected[:, 30:] &= rule != "committed_only"
    np.testing.assert_array_equal(from_device(device, address, mask) == 0, expected)


def test_the_numpy_reference_agrees_with_torch():
    torch = pytest.importorskip("torch")
    settings, case = (
        replace(VARIANTS["head 96, partial rotary, window"], scale=0.2, window=4),
        BatchCase(6, 5, kind="prefill"),
    )
    generator = np.random.default_rng(0)
    packed, past = generator.normal(size=(5, 4, 96)), generator.normal(size=(2, 1, 6, 96))
    heads = torch.tensor(packed).transpose(0, 1)
    angles = torch.outer(torch.arange(6.0, 11.0), torch.tensor(settings.frequencies)).repeat(1, 2)
    rotating = heads[:3, :, :48]
    heads[:3, :, :48] = (
        rotating * angles.cos() + torch.cat([-rotating[..., 24:], rotating[..., :24]], -1) * angles.sin()
    )
    keys, values = torch.cat([torch.tensor(past), heads[2:, None]], dim=2)
    mask = torch.ones(5, 11, dtype=torch.bool).tril(6).triu(3)
    expected = torch.nn.functional.scaled_dot_product_attention(
        heads[:2], keys, values, mask, scale=0.2, enable_gqa=True
    )
    np.testing.assert_allclose(expected_attention(settings, case, packed, past)[1], expected.transpose(0, 1), atol=1e-5)


@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        ("attention.cu", "__syncthreads();\n        start_loading(value_tile", "start_loading(value_tile"),
        ("attention.cu", "finish_copies();\n        __syncthreads();\n        if (slot", "__syncthreads(); if (slot"),
        ("attention.cu", "first + key < end ?", "true ?"),
        ("layout.cuh", "words[index / 32]", "words[0]"),
    ],
    ids=["no barrier", "no wait", "reads unused slots", "one mask word"],
)
def test_the_shim_catches_a_planted_fault(simulate, tmp_path, monkeypatch, file, right, wrong):
    plant(tmp_path, monkeypatch, file, {right: wrong})
    simulate(kernels_only=True)
    with pytest.raises(AssertionError, match=r"wrong numbers|copy in flight"):
        error = attention_error(Device(), VARIANTS["head 32, no rotary, own scale"], BatchCase(70, 50, seed=30))
        assert error < 10 * TOLERANCE, "wrong numbers"


def test_a_cubin_is_compiled_once_and_again_if_it_is_damaged(tmp_path, monkeypatch):
    cubin = compiler.cached_cubin("cache.cu", {}, 86, tmp_path)
    (stored,) = tmp_path.iterdir()
    stored.write_bytes(stored.read_bytes()[:-100])
    assert compiler.cached_cubin("cache.cu", {}, 86, tmp_path) == cubin
    assert compiler.cached_cubin("cache.cu", {}, 89, stored) != cubin  # a cache that cannot be written
    monkeypatch.delattr(compiler, "compile_cubin")
    assert compiler.cached_cubin("cache.cu", {}, 86, tmp_path) == cubin


def test_nvrtc_works_after_onnx_runtime_has_loaded_it():
    pytest.importorskip("onnxruntime")
    script = (
        "import onnxruntime as o, treespec_trt.compiler as c; o.preload_dlls(); c.compile_cubin('cache.cu', {}, 86)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def test_a_gpu_that_is_newer_than_nvrtc_gets_ptx_for_its_driver_to_compile():
    code, _ = compiler.compile_cubin("cache.cu", {}, 130)
    assert re.search(rb"\.target sm_12\d\s", code) and b".entry compact" in code and code.endswith(b"\0")


def test_turing_has_room_for_one_thread_block_of_head_size_128_and_later_gpus_for_two(simulate):
    splits = []
    for capability in (75, 86):
        simulate(kernels_only=True, capability=capability, multiprocessors=30)
        splits.append([Attention(32, 8, size).splits(Device()) for size in (64, 128)])
    assert splits == [[7, 3], [7, 7]]


def test_a_capability_that_nvrtc_lacks_is_named():
    with pytest.raises(CudaError, match="sm_11"):
        compiler.compile_cubin("cache.cu", {}, 11)


@pytest.mark.parametrize("change", [{"head_dim": 24}, {"kv_heads": 4}, {"frequencies": (1.0,) * 40}, {"window": -1}])
def test_settings_that_the_kernels_do_not_support_are_refused(change):
    with pytest.raises(ValueError, match=r"head|rotary|window"):
        replace(GROUPED, **change)


def test_settings_from_a_file_cannot_put_code_into_the_source():
    with pytest.raises(ValueError, match="format"):
        AttentionSettings.from_json('{"heads": 1, "kv_heads": 1, "head_dim": 32, "amplitude": "1; trap()"}').defines()
