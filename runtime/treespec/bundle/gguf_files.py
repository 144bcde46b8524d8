"""What the runtime knows of GGUF files without the exporter: which hold a model, and the parts of a split one."""

import os
import re
from contextlib import suppress
from pathlib import Path

from treespec.utils.files import list_folder, read_start

MAGIC = b"GGUF"

_SPLIT = re.compile(r"(?P<name>.*)-[0-9]{5}-of-(?P<count>(?!0{5})[0-9]{5})(?P<suffix>(?i:\.gguf))?", re.S)
# A model that was quantized with an importance matrix may say so after its type.
_COMPANION_NAME = re.compile(r"mmproj|^(?!.*q\d_)(.*[-_.])?imatrix\.gguf$|^(mtp|eagle3|dflash|dspark)-", re.I)
# A key, the type of a string, its length and its text. Converters write these two keys early.
_COMPANION_KEY = re.compile(rb"general\.(architecture|type)\x08\0{3}(\x04\0{7}clip|.\0{7}(mmproj|adapter|imatrix))")
_ON_THE_HUB = re.compile(r"\s*(https?://|(www\.)?(huggingface|hf)\.co/)|\w[\w.-]*/[^/:]+(@[^:]+)?:", re.I)
_FIRST_KEYS_BYTES = 8192


def has_gguf_suffix(name: str | Path) -> bool:
    return str(name).lower().endswith(".gguf")


def is_gguf_path(name: str | os.PathLike[str]) -> bool:
    """Tell whether a name is meant as the path of a GGUF file, and not as an address or as a tag on the hub."""
    return has_gguf_suffix(os.fspath(name)) and not (isinstance(name, str) and _ON_THE_HUB.match(name))


def is_gguf(path: Path) -> bool:
    """Tell whether `path` is a file that begins like GGUF. A damaged one counts by its suffix, to be refused later."""
    return os.path.isfile(path) and (has_gguf_suffix(path) or read_start(path, len(MAGIC)) == MAGIC)  # noqa: PTH113


def is_companion(name: str) -> bool:
    """Tell by a file's name whether it is a projector, an importance matrix or a drafter that comes with a model."""
    return bool(_COMPANION_NAME.search(name))


def gguf_parts(path: Path) -> list[Path]:
    """Return all the parts of the model that `path` is a part of, going by its name. They need not exist."""
    if not (split := _SPLIT.fullmatch(path.name)):
        return [path]
    name, count, suffix = split["name"], split["count"], split["suffix"] or ""
    return [path.with_name(f"{name}-{number:05}-of-{count}{suffix}") for number in range(1, int(count) + 1)]


def has_all_parts(path: Path) -> bool:
    return all(map(os.path.isfile, gguf_parts(path)))


def gguf_name(path: Path) -> str:
    """Return the name of a file's model: its own, without the suffix and the number of the part."""
    if split := _SPLIT.fullmatch(path.name):
        return split["name"] or path.name
    return path.stem if has_gguf_suffix(path) else path.name


def first_part(path: Path) -> Path:
    """Return the one absolute path that stands for a model, whichever part or link `path` is.

    A link is not followed to a file that has lost the model's name, as the blobs of the Hugging Face cache have, nor
    away from the other parts.
    """
    chain = [Path(os.path.realpath(path.parent), path.name)]
    with suppress(OSError, ValueError):  # the last one is no link
        while chain.count(chain[-1]) == 1:
            target = chain[-1].parent / chain[-1].readlink()
            chain.append(Path(os.path.realpath(target.parent), target.name))
    splits = [each for each in chain if _SPLIT.fullmatch(each.name)]
    named = [each for each in splits if has_all_parts(each)] or splits or list(filter(has_gguf_suffix, chain))
    return gguf_parts(named[-1] if named else chain[0])[0]


def gguf_files(folder: Path) -> list[Path]:
    """Return a folder's GGUF files, with only one part of each split model. An unreadable folder has none."""
    by_model: dict[Path, Path] = {}
    for path in list_folder(folder):
        if has_gguf_suffix(path) and not path.name.startswith(".") and is_gguf(path):  # macOS leaves ._ files
            by_model.setdefault(gguf_parts(path)[0], path)
    return list(by_model.values())


def gguf_models(folder: Path) -> list[Path]:
    """Return those of `gguf_files` that hold a model of their own."""
    return [each for each in gguf_files(folder) if not (is_companion(each.name) or _has_companion_key(each))]


def _has_companion_key(path: Path) -> bool:
    return bool(_COMPANION_KEY.search(read_start(path, _FIRST_KEYS_BYTES)))
