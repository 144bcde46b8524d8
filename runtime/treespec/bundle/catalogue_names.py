"""Comparing the name of a quantized copy with that of its original."""

import re

from treespec.bundle.hub_tags import GGUF_TYPE
from treespec.bundle.ollama_store import OLLAMA, OllamaModel
from treespec.bundle.short_names import hub_id_of

# What the makers of copies add to a name, as in Qwen3-4B-GPTQ-Int4 or Llama-3.1-8B-Instruct-quantized.w4a16.
_FORMAT_WORDS = (
    r"gguf|gptq|awq|mlx|dwq|autoround|quantized|dynamic|block|asym|sym|imat(?:rix)?|i1|ud|hf"
    r"|i?q\d[a-z]+|u?int\d|fp\d|\d-?bits?|w\d+(?:a\d+)?|gs?\d+|\d+g"
)
_FORMAT_SUFFIX = re.compile(rf"[-_. ](?:{GGUF_TYPE}|{_FORMAT_WORDS})$", re.IGNORECASE)
_ACTIVE_SIZE = re.compile(r"-a\d+b\b", re.IGNORECASE)  # in a tag like 26b-a4b-it
_TUNED = re.compile(r"-(instruct|it)$", re.IGNORECASE)


def without_format(name: str) -> str:
    """Drop the words at the end of a name that say how a model is quantized, and write spaces as hyphens."""
    name = name.strip()[:200]
    while found := _FORMAT_SUFFIX.search(name):
        name = name[: found.start()]
    return "-".join(name.split())


def simplify(name: str) -> str:
    """Keep only what converters leave unchanged in a name. Dots stay, since 1.7B is not 17B."""
    return re.sub(r"[^a-z0-9.]", "", name.lower())


def library_id(model: OllamaModel) -> str | None:
    """Return the id of a model from Ollama's library, if a short name says which it is. Its type does not matter."""
    name = _ACTIVE_SIZE.sub("", without_format(model.name.removeprefix(OLLAMA)))
    if hub_id := hub_id_of(name):
        return hub_id
    hub_id = hub_id_of(_TUNED.sub("", name))  # a tag like 8b-instruct is the same as 8b only if that is tuned
    return hub_id if hub_id and _TUNED.search(hub_id) else None
