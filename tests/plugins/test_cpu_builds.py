"""Builds the C++ parts in other ways than `pip install` does here: for other systems, and with sanitizers."""

import os
import platform
import runpy
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from treespec_cpu import SOURCE, load_library

ROOT = Path(__file__).parents[2]
BUILD = runpy.run_path(str(ROOT / "hatch_build.py"))
ZIG = [sys.executable, "-m", "ziglang", "cc"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1"]
# Each takes minutes, since Zig first builds the target's C library.
SLOW_TO_LINK = ["x86_64-windows-gnu", "aarch64-windows-gnu", "aarch64-macos"]
large = partial(pytest.param, marks=pytest.mark.large)


def cross_build(target, source, flags, output):
    subprocess.run([*ZIG, "-target", target, *flags, "-Wall", "-Werror", ROOT / source, "-o", output], check=True)
    return output.read_bytes()


def entry_point(source):
    return b"treespec_observe_prompt" if "auto" in source else b"RegisterCustomOps"


@pytest.mark.parametrize("source", BUILD["SOURCES"])
def test_the_sources_compile_for_windows_without_warnings(source, tmp_path):
    flags = ["-c", *(flag for flag in BUILD["FLAGS"] if flag not in ("-nostdlib++", "-shared", "-s"))]
    built = cross_build("x86_64-windows-gnu", source, flags, tmp_path / "built.obj")
    assert b"-export:" + entry_point(source) in built  # the linker directive that exports it from a DLL


@pytest.mark.parametrize("source", BUILD["SOURCES"])
@pytest.mark.parametrize("target", ["aarch64-linux-gnu", *map(large, SLOW_TO_LINK)])
def test_the_sources_compile_and_link_for_other_systems_without_warnings(target, source, tmp_path):
    assert entry_point(source) in cross_build(target, source, BUILD["FLAGS"], tmp_path / "built.dll")


def compare_with_reference(tmp_path, compiler, *flags, runner=()):
    """Build and run compare.cpp, check its errors, and return the names of the ISA variants that ran."""
    flags = [*(flag for flag in BUILD["FLAGS"] if flag not in ("-shared", "-mcpu=baseline", "-s")), *flags]
    source, program = ROOT / "tests" / "support" / "native" / "compare.cpp", tmp_path / "compare"
    subprocess.run([*compiler, *flags, f"-I{SOURCE.parent}", source, "-o", program, "-lm"], check=True)
    lines = [line.split() for line in subprocess.check_output([*runner, program], text=True).splitlines()]
    assert all(float(error) < 1e-4 for _, *errors in lines for error in errors), lines
    return [name for name, *_ in lines]


def test_every_variant_of_this_processor_matches_the_reference_and_ignores_the_rest_of_a_batch(tmp_path):
    assert compare_with_reference(tmp_path, ZIG, "-mcpu=baseline") == list(load_library().kernels)


@pytest.mark.large
@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs qemu-user")
@pytest.mark.parametrize(
    ("processor", "variants"),
    [("max", ["i8mm", "neon", "plain"]), ("cortex-a76", ["neon", "plain"]), ("cortex-a72", ["plain"])],
)
def test_arm_under_emulation(tmp_path, processor, variants):
    runner = ["qemu-aarch64", "-cpu", processor]
    assert (
        compare_with_reference(tmp_path, ZIG, "-target", "aarch64-linux-musl", "-mcpu=baseline", runner=runner)
        == variants
    )


@pytest.mark.large
@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang 17 or later, with its sanitizers")
def test_the_kernels_under_sanitizers(tmp_path):
    assert "plain" in compare_with_reference(tmp_path, ["clang"], *SANITIZERS)


@pytest.mark.large
@pytest.mark.skipif(not shutil.which("clang") or sys.platform != "linux", reason="needs Linux, and clang 17 or later")
def test_the_operators_pass_their_tests_under_sanitizers(tmp_path):
    library, flags = tmp_path / "sanitized.so", [flag for flag in BUILD["FLAGS"] if flag != "-mcpu=baseline"]
    subprocess.run(["clang", *flags, *SANITIZERS, "-shared-libasan", SOURCE, "-o", library], check=True)
    # ASan needs libstdc++ to intercept ONNX Runtime's exceptions.
    names = [f"libclang_rt.asan-{platform.machine()}.so", "libstdc++.so"]
    preloaded = [subprocess.check_output(["clang", f"-print-file-name={name}"], text=True).strip() for name in names]
    program = f"import pytest, treespec_cpu as cpu; cpu.library_path = lambda _: {str(library)!r}; exit(pytest.main())"
    names = ["plugins/test_cpu_operators.py", "export/test_experts.py", "runtime/backends/test_cpu_programs.py"]
    names += ["runtime/backends/test_cpu_recurrent_state.py", "runtime/drafters/test_dflash2.py"]
    files = [ROOT / "tests" / name for name in names]
    chosen = "(cpu_operators and not doctor) or native_node or share or recurrent_state or (dflash2 and native)"
    subprocess.run(
        [sys.executable, "-c", program, *files, "-k", chosen],
        env=os.environ | {"LD_PRELOAD": " ".join(preloaded), "ASAN_OPTIONS": "detect_leaks=0"},
        check=True,
    )
