"""The export: the steps that turn a checkpoint into a bundle, in order."""

import logging
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from treespec.backends.forward_pass import build_part
from treespec.bundle.hashing import describe_file
from treespec.bundle.manifest import (
    CORRECTION,
    DRAFT_MODEL,
    MANIFEST,
    NATIVE,
    TOKENIZER,
    WARM_TABLE,
    WEIGHTS,
    Bundle,
    graph_file,
)
from treespec.bundle.schema import DRAFTER, GPU_KERNELS, Manifest, Precision
from treespec.errors import TreespecError
from treespec.utils.progress import Progress, no_progress
from treespec_cpu import MAX_HEAD_DIM
from treespec_export.graph.builder import Graph
from treespec_export.graph.correction_head import build_correction_step
from treespec_export.graph.lowering.cpu import CpuLowering
from treespec_export.graph.lowering.native import NativeLowering
from treespec_export.steps.calibrate import calibrate_weights
from treespec_export.steps.gpu import GpuExport
from treespec_export.steps.numerics import overflows_native_cache
from treespec_export.steps.sources import ExportSource, read_source
from treespec_export.steps.staging import check_destination, staged
from treespec_export.steps.verify import Agreement, compare_with_reference, require_reference
from treespec_export.steps.warmup import derive_warm_table
from treespec_export.weights.block_drafters import make_kv_views
from treespec_export.weights.writer import weights_size, write_weights

logger = logging.getLogger("treespec.export")


def export(
    model: str | Path,
    destination: Path,
    *,
    drafter: str | Path | None = None,
    precision: Precision = "int4",
    backends: Collection[str] = ("auto",),
    engines: bool = True,
    context: int | None = None,
    warm_prompts: int | None = None,
    calibrate: bool = False,
    verify: bool = False,
    progress: Progress = no_progress,
) -> tuple[Bundle, Agreement | None]:
    """Export a checkpoint to `destination`. Return the bundle, and with `verify` its agreement with transformers.

    Every fault that the configs and the tensors' headers reveal is reported before anything is written.
    """
    if calibrate and precision != "int4":
        raise TreespecError(f"--calibrate improves int4, and {precision} has no need of it. Drop one of the two.")
    if verify:
        require_reference()
    check_destination(destination)
    gpu = GpuExport(backends, engines)
    source = read_source(model, drafter, precision, context, progress)
    if calibrate and source.manifest.shape.experts:
        raise TreespecError("--calibrate does not reach experts, which are most of this model. Export without it.")
    if source.manifest.diffusion and warm_prompts:
        raise TreespecError("--warm-prompts is for trees, which a diffusion model has none of. Drop it.")
    sources = [source, source.draft_model] if source.draft_model else [source]
    for each in sources:
        gpu.check_beforehand(each.manifest)

    with staged(destination, sum(weights_size(each.plan, precision) for each in sources)) as staging:
        manifest, agreement = _write_bundle(staging, source, gpu, progress, warm_prompts, calibrate, verify)
        if source.draft_model:
            (staging / DRAFT_MODEL).mkdir()
            _write_bundle(staging / DRAFT_MODEL, source.draft_model, gpu, progress, warm_prompts=0)
    return Bundle(destination, manifest), agreement


def _write_bundle(
    folder: Path,
    source: ExportSource,
    gpu: GpuExport,
    progress: Progress,
    warm_prompts: int | None,
    calibrate: bool = False,
    verify: bool = False,
) -> tuple[Manifest, Agreement | None]:
    """Write one model's weights, graphs, tokenizer, warm table, manifest and engines into `folder`."""
    manifest = source.manifest
    warm_prompts = 0 if manifest.diffusion else warm_prompts
    tensors = write_weights(folder / WEIGHTS, source.plan, manifest.precision, progress)
    if manifest.block_drafter:
        tensors |= make_kv_views(manifest.block_drafter, tensors)
    manifest = replace(manifest, tensors=tensors)
    manifest = replace(manifest, native_matrices=_write_cpu_graphs(folder, manifest))
    (folder / TOKENIZER).write_bytes(source.tokenizer.to_str().encode())
    runs_anyway = warm_prompts != 0 or calibrate or verify  # otherwise the export never loads the model
    if runs_anyway and manifest.native_matrices is not None and overflows_native_cache(Bundle(folder, manifest)):
        logger.warning("This model's attention overflows fp16, so on the CPU it gets ONNX Runtime's slower operators.")
        manifest = replace(manifest, native_matrices=None)
        for part in manifest.parts:
            (folder / graph_file(NATIVE, part)).unlink()
    unfinished = Bundle(folder, manifest)
    if calibrate:
        calibrate_weights(unfinished, source, progress)
    agreement = (
        compare_with_reference(source.checkpoint, unfinished, progress, allow_gptq=calibrate) if verify else None
    )
    graphs = gpu.write_graphs(unfinished, progress)
    manifest = replace(
        manifest, gpu=graphs, requires=[GPU_KERNELS] if graphs and graphs.int8_rounding is not None else []
    )
    derive_warm_table(unfinished, source.tokenizer, warm_prompts, progress).save(folder / WARM_TABLE)
    manifest = replace(manifest, files={path.name: describe_file(path) for path in sorted(folder.iterdir())})
    (folder / MANIFEST).write_bytes(manifest.to_json().encode())
    gpu.build_engines(Bundle(folder, manifest), progress)
    return manifest, agreement


def _write_cpu_graphs(folder: Path, manifest: Manifest) -> list[str] | None:
    """Write the CPU graphs. Return the matrices that treespec's own operators need, or None if they cannot run."""
    matrices: dict[str, None] = {}
    head_dim = max(shape.head_dim for shape in manifest.parts.values())
    has_native = manifest.precision in ("int4", "int8") and head_dim <= MAX_HEAD_DIM
    for part in manifest.parts:
        graph = Graph(manifest.tensors)
        build_part(manifest, part, partial(CpuLowering, graph, manifest))
        (folder / graph_file("cpu", part)).write_bytes(graph.serialize())
        if has_native:
            graph = Graph(manifest.tensors)
            build_part(manifest, part, partial(NativeLowering, graph, matrices, manifest))
            (folder / graph_file(NATIVE, part)).write_bytes(graph.serialize())
    if (drafter := manifest.block_drafter) and drafter.correction != "none":
        graph = Graph(manifest.tensors)
        build_correction_step(graph, CpuLowering(graph, manifest, DRAFTER).linear, drafter)
        (folder / CORRECTION).write_bytes(graph.serialize())
    return list(matrices) if has_native else None
