"""The tiny random checkpoints that the files in tests/data/gguf were converted from.

Their weights come from NumPy's frozen generator and the tensors' names, so every machine writes the same ones again.
"""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers

from assistant_checkpoints import ORDERED, make_assistant
from checkpoints import edit_json, edit_tensors, make_checkpoint
from drafter_checkpoints import make_drafter
from eagle_checkpoints import TAPS, make_eagle3
from gemma4_checkpoints import SLIDING, make_gemma4
from gpt_oss_checkpoints import make_gpt_oss, make_mxfp4_gpt_oss
from hybrid_checkpoints import FULL, LINEAR, make_hybrid
from speculator_checkpoints import make_speculator

STORYTELLER = Path(__file__).parents[1] / "data" / "storyteller"

_TOKENS = {"vocab_size": 504, "bos_token_id": 500, "eos_token_id": 502}  # of the storyteller's tokenizer
_SMALL = _TOKENS | {"hidden_size": 32, "intermediate_size": 48, "tie_word_embeddings": True, "rms_norm_eps": 1e-3}
_ROPE = {"rope_theta": 500.0, "original_max_position_embeddings": 16}
_LLAMA3 = _ROPE | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = _ROPE | {"rope_type": "yarn", "factor": 16.0, "beta_fast": 2.0, "beta_slow": 0.1, "truncate": False}
_LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.75}
_LONGROPE |= {"short_factor": [1.0, 1.25, 2.0], "long_factor": [1.5, 4.0, 9.5]}
_GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 12}
_GEMMA3_ROPES = {"full_attention": _LINEAR, "sliding_attention": {"rope_type": "default", "rope_theta": 50.0}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
# name -> transformers' model type, and its config
DECODERS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
    "llama3": ("llama", {"head_dim": 16, "rope_parameters": _LLAMA3}),
    "mistral": ("mistral", {"sliding_window": None, "rope_parameters": _LINEAR}),
    "mistral3": ("mistral", {"sliding_window": None, "head_dim": 16, "tie_word_embeddings": False}),
    "smollm3": ("smollm3", {"num_hidden_layers": 5}),
    "qwen2": ("qwen2", {"rope_parameters": _YARN}),
    "qwen3": ("qwen3", {"head_dim": 24, "rope_parameters": _YARN | {"attention_factor": 1.5, "truncate": True}}),
    "qwen3moe": ("qwen3_moe", _EXPERTS | {"moe_intermediate_size": 16, "norm_topk_prob": True}),
    "experts": ("qwen3_moe", _EXPERTS | {"hidden_size": 64, "moe_intermediate_size": 64, "norm_topk_prob": True}),
    "phi3": ("phi3", {"sliding_window": 12}),
    "phi3-longrope": ("phi3", {"original_max_position_embeddings": 40, "rope_parameters": _LONGROPE}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", _GEMMA | {"num_hidden_layers": 7, "rope_parameters": _GEMMA3_ROPES}),
    # K-quants need widths that divide by 256.
    "wide": ("llama", {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_key_value_heads": 1}),
}
_HYBRID = _TOKENS | {"hidden_size": 32, "head_dim": 16, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
_HYBRID |= {"layer_types": [LINEAR, FULL, LINEAR, LINEAR, FULL]}
HYBRIDS = {
    "qwen35": _HYBRID | {"intermediate_size": 48, "tied": True},
    "qwen35moe": _HYBRID | _EXPERTS | {"moe": True, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 24},
}

GEMMA4_TAGS = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<|tool_response>", '<|"|>']
# In another order than the ids of their results, from which SentencePiece's merges would be derived.
_GEMMA4_MERGES = [("▁", "▁"), ("\n", "\n"), ("o", "r"), ("w", "o"), ("r", "d"), ("w", "or"), ("▁▁", "▁"), ("▁", "w")]
_GEMMA4_TOKENS = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *GEMMA4_TAGS, *(f"<0x{i:02X}>" for i in range(256))]
_GEMMA4_TOKENS += [*"▁\n<>abcdefghijklmnopqrstuvwxyz", *map("".join, reversed(_GEMMA4_MERGES))]
_GEMMA4 = {"vocab_size": len(_GEMMA4_TOKENS), "vocab_size_per_layer_input": len(_GEMMA4_TOKENS), "eos_token_id": 1}
_GEMMA4 |= {"hidden_size": 32, "intermediate_size": 48, "head_dim": 16, "global_head_dim": 32, "sliding_window": 12}
_GEMMA4 |= {"bos_token_id": 2, "final_logit_softcapping": 3.0}
_SHARED_LAYERS = [
    SLIDING,
    SLIDING,
    FULL,
    SLIDING,
    FULL,
]  # llama.cpp shares the caches of the two layers before the rest
GEMMA4S = {
    "gemma4": _GEMMA4 | {"variant": "per_layer", "hidden_size_per_layer_input": 8, "layer_types": _SHARED_LAYERS},
    "gemma4-experts": _GEMMA4 | {"variant": "experts", "num_experts": 4, "moe_intermediate_size": 16},
}
_GPT_OSS = _TOKENS | {"head_dim": 16, "sliding_window": 12, "num_local_experts": 4, "swiglu_limit": 7.0}
GPT_OSSES = {
    "gpt-oss": _GPT_OSS | {"hidden_size": 32, "intermediate_size": 32},
    "gpt-oss-mxfp4": _GPT_OSS | {"hidden_size": 64, "intermediate_size": 128},
}
_MXFP4_BYTES = {"blocks": (0, 256), "scales": (121, 124)}
MODELS = [*DECODERS, *HYBRIDS, *GEMMA4S, *GPT_OSSES]
_EAGLE3_LAYER = {"intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
EAGLE3S = {
    "eagle3": {"layer": _EAGLE3_LAYER, TAPS: [0, 1, 3], "norm_before_residual": True, "norm_before_fc": True},
    "eagle3-authors": {"layer": _EAGLE3_LAYER | {"rope_parameters": _LLAMA3}, "authors": True, "embedding": "own"},
}
# Each drafter's target, where None is the storyteller.
DRAFTERS = {"dflash2": None, "eagle3": "smollm3", "eagle3-authors": "gemma3", "gemma4-assistant": "gemma4-experts"}
DRAFTERS["dspark-speculators"] = "gemma4-experts"
_DSPARK = {"draft_vocab_size": 96, "markov_rank": 64, "sample_from_anchor": False, "aux_hidden_state_layer_ids": [1, 4]}
_DSPARK["layer"] = {
    "use_sliding_window": True,
    "sliding_window": 12,
    "layer_types": [SLIDING, FULL],
    "intermediate_size": 48,
}
_DSPARK["layer"]["rms_norm_eps"] = 1e-6


def make_source(folder, name):
    """Write the checkpoint of one of the `MODELS` or `DRAFTERS`."""
    if name == "dflash2":
        _make_dflash2(folder)
    elif name in EAGLE3S:
        make_eagle3(folder, _make_target(folder, name), **EAGLE3S[name])
    elif name == "dspark-speculators":
        make_speculator(folder, _make_target(folder, name), "dspark", architectures=["DSparkDraftModel"], **_DSPARK)
    elif name == "gemma4-assistant":
        target = _make_target(folder, name)
        make_assistant(folder, target, {"hidden_size": 16, "intermediate_size": 24}, **ORDERED)
    elif name in GEMMA4S:
        make_gemma4(folder, **GEMMA4S[name])
    elif name in GPT_OSSES:
        (make_mxfp4_gpt_oss if "mxfp4" in name else make_gpt_oss)(folder, **GPT_OSSES[name])
    elif name in HYBRIDS:
        make_hybrid(folder, mtp=True, **HYBRIDS[name])
    else:
        family, changes = DECODERS[name]
        make_checkpoint(folder, family, **json.loads(json.dumps(_SMALL | changes)))
    edit_tensors(folder, lambda tensors: _redraw(tensors, adds_one=name.startswith(("gemma2", "gemma3", "qwen35"))))
    if name.startswith("gemma4"):
        gemma4_tokenizer().save_pretrained(folder)
    elif name != "dspark-speculators":
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(STORYTELLER / file, folder)
    return folder


def _make_target(folder, drafter):
    return make_source(folder.with_name(f"{drafter}-target"), DRAFTERS[drafter])


def gemma4_tokenizer():
    vocab = {token: index for index, token in enumerate(_GEMMA4_TOKENS)}
    tokenizer = transformers.GemmaTokenizer(vocab, _GEMMA4_MERGES, extra_special_tokens=GEMMA4_TAGS, add_bos_token=True)
    tokenizer.chat_template = "{{ bos_token }}{% for turn in messages %}<|turn>{{ turn.content }}<turn|>{% endfor %}"
    return tokenizer


def _redraw(tensors, adds_one):
    for name, tensor in tensors.items():
        generator = np.random.RandomState(zlib.crc32(name.encode()))
        if not tensor.is_floating_point():
            if limits := _MXFP4_BYTES.get(name.rpartition("_")[2]):
                tensors[name] = torch.tensor(generator.randint(*limits, tensor.shape, np.uint8))
            continue
        values = generator.standard_normal(tuple(tensor.shape))
        if name.endswith(("A_log", "dt_bias")):
            values -= 2
        elif "norm" in name or name.endswith(("scalar", "scale")):
            values = 0.15 * values + (not adds_one or "linear_attn" in name)
        else:
            values *= 0.15 if tensor.ndim == 1 else tensor.shape[-1] ** -0.5
        tensors[name] = torch.tensor(values, dtype=torch.float32).bfloat16()


def _make_dflash2(folder):
    settings = {"block_size": 5, "mask_token_id": 503, "target_layer_ids": [0, 2], "conv_kernel_size": 2}
    settings |= {"conv_group_size": 8, "selector_rank": 16, "selector_top_k": 8, "input_embedding_scale": 1.7}
    settings |= {"output_multiplier": 0.6, "final_logit_softcapping": 4.0}
    window = {"use_sliding_window": True, "sliding_window": 12, "layer_types": ["sliding_attention", FULL]}
    make_drafter(folder, STORYTELLER, "dflash", target_layer_ids=[0, 2])
    edit_json(
        folder / "config.json",
        architectures=["DFlash2DraftModel"],
        model_type="qwen3",
        max_position_embeddings=512,
        rms_norm_eps=1e-6,
        is_causal=False,
        dflash_config=settings,
        **window,
    )
    shapes = {f"candidate_selector.{side}_codebook": [512, 16] for side in ("predecessor", "successor")}
    shapes["candidate_selector.hidden_projection.weight"] = [16, 64]
    for conv in (f"layers.{layer}.{step}_conv" for layer in (0, 1) for step in ("attention", "mlp")):
        shapes |= {f"{conv}.base_kernel": [2, 2, 64], f"{conv}.kernel_projection.weight": [32, 64]}
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.zeros(shape) for name, shape in shapes.items()}))
