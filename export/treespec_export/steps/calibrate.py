"""`--calibrate`: quantizing a bundle's int4 matrices again with GPTQ, on text that the model itself writes."""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from functools import partial

import numpy as np
import psutil

from treespec.backends.base import Batch
from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.cpu.native import STOCK, kernels_for
from treespec.backends.forward_pass import build_part
from treespec.bundle.manifest import WEIGHTS, Bundle
from treespec.bundle.schema import DRAFTER
from treespec.core.layers import Activation
from treespec.errors import TreespecError
from treespec.utils.arrays import Floats
from treespec.utils.cpu_info import default_threads
from treespec.utils.progress import Progress
from treespec_export.graph import ir
from treespec_export.graph.builder import FLOAT, Graph
from treespec_export.graph.lowering.cpu import CpuLowering
from treespec_export.graph.lowering.native import NativeLowering
from treespec_export.quantization.gptq import GptqQuantizer
from treespec_export.quantization.rtn import pack_int4
from treespec_export.steps.sources import ExportSource
from treespec_export.steps.warmup import answer_prompts, built_in_prompts
from treespec_export.weights.planned import PlannedTensor

_TEMPERATURE = 1.5  # greedy text is so predictable that calibrating on it does badly on what people write
_TYPICAL_TOKENS = 18_000  # in the built-in prompts and their answers together
_FACTORING_BYTES = 36  # for each entry of a Hessian, since NumPy factors a copy in float64
_TOKENS_PER_UPDATE = 1024  # smaller updates of the Hessians would be limited by memory bandwidth
_SAME_INPUT = {"up": "gate", "attention_gate": "qk"}

logger = logging.getLogger("treespec.export")


class _RecordingLowering(CpuLowering):
    """A CPU lowering that makes the inputs of the `recorded` matrices outputs of the graph."""

    recorded: Collection[str] = ()

    def linear(self, inputs: ir.Value, *names: str) -> ir.Value:
        self._record(inputs, names[0])
        return super().linear(inputs, *names)

    def gated_linear(self, inputs: ir.Value, gate: str, up: str, activation: Activation) -> ir.Value:
        self._record(inputs, gate)
        return super().gated_linear(inputs, gate, up, activation)

    def _record(self, inputs: ir.Value, name: str) -> None:
        if name in self.recorded:
            width = self._graph.tensors[name].shape[1]
            self._graph.output(self._graph.op("Identity", inputs), f"inputs.{name}", FLOAT, [1, "rows", width])


class _RecordingNativeLowering(_RecordingLowering, NativeLowering):
    """The recording lowering for treespec's own CPU operators."""


def calibrate_weights(bundle: Bundle, source: ExportSource, progress: Progress) -> None:
    """Replace the target model's int4 values in the weights file with GPTQ's. The scales stay as they are."""
    by_input: dict[str, list[PlannedTensor]] = {}  # matrices that share an input, by the name of the first
    for tensor in source.plan:
        if bundle.manifest.tensors[tensor.name].encoding == "int4" and not tensor.name.startswith(DRAFTER):
            by_input.setdefault(_first_with_same_input(tensor.name), []).append(tensor)
    widths = {name: tensors[0].shape[1] for name, tensors in by_input.items()}
    groups = list(_group_by_memory(widths, _memory_for_hessians(bundle, max(widths.values(), default=0))))
    logger.warning(
        "Calibrating will take about %d min on this processor.", _estimate_minutes(source.plan, widths, len(groups))
    )
    stage = "Writing text to calibrate on"
    answers = answer_prompts(bundle, source.tokenizer, built_in_prompts(), stage, progress, _TEMPERATURE)
    if not answers:
        raise TreespecError("The model's template or context admits no built-in prompt. Export without --calibrate.")
    texts = [answer.prompt + answer.tokens for answer in answers]
    for number, group in enumerate(groups, 1):
        share = f" ({number} of {len(groups)})" if len(groups) > 1 else ""
        hessians = _measure_hessians(bundle, group, texts, partial(progress, f"Measuring inputs{share}"))
        for done, name in enumerate(group):
            progress(f"Rounding weights{share}", done, len(group))
            quantizer = GptqQuantizer(hessians.pop(name))
            for tensor in by_input[name]:
                _requantize(bundle, tensor, quantizer)
        progress(f"Rounding weights{share}", len(group), len(group))


def _first_with_same_input(name: str) -> str:
    """Return the name of the first matrix that takes this one's input, which is often this one."""
    layer, _, matrix = name.rpartition(".")
    return f"{layer}.{_SAME_INPUT[matrix]}" if matrix in _SAME_INPUT else name


def _memory_for_hessians(bundle: Bundle, widest: int) -> int:
    """Return how many bytes the Hessians may take, or raise if even the widest one would not fit.

    They get half of the memory that remains after running the model or factoring one Hessian, whichever takes more.
    """
    available: int = psutil.virtual_memory().available
    working = max(_FACTORING_BYTES * widest**2, 2 * (bundle.folder / WEIGHTS).stat().st_size)  # mapped, and repacked
    if available < (needed := working + 2 * 4 * widest**2):
        raise TreespecError(
            f"Calibrating this model takes {needed / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB are free. "
            "Close other programs, or export without --calibrate."
        )
    return (available - working) // 2


def _group_by_memory(widths: dict[str, int], budget: int) -> Iterator[list[str]]:
    """Yield groups of matrices whose Hessians fit in `budget` bytes. Each group needs one run over the text."""
    group, size = list[str](), 0
    for name, width in widths.items():
        if group and size + 4 * width**2 > budget:
            yield group
            group, size = [], 0
        group.append(name)
        size += 4 * width**2
    if group:
        yield group


def _estimate_minutes(plan: list[PlannedTensor], widths: dict[str, int], num_groups: int) -> int:
    """Estimate the duration of calibration, from the time that one matrix product takes on this machine."""
    square, seconds = np.ones((1024, 1024), np.float32), []
    for _ in range(3):
        started = time.perf_counter()
        np.dot(square, square.copy())
        seconds.append(time.perf_counter() - started)
    passes = _TYPICAL_TOKENS * sum(math.prod(tensor.shape) for tensor in plan) * (1 + num_groups)
    products = passes + sum(width**2 * (_TYPICAL_TOKENS + width) for width in widths.values())
    return math.ceil(products / 1024**3 * min(seconds) / 60)


def _measure_hessians(
    bundle: Bundle, names: list[str], texts: list[list[int]], report: Callable[[int, int], None]
) -> dict[str, Floats]:
    """Run the texts through the model, and return the sum of the outer products of each named matrix's inputs."""
    manifest = bundle.manifest
    hessians: dict[str, Floats] = {name: np.zeros([manifest.tensors[name].shape[1]] * 2, np.float32) for name in names}
    buffered: list[dict[str, Floats]] = []
    is_native = kernels_for(manifest) != STOCK

    def lower(graph: Graph, part: str) -> _RecordingLowering:
        lowering = (
            _RecordingNativeLowering(graph, {}, manifest, part)
            if is_native
            else _RecordingLowering(graph, manifest, part)
        )
        lowering.recorded = names
        return lowering

    graphs = {}
    for part in manifest.parts:
        build_part(manifest, part, partial(lower, graph := Graph(manifest.tensors)))
        graphs[part] = graph.serialize()
    with closing(CpuBackend(bundle, max(map(len, texts)), default_threads(), graphs=graphs)) as backend:
        cache = backend.new_cache()
        for done, text in enumerate(texts, 1):
            cache.truncate(0)
            backend.forward(Batch.causal(text, 0, logits_start=len(text) - 1), cache)
            buffered.append({name: backend.outputs[f"inputs.{name}"].copy() for name in names})
            if done == len(texts) or sum(len(each[names[0]]) for each in buffered) >= _TOKENS_PER_UPDATE:
                for name, total in hessians.items():
                    inputs = np.concatenate([each[name] for each in buffered])
                    total += inputs.T @ inputs
                buffered.clear()
            report(done, len(texts))
    return hessians


def _requantize(bundle: Bundle, tensor: PlannedTensor, quantizer: GptqQuantizer) -> None:
    """Quantize one matrix from the checkpoint under its stored scales, and overwrite its stored integers."""
    stored, path = bundle.manifest.tensors[tensor.name], bundle.folder / WEIGHTS
    assert stored.block and stored.scales_offset is not None
    matrix = np.concatenate(list(tensor.slices()))
    scales = np.fromfile(path, np.float16, matrix.size // stored.block, offset=stored.scales_offset)
    with path.open("r+b") as file:
        file.seek(stored.offset)
        file.write(pack_int4(quantizer.quantize(matrix, scales.reshape(len(matrix), -1)).view(np.uint8)).tobytes())
