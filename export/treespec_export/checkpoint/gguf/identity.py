"""What a GGUF file says about which model it holds."""

import re
from dataclasses import dataclass

from treespec.bundle.catalogue_names import simplify
from treespec_export.checkpoint.gguf.metadata import Metadata

_HUB_ID = re.compile(r"(?:https?://(?:www\.)?(?:huggingface|hf)\.co/)?(\w[\w.-]*/\w[\w.-]*)/?", re.ASCII)
_SOURCE_KEYS = ("general.source.huggingface.repository", "general.source.repo_url", "general.source.url")


@dataclass(frozen=True)
class Identity:
    """The names in a file's `general.*` keys. The converter takes them from the model's card and its folder's name."""

    name: str | None
    basename: str | None
    finetune: str | None
    size_label: str | None
    version: str | None
    source: str | None  # the hub's id of the checkpoint that was converted
    base_models: list[str]  # hub ids. An original's card names its parent there, and a copy's card the original

    @classmethod
    def read(cls, metadata: Metadata) -> "Identity":
        keys = ("name", "basename", "finetune", "size_label", "version")
        name, basename, finetune, size_label, version = (metadata.text(f"general.{key}") for key in keys)
        sources = _read_hub_ids(metadata, list(_SOURCE_KEYS))
        base_keys = [key for key in metadata.values if re.fullmatch(r"general\.base_model\.\d+\.repo_url", key)]
        source, base_models = next(iter(sources), None), _read_hub_ids(metadata, base_keys)
        return cls(name, basename, finetune, size_label, version, source, base_models)

    @property
    def original(self) -> str | None:
        """The hub's id of the model that the file is a copy of. A fine-tune is no copy, and has a name of its own."""
        return self.source or next(filter(self.is_named, self.base_models), None)

    def is_named(self, hub_id: str) -> bool:
        """Tell whether the file has the name of a repository, with or without its owner's."""
        owner, _, repository = hub_id.rpartition("/")
        names = {_simplify(self.name or "")}
        if self.basename:  # `name` is often only that of a folder, such as a commit's hash
            size, finetune, version = self.size_label or "", self.finetune or "", self.version or ""
            orders = (size + finetune + version, size + version + finetune, version + size + finetune)
            names |= {_simplify(self.basename + rest) for rest in orders}
        return bool((names - {""}) & {_simplify(repository), _simplify(owner + repository)})


def _read_hub_ids(metadata: Metadata, keys: list[str]) -> list[str]:
    return [match[1] for key in keys if (match := _HUB_ID.fullmatch(metadata.text(key) or ""))]


def _simplify(name: str) -> str:
    return simplify(name).removesuffix("gguf")
