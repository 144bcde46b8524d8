"""Checks the matmul against NumPy, to the bit, at real models' shapes, with every tile and for 1 to 256 rows."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from gpu_steps import IS_SIMULATED, Result
from treespec.utils.paths import home
from treespec_trt.driver import Device
from treespec_trt.matmul import Product
from treespec_trt.matmul_check import Quantized, expected_matmul, fitting_tiles, run_matmul
from treespec_trt.packing import INT4_FORMATS, Format

# The outputs, inputs and `Format` of each matrix.
QWEN3_4B = {"qk": (5120, 2560, 4), "v": (1024, 2560, 8), "attention_out": (2560, 4096, 4)}
QWEN3_4B |= {"gate_up": (19456, 2560, 4), "down": (2560, 9728, 4), "head": (151_669, 2560, 8)}
QWEN3_8B = {"qk": (5120, 4096, 4), "v": (1024, 4096, 8), "attention_out": (4096, 4096, 4)}
QWEN3_8B |= {"gate_up": (24576, 4096, 4), "down": (4096, 12288, 4), "head": (151_669, 4096, 8)}
TINY = {"qk": (128, 256, 4), "head": (75, 128, 8)}
MODELS = {"tiny": TINY} if IS_SIMULATED else {"Qwen3-4B": QWEN3_4B, "Qwen3-8B": QWEN3_8B}
# The formats that only imported models have.
IMPORTED: list[Format] = [*(each for each in INT4_FORMATS if each is not Format.INT4), Format.MXFP4]

_ROWS = (1, 9, 33) if IS_SIMULATED else (1, 2, 4, 7, 8, 9, 16, 17, 32, 33, 64, 128, 255, 256)
_HEAD_ROWS = (1, 33)  # fewer cases, since the head's results are large to copy
_SAMPLED_OUTPUTS = 256


def run(work: Path, output: Path) -> Iterator[Result]:
    cases = [(model, name, Format(shape[2])) for model, shapes in MODELS.items() for name, shape in shapes.items()]
    model, name = ("tiny", "qk") if IS_SIMULATED else ("Qwen3-4B", "down")  # the matrix with the most blocks
    cases += [(model, name, encoding) for encoding in IMPORTED]
    with closing(Device(home() / "kernels")) as device:
        for model, name, encoding in cases:
            outputs, inputs, _ = MODELS[model][name]
            with device.temporary():
                wrong = _wrong_cases(device, outputs, inputs, encoding, _HEAD_ROWS if name == "head" else _ROWS)
            yield {"model": model, "matrix": name, "format": encoding.name, "wrong": wrong, "passed": not wrong}


def _wrong_cases(device: Device, outputs: int, inputs: int, encoding: Format, row_counts: tuple[int, ...]) -> list[str]:
    """Return the cases whose results are wrong.

    NumPy checks a sample of the outputs. Every case takes the first rows of the same activations, so all its outputs
    must also equal those of the case with the most rows.
    """
    generator, matmul = np.random.default_rng(0), Product(inputs, (outputs,), (encoding,))
    matrix = Quantized.random_matrix(generator, outputs, inputs, encoding)
    activations = Quantized.random_activations(generator, max(row_counts), inputs)
    sampled = np.append(generator.integers(outputs, size=_SAMPLED_OUTPUTS), [0, outputs - 1])
    expected, packed = expected_matmul(activations, matrix[sampled]), matrix.pack_on(device)
    widest, wrong = None, []
    for rows in reversed(row_counts):
        for tile in fitting_tiles(matmul, rows):
            found = run_matmul(device, matmul, tile, activations[:rows], first=packed)
            widest = found if widest is None else widest
            if not (np.array_equal(found[:, sampled], expected[:rows]) and np.array_equal(found, widest[:rows])):
                wrong.append(f"{rows} rows with tile {tile}")
    return wrong
