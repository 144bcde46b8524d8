"""Choosing the GGUF file that a tag names, among the files of a repository."""

import re
from collections.abc import Collection
from pathlib import PureWindowsPath

from treespec.bundle.checkpoint_files import ADAPTER_CONFIG, CONFIG
from treespec.bundle.hub_names import HubModel
from treespec.errors import TreespecError

DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
# A type of llama.cpp's quantizer, in upper case.
GGUF_TYPE = r"(?:[IT]?Q\d(?:_(?:\d|K|P|NL|X{0,2}[SML]))*|B?FP?(?:16|32)|MXFP4(?:_MOE)?|NVFP4)(?![^\W_])"

_WORD = re.compile(rf"{GGUF_TYPE}|[^\W_]+(?:\.\d[^\W_]*)*")  # a type is one word, and so is 1.7B
_TYPE = re.compile(rf"(?<![^\W_])(?:UD-)?{GGUF_TYPE}")
_FILE = re.compile(r"(?P<stem>.*?)(?:-\d{5}-of-(?P<count>\d{5}))?(?P<suffix>\.gguf)", re.IGNORECASE)
_NOT_A_MODEL = {"MMPROJ", "EAGLE3", "DFLASH", "DSPARK"}


def wants_gguf(model: HubModel, files: Collection[str]) -> bool:
    """Tell whether a name stands for a GGUF file: it has a tag, or its repository has no other model."""
    has_safetensors = any(".safetensors" in name and "/" not in name for name in files)
    has_checkpoint = has_safetensors and (CONFIG in files or ADAPTER_CONFIG in files)
    return model.tag is not None or (not has_checkpoint and any(map(_FILE.fullmatch, files)))


def choose_gguf(model: HubModel, files: Collection[str]) -> list[str]:
    """Return the names of all parts of the file that the model's tag names. Raise unless there is exactly one."""
    firsts = _first_parts(files)
    if not firsts:
        remedy = "Leave the tag out. For a revision, write @ for :." if CONFIG in files else "Choose another one."
        raise TreespecError(f"The repository {model.repository} has no GGUF file for the tag {model.tag}. {remedy}")
    tags = [model.tag] if model.tag else DEFAULT_TAGS
    found = next(filter(None, (_match(tag, firsts) for tag in tags)), [])
    if not found and not model.tag:
        found = [name for name in firsts if not _marks(name)]
    if len(found) != 1:
        count = "several GGUF files" if found else "no GGUF file"
        problem = f"{count} for the tag {model.tag}" if model.tag else f"{count} that could be its default"
        choices = found or [name for name in firsts if not _marks(name)] or firsts
        raise TreespecError(
            f"{model.repository} has {problem}. Pass {model.repository}:TAG with one of these tags: "
            f"{', '.join(sorted(_tag_of(name, firsts) for name in choices))}."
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
    found = _FILE.fullmatch(name)
    if not found or not (count := int(found["count"] or 0)):
        return [name]
    return [f"{found['stem']}-{part:05}-of-{count:05}{found['suffix']}" for part in range(1, count + 1)]


def stem_of(name: str) -> str:
    """Return a GGUF file's name without its suffix and its part's number. Any other name stays."""
    return found["stem"] if (found := _FILE.fullmatch(name)) else name


def _first_parts(files: Collection[str]) -> list[str]:
    paths = {name: PureWindowsPath(name) for name in files if _FILE.fullmatch(name)}  # it knows both separators
    return sorted({part_names(name)[0] for name, path in paths.items() if not path.anchor and ".." not in path.parts})


def _match(tag: str, firsts: list[str]) -> list[str]:
    """Return the files that a tag names most closely."""
    if _FILE.fullmatch(tag):
        first = part_names(tag)[0]
        found = [name for name in firsts if f"/{name.upper()}".endswith(f"/{first.upper()}")]
        return [first] if first in found else [name for name in found if name.upper() == first.upper()] or found
    words = _words(tag)
    found = [name for name in firsts if words <= _words(name) and (not _marks(name) or words & _marks(name))]
    found = [name for name in found if not _marks(name)] or found
    found = [name for name in found if tag in (_type_of(name), stem_of(name).upper())] or found
    # Some repositories have the same file both whole and split.
    return [name for name in found if stem_of(name) + ".gguf" not in set(found) - {name}]


def _words(name: str) -> set[str]:
    return set(_WORD.findall(stem_of(name).upper()))


def _type_of(name: str) -> str | None:
    return next(reversed(_TYPE.findall(stem_of(name).upper())), None)


def _marks(name: str) -> set[str]:
    """Return the words that show a file to be a projector, an importance matrix or a drafter."""
    file = name.rpartition("/")[2]
    marks = _words(file) & _NOT_A_MODEL
    # A whole model's name may have these two as well: it has an MTP head, or was quantized with such a matrix.
    marks |= {"MTP"} if file.upper().startswith("MTP-") else set()
    return marks | (set() if _type_of(file) else _words(file) & {"IMATRIX"})


def _tag_of(name: str, firsts: list[str]) -> str:
    """Return a tag for this file alone: its type if that is enough, and else its name."""
    return tag if (tag := _type_of(name)) and _match(tag, firsts) == [name] else name
