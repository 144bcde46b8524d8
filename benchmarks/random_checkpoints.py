"""Writes checkpoints with random weights in real models' shapes, for measurements that do not depend on the weights."""

import json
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

Shapes = dict[str, list[int]]


def write_qwen3(folder: Path, config: Mapping[str, Any], tokens: int) -> Path:
    _write(folder, config, qwen3_shapes(config))
    return write_tokenizer(folder, tokens)


def qwen3_shapes(config: Mapping[str, Any]) -> list[Shapes]:
    """List the tensors of each shard."""
    return [{"model.embed_tokens.weight": [config["vocab_size"], config["hidden_size"]]}, *_backbone(config, "model.")]


def write_llada2(folder: Path, config: Mapping[str, Any]) -> Path:
    hidden, head, experts = config["hidden_size"], config["head_dim"], config["num_experts"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head

    def mlp(name: str, width: int) -> Shapes:
        sizes = {"gate": [width, hidden], "up": [width, hidden], "down": [hidden, width]}
        return {f"{name}.{matrix}_proj.weight": shape for matrix, shape in sizes.items()}

    common = {f"{name}_layernorm.weight": [hidden] for name in ("input", "post_attention")}
    common |= {f"attention.{name}_layernorm.weight": [head] for name in ("query", "key")}
    common["attention.query_key_value.weight"] = [queries + 2 * keys, hidden]
    common["attention.dense.weight"] = [hidden, queries]
    sparse = {"mlp.gate.weight": [experts, hidden], "mlp.gate.expert_bias": [experts]}
    for name in ("shared_experts", *(f"experts.{expert}" for expert in range(experts))):
        sparse |= mlp(f"mlp.{name}", config["moe_intermediate_size"])
    tables = {f"{name}.weight": [config["vocab_size"], hidden] for name in ("model.word_embeddings", "lm_head")}
    shards = [tables | {"model.norm.weight": [hidden]}]
    for layer in range(config["num_hidden_layers"]):
        own = sparse if layer >= config["first_k_dense_replace"] else mlp("mlp", config["intermediate_size"])
        shards.append({f"model.layers.{layer}.{name}": shape for name, shape in (common | own).items()})
    _write(folder, config, shards)
    return write_tokenizer(folder, config["vocab_size"])


def write_tokenizer(folder: Path, tokens: int) -> Path:
    """Write a byte-level tokenizer with this many tokens, and return the folder."""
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
    hidden, wide, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = {"input_layernorm": [hidden], "post_attention_layernorm": [hidden]}
    layer |= {"self_attn.q_norm": [head], "self_attn.k_norm": [head], "self_attn.o_proj": [hidden, queries]}
    layer |= {f"self_attn.{name}_proj": [size, hidden] for name, size in zip("qkv", (queries, keys, keys), strict=True)}
    layer |= {"mlp.gate_proj": [wide, hidden], "mlp.up_proj": [wide, hidden], "mlp.down_proj": [hidden, wide]}
    indices = range(config["num_hidden_layers"])
    layers = [{f"{prefix}layers.{index}.{name}.weight": shape for name, shape in layer.items()} for index in indices]
    return [*layers, {f"{prefix}norm.weight": [hidden]}]


def _write(folder: Path, config: Mapping[str, Any], shards: list[Shapes]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    generator, index = np.random.default_rng(0), dict[str, str]()

    def values(shape: list[int]) -> Any:
        numbers = (generator.random(shape, np.float32) - 0.5) * 0.07 + (len(shape) == 1)
        return numbers.astype(ml_dtypes.bfloat16)

    for number, shapes in enumerate(shards):
        save_file({name: values(shape) for name, shape in shapes.items()}, folder / f"model-{number}.safetensors")
        index |= dict.fromkeys(shapes, f"model-{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    (folder / "config.json").write_text(json.dumps(config))
