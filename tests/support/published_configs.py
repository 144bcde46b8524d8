"""The values that decide the arithmetic in published configs of Qwen3.5, Gemma 4, gpt-oss and block drafters."""

import json
from pathlib import Path
from types import SimpleNamespace

from treespec_export.checkpoint.reader import SourceTensor

_ROPE = {"rope_type": "default", "rope_theta": 10_000_000}
_TEXT = {
    "attention_bias": False,
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "head_dim": 256,
    "hidden_act": "silu",
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_value_head_dim": 128,
    "mamba_ssm_dtype": "float32",
    "max_position_embeddings": 262_144,
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "rms_norm_eps": 1e-6,
    "rope_parameters": _ROPE
    | {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25},
    "vocab_size": 248_320,
}
_27B = {"hidden_size": 5120, "intermediate_size": 17_408, "linear_num_value_heads": 48}
_27B |= {"num_attention_heads": 24, "num_key_value_heads": 4}
_35B = {"hidden_size": 2048, "linear_num_value_heads": 32, "num_attention_heads": 16, "num_key_value_heads": 2}
_35B |= {"num_experts": 256, "num_experts_per_tok": 8}
_35B |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}


def _model(name, model_type, layers, **text):
    kinds = ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * (layers // 4)
    text = _TEXT | {"model_type": f"{model_type}_text", "num_hidden_layers": layers, "layer_types": kinds} | text
    outer = {"architectures": [f"{name}ForConditionalGeneration"], "model_type": model_type}
    vision = {"model_type": model_type, "out_hidden_size": text["hidden_size"]}
    return outer | {"text_config": text, "tie_word_embeddings": False, "vision_config": vision}


MODELS = {
    "Qwen3.5-27B": _model("Qwen3_5", "qwen3_5", 64, **_27B, mlp_only_layers=[]),
    "Qwen3.5-35B-A3B": _model("Qwen3_5Moe", "qwen3_5_moe", 40, **_35B, mlp_only_layers=[]),
    "Qwen3.6-27B": _model(
        "Qwen3_5",
        "qwen3_5",
        64,
        **_27B,
        output_gate_type="swish",
        partial_rotary_factor=0.25,
        tie_word_embeddings=False,
    ),
}


def _gemma4(layers, period, hidden, intermediate, heads, kv_heads, **text):
    kinds = (["sliding_attention"] * (period - 1) + ["full_attention"]) * (layers // period)
    sizes = {
        "num_hidden_layers": layers,
        "layer_types": kinds,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
    }
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 256, "global_head_dim": 512}
    text = sizes | {"model_type": "gemma4_text", "final_logit_softcapping": 30.0} | text
    return {"architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4", "text_config": text}


_LARGE_GEMMA4 = {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "sliding_window": 1024}
_LARGE_GEMMA4 |= {"use_bidirectional_attention": "vision"}
_A4B = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
GEMMA4 = {
    "E2B": _gemma4(35, 5, 1536, 6144, 8, 1, num_kv_shared_layers=20, use_double_wide_mlp=True),
    "E4B": _gemma4(42, 6, 2560, 10_240, 8, 2, num_kv_shared_layers=18),
    "12B": _gemma4(48, 6, 3840, 15_360, 16, 8, num_global_key_value_heads=1, **_LARGE_GEMMA4),
    "26B-A4B": _gemma4(30, 6, 2816, 2112, 16, 8, num_global_key_value_heads=2, **_LARGE_GEMMA4, **_A4B),
    "31B": _gemma4(60, 6, 5376, 21_504, 32, 16, num_global_key_value_heads=4, **_LARGE_GEMMA4),
}
GPT_OSS_20B = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "num_hidden_layers": 24,
    "num_local_experts": 32,
    "quantization_config": {"quant_method": "mxfp4"},
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False},
    "rope_theta": 150_000,
}

_DRAFTER = {
    "attention_bias": False,
    "head_dim": 128,
    "hidden_act": "silu",
    "hidden_size": 5120,
    "intermediate_size": 17_408,
    "max_position_embeddings": 262_144,
    "max_window_layers": 5,
    "model_type": "qwen3",
    "num_attention_heads": 32,
    "num_hidden_layers": 5,
    "num_key_value_heads": 8,
    "num_target_layers": 64,
    "rms_norm_eps": 1e-6,
    "sliding_window": 2048,
    "tie_word_embeddings": False,
    "use_sliding_window": True,
    "vocab_size": 248_320,
}
_DFLASH2 = _DRAFTER | {
    "architectures": ["DFlash2DraftModel"],
    "is_causal": False,
    "layer_types": ["sliding_attention"] * 5,
}
_SELECTOR = {"conv_group_size": 16, "conv_kernel_size": 2, "selector_rank": 256, "selector_top_k": 16}

DRAFTERS = {
    "Qwen3.6-27B-DFlash": {  # as SpecForge trains it
        **_DRAFTER,
        "architectures": ["DFlashDraftModel"],
        "block_size": 16,
        "dflash_config": {"mask_token_id": 248_070, "target_layer_ids": [1, 16, 31, 46, 61]},
        "layer_types": ["sliding_attention"] * 4 + ["full_attention"],
        "rope_theta": 10_000_000,
        "rope_scaling": None,
    },
    "Qwen3.8-27B-DFlash2": {
        **_DFLASH2,
        "dflash_config": _SELECTOR
        | {"block_size": 8, "mask_token_id": 248_070, "target_layer_ids": [5, 19, 33, 47, 61]},
        "rope_parameters": _ROPE,
    },
    "Muse-Glimmer-30B-DFlash2": {
        **_DFLASH2,
        "dflash_config": {
            **_SELECTOR,
            "block_size": 16,
            "final_logit_softcapping": 20.0,
            "mask_token_id": 201_818,
            "output_multiplier": 0.19611613513818404,
            "target_layer_ids": [1, 13, 25, 37, 49],
        },
        "hidden_size": 6656,
        "intermediate_size": 19_968,
        "max_position_embeddings": 131_072,
        "num_target_layers": 52,
        "rms_norm_eps": 1e-5,
        "rope_parameters": _ROPE | {"rope_theta": 500_000.0},
        "vocab_size": 202_048,
    },
}


def saved(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def headers_of(tensors):
    """Return what planning reads of a checkpoint. A plan is refused unless it has just these names and shapes."""
    headers = {name: SourceTensor(None, name, list(tensor.shape), "BF16") for name, tensor in tensors.items()}
    return SimpleNamespace(folder=Path(__file__).parent, tensors=headers, vocab=None, quantization=None)
