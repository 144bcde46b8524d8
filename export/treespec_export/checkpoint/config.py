"""Strict, typed reading of a checkpoint's JSON files."""

import copy
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, Self

from treespec.errors import TreespecError
from treespec.utils.files import read_json_object

DOWNLOAD_AGAIN = "Download or copy the checkpoint again."
MODELOPT_CONFIG = "hf_quant_config.json"  # the only sign that NVIDIA's ModelOpt has quantised a checkpoint
GPTQ_CONFIG = "quantize_config.json"
AWQ_CONFIG = "quant_config.json"
# The files beside config.json that may say how a checkpoint is quantized.
QUANTIZATION_CONFIGS = (MODELOPT_CONFIG, GPTQ_CONFIG, AWQ_CONFIG)
_CORRECT = "Correct the file, or download or copy the checkpoint again."


class Config:
    """A JSON object with typed getters. A null counts as absent, and a key that is read with no default is required."""

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.values = values
        self.origin = origin

    @classmethod
    def read(cls, path: Path) -> "Config":
        """Read a JSON file. A file that does not exist reads as an empty object."""
        return cls(read_json_object(path, _CORRECT) if path.exists() else {}, str(path))

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """Return a config of other values, whose errors blame the same file in the same way."""
        other = copy.copy(self)
        other.values = values
        return other

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, minimum: int = 1) -> int:
        """Return a whole number that is at least `minimum`."""
        value = self.get(key, default)
        if type(value) is not int or value < minimum:
            self.reject(key, f"a whole number of at least {minimum}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        """Return a finite number above zero."""
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.reject(key, "a number above zero")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            self.reject(key, "true or false")
        return value

    def section(self, key: str) -> Mapping[str, Any]:
        """Return a nested object, which is empty if the key is absent."""
        value = self.get(key, {})
        if not isinstance(value, dict):
            self.reject(key, "an object")
        return value

    def reject(self, key: str, wanted: str) -> NoReturn:
        """Raise because the key's value is invalid. `wanted` describes a valid one."""
        found = f"is {self._format_value(key)}" if key in self.values else "is missing"
        raise TreespecError(f"In {self.origin}, {key} {found}, but it must be {wanted}. Correct the file.")

    def refuse(self, key: str, remedy: str) -> NoReturn:
        """Raise because the key's value, though valid, asks for something that treespec does not implement."""
        raise TreespecError(f"{self.describe_unsupported(key)} {remedy}")

    def find_unsupported(self, supported: Mapping[str, Sequence[object]]) -> str | None:
        """Return the first of these keys that is set to none of its supported values."""
        return next((key for key, values in supported.items() if self.get(key) not in (None, *values)), None)

    def describe_unsupported(self, key: str) -> str:
        return f"{self.origin} sets {key} to {self._format_value(key)}, which treespec does not implement."

    def _format_value(self, key: str) -> str:
        return f"{json.dumps(self.values.get(key)):.120}"


def drafter_kind(config: Config) -> Literal["block", "eagle3", "assistant"] | None:
    """Return the kind of a drafter that reads its target's hidden states, even if treespec does not support its layout.

    The result is None for a model that runs alone.
    """
    classes = str(config.get("architectures", "")).lower()
    if str(config.get("model_type")).endswith("_assistant") or re.search(r"gemma4\w*assistant", classes):
        return "assistant"
    if algorithm := config.get("speculators_model_type"):
        return "eagle3" if "eagle" in str(algorithm) else "block"
    if any(key in config.values for key in ("dflash_config", "target_layer_ids", "num_target_layers")):
        return "block"
    if "eagle3" in classes or any(key in config.values for key in ("draft_vocab_size", "eagle_config")):
        return "eagle3"
    return "block" if "transformer_layer_config" in config.values else None
