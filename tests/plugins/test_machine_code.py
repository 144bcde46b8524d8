"""Checks the machine code that the real compiler makes of the kernels for each generation of GPUs. It needs no GPU.

Each kernel and each compute capability has a case that runs by default. The other combinations run with -m large.
"""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

pytest.importorskip("cuda.bindings")

from machine_code import disassemble, reachable_from, resources_in
from planted_faults import plant

from treespec_trt import clusters, compiler, experts, norm, search, top_logits
from treespec_trt.attention import HEAD_DIMS, Attention
from treespec_trt.deltanet import KEY_DIMS, DeltaNetSizes
from treespec_trt.driver import blocks_for
from treespec_trt.matmul import GENERAL_TILES, MXFP4_TILES, TILES

# A multiprocessor's shared memory in KB, by compute capability. All have the same number of registers.
SHARED_KB = {75: 64, 80: 164, 86: 100, 87: 164, 89: 100, 90: 228, 120: 100}
REGISTERS = 65_536

OTHER_SOURCES = {
    "cache.cu": {},
    "clusters.cu": clusters.DEFINES,
    "elementwise.cu": {},
    "experts.cu": experts.DEFINES,
    "float_matmul.cu": {},
    "hidden_log.cu": {},
    "norm.cu": norm.DEFINES,
    "packing.cu": {},
    "search.cu": search.DEFINES,
    "top_logits.cu": top_logits.DEFINES,
    "walk_plan.cu": {},
}
LINEAR_SIZES = {"27B": DeltaNetSizes(16, 48, 128, 128, 4), "2B": DeltaNetSizes(16, 16, 128, 128, 4)}
LINEAR_SIZES |= {f"keys of {size}": DeltaNetSizes(1, 3, size, 48 if size == 16 else 256, 8) for size in KEY_DIMS}
_FULL = Attention(32, 4, 512, (0.5,) * 256, causal=True, value_norm=True)
_SLIDING = Attention(32, 16, 256, (0.5,) * 128, window=1024, causal=True, value_norm=True, ring=1344)
REAL_LAYERS = {
    "31B full": _FULL,
    "31B sliding": _SLIDING,
    "E2B shared": replace(_FULL, heads=8, kv_heads=1, shares_kv=True),
    "assistant full": replace(_FULL, shares_kv=True, committed_only=True),
    "assistant sliding": replace(_SLIDING, shares_kv=True, committed_only=True),
    "gpt-oss": Attention(64, 8, 64, (0.5,) * 32, window=128, causal=True, ring=448),
    "EAGLE-3": Attention(32, 8, 128, (0.5,) * 64, window=2048, causal=True, skips_first=True, window_from_root=True),
}
QUICK_TILES = {
    75: ["32x32"],
    80: ["32x8"],
    86: ["16x8", "32x32"],
    87: [],
    89: ["32x16"],
    90: ["16x8"],
    120: ["16x8", "64x32"],
}
QUICK_GENERAL_TILES = [("32x16", 75), ("16x8", 86), ("32x8", 90), ("32x32", 120)]
QUICK_SHARED = dict.fromkeys(SHARED_KB, "256 causal") | {80: "64 any-mask", 87: "128 causal"}


def on_every_capability(cases, is_quick):
    return [
        pytest.param(case, capability, marks=[] if is_quick(case, capability) else pytest.mark.large)
        for case in cases
        for capability in SHARED_KB
    ]


def compile_cleanly(source, defines, capability):
    """Compile a file, check that it has no warnings or spills, and return each kernel's Resources."""
    cubin, log = compiler.compile_cubin(source, defines, capability)
    resources = resources_in(log)
    assert cubin.startswith(b"\x7fELF") and "warning" not in log, log
    assert {kernel.spilled for kernel in resources.values()} == {0}, log
    return resources


def blocks_that_fit(kernel, threads, capability):
    """Return how many thread blocks a multiprocessor has registers for, and how many it has shared memory for."""
    registers = blocks_for(kernel.registers, 8) * 8 * threads  # a thread gets registers in multiples of eight
    shared = kernel.shared + 1024 * (capability >= 80)  # the driver reserves 1 KB for each thread block
    return REGISTERS // registers, 1024 * SHARED_KB[capability] // shared


def test_no_source_is_left_out():
    with_own_tests = {"attention.cu", "deltanet.cu", "matmul.cu", "replay.cu"}
    assert {path.name for path in compiler._KERNELS.glob("*.cu")} == {*with_own_tests, *OTHER_SOURCES}


@pytest.mark.parametrize(
    ("source", "capability"),
    on_every_capability(OTHER_SOURCES, lambda source, capability: source == "cache.cu" or capability in (75, 120)),
)
def test_the_small_kernels_compile_without_spills_or_warnings(source, capability):
    kernels = compile_cleanly(source, OTHER_SOURCES[source], capability)
    assert len(kernels) == (compiler._KERNELS / source).read_text().count("__global__")


@pytest.mark.parametrize(
    ("variant", "capability"),
    on_every_capability(
        [f"{size} {kind}{rest}" for size in HEAD_DIMS for kind in ("causal", "any-mask") for rest in ("", " shared")],
        lambda variant, capability: (
            QUICK_SHARED[capability] in variant
            if "shared" in variant
            else (capability != 80 or variant == "128 any-mask") and ("512" not in variant or capability == 120)
        ),
    ),
)
def test_attention_compiles_without_spills_or_warnings_and_fits_as_often_as_its_splits_assume(variant, capability):
    size, causal = int(variant.split()[0]), "causal" in variant
    # Every feature is on, which takes the most registers.
    attention = Attention(8, 2, size, (0.5,) * (size // 2), softcap=30, window=100, causal=causal)
    attention = replace(attention, skips_first=True, hides_later=not causal, value_norm=True, ring=448)
    kernels = compile_cleanly("attention.cu", defines := attention.defines("shared" in variant), capability)
    assert kernels.keys() == {"rotate_and_store", "attend", "merge"}
    # With a multiprocessor for each KV head, each split is a thread block that should be resident on it.
    gpu = SimpleNamespace(multiprocessors=attention.kv_heads, shared_memory=1024 * SHARED_KB[capability])
    assert min(blocks_that_fit(kernels["attend"], defines["THREADS"], capability)) >= attention.splits(gpu)


@pytest.mark.parametrize(
    ("layer", "capability"),
    on_every_capability(REAL_LAYERS, lambda layer, capability: (layer, capability) == ("31B full", 75)),
)
def test_the_attention_of_real_layers_compiles_without_spills_or_warnings(layer, capability):
    for is_shared in (False, True):
        assert "attend" in compile_cleanly("attention.cu", REAL_LAYERS[layer].defines(is_shared), capability)


@pytest.mark.parametrize(
    ("model", "capability"),
    on_every_capability(LINEAR_SIZES, lambda model, capability: model == "27B" and capability in (75, 86, 120)),
)
def test_linear_attention_and_its_replay_keep_the_state_in_registers(model, capability):
    sizes = LINEAR_SIZES[model]
    for source, names in {"replay.cu": {"replay"}, "deltanet.cu": {"prepare", "walk", "gated_norm"}}.items():
        cubin, log = compiler.compile_cubin(source, sizes.defines(), capability)
        kernels = resources_in(log)
        assert kernels.keys() == names and "warning" not in log, log
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, log
    if model == "27B":  # all tiles are resident on 64 multiprocessors, or on 96 of Turing's
        assert min(blocks_that_fit(kernels["walk"], sizes.tile_threads, capability)) >= (2 if capability == 75 else 3)
        opcodes = {instruction.opcode for instruction in disassemble(cubin, "walk").values()}
        assert any(re.match(r"LDS\S*\.128", opcode) for opcode in opcodes)
        assert any(opcode.startswith("LDGSTS") for opcode in opcodes) == (capability >= 80)  # asynchronous copies
        assert not any(re.match(r"LDL|STL|ATOM|RED\b|REDG", opcode) for opcode in opcodes)


def find_flaws(tile, capability, **changed_defines):
    """Return the names of the flaws in the matmul's machine code for this tile."""
    cubin, log = compiler.compile_cubin("matmul.cu", tile.defines() | changed_defines, capability)
    kernel, code = resources_in(log)["matmul"], disassemble(cubin)

    def find(pattern):
        return {address for address, instruction in code.items() if re.match(pattern, instruction.opcode)}

    mma_instructions = find(r"IMMA\.8816\.S8\.S8" if capability == 75 else r"IMMA\.16832\.S8\.S8")
    streaming_loads, barriers = find(r"LDG\S*\.NA\b"), find(r"BAR\b")
    by_registers, by_shared = blocks_that_fit(kernel, 256, capability)
    assert barriers, "adding up the warps' totals needs a barrier"
    flaws = {
        "a warning": "warning" in log,
        "spills": kernel.spilled,
        "too many registers": by_registers < tile.resident,
        # Shared memory is taken out of L1, through which the activations are read.
        "too much shared memory": by_shared < tile.resident or kernel.shared > 640 * tile.rows,
        "no tensor cores": not mma_instructions,
        "no 128-bit loads of weights": not streaming_loads or streaming_loads != find(r"LDG\S*\.NA\.128"),
        "no 128-bit loads of activations": not find(r"LDG\S*\.128") - streaming_loads,
        "local memory": find(r"(LDL|STL)\b"),
        "conversions from integers": find("U?I2F"),
        "atomics": find(r"ATOM|RED\b|REDG"),
        "a barrier before or in the main loop": mma_instructions & reachable_from(code, barriers),
    }
    return {flaw for flaw, is_there in flaws.items() if is_there}


@pytest.mark.parametrize(
    ("tile", "capability"), on_every_capability(TILES, lambda tile, capability: tile in QUICK_TILES[capability])
)
def test_the_matmuls_machine_code_is_as_designed(tile, capability):
    assert find_flaws(TILES[tile], capability) == set()


@pytest.mark.parametrize(
    ("tile", "capability"),
    on_every_capability(GENERAL_TILES, lambda tile, capability: (tile, capability) in QUICK_GENERAL_TILES),
)
def test_so_is_that_of_the_matmul_for_every_format(tile, capability):
    assert find_flaws(GENERAL_TILES[tile], capability) == set()


@pytest.mark.parametrize(
    ("tile", "capability"),
    on_every_capability(MXFP4_TILES, lambda tile, capability: (tile, capability) in [("16x8", 75), ("32x8", 89)]),
)
def test_so_is_that_of_the_matmul_for_mxfp4(tile, capability):
    assert find_flaws(MXFP4_TILES[tile], capability) == set()


@pytest.mark.parametrize(
    ("edits", "defines", "flaws"),
    [
        (
            {
                "activations.advance(1);": "activations.advance(1); __syncthreads();",
                "__int_as_float(sums[at / 4][at % 4]) - ROUNDING_MAGIC": "static_cast<float>(sums[at / 4][at % 4])",
                "Totals totals = {};": "Totals totals = {}; atomicAdd(results, 1.0f);",
                "[PANEL / 2 + 2]": "[PANEL]",
            },
            {"RESIDENT": 6},
            {
                "a barrier before or in the main loop",
                "conversions from integers",
                "atomics",
                "too much shared memory",
                "spills",
                "local memory",
            },
        ),
        (
            {"constexpr int WARPS": "#warning planted\nconstexpr int WARPS"},
            {"RESIDENT": 1, "AHEAD": 12},
            {"too many registers", "a warning"},
        ),
        (
            {
                "load_streaming(tiles": "*(tiles",
                "multiply_add(sums[0], first, values.x, values.y)": "sums[0][0] = first[0]",
                "multiply_add(sums[PARTS - 1], second, values.z, values.w)": "sums[0][1] = values.z",
            },
            {},
            {"no tensor cores", "no 128-bit loads of weights", "no 128-bit loads of activations"},
        ),
    ],
    ids=["slow instructions", "registers", "plain cores"],
)
def test_planted_flaws_are_found(tmp_path, monkeypatch, edits, defines, flaws):
    plant(tmp_path, monkeypatch, "matmul.cu", edits)
    assert find_flaws(TILES["16x8"], 86, **defines) == flaws
