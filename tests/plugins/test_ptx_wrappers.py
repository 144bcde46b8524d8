"""Each wrapper in ptx.cuh against CuTe's layouts or NumPy: as shim.h emulates it, and on a GPU if there is one."""

import re
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

import cute

from simulated import nvrtc
from treespec_trt import compiler
from treespec_trt.arrays import from_device, to_device
from treespec_trt.driver import Device

KERNELS = Path(__file__).with_name("instructions.cu")
FROM_SM_80 = ("mma_m16n8k16_f16", "mma_m16n8k32_s8", "cp_async")


def run_wrapper(device, name, defines, **operands):
    """Run one kernel on operands of [32 lanes, up to 16 bytes]. Return the words of `a`, `b` and `c` afterwards."""
    registers = np.zeros((32, 3, 16), np.uint8)
    for operand, values in operands.items():
        data = np.ascontiguousarray(values).view(np.uint8).reshape(32, -1)
        registers[:, "abc".index(operand), : data.shape[1]] = data
    address = to_device(device, registers)
    device.kernel(str(KERNELS), defines, f"try_{name}", 32)((1, 1, 1), [address], [], device.stream)
    return dict(zip("abc", from_device(device, address, registers).view(np.uint32).swapaxes(0, 1), strict=True))


def check_mma(wrapper, run, generator):
    """Check an mma on random matrices, distributed over the lanes as CuTe says. Whole numbers keep the sums exact."""
    layouts = cute.layouts(wrapper)
    (m, n, k), (factor, total) = layouts["shape"], (np.int8, np.int32) if "s8" in wrapper else (np.float16, np.float32)
    a, b, c = (generator.integers(-128, 128, shape) for shape in ((m, k), (n, k), (m, n)))

    def distribute(matrix, operand, dtype):
        return matrix.ravel("F")[layouts[operand]].astype(dtype)

    found = run(a=distribute(a, "a", factor), b=distribute(b, "b", factor), c=distribute(c, "c", total))["c"].view(
        total
    )
    np.testing.assert_array_equal(found[:, : m * n // 32], distribute(a @ b.T + c, "c", total))


def check_matrix_load(wrapper, run, generator):
    layouts = cute.layouts(wrapper)
    bits = np.unpackbits(generator.permutation(2**16)[:256].astype(np.uint16).view(np.uint8))  # no two numbers alike
    rows, expected = (np.packbits(bits[layouts[side]], axis=1, bitorder="little") for side in ("source", "destination"))
    np.testing.assert_array_equal(run(a=rows)["c"], expected.view(np.uint32))


def check_pack_halves(run, generator):
    values = generator.normal(size=(32, 2)).astype(np.float32)
    values[:3] = (1 + 2**-11, 1 + 3 * 2**-11), (1e-7, -0.0), (65519, -np.inf)  # ties, and the ends of the range
    np.testing.assert_array_equal(run(c=values)["a"][:, :1], values.astype(np.float16).view(np.uint32))


def check_unpack_halves(run, generator):
    values = generator.normal(size=(32, 2)).astype(np.float16)
    values[:2] = (1e-7, np.inf), (np.nan, -65504)
    np.testing.assert_array_equal(run(a=values)["c"].view(np.float32)[:, :2], values)


def check_power_of_two(run, generator):
    exponents = np.float32([*generator.uniform(-120, 10, 30), -130, -1e30])
    expected = np.where(exponents < -126, 0, np.exp2(exponents))  # it flushes subnormal results to zero
    np.testing.assert_allclose(run(c=exponents)["c"].view(np.float32)[:, 0], expected, rtol=1e-6)


def check_from_lane_xor(run, generator):
    values = generator.normal(size=32).astype(np.float32)
    for lane_bits in (1, 2, 4, 8, 16):
        found = run(c=values, b=np.full(32, lane_bits, np.int32))["c"].view(np.float32)[:, 0]
        np.testing.assert_array_equal(found, values[np.arange(32) ^ lane_bits])


def check_from_lane_of_four(run, generator):
    words = generator.integers(2**32, size=32, dtype=np.uint32)
    for source in range(4):
        np.testing.assert_array_equal(
            run(c=words, b=np.full(32, source, np.int32))["c"][:, 0], words[source::4].repeat(4)
        )


def check_load_streaming(run, generator):
    words = generator.integers(2**32, size=(32, 4), dtype=np.uint32)
    np.testing.assert_array_equal(run(a=words)["c"], words)


def check_cp_async(run, generator):
    words, wanted = generator.integers(2**32, size=(32, 4), dtype=np.uint32), np.arange(32, dtype=np.uint32) % 3
    np.testing.assert_array_equal(run(a=words, b=wanted, c=~words)["c"], words * (wanted > 0)[:, None])


# The check for each kernel in instructions.cu.
CHECKS = {
    **{name: partial(check_mma if "mma" in name else check_matrix_load, name) for name in cute.INSTRUCTIONS},
    "multiply_add_f16": partial(check_mma, "mma_m16n8k16_f16"),
    "multiply_add_s8": partial(check_mma, "mma_m16n8k32_s8"),
    "pack_halves": check_pack_halves,
    "unpack_halves": check_unpack_halves,
    "power_of_two": check_power_of_two,
    "from_lane_xor": check_from_lane_xor,
    "from_lane_of_four": check_from_lane_of_four,
    "load_streaming": check_load_streaming,
    "cp_async": check_cp_async,
}


def check(device, name, **defines):
    CHECKS[name](partial(run_wrapper, device, name, defines), np.random.default_rng(0))


@pytest.mark.parametrize("name", CHECKS)
def test_a_wrapper_gives_what_cute_or_numpy_does(device, name):
    if device.capability < 80 and name in FROM_SM_80:
        pytest.skip("Turing lacks this instruction")
    check(device, name)


@pytest.mark.parametrize("name", ["multiply_add_f16", "multiply_add_s8"])
def test_turings_small_mma_instructions_add_up_to_the_layout_of_the_large_one(device, name):
    check(device, name, FORCE_TURING=1)


def test_planted_wrong_layouts_fail_the_checks_that_use_them(simulate, tmp_path, monkeypatch):
    source = nvrtc.SHIM.read_text()
    for right, wrong in [
        ("put_a(0, a0), shim::put_a(1, a1)", "put_a(1, a0), shim::put_a(0, a1)"),
        ("matrices[index][2 * t + 1][g]", "matrices[index][2 * t + 1][g ^ 1]"),
        ("(shim::result(0)), c1 += static_cast<int>(shim::result(1))", "(shim::result(1)), c1 += (shim::result(0))"),
    ]:
        assert source.count(right) == 1
        source = source.replace(right, wrong)
    (tmp_path / "shim.h").write_text(source)
    monkeypatch.setattr(nvrtc, "SHIM", tmp_path / "shim.h")
    simulate(kernels_only=True)
    failed = set()
    with closing(Device(force_turing=True)) as device:
        for name in CHECKS:
            try:
                check(device, name)
            except AssertionError:
                failed.add(name)
    broken = {"mma_m16n8k8_f16", "mma_m8n8k16_s8", "load_transposed_matrices"}
    assert failed == broken | {"multiply_add_f16", "multiply_add_s8"}


def without_comments(path):
    return re.sub("//.*", "", path.read_text())


def test_every_wrapper_has_an_emulation_and_a_check_and_no_kernel_bypasses_them():
    sources = {path.name: without_comments(path) for path in compiler._KERNELS.iterdir()}
    ptx, others = sources.pop("ptx.cuh"), "".join(sources.values())
    wrappers = dict(re.findall(r"__device__[^(]*?(\w+)(\(.*?\)) *\{", ptx, re.DOTALL))
    assert len(wrappers) == ptx.count("__device__")
    assert not re.search(r"\basm\b|__asm|\bshared_address\b", others)
    del wrappers["shared_address"]  # which only the other wrappers call
    emulations = re.sub(r"namespace shim \{.*\}  // namespace shim", "", nvrtc.SHIM.read_text(), flags=re.DOTALL)
    assert [name for name, parameters in wrappers.items() if f" {name}{parameters} {{" not in emulations] == []

    kernels = dict(re.findall(r"^TRY\((\w+),(.*?\))$", without_comments(KERNELS), re.DOTALL | re.MULTILINE))
    assert kernels.keys() == CHECKS.keys()
    assert wrappers.keys() - set(re.findall(r"(\w+)\(", "".join(kernels.values()))) == set()
    # Every instruction whose operands are spread over a warp must be checked against CuTe.
    assert ptx.count(".sync.aligned") == len(cute.INSTRUCTIONS)


@pytest.mark.parametrize("capability", [75, 90])
def test_the_real_compiler_takes_the_kernels_that_a_gpu_would_run(capability):
    _, log = compiler.compile_cubin(str(KERNELS), {}, capability)
    lacking = FROM_SM_80 if capability < 80 else ()
    assert set(re.findall(r"entry function 'try_(\w+)'", log)) == CHECKS.keys() - set(lacking)
