"""Reading which models a model card names as its bases."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

MODEL_CARD = "README.md"

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_MAX_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class ModelCard:
    """The `base_model` and `base_model_relation` of a card. Nothing depends on them but the choice of a drafter."""

    base_models: list[str] = field(default_factory=list)
    relation: str | None = None  # such as quantized or finetune

    @classmethod
    def read(cls, folder: Path) -> "ModelCard":
        """Read a folder's card. One that is missing or damaged reads as empty."""
        import yaml  # imported late, since most exports read no card

        values = None
        with suppress(OSError, yaml.YAMLError, RecursionError):
            with (folder / MODEL_CARD).open(encoding="utf-8-sig", errors="replace") as file:
                found = _FRONT_MATTER.match(file.read(_MAX_CHARACTERS))
            values = found and yaml.load(found[1], yaml.BaseLoader)  # this loader makes only strings, lists and maps
        if not isinstance(values, dict):
            return cls()
        bases, relation = values.get("base_model"), values.get("base_model_relation")
        names = bases if isinstance(bases, list) else [bases]
        ids = [name for name in names if isinstance(name, str) and _HUB_ID.fullmatch(name)]
        return cls(ids, relation.lower() if isinstance(relation, str) else None)
