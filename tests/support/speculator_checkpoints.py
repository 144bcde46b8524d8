"""Tiny random block drafters in the layout of the speculators library."""

import numpy as np
import torch
from safetensors.torch import load_file

from checkpoints import text_config, write_checkpoint
from eagle_checkpoints import draw

TAPS = "aux_hidden_state_layer_ids"
SLIDING, FULL = "sliding_attention", "full_attention"
_LAYER = {"model_type": "qwen3", "num_hidden_layers": 2, "intermediate_size": 192, "head_dim": 64}
_LAYER |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 2048}
_LAYER |= {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}
_WINDOW = {"use_sliding_window": True, "sliding_window": 12}
# The trainer copies these from Qwen3.5, and then rotates whole heads.
_COPIED_ROPE = {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
# Arguments of `make_speculator` for the target of `make_deep_target`. tests/data/speculators.npz has their logits.
VARIANTS = {
    "dflash": {"algorithm": "dflash", "draft_vocab_size": 100, "layer": _WINDOW | {"layer_types": [SLIDING, FULL]}},
    "llama": {
        "algorithm": "dflash",
        "layer": {"model_type": "llama", "hidden_act": "gelu_pytorch_tanh", "attention_bias": True},
        "sample_from_anchor": True,
        "has_copies": True,
        TAPS: [0, 4, 8],
    },
    "dflash2": {
        "algorithm": "dflash2",
        "layer": _WINDOW | {"layer_types": [SLIDING, SLIDING], "rope_parameters": _COPIED_ROPE},
        "selector_rank": 64,
    },
    "anchored dflash2": {
        "algorithm": "dflash2",
        "layer": _WINDOW | {"layer_types": [FULL, SLIDING]},
        "sliding_window_non_causal": False,
        "sample_from_anchor": True,
        "selector_rank": 64,
    },
    "dspark": {
        "algorithm": "dspark",
        "layer": _WINDOW | {"layer_types": [SLIDING, SLIDING]},
        "draft_vocab_size": 96,
        "markov_rank": 64,
    },
    "unanchored dspark": {"algorithm": "dspark", "sample_from_anchor": False, "markov_rank": 64},
}


def make_speculator(folder, target, algorithm, layer=(), has_copies=False, **changes):
    """Write a drafter for the checkpoint in the folder `target`. Name TAPS for one of fewer than five layers.

    `layer` and `changes` override values of the config. With `has_copies`, it stores the target's tables again.
    """
    sizes = text_config(target)
    layer = _LAYER | {key: sizes[key] for key in ("hidden_size", "vocab_size")} | dict(layer)
    vocab = layer["vocab_size"]
    config = {"draft_vocab_size": vocab, "block_size": 5, "mask_token_id": 7, TAPS: [2, 5]} | changes
    tensors = {name: draw(name, shape, 2) for name, shape in _list_shapes(algorithm, layer, config).items()}
    for name in tensors:
        tensors[name] = tensors[name] + 0.5 if "base_kernel" in name else tensors[name]
        tensors[name] = tensors[name] * 0.3 if "kernel_projection" in name else tensors[name]
        tensors[name] = tensors[name] * 3 if "markov_w" in name or "codebook" in name else tensors[name]
    if (rows := config["draft_vocab_size"]) < vocab:
        tokens = torch.tensor(np.sort(np.random.RandomState(2).permutation(vocab)[:rows]))
        tensors |= {"d2t": tokens - torch.arange(rows), "t2d": torch.isin(torch.arange(vocab), tokens)}
        tensors["lm_head.weight"] = draw("lm_head", [rows, layer["hidden_size"]], 2)
    if has_copies:
        stored = load_file(target / "model.safetensors")
        tensors["embed_tokens.weight"] = stored["model.embed_tokens.weight"]
        tensors["lm_head.weight"] = stored.get("lm_head.weight", tensors["embed_tokens.weight"].clone())
    depth = config["block_size"] - (not config.get("sample_from_anchor", algorithm == "dspark"))
    proposal = {"proposal_type": "greedy", "speculative_tokens": depth}
    settings = {"algorithm": algorithm, "default_proposal_method": "greedy", "proposal_methods": [proposal]}
    settings["verifier"] = {"name_or_path": str(target), "architectures": []}
    config |= {"speculators_model_type": algorithm, "speculators_config": settings, "transformer_layer_config": layer}
    return write_checkpoint(folder, config, tensors)


def _list_shapes(algorithm, layer, config):
    hidden, width, vocab = layer["hidden_size"], layer["intermediate_size"], layer["vocab_size"]
    attention = {"q": [128, hidden], "k": [64, hidden], "v": [64, hidden], "o": [hidden, 128]}
    inner = {f"self_attn.{name}_proj": shape for name, shape in attention.items()}
    inner |= {"mlp.gate_proj": [width, hidden], "mlp.up_proj": [width, hidden], "mlp.down_proj": [hidden, width]}
    inner |= {"input_layernorm": [hidden], "post_attention_layernorm": [hidden]}
    inner |= {"self_attn.q_norm": [64], "self_attn.k_norm": [64]}
    inner = {f"{name}.weight": shape for name, shape in inner.items()}
    if layer.get("attention_bias"):
        inner |= {f"self_attn.{name}_proj.bias": shape[:1] for name, shape in attention.items()}
    shapes = {
        "fc.weight": [hidden, len(config[TAPS]) * hidden],
        "hidden_norm.weight": [hidden],
        "norm.weight": [hidden],
    }
    if algorithm == "dflash2":
        for conv in ("attention_conv", "mlp_conv"):
            inner |= {f"{conv}.base_kernel": [2, 2, hidden], f"{conv}.kernel_projection.weight": [hidden // 4, hidden]}
        shapes |= {f"candidate_selector.{name}_codebook": [vocab, 64] for name in ("predecessor", "successor")}
        shapes["candidate_selector.hidden_projection.weight"] = [64, hidden]
    if algorithm == "dspark":
        shapes["markov_head.markov_w1.weight"] = [vocab, 64]
        shapes["markov_head.markov_w2.weight"] = [config["draft_vocab_size"], 64]
        shapes |= {"confidence_head.proj.weight": [1, hidden + 64], "confidence_head.proj.bias": [1]}
    return shapes | {f"layers.{index}.{name}": shape for index in range(2) for name, shape in inner.items()}
