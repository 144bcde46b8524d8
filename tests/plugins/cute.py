"""CuTe, NVIDIA's own description of the warp-wide instructions, as a reference. Pip packages supply its headers."""

import json
import shutil
import subprocess
from functools import cache
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

# CuTe's name for the instruction behind each wrapper in ptx.cuh whose operands are spread over a warp.
INSTRUCTIONS = {
    "mma_m16n8k16_f16": "SM80_16x8x16_F32F16F16F32_TN",
    "mma_m16n8k8_f16": "SM75_16x8x8_F32F16F16F32_TN",
    "mma_m16n8k32_s8": "SM80_16x8x32_S32S8S8S32_TN",
    "mma_m8n8k16_s8": "SM75_8x8x16_S32S8S8S32_TN",
    "load_matrices": "SM75_U32x4_LDSM_N",
    "load_transposed_matrices": "SM75_U16x8_LDSM_T",
}

_HEADERS = {
    "nvidia-cutlass": "cutlass_library/source/include",
    "nvidia-cuda-runtime": "nvidia/cu13/include",
    "nvidia-cuda-crt": "nvidia/cu13/include",
    "nvidia-cuda-cccl": "nvidia/cu13/include/cccl",
}


def _headers_of(package):
    try:
        return Path(metadata.distribution(package).locate_file(_HEADERS[package]))
    except metadata.PackageNotFoundError:
        pytest.skip(f"needs headers from `pip install --no-deps {package}`")


@cache
def _all_layouts():
    includes = [f"-I{_headers_of(package)}" for package in _HEADERS]
    if not shutil.which("g++"):
        pytest.skip("needs g++ to print CuTe's layouts")
    with TemporaryDirectory() as work:
        source, program = Path(__file__).with_name("cute_layouts.cpp"), Path(work, "cute_layouts")
        subprocess.run(["g++", "-std=c++17", "-w", *includes, source, "-o", program], check=True)
        return {record.pop("name"): record for record in map(json.loads, subprocess.check_output(program).splitlines())}


def layouts(wrapper):
    """Return the tables that cute_layouts.cpp prints for this wrapper's instruction."""
    return {name: np.array(table) for name, table in _all_layouts()[INSTRUCTIONS[wrapper]].items()}


def source_from(struct):
    """Return the header that wraps this instruction, from the start of its struct on."""
    folder = _headers_of("nvidia-cutlass") / "cute/arch"
    text = "".join(path.read_text() for path in sorted(folder.glob("*_sm[78]*.hpp")))
    return text[text.index(f"struct {struct}\n") :]
