"""Reading the adapter_config.json of a LoRA adapter that PEFT saved."""

import math
import re
from pathlib import Path
from typing import Any

from treespec.bundle.checkpoint_files import ADAPTER_CONFIG, BASE_KEY, CONFIG
from treespec_export.checkpoint.config import Config
from treespec_export.checkpoint.weights_files import ADAPTER_WEIGHTS, PICKLED_ADAPTER, find_weights, list_files

MERGE_IN_PEFT = "Merge the adapter with PEFT's merge_and_unload, save the result, and export that."

_READ_KEYS = {BASE_KEY, "revision", "peft_type", "task_type", "init_lora_weights", "r", "lora_alpha", "use_rslora"}
_READ_KEYS |= {"rank_pattern", "alpha_pattern", "use_dora", "modules_to_save", "trainable_token_indices"}
_READ_KEYS |= {"ensure_weight_tying"}
# Keys that say which tensors an adapter has, which its weights file shows too.
_TARGET_KEYS = {"target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"}
_TARGET_KEYS |= {"bias", "lora_bias", "modules_to_tie", "target_modules_to_tie"}
# Keys that do not change the merged weights. PEFT ignores fan_in_fan_out for all but GPT-2's Conv1D layers.
_INERT_KEYS = {"auto_mapping", "peft_version", "inference_mode", "lora_dropout", "fan_in_fan_out", "merge_weights"}
_INERT_KEYS |= {"megatron_config", "megatron_core", "qalora_group_size", "runtime_config", "loftq_config"}
_INERT_KEYS |= {"eva_config", "corda_config", "astra_config", "lora_ga_config"}
# The other initializations, such as PiSSA, OLoRA and LoftQ, change the base's weights too, and do not save them.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def is_adapter(folder: Path) -> bool:
    """Tell whether a folder holds an adapter. A config alone beside a whole model is a leftover of its training."""
    files = list_files(folder)
    return ADAPTER_CONFIG in files and (bool(files & {ADAPTER_WEIGHTS, PICKLED_ADAPTER}) or not has_model(folder))


def has_model(folder: Path) -> bool:
    """Tell whether a folder has the config and the weights of a whole model."""
    return (folder / CONFIG).is_file() and find_weights(list_files(folder), Config.read(folder / CONFIG)) is not None


class LoraConfig:
    """The settings that decide how an adapter is merged. Any other setting that is turned on is refused."""

    def __init__(self, folder: Path) -> None:
        self.file = config = Config.read(folder / ADAPTER_CONFIG)
        if config.get("peft_type") is None:
            config.reject("peft_type", "LORA, as PEFT writes it")
        if config.get("peft_type") != "LORA":
            config.refuse("peft_type", f"It merges only LORA. {MERGE_IN_PEFT}")
        if config.get("task_type", "CAUSAL_LM") != "CAUSAL_LM":
            config.refuse("task_type", "Use an adapter that was trained for CAUSAL_LM.")
        if config.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
            config.refuse("init_lora_weights", f"Such an adapter belongs to an altered base. {MERGE_IN_PEFT}")
        for key in sorted(config.values.keys() - _READ_KEYS - _TARGET_KEYS - _INERT_KEYS):
            if config.get(key):
                config.refuse(key, f"{MERGE_IN_PEFT} If the key is only a note, remove it.")
        self.use_dora = config.flag("use_dora")
        self.ensure_weight_tying = config.flag("ensure_weight_tying")
        self._use_rslora = config.flag("use_rslora")
        self._rank, self._alpha = config.count("r", 8), _read_alpha(config, "lora_alpha")
        ranks, alphas = (
            Config(config.section(key), f"the {key} of {config.origin}") for key in ("rank_pattern", "alpha_pattern")
        )
        self._ranks = {self._compile("rank_pattern", key): ranks.count(key) for key in ranks.values}
        self._alphas = {self._compile("alpha_pattern", key): _read_alpha(alphas, key) for key in alphas.values}
        self._modules_to_save = config.get("modules_to_save", [])
        if not _is_list_of(self._modules_to_save, str):
            config.reject("modules_to_save", "a list of names")

    def base_name(self) -> str:
        """Return the base's path or id, with its revision if the adapter names one."""
        name, revision = self.file.get(BASE_KEY), self.file.get("revision", "")
        if not isinstance(name, str) or not name:
            self.file.reject(BASE_KEY, "the folder or the Hugging Face id of the model that the adapter was trained on")
        if not isinstance(revision, str):
            self.file.reject("revision", "a branch, a tag or a commit of the base")
        return f"{name}@{revision}" if revision else name

    def rank(self, module: str) -> int:
        return next((rank for pattern, rank in self._ranks.items() if pattern.fullmatch(module)), self._rank)

    def scale(self, module: str) -> float:
        """Return the factor of the module's update, B @ A."""
        alpha = next((alpha for pattern, alpha in self._alphas.items() if pattern.fullmatch(module)), self._alpha)
        return alpha / (math.sqrt(self.rank(module)) if self._use_rslora else self.rank(module))

    def trains_copy_of(self, module: str) -> bool:
        """Tell whether the adapter has its own copy of the module, which is then no longer tied to another."""
        return any(map(module.endswith, self._modules_to_save))

    def token_indices(self, module: str) -> list[int]:
        """Return the rows of an embedding table or output head that the adapter's trainable tokens replace."""
        indices = self.file.get("trainable_token_indices")
        if isinstance(indices, dict):
            indices = next((each for name, each in indices.items() if module.endswith(name)), None)
        if not _is_list_of(indices, int) or not indices or min(indices) < 0:
            self.file.reject("trainable_token_indices", f"the ids of the tokens that were trained in {module}")
        return list(indices)

    def _compile(self, key: str, pattern: str) -> re.Pattern[str]:
        try:
            return re.compile(rf"(.*\.)?({pattern})")
        except (re.error, OverflowError, RecursionError):
            self.file.reject(key, "an object whose keys are names of modules or regular expressions")


def _read_alpha(config: Config, key: str) -> float:
    value = config.get(key, 8)
    if type(value) not in (int, float) or not abs(value) < 1e30:
        config.reject(key, "a number")
    return float(value)


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(type(each) is kind for each in value)
