"""Describing a checkpoint from its configs and its tokenizer, without downloading or reading weights."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from treespec.bundle.checkpoint_files import find_local_base
from treespec.bundle.hub_names import HubModel, parse_hub_name
from treespec.bundle.resolve import listed_name, locate
from treespec.diagnostics.description import Description
from treespec.errors import TreespecError
from treespec_export.checkpoint.hub import download_without_weights
from treespec_export.checkpoint.lora_config import LoraConfig, has_model, is_adapter
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.checkpoint.tensor_names import is_mtp
from treespec_export.checkpoint.tokenizer import read_tokenizer
from treespec_export.checkpoint.weights_files import find_weights, list_files, read_index
from treespec_export.models.architecture import Architecture, read_architecture, read_config
from treespec_export.steps.locating import Located
from treespec_export.steps.sources import begin_manifest
from treespec_export.weights.mtp_head import describe_mtp_head


def preview(model: str) -> Description:
    """Describe the bundle that a first run would make of a checkpoint or a LoRA. Nothing is left on disk."""
    with TemporaryDirectory() as scratch:

        def fetch(place: Path | HubModel) -> tuple[Path, int]:
            return (place, 0) if isinstance(place, Path) else download_without_weights(place, Path(scratch))

        folder, to_download = fetch(locate(model))
        adapter = folder if is_adapter(folder) else None
        if adapter and not has_model(adapter):
            name = LoraConfig(adapter).base_name()
            if (base := find_local_base(adapter) or parse_hub_name(name)) is None:
                raise TreespecError(f"{model} is a LoRA adapter, and its base, {name}, is missing. Put it back there.")
            folder, for_base = fetch(base)
            to_download += for_base
        try:
            architecture, tokenizer = read_architecture(folder), read_tokenizer(folder, adapter)
            located = Located(folder, listed_name(model), {}, adapter)
            manifest = begin_manifest(located, architecture, tokenizer, "int4", None, architecture.tied)
            if _has_mtp_head(folder, architecture):
                manifest = replace(manifest, mtp=describe_mtp_head(architecture))
        except TreespecError as error:  # a path under `scratch` would mean nothing to the user
            raise TreespecError(str(error).replace(str(folder), model) if to_download else error) from None
        return replace(Description.of(manifest, tokenizer), bytes_to_download=to_download)


def _has_mtp_head(folder: Path, architecture: Architecture) -> bool:
    """Tell by the tensors' names. Only if neither they nor their index are here, believe the config."""
    if not architecture.family.mtp or architecture.mtp_refusal:
        return False
    if weights := find_weights(list_files(folder), read_config(folder)):
        return any(map(is_mtp, read_index(folder, weights) or Checkpoint(folder).tensors))
    return architecture.declares_mtp
