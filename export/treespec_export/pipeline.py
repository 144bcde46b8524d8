"""The export: the steps that turn a checkpoint into a bundle, in order."""

import logging
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from treespec.backends.forward_pass import build_part
from treespec.bundle.export_commands import join_command
from treespec.bundle.hashing import describe_file
from treespec.bundle.manifest import (
    CORRECTION,
    DRAFT_MODEL,
    MANIFEST,
    MTP_DRAFTER,
    NATIVE,
    TOKENIZER,
    WARM_TABLE,
    WEIGHTS,
    Bundle,
    graph_file,
)
from treespec.bundle.schema import (
    ASSISTANT,
    DFLASH2,
    DRAFT_TOKEN_IDS,
    DRAFTER,
    EAGLE3,
    GEMMA4,
    GPT_OSS,
    GPU_KERNELS,
    GPU_RINGS,
    INT4_BLOCK_32,
    INT4_MINIMA,
    LINEAR_ATTENTION,
    MTP,
    MXFP4,
    SPECULATORS,
    TARGET,
    Manifest,
    Precision,
)
from treespec.cli.terminal import format_megabytes
from treespec.core.options import AUTO_DRAFTER, NO_DRAFTER
from treespec.drafters.ngram.warm_table import WarmTable
from treespec.errors import TreespecError
from treespec.utils.progress import Progress, no_progress
from treespec_cpu import MAX_HEAD_DIM
from treespec_export.graph.builder import Graph
from treespec_export.graph.correction_head import build_correction_step
from treespec_export.graph.lowering.cpu import CpuLowering
from treespec_export.graph.lowering.native import NativeLowering
from treespec_export.steps.auto_drafter import read_with_auto_drafter, suggest_drafter
from treespec_export.steps.calibrate import calibrate_weights
from treespec_export.steps.gpu import GpuExport
from treespec_export.steps.memory import overflows_cache
from treespec_export.steps.sources import ExportSource, read_source
from treespec_export.steps.staging import check_destination, staged
from treespec_export.steps.verify import Agreement, compare_with_reference, require_reference
from treespec_export.steps.warming import Warming
from treespec_export.weights.writer import write_weights

logger = logging.getLogger("treespec.export")


def export(
    model: str | Path,
    destination: Path,
    *,
    drafter: str | Path | None = None,
    precision: Precision | None = None,
    backends: Collection[str] = ("auto",),
    engines: bool = True,
    context: int | None = None,
    warm_prompts: int | None = None,
    calibrate: bool = False,
    verify: bool = False,
    on_first_use: bool = False,
    progress: Progress = no_progress,
) -> tuple[Bundle, Agreement | None]:
    """Export a checkpoint to `destination`. Return the bundle, and with `verify` its agreement with transformers.

    Every fault that the configs and the tensors' headers reveal is reported before anything is written.
    `on_first_use` marks an export that a reply is waiting for. It derives no warm table, and names no drafter.
    """
    if calibrate and precision not in ("int4", None):
        raise TreespecError(f"--calibrate improves int4, and {precision} has no need of it. Drop one of the two.")
    if verify:
        require_reference()
    check_destination(destination)
    gpu = GpuExport(backends, engines)
    if drafter == AUTO_DRAFTER:
        source = read_with_auto_drafter(model, precision, context, gpu, progress)
    else:
        named = None if drafter in (NO_DRAFTER, MTP_DRAFTER) else drafter
        with_mtp = on_first_use or drafter != NO_DRAFTER  # a cached bundle serves later runs with any --drafter
        source = read_source(model, named, precision, context, progress, not on_first_use, with_mtp)
    source = source.without_damaged_mtp_head()
    if drafter == MTP_DRAFTER and not (source.manifest.mtp or on_first_use):
        raise TreespecError(f"{model} has no MTP head that treespec can use. Export it without --drafter {drafter}.")
    if calibrate:
        _require_calibration_to_apply(model, source.manifest)
    if source.manifest.diffusion and warm_prompts:
        raise TreespecError("--warm-prompts is for trees, which a diffusion model has none of. Drop it.")
    sources = [source, source.draft_model] if source.draft_model else [source]
    for each in sources:
        gpu.check_beforehand(each.manifest)

    has_drafter = source.draft_model or DRAFTER in source.manifest.parts
    # A neural drafter predicts most of what a warm table would.
    is_cold = source.manifest.diffusion or (warm_prompts is None and (on_first_use or has_drafter))
    warming = Warming(0 if is_cold else warm_prompts, destination, keeps_old_table=on_first_use)

    def tries_cache(each: ExportSource) -> bool:
        """Tell whether to run the model to see if it overflows fp16. An import's own program caches in fp16 too."""
        return calibrate or verify or (warm_prompts != 0 and not each.is_import)

    def write_weights_of(each: ExportSource, folder: Path) -> ExportSource:
        written = write_weights(folder / WEIGHTS, each.plan, each.manifest.tensors, progress)
        return replace(each, manifest=replace(each.manifest, files={WEIGHTS: written}))

    with staged(destination, size := sum(each.weights_size for each in sources)) as staging:
        if any(each.is_import for each in sources):
            name = source.manifest.source
            logger.warning("The bundle of %s will take about %s on disk.", name, format_megabytes(size))
        draft_bundles = []
        if source.draft_model:
            (folder := staging / DRAFT_MODEL).mkdir()
            draft_model = write_weights_of(source.draft_model, folder)
            draft_bundles.append(finish_bundle(folder, draft_model, gpu, progress, None, tries_cache(draft_model))[0])
        source = write_weights_of(source, staging)
        bundle, agreement = finish_bundle(
            staging, source, gpu, progress, warming, tries_cache(source), calibrate, verify
        )
        if not warming.was_interrupted:  # otherwise the first load builds them
            for written in (bundle, *draft_bundles):
                gpu.build_engines(written, progress)
    if warming.was_interrupted:
        command = join_command("treespec-export", destination, "--warm-only")
        logger.warning("Wrote %s without a warm table. To add one, run: %s", destination, command)
        raise KeyboardInterrupt
    if drafter is None and not on_first_use:
        suggest_drafter(model, source.manifest, gpu.free_video_memory)
    return Bundle(destination, bundle.manifest), agreement


def finish_bundle(
    folder: Path,
    source: ExportSource,
    gpu: GpuExport,
    progress: Progress,
    warming: Warming | None,
    tries_cache: bool,
    calibrate: bool = False,
    verify: bool = False,
) -> tuple[Bundle, Agreement | None]:
    """Write one model's graphs, tokenizer, warm table and manifest into the `folder` that holds its weights."""
    manifest = source.manifest
    manifest = replace(manifest, native_matrices=_write_cpu_graphs(folder, manifest))
    (folder / TOKENIZER).write_bytes(source.tokenizer.to_str().encode())
    if tries_cache and manifest.native_matrices is not None and overflows_cache(Bundle(folder, manifest), progress):
        logger.warning("This model's attention overflows fp16, so on the CPU it gets ONNX Runtime's slower operators.")
        manifest = replace(manifest, native_matrices=None)
        for part in manifest.parts:
            (folder / graph_file(NATIVE, part)).unlink()
    unfinished = Bundle(folder, manifest)
    if calibrate:
        calibrate_weights(unfinished, source, progress)
        manifest = replace(manifest, files={})  # the weights' hash is no longer that from their writing
    agreement = (
        compare_with_reference(source.checkpoint, unfinished, progress, allow_gptq=calibrate) if verify else None
    )
    graphs = gpu.write_graphs(unfinished, progress)
    manifest = replace(manifest, gpu=graphs)
    manifest = replace(manifest, requires=_list_features(manifest))
    table = warming.make_table(unfinished, source.tokenizer, progress) if warming else WarmTable.empty()
    table.save(folder / WARM_TABLE)
    paths = sorted(filter(Path.is_file, folder.iterdir()))
    manifest = replace(
        manifest, files={path.name: manifest.files.get(path.name) or describe_file(path) for path in paths}
    )
    (folder / MANIFEST).write_bytes(manifest.to_json().encode())
    return Bundle(folder, manifest), agreement


def _require_calibration_to_apply(model: str | Path, manifest: Manifest) -> None:
    if manifest.quantization:
        raise TreespecError(
            f"{model} is quantized already, as {manifest.quantization}, and --calibrate needs the original weights. "
            "Export it without --calibrate, or export the unquantized model."
        )
    if manifest.shape.experts:
        raise TreespecError("--calibrate does not reach experts, which are most of this model. Export without it.")


def _list_features(manifest: Manifest) -> list[str]:
    """Return the features that the bundle uses. Releases that know these can read it, however old they are."""
    drafter = manifest.block_drafter
    has_programs = manifest.gpu and manifest.gpu.int8_rounding is not None
    is_used = {
        GPU_KERNELS: has_programs,
        GPU_RINGS: has_programs and any(shape.ring for shape in manifest.kv_shapes(TARGET)),
        LINEAR_ATTENTION: any(not layer.attention or layer.attention.output_gate for layer in manifest.layers or ()),
        MTP: manifest.mtp,
        INT4_BLOCK_32: any((tensor.encoding, tensor.block) == ("int4", 32) for tensor in manifest.tensors.values()),
        INT4_MINIMA: any(tensor.minima_offset is not None for tensor in manifest.tensors.values()),
        GEMMA4: any(layer.has_scalar for layer in manifest.layers or ()),
        GPT_OSS: any(layer.attention and layer.attention.sinks for layer in manifest.layers or ()),
        MXFP4: any(tensor.encoding == "mxfp4" for tensor in manifest.tensors.values()),
        EAGLE3: manifest.mtp and manifest.mtp.family == "eagle3",
        ASSISTANT: manifest.mtp and manifest.mtp.family == "assistant",
        SPECULATORS: drafter
        and (
            DRAFT_TOKEN_IDS in manifest.tensors
            or drafter.taps_before_norm
            or any(layer.attention and layer.attention.window_from_root for layer in drafter.layers or ())
        ),
        DFLASH2: drafter
        and (
            drafter.family == "dflash2"
            or drafter.window
            or any(layer.attention and layer.attention.causal for layer in drafter.layers or ())
            or (drafter.embedding_scale, drafter.logit_softcap) != (1, 0)
        ),
    }
    return [feature for feature, used in is_used.items() if used]


def _write_cpu_graphs(folder: Path, manifest: Manifest) -> list[str] | None:
    """Write the CPU graphs. Return the matrices that treespec's own operators need, or None if they cannot run."""
    matrices: dict[str, None] = {}
    head_dim = max(group.head_dim for dims in manifest.parts.values() for group in dims.attention_groups)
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
