"""Short names like `qwen3:4b`, which the catalogue maps to Hugging Face ids."""

import difflib
import re
from dataclasses import dataclass
from functools import cache
from urllib.parse import quote

from treespec.bundle.catalogue_file import read_catalogue
from treespec.bundle.ollama_store import OLLAMA, find_manifest

_DEFAULT_TAG = "latest"
_QUANTIZED = re.compile(r"\b(i?q[0-9]|b?fp?16)")  # in a tag like 8b-instruct-q4_K_M


@dataclass(frozen=True)
class _Table:
    short_names: dict[str, dict[str, str]]  # family -> tag -> id. The first tag is the family's default


@cache
def _families() -> dict[str, dict[str, str]]:
    return read_catalogue(_Table).short_names


def short_names() -> dict[str, str]:
    """Return the id for each short name: a family's bare name first, and then the family with each tag."""
    names = {}
    for family, tags in _families().items():
        names[family] = next(iter(tags.values()))
        names |= {f"{family}:{tag}": hub_id for tag, hub_id in tags.items()}
    return names


def hub_id_of(name: str) -> str | None:
    """Return the Hugging Face id that a short name stands for, with any @REVISION, or None for any other name.

    It looks at the catalogue alone. A folder or a cached model of the same name should be tried first.
    """
    short, at, revision = name.partition("@")
    family, has_tag, tag = short.lower().partition(":")
    if "/" in family or not (tags := _families().get(family)):
        return None
    hub_id = tags.get(tag) if has_tag and tag != _DEFAULT_TAG else next(iter(tags.values()))
    return hub_id and f"{hub_id}{at}{revision}"


def explain_unknown_name(name: str) -> str:
    """Return the message for a name without an owner that stands for no model. It suggests the closest short names."""
    family, _, tag = name.partition("@")[0].lower().partition(":")
    if (stored := find_manifest(OLLAMA + name)) is not None:
        return f"{name} is not one of treespec's short names. To use Ollama's model of that name, pass {stored[0]}."
    if family in _families():
        problem = f"The catalogue has no tag {tag!r} for {family}."
        if _QUANTIZED.search(tag):
            problem += " A short name's tag gives only the size. For a GGUF file, pass owner/name:TAG."
    else:
        problem = f"{name} is neither a path, nor a name from `treespec list`, nor a short name, nor a full id."
    hint = f" Did you mean {' or '.join(close)}?" if (close := _closest(family, tag)) else ""
    return (
        f"{problem}{hint} `treespec list --short-names` shows the short names. For any other model, pass an id like "
        f"owner/name from https://huggingface.co/models?search={quote(family, errors='replace')}"
    )


def _closest(family: str, tag: str) -> list[str]:
    """Return the short names that may have been meant."""
    size = tag.partition("-")[0]
    if tags := _families().get(family):
        return [f"{family}:{each}" for each in ([size] if size in tags else tags)]
    # This finds llama3.2:1b for llama-3.2-1b, and qwen3:4b for Qwen3-4B.
    return difflib.get_close_matches(f"{family}:{size}" if size else family, short_names(), cutoff=0.7)
