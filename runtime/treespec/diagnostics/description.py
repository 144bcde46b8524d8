"""What `treespec show` says about a model. Nothing here loads, exports or downloads weights."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath

from tokenizers import Tokenizer

from treespec.bundle.bundle_cache import find_cached, folder_size
from treespec.bundle.catalogue import drafters_for_bundle
from treespec.bundle.downloads import find_download
from treespec.bundle.drafter_costs import Target
from treespec.bundle.drafter_record import DrafterRecord
from treespec.bundle.hub_names import HubModel
from treespec.bundle.manifest import MTP_DRAFTER, TOKENIZER, read_manifest
from treespec.bundle.ollama_store import OllamaModel
from treespec.bundle.places import full_name, is_bundle, listed_name, locate
from treespec.bundle.resolve import describe_in_child, is_cached
from treespec.bundle.schema import DRAFTER, Manifest, StoredTensor
from treespec.text.prompts import PromptEncoder, load_tokenizer
from treespec.utils.paths import wrap_os_errors
from treespec.utils.progress import Progress
from treespec.utils.records import parse_record


@dataclass(frozen=True)
class Description:
    """The fields of `treespec show --json`, which docs/reference/cli.md describes."""

    model: str
    family: str | None
    parameters: int
    precision: str
    context: int
    max_context: int
    cache_bytes: int
    state_bytes: int
    diffusion: bool
    chat: bool
    thinking: bool
    tools: bool
    sampling: dict[str, int | float]
    drafter: str | None
    suggested_drafter: str | None
    folder: str | None = None
    bytes: int | None = None
    checkpoint_folder: str | None = None
    download_bytes: int = 0
    bytes_to_download: int = 0
    quantization: str | None = None
    base_model: str | None = None
    matrices: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, manifest: Manifest, tokenizer: Tokenizer) -> "Description":
        """Describe a model by its manifest. The fields about the disk are left empty."""
        encoder = PromptEncoder(tokenizer, manifest.text, manifest.default_context)
        drafter = manifest.paired_drafter or manifest.draft_model
        return cls(
            model=manifest.source,
            family=manifest.family,
            parameters=manifest.parameters,
            precision=manifest.precision,
            context=manifest.default_context,
            max_context=manifest.max_context,
            cache_bytes=manifest.cache_bytes(manifest.default_context),
            state_bytes=manifest.state_bytes if manifest.shape.linear else 0,
            diffusion=manifest.diffusion is not None,
            chat=manifest.text.chat_template is not None,
            thinking=encoder.can_think,
            tools=encoder.reads("tools"),
            sampling=manifest.sampling,
            drafter=drafter or (MTP_DRAFTER if manifest.mtp else None),
            suggested_drafter=None if drafter else _suggest_drafter(manifest),
            quantization=manifest.quantization,
            base_model=None if _is_own_original(manifest) else manifest.base_model,
            matrices=_count_weights(manifest),
        )


def _is_own_original(manifest: Manifest) -> bool:
    """Tell whether `base_model` only repeats the model's name, as it does for one that was published quantized."""
    return manifest.base_model in (manifest.source, PureWindowsPath(manifest.source).name)  # with either separator


def describe_model(model: str, progress: Progress) -> Description:
    """Describe a bundle, the cached bundle of a checkpoint, or else the bundle that a first run would make."""
    with wrap_os_errors(model):
        place = locate(model)
        if isinstance(place, Path) and is_bundle(model):
            return _describe_bundle(place)
        chosen = DrafterRecord.read(listed_name(model)).chosen
        if folder := _choose_cached(model, chosen):
            found = _describe_bundle(folder)
            if chosen and not found.drafter and is_cached(chosen):
                found = replace(found, drafter=chosen, suggested_drafter=None)
        else:
            found = parse_record(Description, describe_in_child(model, progress, "--preview"))
        if isinstance(place, Path):
            return replace(found, checkpoint_folder=full_name(model))
        if isinstance(place, OllamaModel):
            return replace(found, checkpoint_folder=str(place.path))
        if download := find_download(str(place)):
            return replace(found, checkpoint_folder=str(download.folder), download_bytes=download.size)
        return found


def _choose_cached(model: str, auto_drafter: str | None) -> Path | None:
    """Return the cached bundle that a run would take by default, or else any other of the checkpoint."""
    place = locate(model)
    bundles = [each for each in find_cached(str(place), None) if each.precision]  # it is None for a damaged one
    if not isinstance(place, HubModel):  # a bundle from before the checkpoint was changed would be exported again
        bundles = [each for each in bundles if each.drafter or is_cached(model)]
    bundles.sort(key=lambda each: (each.drafter != auto_drafter, each.drafter is not None))
    return bundles[0].folder if bundles else None


def _describe_bundle(folder: Path) -> Description:
    found = Description.of(read_manifest(folder), load_tokenizer(folder / TOKENIZER))
    return replace(found, folder=str(folder.resolve()), bytes=folder_size(folder))


def _count_weights(manifest: Manifest) -> dict[str, int]:
    """Return how many of the target model's weights are stored in each way, the most common first."""
    counts: Counter[str] = Counter()
    for name, tensor in manifest.tensors.items():
        is_matrix = tensor.block or (len(tensor.shape) > 1 and tensor.encoding == manifest.precision)
        if is_matrix and not name.startswith(DRAFTER):
            counts[_describe_encoding(tensor)] += math.prod(tensor.shape)
    return dict(counts.most_common())


def _describe_encoding(tensor: StoredTensor) -> str:
    if tensor.encoding != "int4":
        return tensor.encoding
    return f"int4 in blocks of {tensor.block}" + " with minima" * (tensor.minima_offset is not None)


def _suggest_drafter(manifest: Manifest) -> str | None:
    """Return the catalogue's first drafter that promises a gain on a CPU."""
    on_cpu = Target.of(manifest, None, None)
    return next((each.name for each in drafters_for_bundle(manifest) if on_cpu.promises_gain(each)), None)
