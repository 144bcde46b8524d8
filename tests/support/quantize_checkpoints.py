"""Make the checkpoints in tests/data/quantized: each library quantizes a tiny random model, and dequantizes it again.

    python tests/support/quantize_checkpoints.py tests/data/quantized [NAME ...]

It needs the libraries that tests/data/README.md lists, and the tests need none of them. With fewer than three
cores, GPTQModel needs GPTQMODEL_CPU_WORKERS=2.
"""

import json
import shutil
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers
from safetensors.numpy import save_file
from safetensors.torch import load_file

from checkpoints import edit_json, edit_tensors, make_checkpoint, random_ids, text_config
from gemma4_checkpoints import make_gemma4
from gpt_oss_checkpoints import make_gpt_oss
from hybrid_checkpoints import FULL, LINEAR, make_hybrid
from quantized_checkpoints import LOGIT_IDS, REFERENCE, project

_KEPT_FILES = ("config.json", "quantize_config.json", "hf_quant_config.json", "model*.safetensors*")
_MXFP4 = {"bits": 4, "group_size": 32, "mode": "mxfp4"}
_SMALL = {"hidden_size": 64, "intermediate_size": 128}
_MOE = {**_SMALL, "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 64}


def make_original(folder, family="llama", dtype=torch.float16, **changes):
    """Write a model of one layer. Some rows have no negative weight, which gives them a zero point of 0."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "tie_word_embeddings": True}
    make_checkpoint(folder, family, dtype, **sizes | changes)
    edit_tensors(folder, lambda tensors: [tensors[name][3::29].abs_() for name in tensors if "_proj.weight" in name])
    return folder


def _load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")


def _calibration():
    return [torch.tensor([random_ids(64, seed)]) for seed in range(8)]


def with_gptqmodel(original, folder, modules=None, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    dynamic = {rf"+:.*\.{name}": each for name, each in (modules or {}).items()}
    config = QuantizeConfig(
        dynamic=dynamic or None, device="cpu", offload_to_disk=False, act_group_aware=False, **settings
    )
    model = GPTQModel.load(str(original), config, dtype=torch.float16)
    samples = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in _calibration()]
    model.quantize(samples, backend=BACKEND.TORCH)
    model.save(str(folder))
    return _dequantize_gptq(folder)


def _dequantize_gptq(folder):
    from gptqmodel import BACKEND, GPTQModel

    weights = {}
    model = GPTQModel.load(str(folder), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16).model
    for name, module in model.named_modules():
        if hasattr(module, "qweight"):
            module.scales = module.scales.float()
            weights[f"{name}.weight"] = module.dequantize_weight().T
    return weights


def with_auto_round(original, folder, packing, **settings):
    """The weights are what AutoRound's own layers make of the identity matrix."""
    from auto_round import AutoRound

    tokenizer = transformers.AutoTokenizer.from_pretrained(original)
    rounder = AutoRound(_load(original), tokenizer, iters=0, disable_opt_rtn=True, device_map="cpu", **settings)
    rounder.quantize_and_save(str(folder.with_name("saved")), format=packing)
    next(folder.with_name("saved").rglob("config.json")).parent.rename(folder)
    config = transformers.AutoRoundConfig(backend="torch")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    modules = {name: module for name, module in model.named_modules() if hasattr(module, "qweight")}
    inputs = {name: weight.shape[1] for name, weight in _load(original).named_parameters() if weight.ndim == 2}
    return {f"{name}.weight": module.float()(torch.eye(inputs[f"{name}.weight"])).T for name, module in modules.items()}


def with_autoawq(original, folder, group):
    """AutoAWQ's search for scales no longer runs in transformers, so it only rounds and packs."""
    from awq.models._config import AwqConfig
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.module import get_named_linears
    from awq.utils.packing_utils import dequantize_gemm

    model, quantizer = _load(original), AwqQuantizer.__new__(AwqQuantizer)
    quantizer.w_bit, quantizer.group_size, quantizer.zero_point, quantizer.version = 4, group, True, "gemm"
    for layer in model.model.layers:
        quantizer._apply_quant(layer, get_named_linears(layer))
    model.config.quantization_config = AwqConfig(q_group_size=group).to_transformers_dict()
    model.save_pretrained(folder)
    return {
        f"{name}.weight": dequantize_gemm(module.qweight, module.qzeros, module.scales.float(), 4, group).T
        for name, module in model.named_modules()
        if hasattr(module, "qweight")
    }


def with_compressed_tensors(original, folder, schemes):
    """`schemes` has a preset's name, or the settings of the weights, for each pattern of modules' names."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme

    groups = {}
    for pattern, scheme in schemes.items():
        targets = [f"re:.*({pattern})_proj$"]
        is_preset = isinstance(scheme, str)
        groups[pattern] = (
            preset_name_to_scheme(scheme, targets) if is_preset else {"targets": targets, "weights": scheme}
        )
    model = _load(original)
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    modules = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    for module in modules.values():
        _observe(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    stored, weights = load_file(folder / "model.safetensors"), {}
    for name, module in modules.items():
        state = {key.removeprefix(f"{name}."): value for key, value in stored.items() if key.startswith(f"{name}.")}
        weights[f"{name}.weight"] = _decompress(state, module.quantization_scheme)
    return weights


def _decompress(state, scheme):
    """Have compressed-tensors decompress a module in float32. For NVFP4, its `decompress` would round to bfloat16."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize

    if state["weight_scale"].is_floating_point():
        state["weight_scale"] = state["weight_scale"].float()
    if "weight_global_scale" not in state:
        return BaseCompressor.get_value_from_registry(scheme.format).decompress(state, scheme)["weight"]
    packed = state["weight_packed"]
    values = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1]).float()
    return dequantize(values, state["weight_scale"], args=scheme.weights, global_scale=state["weight_global_scale"])


def _observe(module):
    """Set a module's scales from the extremes of its weights, which is otherwise the work of llm-compressor."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, settings = module.weight.data, module.quantization_scheme.weights
    grid = (*module.weight_scale.shape, 1)[:2]
    height, width = settings.block_structure or (len(weight) // grid[0], weight.shape[1] // grid[1])
    tiles = [[tile.aminmax() for tile in band.split(width, 1)] for band in weight.split(height)]
    low, high = torch.tensor(tiles, dtype=weight.dtype).unbind(2)
    if hasattr(module, "weight_global_scale"):
        module.weight_global_scale.data = generate_gparam(low.min(), high.max())
    found = calculate_qparams(low, high, settings, getattr(module, "weight_global_scale", None))
    for name, values in zip(("weight_scale", "weight_zero_point"), found, strict=True):
        if hasattr(module, name):
            getattr(module, name).data.copy_(values.reshape(getattr(module, name).shape))
    for name in ("input_scale", "input_global_scale"):
        if hasattr(module, name):
            getattr(module, name).data.fill_(1)


def with_transformers_fp8(original, folder, block):
    """transformers' loader quantizes only on a GPU, so its two operations are called here."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    config, weights = transformers.FineGrainedFP8Config(weight_block_size=block), {}
    quantizer = FineGrainedFP8HfQuantizer(config)

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith(("_proj.weight", "_proj"))]:
            tensors |= Fp8Quantize(quantizer).convert({name: tensors[name]})
            weights[name] = Fp8Dequantize(quantizer)._dequantize_one(tensors[name], tensors[f"{name}_scale_inv"])

    edit_tensors(shutil.copytree(original, folder), quantize)
    edit_json(folder / "config.json", quantization_config=json.loads(config.to_json_string()))
    return weights


def with_modelopt(original, folder, recipe):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model = mtq.quantize(_load(original), getattr(mtq, recipe), lambda model: [model(ids) for ids in _calibration()])
    export_hf_checkpoint(model, export_dir=folder)
    stored = load_file(folder / "model.safetensors")
    names = [name.removesuffix("_scale") for name in stored if name.endswith(".weight_scale")]
    return {
        name: _dequantize_modelopt(stored[name], stored[f"{name}_scale"], stored.get(f"{name}_scale_2"))
        for name in names
    }


def _dequantize_modelopt(weight, scale, second_scale):
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    if second_scale is not None:
        tensor = NVFP4QTensor(torch.Size([len(weight), 2 * weight.shape[1]]), torch.float32, weight)
        return tensor.dequantize(scale=scale, double_scale=second_scale, block_sizes={-1: 16})
    tensor = FP8QTensor(weight.shape, torch.float32, weight)
    if scale.ndim == 4:
        return tensor.dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
    return tensor.dequantize(scale=scale.reshape(-1, 1))


def _make_gemma(folder):
    make_original(folder, "gemma3_text", torch.bfloat16, head_dim=32, intermediate_size=128, sliding_window_pattern=1)
    edit_json(folder / "config.json", sliding_window_pattern=1)  # mlx-lm ignores layer_types
    return folder


def _make_gemma4(folder):
    """Write Gemma 4 with all its options at once, and with the keys of the released configs, which mlx-lm reads."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 32}
    sizes |= {"layer_types": [FULL, FULL], "num_kv_shared_layers": 1, "hidden_size_per_layer_input": 64}
    make_gemma4(folder, "experts", dtype=torch.bfloat16, num_experts=2, top_k_experts=1, global_head_dim=32, **sizes)
    edit_json(folder / "config.json", ["per_layer_config"], global_head_dim=32, num_global_key_value_heads=1)
    return folder


def _make_gpt_oss(folder):
    """Write gpt-oss with its experts in mlx-lm's own layout, which is what it makes of the published one."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    make_gpt_oss(folder, torch.bfloat16, num_local_experts=3, head_dim=32, swiglu_limit=7.0, **sizes)

    def transpose(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            tensors[f"{name}.weight"] = tensors.pop(name).mT.contiguous()

    edit_tensors(folder, transpose)
    rope = text_config(folder)["rope_parameters"]
    edit_json(folder / "config.json", ["rope_parameters"], rope_theta=rope.pop("rope_theta"), rope_scaling=rope)
    return folder


def with_mlx(original, folder, modules=None):
    """Also return the logits of mlx-lm's own model, which show whether its renamed and shifted tensors are undone."""
    import mlx.core as mx
    from mlx_lm import convert
    from mlx_lm.utils import load_model

    def choose(path, module):
        return next((each for name, each in modules.items() if path.endswith(name)), True)

    convert(str(original), str(folder), quantize=True, quant_predicate=choose if modules else None)
    model, weights = load_model(folder)[0], {}
    model.set_dtype(mx.float32)
    for name, module in model.named_modules():
        if "scales" in module:
            sizes = {"group_size": module.group_size, "bits": module.bits, "mode": module.mode}
            values = mx.dequantize(module.weight, module.scales, module.get("biases"), dtype=mx.float32, **sizes)
            name = name.replace("switch_mlp", "experts").replace(".switch_glu", "") + ".weight" * (values.ndim == 2)
            weights[name] = torch.tensor(np.array(values))
    return weights | {"logits": np.array(model(mx.array([LOGIT_IDS]))[0])}


def _integers(bits, group=None, symmetric=True):
    return {"num_bits": bits, "symmetric": symmetric, "strategy": "group" if group else "channel", "group_size": group}


_llama, _small = make_original, partial(make_original, dtype=torch.bfloat16, **_SMALL)
_hybrid = partial(
    make_hybrid,
    moe=True,
    tied=True,
    vision=True,
    dtype=torch.bfloat16,
    layer_types=[LINEAR, FULL],
    full_attention_interval=2,  # mlx-lm ignores layer_types
    hidden_size=64,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=32,
    linear_num_key_heads=1,
    linear_num_value_heads=2,
    linear_value_head_dim=32,
    num_experts=2,
    num_experts_per_tok=1,
    shared_expert_intermediate_size=64,
)
# For each checkpoint: what makes the original, and what quantizes it. Modules differ, so that few checkpoints suffice.
RECIPES = {
    "gptq": (
        _llama,
        partial(
            with_gptqmodel,
            bits=4,
            group_size=128,
            desc_act=False,
            modules={
                "q_proj": {"group_size": 32},
                "k_proj": {"bits": 3, "group_size": 64},
                "v_proj": {"bits": 8, "group_size": -1},
                "o_proj": {"bits": 2, "group_size": 64},
                "gate_proj": {"group_size": -1},
            },
        ),
    ),
    "gptq-asymmetric": (
        _small,
        partial(
            with_gptqmodel,
            bits=4,
            group_size=32,
            sym=False,
            desc_act=False,
            modules={
                "q_proj": {"bits": 2},
                "k_proj": {"bits": 3},
                "v_proj": {"bits": 8},
                "up_proj": {"group_size": 64},
            },
        ),
    ),
    "gptq-v2-shuffled": (
        partial(_small, attention_bias=True),
        partial(with_gptqmodel, bits=4, group_size=32, sym=False, desc_act=True, format="gptq_v2"),
    ),
    "auto-round": (_small, partial(with_auto_round, packing="auto_round", scheme="W4A16", group_size=64)),
    "auto-round-asymmetric": (
        _small,
        partial(with_auto_round, packing="auto_round:gptqmodel", group_size=64, sym=False),
    ),
    "awq": (partial(_small, family="phi3"), partial(with_autoawq, group=64)),
    "compressed-integers": (
        partial(_llama, dtype=torch.bfloat16),
        partial(
            with_compressed_tensors,
            schemes={
                "q": _integers(3, 32, symmetric=False),
                "k": "W8A8",
                "v": _integers(8),
                "o": _integers(4, 64, symmetric=False),
                "gate|up": "W4A16",
                "down": "W4A16_ASYM",
            },
        ),
    ),
    "compressed-floats": (
        _small,
        partial(
            with_compressed_tensors,
            schemes={
                "q": "FP8",
                "k": "FP8_DYNAMIC",
                "v": "MXFP8",
                "o": {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [48, 48]},
                "gate": "MXFP4",
                "up|down": "NVFP4",
            },
        ),
    ),
    "fp8-experts": (partial(_small, family="qwen3_moe", **_MOE), partial(with_transformers_fp8, block=(16, 32))),
    "fp8-hybrid-experts": (_hybrid, partial(with_transformers_fp8, block=(16, 32))),
    "modelopt-fp8": (_small, partial(with_modelopt, recipe="FP8_DEFAULT_CFG")),
    "modelopt-fp8-rows": (_small, partial(with_modelopt, recipe="FP8_PER_CHANNEL_PER_TOKEN_CFG")),
    "modelopt-fp8-tiles": (
        partial(_llama, num_key_value_heads=4),
        partial(with_modelopt, recipe="FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    ),
    "modelopt-nvfp4": (_small, partial(with_modelopt, recipe="NVFP4_DEFAULT_CFG")),
    "mlx": (
        _make_gemma,
        partial(
            with_mlx,
            modules={
                "q_proj": {"bits": 3, "group_size": 32},
                "k_proj": {"bits": 5, "group_size": 64},
                "v_proj": {"bits": 6, "group_size": 128},
                "o_proj": {"bits": 4, "group_size": 32, "mode": "mxfp4"},
                "gate_proj": {"bits": 4, "group_size": 16, "mode": "nvfp4"},
                "up_proj": {"bits": 8, "group_size": 32, "mode": "mxfp8"},
            },
        ),
    ),
    "mlx-hybrid-experts": (_hybrid, with_mlx),
    "mlx-gemma4": (_make_gemma4, with_mlx),
    "mlx-gpt-oss": (
        _make_gpt_oss,
        partial(with_mlx, modules=dict.fromkeys(("gate_proj", "up_proj", "down_proj"), _MXFP4)),
    ),
}


def make(name, destination):
    make_model, quantize = RECIPES[name]
    with TemporaryDirectory() as scratch, torch.no_grad():
        weights = quantize(make_model(Path(scratch, "original")), folder := Path(scratch, "quantized"))
        shutil.rmtree(destination, ignore_errors=True)
        destination.mkdir(parents=True)
        for path in (path for pattern in _KEPT_FILES for path in folder.glob(pattern)):
            shutil.copyfile(path, destination / path.name)
    found = {key: each if key == "logits" else project(each.float().numpy()) for key, each in weights.items()}
    save_file(found, destination / REFERENCE)


if __name__ == "__main__":
    for each in sys.argv[2:] or RECIPES:
        make(each, Path(sys.argv[1], each))
