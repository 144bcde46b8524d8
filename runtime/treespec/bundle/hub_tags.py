"""Choosing the GGUF file that a tag names, among the files of a repository."""

import re
from collections.abc import Collection
from pathlib import Path, PureWindowsPath

from treespec.bundle.checkpoint_files import ADAPTER_CONFIG, CONFIG
from treespec.bundle.gguf_files import gguf_name, gguf_parts, has_gguf_suffix, is_companion
from treespec.bundle.hub_names import HubModel
from treespec.errors import TreespecError

DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
# A type of llama.cpp's quantizer, in upper case.
GGUF_TYPE = r"(?:[IT]?Q\d(?:_(?:\d|K|P|NL|X{0,2}[SML]))*|B?FP?(?:16|32)|MXFP4(?:_MOE)?|NVFP4)(?![^\W_])"

_WORD = re.compile(rf"{GGUF_TYPE}|[^\W_]+(?:\.\d[^\W_]*)*")  # a type is one word, and so is 1.7B
_TYPE = re.compile(rf"(?<![^\W_])(?:UD-)?{GGUF_TYPE}")
_COMPANION_WORDS = {"MMPROJ", "IMATRIX", "MTP", "EAGLE3", "DFLASH", "DSPARK"}


def wants_gguf(model: HubModel, files: Collection[str]) -> bool:
    """Tell whether a name stands for a GGUF file: it has a tag, or its repository has no other model."""
    return model.tag is not None or (not has_safetensors(files) and any(map(has_gguf_suffix, files)))


def has_safetensors(files: Collection[str]) -> bool:
    """Tell whether a repository has a model or an adapter in safetensors. GGUF may come with a config too."""
    has_weights = any(".safetensors" in name and "/" not in name for name in files)
    return has_weights and (CONFIG in files or ADAPTER_CONFIG in files)


def choose_gguf(model: HubModel, files: Collection[str]) -> list[str]:
    """Return the names of all parts of the file that the model's tag names. Raise unless there is exactly one."""
    firsts = _first_parts(files)
    if not firsts:
        remedy = "Choose another repository, or another HF_ENDPOINT if yours leaves out GGUF files."
        if CONFIG in files:
            remedy = f"Leave the tag out. For a branch or a commit, write {model.repository}@REVISION."
        raise TreespecError(f"The repository {model.repository} has no GGUF file for the tag {model.tag}. {remedy}")
    models = _without_companions(firsts)
    tags = [model.tag] if model.tag else DEFAULT_TAGS
    found = next(filter(None, (_match(tag, firsts) for tag in tags)), [])
    if not found and not model.tag:
        found = models
    if len(found) != 1:
        count = "several GGUF files" if found else "no GGUF file"
        problem = f"{count} for the tag {model.tag}" if model.tag else f"{count} that could be its default"
        raise TreespecError(
            f"{model.repository} has {problem}. Pass {model.repository}:TAG with one of these tags: "
            f"{', '.join(sorted(_tag_of(name, firsts) for name in found or models))}."
        )
    parts = part_names(found[0])
    if missing := [name for name in parts if name not in files]:
        raise TreespecError(
            f"{model} lacks its part {missing[0]}. Its upload may be unfinished, so try again later, or choose "
            "another tag."
        )
    return parts


def part_names(name: str) -> list[str]:
    """Return the names of all parts of a split GGUF file, given any of them. A whole file is its only part."""
    return [path.as_posix() for path in gguf_parts(Path(name))]


def _first_parts(files: Collection[str]) -> list[str]:
    paths = {name: PureWindowsPath(name) for name in files if has_gguf_suffix(name)}  # it knows both separators
    return sorted({part_names(name)[0] for name, path in paths.items() if not path.anchor and ".." not in path.parts})


def _match(tag: str, firsts: list[str]) -> list[str]:
    """Return the files that a tag names most closely."""
    if has_gguf_suffix(tag):
        first = part_names(tag)[0]
        found = [name for name in firsts if f"/{name.upper()}".endswith(f"/{first.upper()}")]
        return [first] if first in found else [name for name in found if name.upper() == first.upper()] or found
    words = set(_WORD.findall(tag))
    allowed = firsts if words & _COMPANION_WORDS else _without_companions(firsts)
    found = [name for name in allowed if words <= set(_WORD.findall(_stem(name)))]
    found = [name for name in found if tag in (_type_of(name), _stem(name))] or found
    whole = {_stem(name) for name in found if len(part_names(name)) == 1}  # the same model may also be there in parts
    return [name for name in found if len(part_names(name)) == 1 or _stem(name) not in whole]


def _without_companions(firsts: list[str]) -> list[str]:
    """Leave out projectors, importance matrices and drafters, unless the repository has nothing else."""
    return [name for name in firsts if not is_companion(Path(name).name)] or firsts


def _stem(name: str) -> str:
    """Return a file's path in upper case, without its suffix and its part's number."""
    return (Path(name).parent / gguf_name(Path(name))).as_posix().upper()


def _type_of(name: str) -> str | None:
    return next(reversed(_TYPE.findall(_stem(name))), None)


def _tag_of(name: str, firsts: list[str]) -> str:
    """Return a tag for this file alone: its type if that is enough, and else its name."""
    return tag if (tag := _type_of(name)) and _match(tag, firsts) == [name] else name
