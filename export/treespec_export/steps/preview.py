"""Describing a checkpoint from its configs and its tokenizer, without downloading or reading weights."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from treespec.bundle.checkpoint_files import find_local_base
from treespec.bundle.hub_names import HubModel, parse_hub_name
from treespec.bundle.ollama_store import OllamaModel
from treespec.bundle.places import listed_name, locate
from treespec.bundle.schema import Precision
from treespec.diagnostics.description import Description
from treespec.errors import TreespecError
from treespec.utils.progress import no_progress
from treespec_export.checkpoint.gguf.model import GgufModel
from treespec_export.checkpoint.hub import download_without_weights
from treespec_export.checkpoint.lora_config import LoraConfig, has_model, is_adapter
from treespec_export.checkpoint.model_card import ModelCard
from treespec_export.checkpoint.quantized.reader import open_checkpoint
from treespec_export.checkpoint.quantized.settings import read_quantization
from treespec_export.checkpoint.tensor_names import is_mtp
from treespec_export.checkpoint.weights_files import find_weights, list_files, read_index
from treespec_export.models.architecture import Architecture, read_config
from treespec_export.steps.gguf_files import GgufFiles
from treespec_export.steps.locating import Located
from treespec_export.steps.model_files import CheckpointFolder
from treespec_export.steps.originals import original_of_named
from treespec_export.steps.sources import begin_manifest, check_model, read_model, read_source
from treespec_export.weights.mtp_head import describe_mtp_head


def preview(model: str) -> Description:
    """Describe the bundle that a first run would make of a checkpoint or a LoRA. Nothing is left on disk."""
    place = locate(model)
    if isinstance(place, OllamaModel) or (isinstance(place, Path) and place.is_file()):
        source = read_source(model, None, None, None, no_progress)  # this reads only the GGUF's headers
        return Description.of(source.manifest, source.tokenizer)
    with TemporaryDirectory() as scratch:

        def fetch(place: Path | HubModel) -> tuple[Path | GgufModel, int]:
            return (place, 0) if isinstance(place, Path) else download_without_weights(place, Path(scratch))

        folder, to_download = fetch(place)
        if isinstance(folder, GgufModel):
            assert isinstance(place, HubModel)
            return replace(_preview_gguf(place, folder), bytes_to_download=to_download)
        adapter = folder if is_adapter(folder) else None
        if adapter and not has_model(adapter):
            name = LoraConfig(adapter).base_name()
            if (base := find_local_base(adapter) or parse_hub_name(name)) is None:
                raise TreespecError(f"{model} is a LoRA adapter, and its base, {name}, is missing. Put it back there.")
            folder, for_base = fetch(base)
            if isinstance(folder, GgufModel):
                raise TreespecError(f"{model} is a LoRA adapter, and its base, {name}, is in GGUF. Name safetensors.")
            to_download += for_base
        try:
            located = Located(files := CheckpointFolder(folder, adapter), listed_name(model), {})
            architecture, tokenizer = files.architecture(), files.tokenizer()
            manifest = begin_manifest(located, architecture, tokenizer, "int4", None, architecture.tied)
            if quantization := read_quantization(folder):  # without the weights, its precision is only the likely one
                precision: Precision = "int4" if quantization.bits == 4 else "int8"
                manifest = replace(manifest, quantization=quantization.name, precision=precision)
            if _has_mtp_head(folder, architecture):
                manifest = replace(manifest, mtp=describe_mtp_head(architecture))
        except TreespecError as error:  # a path under `scratch` would mean nothing to the user
            raise TreespecError(str(error).replace(str(folder), model) if to_download else error) from None
        return replace(Description.of(manifest, tokenizer), bytes_to_download=to_download)


def _preview_gguf(model: HubModel, headers: GgufModel) -> Description:
    check_model(files := GgufFiles(headers))
    source = read_model(Located(files, str(model), {}), None, None, with_mtp=True)
    manifest = source.manifest
    if not headers.paths:  # outside the cache, no path gives the repository's name
        manifest = replace(manifest, base_model=original_of_named(headers.identity, model.repository, ModelCard()))
    return Description.of(manifest, source.tokenizer)


def _has_mtp_head(folder: Path, architecture: Architecture) -> bool:
    """Tell by the tensors' names. Only if neither they nor their index are here, believe the config."""
    if not architecture.family.mtp or architecture.mtp_refusal:
        return False
    if weights := find_weights(list_files(folder), read_config(folder)):
        return any(map(is_mtp, read_index(folder, weights) or open_checkpoint(folder).tensors))
    return architecture.declares_mtp
