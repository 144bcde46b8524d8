"""Tiny random checkpoints of gpt-oss, with experts in floats or in MXFP4."""

import shutil

import ml_dtypes
import numpy as np
import torch
import transformers

from byte_text import BOS, EOS
from checkpoints import edit_json, edit_tensors, write_byte_tokenizer

# As in the real model, an expert's `down_proj` is square. Every matrix suits the GPU kernels.
SIZES = {
    "vocab_size": 258,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "sliding_window": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.5,  # so that many values reach it
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
_EXPERTS = ("experts.gate_up_proj", "experts.down_proj")


def make_gpt_oss(folder, dtype=torch.float32, seed=0, **changes):
    """Write a checkpoint of floats, with a byte tokenizer. `changes` override values of its config."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model("gpt_oss", **SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("sinks"):
                parameter.normal_(3, 1)
            elif "norm" in name or name.endswith("bias"):
                parameter.normal_(1 if "norm" in name else 0, 0.2)
            else:
                inputs = parameter.shape[1]  # the experts are transposed
                parameter.normal_(0, 1 if "embed_tokens" in name else inputs**-0.5)
    model.to(dtype).save_pretrained(folder)
    return write_byte_tokenizer(folder)


def make_mxfp4_gpt_oss(folder, seed=0, **changes):
    """Write a checkpoint in the published form. Return its folder, and that of one with the same weights as floats."""
    floats = make_gpt_oss(folder.with_name(f"{folder.name}-floats"), seed=seed, **changes)
    shutil.copytree(floats, folder)
    generator, decoded = np.random.default_rng(seed), {}

    def draw_experts(tensors):
        for name in [name for name in tensors if name.endswith(_EXPERTS)]:
            count, inputs, outputs = tensors.pop(name).shape
            blocks = generator.integers(0, 256, (count, outputs, inputs // 32, 16), np.uint8)
            middle = 127 - round(np.log2(3.5 * inputs**0.5))
            scales = generator.integers(middle - 1, middle + 2, blocks.shape[:3], np.uint8)
            tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = torch.tensor(blocks), torch.tensor(scales)
            decoded[name] = torch.tensor(decode_mxfp4(blocks, scales)).flatten(2).transpose(1, 2).contiguous()

    edit_tensors(folder, draw_experts)
    edit_tensors(floats, lambda tensors: tensors.update(decoded))
    unconverted = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_json(
        folder / "config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": unconverted}
    )
    return folder, floats


def decode_mxfp4(blocks, scales):
    """Turn bytes [..., 16] and their scales [...] into floats [..., 32], with the types of ml_dtypes."""
    codes = np.stack([blocks & 15, blocks >> 4], axis=-1).reshape(*scales.shape, 32)
    factors = scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    return codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * factors[..., None]
