"""Writes checkpoints with random weights in real models' shapes, for measurements that do not depend on the weights."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

QWEN3_4B = {
    "architectures": ["Qwen3ForCausalLM"],
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
    "max_position_embeddings": 40_960,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
QWEN3_TOKENS = 151_669
LLADA2_MINI = {
    "architectures": ["LLaDA2MoeModelLM"],
    "hidden_size": 2048,
    "intermediate_size": 5120,
    "moe_intermediate_size": 512,
    "num_hidden_layers": 20,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 157_184,
    "first_k_dense_replace": 1,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "num_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}
_QWEN3_5 = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "max_position_embeddings": 262_144,
    "rms_norm_eps": 1e-6,
    "head_dim": 256,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mtp_num_hidden_layers": 1,
}


def _qwen3_5(layers: int, hidden: int, heads: int, kv_heads: int, value_heads: int, **others: Any) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    return _QWEN3_5 | sizes | {"num_key_value_heads": kv_heads, "linear_num_value_heads": value_heads} | others


QWEN3_5_2B = _qwen3_5(24, 2048, 8, 2, 16, intermediate_size=6144, tie_word_embeddings=True)
QWEN3_5_4B = _qwen3_5(32, 2560, 16, 4, 32, intermediate_size=9216, tie_word_embeddings=True)
QWEN3_5_27B = _qwen3_5(64, 5120, 24, 4, 48, intermediate_size=17_408, tie_word_embeddings=False)
QWEN3_5_35B_A3B = _qwen3_5(40, 2048, 16, 2, 32, num_experts=256, num_experts_per_tok=8, tie_word_embeddings=False)
QWEN3_5_35B_A3B |= {"architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text"}
QWEN3_5_35B_A3B |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
QWEN3_5_SHAPES = {"2B": QWEN3_5_2B, "4B": QWEN3_5_4B, "27B": QWEN3_5_27B, "35B-A3B": QWEN3_5_35B_A3B}
QWEN3_5_TOKENS = 248_077
_GEMMA4 = {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "vocab_size": 262_144,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-6,
    "head_dim": 256,
    "global_head_dim": 512,
    "final_logit_softcapping": 30.0,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}


def _layers(count: int, period: int, window: int) -> dict[str, Any]:
    kinds = ["sliding_attention" if (index + 1) % period else "full_attention" for index in range(count)]
    return {"num_hidden_layers": count, "layer_types": kinds, "sliding_window": window}


def _widths(hidden: int, intermediate: int, heads: int, kv_heads: int) -> dict[str, Any]:
    heads_of = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"hidden_size": hidden, "intermediate_size": intermediate} | heads_of


GEMMA4_E2B = _GEMMA4 | _layers(35, 5, 512) | _widths(1536, 6144, 8, 1)
GEMMA4_E2B |= {"hidden_size_per_layer_input": 256, "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
GEMMA4_26B_A4B = _GEMMA4 | _layers(30, 6, 1024) | _widths(2816, 2112, 16, 8)
GEMMA4_26B_A4B |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
GEMMA4_26B_A4B |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
GEMMA4_31B = _GEMMA4 | _layers(60, 6, 1024) | _widths(5376, 21_504, 32, 16)
GEMMA4_31B |= {"attention_k_eq_v": True, "num_global_key_value_heads": 4}
GPT_OSS_20B = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    **_layers(24, 2, 128),
    **_widths(2880, 2880, 64, 8),
    "head_dim": 64,
    "vocab_size": 201_088,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000,
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False},
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "tie_word_embeddings": False,
    "quantization_config": {"quant_method": "mxfp4"},
}
GPT_OSS_TOKENS = 200_019

MXFP4_PARTS = ("_blocks", "_scales")  # the endings of the tensors that are bytes

Shapes = dict[str, list[int]]


def cut(config: Mapping[str, Any], layers: int | None = None, mtp: bool = True) -> dict[str, Any]:
    """Return a config with fewer layers, which should be whole periods of their pattern, or without its MTP head."""
    layers = layers or config["num_hidden_layers"]
    if not (kinds := config.get("layer_types")):
        return {**config, "num_hidden_layers": layers, "mtp_num_hidden_layers": int(mtp)}
    changes = {"num_hidden_layers": layers, "layer_types": kinds[:layers]}
    if shared := config.get("num_kv_shared_layers"):
        period = kinds.index("full_attention") + 1
        changes["num_kv_shared_layers"] = (
            min(round(shared / len(kinds) * layers / period), layers // period - 1) * period
        )
    return {**config, **changes}


def write_qwen3(folder: Path, config: Mapping[str, Any], tokens: int, tokenizer: Path | None = None) -> Path:
    """Write a Qwen3 or a Qwen3.5. `tokenizer` is as for `write_tokenizer`."""
    _write(folder, config, list_shapes(config))
    return write_tokenizer(folder, tokens, tokenizer)


def list_shapes(config: Mapping[str, Any]) -> list[Shapes]:
    """List the tensors of each shard."""
    hidden = config["hidden_size"]
    tables = ["model.embed_tokens.weight"] + ["lm_head.weight"] * (not config.get("tie_word_embeddings", True))
    shards = [*({name: [config["vocab_size"], hidden]} for name in tables), *_backbone(config, "model.")]
    if width := config.get("hidden_size_per_layer_input"):
        total = config["num_hidden_layers"] * width
        shapes = {"embed_tokens_per_layer": [config["vocab_size"], total], "per_layer_projection_norm": [width]}
        shards.append(_weights("model", shapes | {"per_layer_model_projection": [total, hidden]}))
    if config.get("mtp_num_hidden_layers"):
        norms = {f"mtp.pre_fc_norm_{kind}.weight": [hidden] for kind in ("embedding", "hidden")}
        shards.append(norms | {"mtp.fc.weight": [hidden, 2 * hidden]})
        shards += _backbone({**config, "num_hidden_layers": 1, "full_attention_interval": 1}, "mtp.")
    return shards


def write_llada2(folder: Path, config: Mapping[str, Any]) -> Path:
    hidden, head, experts = config["hidden_size"], config["head_dim"], config["num_experts"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head

    common = {f"{name}_layernorm.weight": [hidden] for name in ("input", "post_attention")}
    common |= {f"attention.{name}_layernorm.weight": [head] for name in ("query", "key")}
    common["attention.query_key_value.weight"] = [queries + 2 * keys, hidden]
    common["attention.dense.weight"] = [hidden, queries]
    sparse = {"mlp.gate.weight": [experts, hidden], "mlp.gate.expert_bias": [experts]}
    for name in ("shared_experts", *(f"experts.{expert}" for expert in range(experts))):
        sparse |= _mlp(f"mlp.{name}", hidden, config["moe_intermediate_size"])
    tables = {f"{name}.weight": [config["vocab_size"], hidden] for name in ("model.word_embeddings", "lm_head")}
    shards = [tables | {"model.norm.weight": [hidden]}]
    for layer in range(config["num_hidden_layers"]):
        own = sparse if layer >= config["first_k_dense_replace"] else _mlp("mlp", hidden, config["intermediate_size"])
        shards.append({f"model.layers.{layer}.{name}": shape for name, shape in (common | own).items()})
    _write(folder, config, shards)
    return write_tokenizer(folder, config["vocab_size"])


def write_tokenizer(folder: Path, tokens: int, original: Path | None = None) -> Path:
    """Write a byte-level tokenizer with this many tokens, and return the folder.

    llama.cpp converts only tokenizers that it knows. For it, give a checkpoint's folder as `original`: the tokenizer is
    then that one's, filled up with tokens that no text has.
    """
    if original:
        values = json.loads((original / "tokenizer.json").read_text("utf-8"))
        vocab = values["model"]["vocab"]
        vocab |= {token["content"]: token["id"] for token in values["added_tokens"]}
        vocab |= {f"filler{index}": index for index in range(len(vocab), tokens)}
        (folder / "tokenizer.json").write_text(json.dumps(values))
        shutil.copyfile(original / "tokenizer_config.json", folder / "tokenizer_config.json")
        return folder
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = alphabet + [f"t{index}" for index in range(len(alphabet), tokens)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def write_domino(folder: Path, target: Mapping[str, Any], layers: int = 5, state: int = 1024, rank: int = 256) -> Path:
    """Write a Domino drafter for `target`. The default sizes are those of the published drafters."""
    hidden, depth = target["hidden_size"], target["num_hidden_layers"]
    settings = {"projector_type": "domino", "gru_hidden_dim": state, "emb_dim": rank, "pure_draft_prefix_len": 1}
    settings |= {"shift_label": True, "mask_token_id": min(QWEN3_TOKENS, target["vocab_size"] - 1)}
    config = {"head_dim": hidden // target["num_attention_heads"], **target, "dflash_config": settings}
    config |= {"architectures": ["DFlashDraftModel"], "num_hidden_layers": layers, "num_target_layers": depth}
    own = {
        "fc.weight": [hidden, layers * hidden],
        "hidden_norm.weight": [hidden],
        "prefix_gru.weight_ih_l0": [3 * state, hidden],
        "prefix_gru.weight_hh_l0": [3 * state, state],
        "embed_proj.0.weight": [rank, hidden + state],
        "embed_proj.2.weight": [target["vocab_size"], rank],
    }
    _write(folder, config | {"block_size": 16}, [own, *_backbone(config, "")])
    return folder


def _backbone(config: Mapping[str, Any], prefix: str) -> list[Shapes]:
    hidden, layers = config["hidden_size"], []
    for index in range(config["num_hidden_layers"]):
        layer = {f"{name}_layernorm.weight": [hidden] for name in ("input", "post_attention")}
        layer |= {"gemma4_text": _gemma4, "gpt_oss": _gpt_oss}.get(config.get("model_type", ""), _qwen3)(config, index)
        layers.append({f"{prefix}layers.{index}.{name}": shape for name, shape in layer.items()})
    return [*layers, {f"{prefix}norm.weight": [hidden]}]


def _qwen3(config: Mapping[str, Any], index: int) -> Shapes:
    shapes = _linear_attention(config) if (index + 1) % config.get("full_attention_interval", 1) else _attention(config)
    mlp = (
        _experts(config) if "num_experts" in config else _mlp("mlp", config["hidden_size"], config["intermediate_size"])
    )
    return shapes | mlp


def _gemma4(config: Mapping[str, Any], index: int) -> Shapes:
    hidden, sizes, absent = config["hidden_size"], dict(config), []
    is_shared = index >= config["num_hidden_layers"] - config["num_kv_shared_layers"]
    if config["layer_types"][index] == "full_attention":
        sizes["head_dim"] = config["global_head_dim"]
        if config.get("attention_k_eq_v"):
            sizes["num_key_value_heads"], absent = config["num_global_key_value_heads"], ["v_proj"]
    absent += ["k_proj", "k_norm", "v_proj"] * is_shared
    shapes = {name: shape for name, shape in _attention(sizes).items() if name.split(".")[1] not in absent}
    shapes |= _mlp("mlp", hidden, config["intermediate_size"] * (1 + is_shared * config.get("use_double_wide_mlp", 0)))
    norms = ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
    if width := config["hidden_size_per_layer_input"]:
        shapes |= {"per_layer_input_gate.weight": [width, hidden], "per_layer_projection.weight": [hidden, width]}
        norms.append("post_per_layer_input_norm")
    if count := config.get("num_experts"):
        width = config["moe_intermediate_size"]
        shapes |= {"experts.gate_up_proj": [count, 2 * width, hidden], "experts.down_proj": [count, hidden, width]}
        shapes |= {"router.proj.weight": [count, hidden], "router.scale": [hidden], "router.per_expert_scale": [count]}
        norms += [f"{norms[0]}_2", f"{norms[1]}_1", f"{norms[1]}_2"]
    return shapes | {f"{name}.weight": [hidden] for name in norms} | {"layer_scalar": [1]}


def _gpt_oss(config: Mapping[str, Any], index: int) -> Shapes:
    hidden, count, width = config["hidden_size"], config["num_local_experts"], config["intermediate_size"]
    shapes = {name: shape for name, shape in _attention(config).items() if "_norm" not in name}
    shapes["mlp.router.weight"] = [count, hidden]
    shapes |= {name.replace(".weight", ".bias"): shape[:1] for name, shape in shapes.items()}
    for name, (outputs, inputs) in {"gate_up": (2 * width, hidden), "down": (hidden, width)}.items():
        parts = {"blocks": [inputs // 32, 16], "scales": [inputs // 32], "bias": []}
        shapes |= {f"mlp.experts.{name}_proj_{part}": [count, outputs, *rest] for part, rest in parts.items()}
    return shapes | {"self_attn.sinks": [config["num_attention_heads"]]}


def _attention(config: Mapping[str, Any]) -> Shapes:
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    with_gates = 2 * queries if "linear_num_key_heads" in config else queries
    shapes = {"q_norm": [head], "k_norm": [head], "o_proj": [hidden, queries]}
    shapes |= {"q_proj": [with_gates, hidden], "k_proj": [keys, hidden], "v_proj": [keys, hidden]}
    return _weights("self_attn", shapes)


def _linear_attention(config: Mapping[str, Any]) -> Shapes:
    hidden, heads, size = config["hidden_size"], config["linear_num_value_heads"], config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
    outputs = {"qkv": channels, "z": heads * size, "a": heads, "b": heads}
    shapes = {f"in_proj_{name}.weight": [count, hidden] for name, count in outputs.items()}
    shapes |= {"conv1d.weight": [channels, 1, config["linear_conv_kernel_dim"]], "A_log": [heads], "dt_bias": [heads]}
    shapes |= {"norm.weight": [size], "out_proj.weight": [hidden, heads * size]}
    return {f"linear_attn.{name}": shape for name, shape in shapes.items()}


def _experts(config: Mapping[str, Any]) -> Shapes:
    hidden, count, width = config["hidden_size"], config["num_experts"], config["moe_intermediate_size"]
    shapes = {"mlp.experts.gate_up_proj": [count, 2 * width, hidden], "mlp.experts.down_proj": [count, hidden, width]}
    shapes |= {"mlp.gate.weight": [count, hidden], "mlp.shared_expert_gate.weight": [1, hidden]}
    return shapes | _mlp("mlp.shared_expert", hidden, config["shared_expert_intermediate_size"])


def _mlp(name: str, hidden: int, width: int) -> Shapes:
    sizes = {"gate": [width, hidden], "up": [width, hidden], "down": [hidden, width]}
    return {f"{name}.{matrix}_proj.weight": shape for matrix, shape in sizes.items()}


def _weights(prefix: str, modules: Shapes) -> Shapes:
    return {f"{prefix}.{name}.weight": shape for name, shape in modules.items()}


def _write(folder: Path, config: Mapping[str, Any], shards: list[Shapes]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    generator, index = np.random.default_rng(0), dict[str, str]()

    norm = 0 if "linear_num_key_heads" in config else 1  # Qwen3.5's norms add the one themselves

    def values(name: str, shape: list[int]) -> Any:
        numbers = generator.random(shape, np.float32)
        numbers *= 0.07
        numbers += (
            -3 if name.endswith("A_log") else 1 if "linear_attn.norm" in name else norm * (len(shape) == 1)
        ) - 0.035
        return numbers.astype(ml_dtypes.bfloat16)

    for number, shapes in enumerate(shards):
        save_file({name: values(name, shape) for name, shape in shapes.items()}, folder / f"model-{number}.safetensors")
        index |= dict.fromkeys(shapes, f"model-{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    (folder / "config.json").write_text(json.dumps(config))
