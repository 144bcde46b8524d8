"""Tiny random checkpoints of Gemma 4, in which every norm and scalar is random too."""

import torch
import transformers

from byte_text import BOS, EOS
from checkpoints import write_byte_tokenizer

SLIDING, FULL = "sliding_attention", "full_attention"
# Every matrix suits the GPU kernels.
SIZES = {
    "vocab_size": 258,
    "hidden_size": 128,
    "intermediate_size": 192,
    "layer_types": [SLIDING, FULL, SLIDING, FULL],
    "sliding_window": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "global_head_dim": 128,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 258,
    "final_logit_softcapping": 30.0,
    "max_position_embeddings": 4096,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": 0,
}
_K_EQ_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
# Like E2B, 26B-A4B and 31B. In the first, layers 3 and 4 read the caches of layers 2 and 1.
VARIANTS = {
    "per_layer": {"layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL], "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 64, "use_double_wide_mlp": True},
    "experts": _K_EQ_V | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 64},
    "wide_heads": _K_EQ_V | {"layer_types": [SLIDING, FULL], "head_dim": 256, "global_head_dim": 512},
}
_TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_ENCODERS = {
    "gemma4": {
        "vision_config": _TOWER
        | {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
        "audio_config": _TOWER | {"output_proj_dims": 16, "subsampling_conv_channels": [8, 4]},
    },
    "gemma4_unified": {
        "vision_config": {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16},
        "audio_config": {"audio_embed_dim": 16},
    },
}


def make_gemma4(folder, variant="per_layer", unified=False, multimodal=False, dtype=torch.float32, seed=0, **changes):
    """Write a checkpoint of one of the `VARIANTS`, with a byte tokenizer. `changes` override its text config.

    With `multimodal` it has the published form, with a text_config and encoders of images and sound. `unified` gives it
    the classes of 12B, which suit only "wide_heads".
    """
    family, values = "gemma4_unified" if unified else "gemma4", SIZES | VARIANTS[variant] | changes
    values |= {"num_hidden_layers": len(values["layer_types"]), "layer_types": list(values["layer_types"])}
    torch.manual_seed(seed)
    if multimodal:
        config = transformers.AutoConfig.for_model(family, text_config=values, **_ENCODERS[family])
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        config = transformers.AutoConfig.for_model(f"{family}_text", **values)
        model = transformers.AutoModelForCausalLM.from_config(config)
    randomize_gemma4(model)
    model.to(dtype).save_pretrained(folder)
    return write_byte_tokenizer(folder)


@torch.no_grad()
def randomize_gemma4(model):
    """Draw every parameter, and the layers' scalars, which are buffers."""
    for name, tensor in model.state_dict().items():
        if name.endswith("layer_scalar"):
            tensor.uniform_(0.5, 0.9)
        elif name.endswith(("q_norm.weight", "k_norm.weight")):  # scores are not scaled, so these keep them near 2
            tensor.normal_(1, 0.15).mul_((4 / len(tensor)) ** 0.25)
        elif name.endswith("router.scale"):  # the router divides by the square root of its width
            tensor.normal_(1, 0.3).mul_(len(tensor) ** 0.5)
        elif name.endswith("per_expert_scale"):
            tensor.uniform_(0.5, 1.5)
        elif tensor.ndim == 1:
            tensor.normal_(0 if name.endswith("bias") else 1, 0.15)
        elif tensor.ndim > 1:
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
