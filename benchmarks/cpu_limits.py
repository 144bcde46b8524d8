"""States how near each CPU kernel comes to this CPU's measured limits, on Linux. It needs `pip install ziglang`."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from treespec.backends.cpu.native import choose_kernels
from treespec.cli.terminal import run_program, write
from treespec_cpu import SOURCE

_FLAGS = ["-x", "c++", "-std=c++17", "-O2", "-ffp-contract=off", "-mcpu=native", "-fno-exceptions", "-nostdlib++"]
_LIMITS = {"read": "GB/s from memory", "int8": "G int8 multiply-adds/s", "fp32": "G fp32 multiply-adds/s"}
# For each kernel, its arithmetic and the bytes that it reads for each multiply-add of one token.
_KERNELS = {"matmul": ("int8", 0.5 + 2 / 64), "attention": ("fp32", 2)}


@click.command()
@click.option("--threads", default=2)
@click.option("--repeats", default=15)
def measure(threads: int, repeats: int) -> None:
    variant = choose_kernels()[0].replace("-", "_")
    with tempfile.TemporaryDirectory() as work:
        program, source = str(Path(work, "limits")), str(Path(__file__).with_suffix(".cpp"))
        build = [sys.executable, "-m", "ziglang", "cc", *_FLAGS, f"-DVARIANT={variant}", f"-I{SOURCE.parent}"]
        subprocess.run([*build, source, "-o", program], check=True)
        output = subprocess.check_output([program, str(threads), str(repeats)], text=True)
    samples: dict[str, list[float]] = {}
    for name, rate in map(str.split, output.splitlines()):
        samples.setdefault(name, []).append(float(rate) / 1e9)
    rates = {name: statistics.median(each) for name, each in samples.items()}
    write("".join(f"Limit: {rates[name]:.1f} {unit}\n" for name, unit in _LIMITS.items()))
    for name in [name for name in rates if name not in _LIMITS]:
        kernel, _, rows = name.partition("-")
        arithmetic, size = _KERNELS[kernel]
        of_memory, of_arithmetic = rates[name] / int(rows) * size / rates["read"], rates[name] / rates[arithmetic]
        write(f"{kernel}, {rows} tokens: memory {of_memory:.0%}, arithmetic {of_arithmetic:.0%}\n")


if __name__ == "__main__":
    run_program(measure)
