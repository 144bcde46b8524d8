"""Parses the real compiler's output for a kernel: ptxas's log, and the machine code as cuobjdump prints it."""

import os
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pytest


class Resources(NamedTuple):
    registers: int  # for each thread
    shared: int  # bytes for each thread block
    spilled: int  # bytes of registers that a thread spills to memory


class Instruction(NamedTuple):
    opcode: str  # with its qualifiers, as in LDG.E.128
    successors: list[int]  # the addresses that may run next, without following calls


def resources_in(log):
    """Return each kernel's Resources, by its name."""
    found = {}
    for section in log.split("Compiling entry function '")[1:]:
        shared = re.search(r"(\d+) bytes smem", section)
        found[section.partition("'")[0]] = Resources(
            int(re.search(r"Used (\d+) registers", section)[1]),
            int(shared[1]) if shared else 0,
            max(map(int, re.findall(r"(\d+) bytes spill stores", section))),
        )
    return found


def disassemble(cubin, kernel=None):
    """Return the Instructions of the named kernel, or of a cubin's only one, by their addresses."""
    cuobjdump, nvdisasm = _tool("cuobjdump"), _tool("nvdisasm")
    with TemporaryDirectory() as work:
        (path := Path(work, "kernel.cubin")).write_bytes(cubin)
        environment = os.environ | {"NVDISASM_PATH": str(Path(nvdisasm).parent)}
        chosen = ["-fun", kernel] if kernel else []
        text = subprocess.check_output([cuobjdump, "-sass", *chosen, path], env=environment, text=True)
    code = {}
    for place, condition, opcode, operands in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ +)?([\w.]+)([^;]*);", text):
        address = int(place, 16)
        targets = [int(re.findall("0x[0-9a-f]+", operands)[-1], 16)] if opcode.startswith("BRA") else []
        always_leaves = opcode.split(".")[0] in ("EXIT", "RET") or (opcode == "BRA" and "," not in operands)
        goes_on = condition or not always_leaves
        code[address] = Instruction(opcode, [*targets, address + 16] if goes_on else targets)
    return code


def reachable_from(code, addresses):
    """Return the addresses of all instructions that may run after one of these."""
    reached, waiting = set(), list(addresses)
    while waiting:
        new = {each for each in code[waiting.pop()].successors if each in code} - reached
        reached |= new
        waiting += new
    return reached


def _tool(name):
    try:
        folder = metadata.distribution(f"nvidia-cuda-{name}").locate_file("nvidia/cu13/bin")
    except metadata.PackageNotFoundError:
        folder = None  # a CUDA toolkit may have it on PATH
    return shutil.which(name, path=folder) or pytest.skip(f"needs the package nvidia-cuda-{name}")
