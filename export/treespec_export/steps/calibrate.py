"""`--calibrate`: rounding a bundle's int4 matrices again, for the inputs that they get on the model's own text."""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from functools import partial

import numpy as np
import onnx_ir as ir
import psutil

from treespec.backends.base import Batch
from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.cpu.native import STOCK, kernels_for
from treespec.bundle.manifest import DRAFTER, WEIGHTS, Bundle
from treespec.core.layers import Activation
from treespec.errors import TreespecError
from treespec.utils.arrays import Floats
from treespec.utils.cpu_info import default_threads
from treespec.utils.progress import Progress
from treespec_export.graph.builder import FLOAT, Graph
from treespec_export.graph.lowering.cpu import CpuLowering
from treespec_export.graph.lowering.native import NativeLowering
from treespec_export.graph.model_graphs import build_part
from treespec_export.quantization.gptq import GptqQuantizer
from treespec_export.quantization.rtn import pack_int4
from treespec_export.steps.sources import Source
from treespec_export.steps.warmup import answer_prompts, built_in_prompts
from treespec_export.weights.mapping import PlannedTensor

_TEMPERATURE = 1.5  # greedy text is so predictable that rounding for it does badly on what people write
_TYPICAL_TOKENS = 18_000  # of the built-in prompts and their answers
_FACTORING_BYTES = 36  # for each moment, since NumPy factors a copy in float64
_ROWS_AT_ONCE = 1024  # in an update of the moments, which would otherwise wait for memory

logger = logging.getLogger("treespec.export")


class _TappedLowering(CpuLowering):
    """The inputs of the `tapped` matrices become outputs of the graph."""

    tapped: Collection[str] = ()

    def linear(self, inputs: ir.Value, *names: str) -> ir.Value:
        self._tap(inputs, names[0])
        return super().linear(inputs, *names)

    def gated_linear(self, inputs: ir.Value, gate: str, up: str, activation: Activation) -> ir.Value:
        self._tap(inputs, gate)
        return super().gated_linear(inputs, gate, up, activation)

    def _tap(self, inputs: ir.Value, name: str) -> None:
        if name in self.tapped:
            width = self._graph.tensors[name].shape[1]
            self._graph.output(self._graph.op("Identity", inputs), f"inputs.{name}", FLOAT, [1, "rows", width])


class _TappedNativeLowering(_TappedLowering, NativeLowering):
    pass


def calibrate_weights(bundle: Bundle, source: Source, progress: Progress) -> None:
    """The integers in the weights file change, and their scales stay."""
    by_input: dict[str, list[PlannedTensor]] = {}  # under the first matrix that takes that input
    for tensor in source.plan:
        if bundle.manifest.tensors[tensor.name].encoding == "int4" and not tensor.name.startswith(DRAFTER):
            by_input.setdefault(_sharing_input(tensor.name), []).append(tensor)
    widths = {name: tensors[0].shape[1] for name, tensors in by_input.items()}
    groups = list(_groups_that_fit(widths, _room_for_moments(bundle, max(widths.values(), default=0))))
    logger.warning("Calibrating will take about %d min on this processor.", _minutes(source.plan, widths, len(groups)))
    stage = "Writing text to calibrate on"
    answers = answer_prompts(bundle, source.tokenizer, built_in_prompts(), stage, progress, _TEMPERATURE)
    if not answers:
        raise TreespecError("The model's template or context admits no built-in prompt. Export without --calibrate.")
    texts = [answer.prompt + answer.tokens for answer in answers]
    for number, group in enumerate(groups, 1):
        share = f" ({number} of {len(groups)})" if len(groups) > 1 else ""
        moments = _measure(bundle, group, texts, partial(progress, f"Measuring inputs{share}"))
        for done, name in enumerate(group):
            progress(f"Rounding weights{share}", done, len(group))
            rounder = GptqQuantizer(moments.pop(name))
            for tensor in by_input[name]:
                _round_again(bundle, tensor, rounder)
        progress(f"Rounding weights{share}", len(group), len(group))


def _sharing_input(name: str) -> str:
    layer, _, matrix = name.rpartition(".")
    return f"{layer}.gate" if matrix == "up" else name


def _room_for_moments(bundle: Bundle, widest: int) -> int:
    """Half of the memory that is free beside the model, and beside the factoring of one matrix of moments."""
    available: int = psutil.virtual_memory().available
    working = max(_FACTORING_BYTES * widest**2, 2 * (bundle.folder / WEIGHTS).stat().st_size)  # mapped, and repacked
    if available < (needed := working + 2 * 4 * widest**2):
        raise TreespecError(
            f"Calibrating this model takes {needed / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB are free. "
            "Close other programs, or export without --calibrate."
        )
    return (available - working) // 2


def _groups_that_fit(widths: dict[str, int], room: int) -> Iterator[list[str]]:
    """Each group's moments are gathered in one reading of the text."""
    group, size = list[str](), 0
    for name, width in widths.items():
        if group and size + 4 * width**2 > room:
            yield group
            group, size = [], 0
        group.append(name)
        size += 4 * width**2
    if group:
        yield group


def _minutes(plan: list[PlannedTensor], widths: dict[str, int], readings: int) -> int:
    square, seconds = np.ones((1024, 1024), np.float32), []
    for _ in range(3):
        started = time.perf_counter()
        np.dot(square, square.copy())
        seconds.append(time.perf_counter() - started)
    passes = _TYPICAL_TOKENS * sum(math.prod(tensor.shape) for tensor in plan) * (1 + readings)
    products = passes + sum(width**2 * (_TYPICAL_TOKENS + width) for width in widths.values())
    return math.ceil(products / 1024**3 * min(seconds) / 60)


def _measure(
    bundle: Bundle, names: list[str], texts: list[list[int]], report: Callable[[int, int], None]
) -> dict[str, Floats]:
    manifest = bundle.manifest
    moments: dict[str, Floats] = {name: np.zeros([manifest.tensors[name].shape[1]] * 2, np.float32) for name in names}
    waiting: list[dict[str, Floats]] = []
    is_native = kernels_for(manifest) != STOCK

    def lower(graph: Graph, part: str) -> _TappedLowering:
        lowering = (
            _TappedNativeLowering(graph, {}, manifest, part) if is_native else _TappedLowering(graph, manifest, part)
        )
        lowering.tapped = names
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
            waiting.append({name: backend.outputs[f"inputs.{name}"].copy() for name in names})
            if done == len(texts) or sum(len(each[names[0]]) for each in waiting) >= _ROWS_AT_ONCE:
                for name, total in moments.items():
                    inputs = np.concatenate([each[name] for each in waiting])
                    total += inputs.T @ inputs
                waiting.clear()
            report(done, len(texts))
    return moments


def _round_again(bundle: Bundle, tensor: PlannedTensor, rounder: GptqQuantizer) -> None:
    stored, path = bundle.manifest.tensors[tensor.name], bundle.folder / WEIGHTS
    assert stored.block and stored.scales_offset is not None
    matrix = np.concatenate(list(tensor.slices()))
    scales = np.fromfile(path, np.float16, matrix.size // stored.block, offset=stored.scales_offset)
    with path.open("r+b") as file:
        file.seek(stored.offset)
        file.write(pack_int4(rounder.round(matrix, scales.reshape(len(matrix), -1)).view(np.uint8)).tobytes())
