"""Reading the layout of the speculators library, in which EAGLE-3, DFlash, DFlash 2 and DSpark are all published."""

from treespec_export.checkpoint.config import Config

ALGORITHM = "speculators_model_type"

_ALGORITHMS = ("eagle3", "dflash", "dflash2", "dspark")
_LAYER_TYPES = ("llama", "qwen3")


def is_speculator(config: Config) -> bool:
    return config.get(ALGORITHM) is not None


def flatten_speculator(file: Config) -> Config:
    """Return the drafter's own keys beside those of its layers, after refusing other algorithms and kinds of layers.

    `model_type` is then that of the layers, and `layer_types` alone says which of them have a sliding window.
    """
    if file.get(ALGORITHM) not in _ALGORITHMS:
        file.refuse(ALGORITHM, f"Use a drafter of one of the types {', '.join(_ALGORITHMS)}.")
    if not (layers := file.section("transformer_layer_config")):
        file.reject("transformer_layer_config", "the config of the drafter's layers")
    own = {key: value for key, value in file.values.items() if key != "transformer_layer_config"}
    config = file.with_values({**own, "model_type": "qwen3", **layers})
    if config.get("model_type") not in _LAYER_TYPES:
        config.refuse("model_type", f"Use a drafter whose layers are of the type {' or '.join(_LAYER_TYPES)}.")
    rope = config.section("rope_parameters")
    # A drafter that has copied a rope for each type of layer from its target uses this one for all.
    changes = {"rope_parameters": rope.get("sliding_attention", rope)}
    return config.with_values({**config.values, **changes, "use_sliding_window": bool(config.get("layer_types"))})


def read_taps(config: Config, key: str, counts_inputs: bool = True) -> list[int] | None:
    """Return the target's layers whose outputs the drafter reads, or None if the config leaves them to the default.

    speculators numbers a hidden state by the layer whose input it is, so its 0 is treespec's -1, the embeddings. The
    engines that record and serve these states collect them in the layers' order, whatever that of the list.
    """
    if (ids := config.get(key)) is None:
        return None
    are_layers = isinstance(ids, list) and all(type(each) is int and each >= 0 for each in ids)
    if not (are_layers and 0 < len(ids) == len(set(ids))):
        config.reject(key, "a list of distinct layers of the target")
    return sorted(each - counts_inputs for each in ids)


def default_taps(target_layers: int) -> list[int]:
    """Return the taps of EAGLE-3's authors, which speculators also takes for every drafter that names none."""
    return sorted([1, target_layers // 2 - 1, target_layers - 4])
