"""Choosing which of a checkpoint's files hold its weights, in a folder or in a listing from the hub."""

import re
from collections.abc import Collection
from pathlib import Path, PureWindowsPath

from treespec.bundle.checkpoint_files import ADAPTER_CONFIG
from treespec.errors import TreespecError
from treespec_export.checkpoint.config import DOWNLOAD_AGAIN, Config, drafter_kind
from treespec_export.checkpoint.tensor_names import is_encoder

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PICKLED_ADAPTER = "adapter_model.bin"
LFS_POINTER = b"version https://git-lfs"

# What `save_pretrained(variant="fp16")` writes in place of the single file and the index, and what AutoGPTQ does.
_VARIANT = re.compile(r"(model\.\w+|gptq_model-\dbit--?\d+g)\.safetensors|model\.safetensors\.index\.\w+\.json")
_SHARD = re.compile(r"model.*-\d+-of-\d+.*\.safetensors")
_PICKLE = re.compile(r"(pytorch_model|model|consolidated).*\.(bin|pt|pth|ckpt)(\.index\.json)?")


def list_files(folder: Path) -> set[str]:
    return {path.name for path in folder.glob("*")}


def refuse_lfs_pointer(start: bytes, origin: str) -> None:
    """Raise if a file's first bytes show that it only stands in for one that Git LFS has not fetched."""
    if start.startswith(LFS_POINTER):
        raise TreespecError(f"{origin} is only a Git LFS pointer. Run `git lfs pull` in its folder.") from None


def find_weights(files: Collection[str], config: Config) -> str | None:
    """Return the name of the safetensors file or index that holds the model, in transformers' order of preference."""
    if (named := config.get("transformers_weights")) is not None:
        if not _is_inside_folder(named) or not named.endswith((".safetensors", ".safetensors.index.json")):
            config.reject("transformers_weights", "a safetensors file or index inside the checkpoint's folder")
        return str(named)
    for name in (SINGLE_FILE, INDEX):
        if name in files:
            return name
    variants = list(filter(_VARIANT.fullmatch, files))
    return variants[0] if len(variants) == 1 else None


def require_weights(files: Collection[str], config: Config, model: object) -> str:
    """Return what `find_weights` does, or raise an error that says what `model` holds instead."""
    if name := find_weights(files, config):
        return name
    if variants := sorted(filter(_VARIANT.fullmatch, files)):
        problem = f"but several variants: {', '.join(variants)}. Name one as transformers_weights in config.json."
    elif any(map(_SHARD.fullmatch, files)):
        problem = f"and its shards lack their {INDEX}. {DOWNLOAD_AGAIN}"
    elif any(map(_PICKLE.fullmatch, files)):
        remedy = "Load the model in transformers, and save it again with save_pretrained."
        if drafter_kind(config) == "eagle3":  # transformers would take it for a Llama, and drop its weights
            remedy = (
                "Use a copy in safetensors, or make one in its folder with safetensors.torch.save_file("
                f'torch.load("pytorch_model.bin", "cpu", weights_only=True), "{SINGLE_FILE}").'
            )
        problem = f"and treespec does not read pickled weights, which can run code. {remedy}"
    elif any(name.lower().endswith(".gguf") for name in files):
        problem = "only GGUF files. Pass one of them."
    elif any(name.startswith("consolidated") for name in files):
        problem = "only consolidated weights in Mistral's own format. Get the model in transformers' format."
    elif ADAPTER_WEIGHTS in files:
        problem = f"and its adapter lacks {ADAPTER_CONFIG}. Copy that from the trainer's output."
    elif any(re.fullmatch(r"global_step\d+|pytorch_model_fsdp.*|.*\.distcp", name) for name in files):
        problem = (
            "only the shards of a DeepSpeed or FSDP run. "
            "Merge them into safetensors with zero_to_fp32.py or `accelerate merge-weights`."
        )
    else:
        problem = f"nor any other weights that transformers would load. {DOWNLOAD_AGAIN}"
    raise TreespecError(f"{model} has no {SINGLE_FILE}, {problem}")


def require_adapter_weights(files: Collection[str], model: object) -> str:
    """Return the name of an adapter's weights file, or raise if there is none."""
    if ADAPTER_WEIGHTS in files:
        return ADAPTER_WEIGHTS
    if PICKLED_ADAPTER in files:
        raise TreespecError(
            f"The adapter {model} has only {PICKLED_ADAPTER}, and treespec does not read pickled weights, which can "
            "run code. Load it in PEFT, and save it again with save_pretrained."
        )
    raise TreespecError(f"The adapter {model} has no {ADAPTER_WEIGHTS}. Download or copy it again, as PEFT saved it.")


def read_index(folder: Path, weights: str) -> dict[str, str]:
    """Return the shard that holds each tensor. The result is empty if `weights` is a single file, not an index."""
    if not weights.endswith(".json"):
        return {}
    config = Config.read(folder / weights)
    index = dict(config.section("weight_map"))
    if not index or not all(map(_is_inside_folder, index.values())):
        config.reject("weight_map", "a map from tensors to files inside the checkpoint's folder")
    return index


def shard_names(folder: Path, weights: str, files: Collection[str]) -> list[str]:
    """Return the safetensors files that `weights` stands for: itself, or those that it lists for the text model.

    mlx-vlm has kept the original's index beside fewer shards. If the checkpoint's `files` have none of the index's
    shards, but a whole set of others, those are returned.
    """
    index = read_index(folder, weights)
    others = sorted(filter(_SHARD.fullmatch, files))
    whole_set = [f"model-{number:05}-of-{len(others):05}.safetensors" for number in range(1, len(others) + 1)]
    if index and others and others == whole_set and set(files).isdisjoint(index.values()):
        return others
    return sorted({shard for name, shard in index.items() if not is_encoder(name)} or set(index.values())) or [weights]


def _is_inside_folder(name: object) -> bool:
    # Windows' path rules are used on every system, because they recognise both separators and also drive letters.
    return isinstance(name, str) and not PureWindowsPath(name).anchor and ".." not in PureWindowsPath(name).parts
