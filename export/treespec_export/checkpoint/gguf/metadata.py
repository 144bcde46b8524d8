"""The keys and values of a GGUF file, as a `Config` whose errors suit a file that cannot be edited."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from treespec.errors import TreespecError
from treespec_export.checkpoint.config import Config

DOWNLOAD_AGAIN = "Download or copy the file again."
USE_ANOTHER_FILE = "Download the file again, or use another GGUF file of this model."
SLIDING, FULL = "sliding_attention", "full_attention"


class LazyValues(Mapping[str, Any]):
    """A mapping in which a value that is given as a function is computed when it is first used."""

    def __init__(self, values: dict[str, Any | Callable[[], Any]]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        if callable(value := self._values[key]):
            value = self._values[key] = value()
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class Metadata(Config):
    """The values of a GGUF file, under its own keys."""

    def text(self, key: str) -> str | None:
        """Return a string that only describes the file, or None if it is empty, absent or something else."""
        value = self.get(key)
        return value if isinstance(value, str) and value else None

    def reject(self, key: str, wanted: str) -> NoReturn:
        found = f"is {self._format_value(key)}" if self.get(key) is not None else "is missing"
        raise TreespecError(f"In {self.origin}, {key} {found}, but it must be {wanted}. {USE_ANOTHER_FILE}")


class TranslatedConfig(Metadata):
    """A config with transformers' keys, filled from a GGUF file. Its errors give the file's own keys and values."""

    def __init__(self, file: Metadata, architecture: str) -> None:
        self.values: dict[str, Any] = {}
        self.origin, self.file, self.architecture = file.origin, file, architecture
        self._prefix = file.get("general.architecture")  # Ollama spells one architecture in its own way
        self._own_keys: dict[str, str] = {}

    def own_key(self, *endings: str) -> str:
        """Return the file's first key that is the architecture's name and one of these endings, or else the first."""
        keys = [f"{self._prefix}.{ending}" for ending in endings]
        return next((key for key in keys if key in self.file.values), keys[0])

    def take(self, key: str, *endings: str, default: Any = None) -> Any:
        """Return the value of `own_key(*endings)`, and blame that key for any fault of `key`."""
        self._own_keys[key] = self.own_key(*endings)
        return self.file.get(self._own_keys[key], default)

    def translate(self, key: str, *endings: str, default: Any = None) -> None:
        """Set `key` to the value of `own_key(*endings)`. If that is None, the family's default does not apply."""
        self.values[key] = self.take(key, *endings, default=default)

    def translate_layer_types(self, default_period: int | None = None) -> None:
        """Set `layer_types` from a flag for each layer that slides, or from the period of the full layers."""
        layers = self.count("num_hidden_layers")
        self.translate("layer_types", "attention.sliding_window_pattern", default=default_period)
        if not isinstance(slides := self.values["layer_types"], list) and default_period:
            slides = [(layer + 1) % self.count("layer_types") for layer in range(layers)]
        if not isinstance(slides, list) or len(slides) != layers:
            self.reject("layer_types", f"a list of {layers} flags")
        self.values["layer_types"] = [SLIDING if flag else FULL for flag in slides]

    def reject(self, key: str, wanted: str) -> NoReturn:
        wanted = re.sub(r"\w+", lambda word: self._own_keys.get(word[0], word[0]), wanted)
        if key in self._own_keys:
            self.file.reject(self._own_keys[key], wanted)
        super().reject(key, wanted)

    def describe_unsupported(self, key: str) -> str:
        if self._own_keys.get(key) in self.file.values:
            return self.file.describe_unsupported(self._own_keys[key])
        return super().describe_unsupported(key)
