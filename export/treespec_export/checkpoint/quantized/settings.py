"""Reading from a checkpoint's configs how its safetensors are quantized, and refusing what treespec cannot read."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from treespec.bundle.checkpoint_files import CONFIG
from treespec_export.checkpoint.config import AWQ_CONFIG, GPTQ_CONFIG, MODELOPT_CONFIG, Config
from treespec_export.checkpoint.tensor_names import name_in_text_model

WHOLE = -1  # as the size of a group: all of a row

# How a matrix is stored. "scaled" is the layout of compressed-tensors, FP8 and ModelOpt, which have a `weight_scale`.
Layout = Literal["gptq", "gptq_v2", "awq", "scaled", "mlx", "mxfp4"]

_USE_ANOTHER = "Use the original checkpoint, or a copy in GGUF, GPTQ, AWQ (gemm), compressed-tensors, FP8 or MLX."
_GPTQ_BITS = (2, 3, 4, 8)
_MLX_BITS = (2, 3, 4, 5, 6, 8)
_AUTO_ROUND_LAYOUTS: dict[str, Layout] = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "awq",
}
_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_TARGET_CLASSES = ("Linear", "Embedding")
_MODELOPT_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")
_MODELOPT_NVFP4 = ("NVFP4", "W4A16_NVFP4")


@dataclass(frozen=True)
class Quantization:
    """What the configs say about a quantized checkpoint. A matrix's own tensors choose among the sizes given here."""

    name: str  # what its users call it, like AWQ
    bits: int  # of most of its matrices
    layout: Layout
    integer_bits: tuple[int, ...] = ()
    tiles: tuple[tuple[int, int], ...] = ()  # the outputs and the inputs that share a scale; a group has one output
    # For each target of compressed-tensors' schemes, in order of precedence: whether its integers have zero points.
    asymmetric: Mapping[str, bool] = field(default_factory=dict)
    is_simulated: bool = False  # floats are stored, with the scales that would round them
    # MLX's bits and group size for the modules that differ, by their names in the text model.
    modules: Mapping[str, tuple[int, int]] = field(default_factory=dict)

    def needs_zeros(self, module: str) -> bool:
        """Tell whether a module's integers must have zero points. If no target is its own, any scheme may be."""
        own = (is_asymmetric for target, is_asymmetric in self.asymmetric.items() if _is_target(target, module))
        return next(own, any(self.asymmetric.values()))


def read_quantization(folder: Path) -> Quantization | None:
    """Return how the checkpoint is quantized, if it is, and refuse what treespec cannot read. No weights are needed."""
    whole = Config.read(folder / CONFIG)
    for config in (whole, _section(whole, "text_config")):
        if config.get("quantization"):  # MLX repeats it as quantization_config, or leaves there that of its source
            return _read_mlx(_section(config, "quantization"))
        for key in ("quantization_config", "compression_config"):  # early releases of llm-compressor wrote the second
            if config.get(key):
                return _read_method(_section(config, key), folder)
    if (folder / MODELOPT_CONFIG).is_file():
        return _read_modelopt(Config.read(folder / MODELOPT_CONFIG))
    # Early releases of AutoGPTQ and AutoAWQ wrote only these files. Tools for ONNX use the names too, without the keys.
    for name, key, method in ((GPTQ_CONFIG, "bits", "gptq"), (AWQ_CONFIG, "w_bit", "awq")):
        if (config := Config.read(folder / name)).get(key):
            return _read_method(Config({"quant_method": method, **config.values}, config.origin), folder)
    return None


def _read_method(config: Config, folder: Path) -> Quantization:
    readers: dict[str, Callable[[Config], Quantization]] = {
        "gptq": lambda config: _read_gptq(config, Config.read(folder / GPTQ_CONFIG)),
        "awq": _read_awq,
        "auto-round": _read_auto_round,
        "compressed-tensors": _read_compressed_tensors,
        "fp8": _read_fp8,
        "fbgemm_fp8": _read_fp8,
        "modelopt": _read_modelopt,
        "mxfp4": lambda config: Quantization("MXFP4", 4, "mxfp4"),
    }
    if config.get("quant_method") is None:
        if config.get("quant_algo"):
            return _read_modelopt(config)
        is_bitsandbytes = config.get("load_in_4bit") or config.get("load_in_8bit")
        if not is_bitsandbytes:
            config.reject("quant_method", f"one of {', '.join(readers)}")
        config = Config({"quant_method": "bitsandbytes"}, config.origin)
    _require(config, {"quant_method": list(readers)})
    return readers[config.get("quant_method")](config)


def _read_gptq(config: Config, beside: Config) -> Quantization:
    """Read GPTQ's settings. The format may be named only `beside` config.json, in GPTQ's own file."""
    formats = ("gptq", "gptq_v2")
    for each in (config, beside):
        _require(each, {"checkpoint_format": formats, "format": formats, "is_marlin_format": [False]})
        _require(each, {"pack_dtype": ["int32"], "rotation": [], "adapter": []})
    is_v2 = any(each.get(key) == "gptq_v2" for each in (config, beside) for key in ("checkpoint_format", "format"))
    return _read_groups(config, "GPTQ", "gptq_v2" if is_v2 else "gptq")


def _read_awq(config: Config) -> Quantization:
    early = {"bits": config.get("w_bit"), "group_size": config.get("q_group_size")}
    config = Config({**early, **config.values}, config.origin)
    _require(config, dict.fromkeys(("version", "format", "checkpoint_format"), ("gemm", "GEMM")))
    if config.get("backend") == "llm-awq":
        config.refuse("backend", _USE_ANOTHER)
    return _read_groups(config, "AWQ", "awq")


def _read_auto_round(config: Config) -> Quantization:
    _require(config, {"packing_format": list(_AUTO_ROUND_LAYOUTS), "data_type": ["int"]})
    return _read_groups(config, "AutoRound", _AUTO_ROUND_LAYOUTS[config.get("packing_format", "auto_round:auto_gptq")])


def _read_groups(config: Config, name: str, layout: Layout) -> Quantization:
    """Read the bits and group sizes of GPTQ or AWQ, with those that GPTQModel and AutoRound give single modules."""
    _require(config, dict.fromkeys(("rotation_config", "rotation_configs", "hadamard_config"), ({}, [])))
    supported = (4,) if layout == "awq" else _GPTQ_BITS
    _require(config, {"bits": supported})
    overrides = [*_subsections(_section(config, "dynamic")), *_subsections(_section(config, "extra_config"))]
    for each in overrides:
        _require(each, {"bits": (*supported, 16, 32)})  # the last two leave a module as it is
    bits, group = config.count("bits", 4), _read_group(config, 128)
    all_bits = [each.count("bits", bits) for each in (config, *overrides)]
    tiles = [(1, _read_group(each, group)) for each in (config, *overrides)]
    return Quantization(name, bits, layout, tuple(set(all_bits) & set(supported)), tuple(dict.fromkeys(tiles)))


def _read_compressed_tensors(config: Config) -> Quantization:
    _require(config, {"format": _COMPRESSED_FORMATS, "transform_config": [{}]})
    _require(_section(config, "sparsity_config"), {"format": ["dense"]})
    schemes = []
    asymmetric: dict[str, bool] = {}
    for group in _subsections(_section(config, "config_groups")):
        _require(group, {"format": _COMPRESSED_FORMATS})
        if group.get("weights"):
            schemes.append(_read_scheme(_section(group, "weights"), _section(group, "input_activations")))
            asymmetric |= dict.fromkeys(_read_targets(group), not _section(group, "weights").flag("symmetric", True))
    if not schemes:  # only activations or the KV cache are quantized
        return Quantization("compressed-tensors", 16, "scaled")
    return replace(
        min(schemes, key=lambda scheme: scheme.bits),
        integer_bits=tuple({bits for scheme in schemes for bits in scheme.integer_bits}),
        tiles=tuple(dict.fromkeys(tile for scheme in schemes for tile in scheme.tiles)),
        asymmetric=dict(sorted(asymmetric.items(), key=lambda item: _rank_target(item[0]))),
        is_simulated=config.get("format") == "dense" or config.get("quantization_status") == "frozen",
    )


def _read_scheme(weights: Config, activations: Config) -> Quantization:
    """Read one of the config groups of compressed-tensors."""
    is_float = weights.get("type") == "float"
    _require(weights, {"type": ("int", "float"), "num_bits": (4, 8) if is_float else range(2, 9)})
    _require(weights, {"strategy": ("tensor", "channel", "group", "tensor_group", "block")})
    bits, group = weights.count("num_bits", 8), _read_group(weights, WHOLE)
    tile = _read_tile(weights, "block_structure") if weights.get("strategy") == "block" else (1, group)
    if is_float:
        return Quantization({(4, 16): "NVFP4", (4, 32): "MXFP4"}.get((bits, group), "FP8"), bits, "scaled", (), (tile,))
    name = f"W{bits}A{activations.count('num_bits', 16)}"
    return Quantization(name, bits, "scaled", (bits,), (tile,))


def _read_targets(group: Config) -> list[str]:
    """Read which modules a scheme is for. A target is a module's name, "re:" and a pattern, or the name of a class."""
    targets: list[str] = group.get("targets") or ["Linear"]
    with suppress(re.error, OverflowError, RecursionError):
        if isinstance(targets, list) and all(isinstance(target, str) for target in targets):
            for target in targets:
                _is_target(target, "")
            return targets
    group.reject("targets", 'a list of names, or of regular expressions after "re:"')


def _rank_target(target: str) -> tuple[bool, bool, str]:
    """Put names before patterns, and those before classes, as compressed-tensors does."""
    return target in _TARGET_CLASSES, target.startswith("re:"), target


def _is_target(target: str, module: str) -> bool:
    if target.startswith("re:"):
        return re.match(target.removeprefix("re:"), module) is not None
    if target in _TARGET_CLASSES:
        return (target == "Embedding") == module.endswith("embed_tokens")
    return name_in_text_model(target) == name_in_text_model(module)


def _read_fp8(config: Config) -> Quantization:
    _require(config, {"weight_scale_semantics": []})  # GPTQModel's weight_scale_inv divides, where all others multiply
    tiles = (_read_tile(config, "weight_block_size"),) if config.get("weight_block_size") else ((128, 128),)
    return Quantization("FP8", 8, "scaled", (), tiles)


def _read_modelopt(config: Config) -> Quantization:
    if config.get("quantization"):
        config = _section(config, "quantization")
    if "quant_algo" not in config.values:  # it is null if only the KV cache is quantized
        config.reject("quant_algo", "the name of ModelOpt's method")
    is_mixed = config.get("quant_algo") == "MIXED_PRECISION"
    modules = list(_subsections(_section(config, "quantized_layers"))) if is_mixed else [config]
    for each in modules:
        _require(each, {"quant_algo": (*_MODELOPT_FP8, *_MODELOPT_NVFP4)})
    name, bits = ("NVFP4", 4) if any(each.get("quant_algo") in _MODELOPT_NVFP4 for each in modules) else ("FP8", 8)
    return Quantization(name, bits, "scaled", (), ((1, 16), (128, 128)))


def _read_mlx(config: Config) -> Quantization:
    def read_sizes(section: Config) -> tuple[int, int]:
        _require(section, {"mode": ("affine", "mxfp4", "nvfp4", "mxfp8"), "bits": _MLX_BITS, "global_scale": [False]})
        return section.count("bits", config.get("bits")), section.count("group_size", config.get("group_size"))

    bits, group = read_sizes(config)
    names = (name for name, value in config.values.items() if isinstance(value, dict))
    modules = {name_in_text_model(name): read_sizes(_section(config, name)) for name in names}
    kind = f"{bits}bit" if config.get("mode", "affine") == "affine" else config.get("mode").upper()
    return Quantization(f"MLX-{kind}", bits, "mlx", _MLX_BITS, ((1, group),), modules=modules)


def _read_group(config: Config, default: int) -> int:
    return WHOLE if config.get("group_size", default) == WHOLE else config.count("group_size", default)


def _read_tile(config: Config, key: str) -> tuple[int, int]:
    sizes = config.get(key)
    if not isinstance(sizes, list) or len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
        config.reject(key, "a list of two whole numbers above zero")
    return sizes[0], sizes[1]


def _require(config: Config, supported: Mapping[str, Sequence[object]]) -> None:
    if key := config.find_unsupported(supported):
        config.refuse(key, _USE_ANOTHER)


def _section(config: Config, key: str) -> Config:
    return Config(config.section(key), f"the {key} of {config.origin}")


def _subsections(config: Config) -> Iterator[Config]:
    return (_section(config, key) for key in config.values)
