"""Finding each of transformers' tensors in a GGUF file, and what undoes the converter's changes to it.

Every tensor of the file is accounted for, and has the shape that the metadata implies, or the file is refused.
"""

import re
from contextlib import suppress
from dataclasses import replace

import numpy as np

from treespec.errors import TreespecError
from treespec.utils.arrays import Floats
from treespec_export.checkpoint.gguf.architectures import DFLASH, EAGLE3
from treespec_export.checkpoint.gguf.drafter_layout import add_drafter, count_head_rows
from treespec_export.checkpoint.gguf.metadata import FULL, TranslatedConfig
from treespec_export.checkpoint.gguf.model import GgufModel
from treespec_export.checkpoint.gguf.rope import FACTOR_TENSORS
from treespec_export.checkpoint.gguf.views import Finder, TensorView
from treespec_export.checkpoint.tensor_names import MTP_PREFIX

# Ollama's encoders of images and sound, DSpark's confidence head, the clusters of an assistant's head, which only early
# files have, and what the config has taken.
_UNUSED = ("v.", "a.", "mm.", "model.vision_tower.", "conf_proj.", "masked_embd_", *FACTOR_TENSORS.values())
# Parts of tensors' names in Ollama's files of an architecture -> llama.cpp's.
_OLLAMAS_NAMES = {
    "gpt-oss": {r"attn_out\.": "attn_output.", "attn_sinks$": "attn_sinks.weight", "ffn_norm": "post_attention_norm"},
    "gemma4": {r"ffn_gate_inp\.per_expert_scale$": "ffn_down_exps.scale"},
}
_ADDS_ONE_TO_NORMS = ("gemma2", "gemma3", "qwen35", "qwen35moe")
# In these, stored row 2i of a query or key head of size n is transformers' row i, and row 2i + 1 is row i + n / 2.
_INTERLEAVED_ROPE = ("llama", "mistral3", "smollm3", EAGLE3)


def find_tensors(model: GgufModel, config: TranslatedConfig) -> dict[str, TensorView]:
    """Return the file's tensors under transformers' names."""
    unused = {name: tensor for name, tensor in model.tensors.items() if not name.startswith(_UNUSED)}
    for pattern, usual in _OLLAMAS_NAMES.get(config.architecture, {}).items():
        unused = {re.sub(pattern, usual, name): tensor for name, tensor in unused.items()}
    finder = Finder(config, unused, adds_one=config.architecture in _ADDS_ONE_TO_NORMS)
    body = finder.within("", "" if config.architecture in (DFLASH, EAGLE3) else "model.")
    if "token_embd.weight" in unused:
        body.add_matrix("token_embd", "embed_tokens", config.count("vocab_size"), finder.hidden)
    if "output.weight" in unused:
        finder.add_matrix("output", "lm_head", count_head_rows(config), finder.hidden)
    body.add_norm("output_norm", "norm", finder.hidden)
    kinds = config.get("layer_types") or []
    for index in range(config.count("num_hidden_layers")):
        layer = body.within(f"blk.{index}.", f"layers.{index}.")
        if config.architecture.startswith("gemma4"):
            _add_gemma4_layer(layer, index)
        else:
            _add_layer(layer, is_linear=kinds[index : index + 1] == ["linear_attention"])
    if config.get("hidden_size_per_layer_input"):
        _add_per_layer_inputs(body)
    add_drafter(finder)
    if config.get("mtp_num_hidden_layers"):
        _add_mtp_head(finder)
    if unused:
        others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise TreespecError(
            f"{model.origin} holds the tensor {next(iter(unused))!r:.80}{others}, which treespec does not implement in "
            f"{config.architecture}. Use another GGUF file of this model, or its original checkpoint."
        )
    return finder.views


def _add_layer(layer: Finder, is_linear: bool) -> None:
    config, architecture = layer.config, layer.config.architecture
    _add_norms(layer)
    if is_linear:
        _add_linear_attention(layer.within("", "linear_attn."))
    else:
        _add_attention(layer.within("", "self_attn."), config.count("head_dim"), config.count("num_key_value_heads"))
    if architecture == "gpt-oss":
        layer.add("attn_sinks.weight", "self_attn.sinks", [config.count("num_attention_heads")])
        _add_gpt_oss_experts(layer.within("", "mlp."))
    elif architecture.endswith("moe"):
        _add_qwen_experts(layer.within("", "mlp."))
    else:
        _add_mlp(layer.within("", "mlp."), config.count("intermediate_size"))


def _add_gemma4_layer(layer: Finder, index: int) -> None:
    config, hidden = layer.config, layer.hidden
    is_full = config.get("layer_types")[index] == FULL
    is_shared = index >= config.count("num_hidden_layers") - config.get("num_kv_shared_layers")
    size = config.count("global_head_dim" if is_full else "head_dim")
    kv_heads = config.count("num_global_key_value_heads" if is_full else "num_key_value_heads")
    parts = "qk" if is_full and config.flag("attention_k_eq_v") else "qkv"
    if is_shared and not layer.has("attn_qkv.weight"):
        parts = "q"
    _add_norms(layer)
    _add_attention(layer.within("", "self_attn."), size, kv_heads, parts, is_shared)
    doubles = is_shared and config.flag("use_double_wide_mlp")
    _add_mlp(layer.within("", "mlp."), config.count("intermediate_size") * (2 if doubles else 1))
    layer.add("layer_output_scale.weight", "layer_scalar", [1])
    if width := config.get("hidden_size_per_layer_input"):
        layer.add_matrix("inp_gate", "per_layer_input_gate", width, hidden)
        layer.add_matrix("proj", "per_layer_projection", hidden, width)
        layer.add_norm("post_norm", "post_per_layer_input_norm", hidden)
    if config.flag("enable_moe_block"):
        layer.add_matrix("ffn_gate_inp", "router.proj", config.count("num_experts"), hidden)
        layer.add("ffn_gate_inp.scale", "router.scale", [hidden])
        layer.add("ffn_down_exps.scale", "router.per_expert_scale", [config.count("num_experts")])
        for side, number in (("pre", 2), ("post", 1), ("post", 2)):
            layer.add_norm(f"{side}_ffw_norm_{number}", f"{side}_feedforward_layernorm_{number}", hidden)
        _add_experts(layer)


def _add_per_layer_inputs(body: Finder) -> None:
    config, width = body.config, body.config.count("hidden_size_per_layer_input")
    total = config.count("num_hidden_layers") * width
    body.add_matrix("per_layer_token_embd", "embed_tokens_per_layer", config.count("vocab_size"), total)
    body.add_matrix("per_layer_model_proj", "per_layer_model_projection", total, body.hidden)
    body.add_norm("per_layer_proj_norm", "per_layer_projection_norm", width)


def _add_norms(layer: Finder) -> None:
    architecture = layer.config.architecture
    norms = {"attn_norm": "input_layernorm"}
    if architecture.startswith(("gemma", "qwen35", "gpt-oss")):
        norms["post_attention_norm"] = "post_attention_layernorm"
    else:
        norms["ffn_norm"] = "post_attention_layernorm"
    if architecture.startswith("gemma"):
        norms |= {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
    for stored, module in norms.items():
        layer.add_norm(stored, module, layer.hidden)


def _add_attention(layer: Finder, size: int, kv_heads: int, parts: str = "qkv", is_shared: bool = False) -> None:
    """Add the matrices of these `parts`. A layer that shares another's KV cache may still hold unused ones."""
    config, architecture = layer.config, layer.config.architecture
    queries, keys = config.count("num_attention_heads") * size, kv_heads * size
    has_bias, inputs = config.flag("attention_bias"), 2 * layer.hidden if architecture == EAGLE3 else layer.hidden
    layer.add_matrix("attn_output", "o_proj", layer.hidden, queries, has_bias)
    if architecture.startswith(("qwen3", "gemma3", "gemma4", DFLASH)):
        for part in "q" if is_shared else "qk":
            layer.add_norm(f"attn_{part}_norm", f"{part}_norm", size)
    if architecture == "phi3":
        layer.add_matrix("attn_qkv", "qkv_proj", queries + 2 * keys, inputs)
        return
    heights = {"q": 2 * queries if architecture.startswith("qwen35") else queries, "k": keys, "v": keys}
    for suffix in ("weight", "bias") if has_bias or architecture == "qwen2" else ("weight",):
        stored = {f"attn_{part}.{suffix}": heights[part] for part in parts}
        views = layer.take_stacked(f"attn_qkv.{suffix}", stored, [inputs] if suffix == "weight" else [])
        for part, view in zip(parts, views, strict=True):
            if part != "v" and architecture in _INTERLEAVED_ROPE:
                if size % 2:
                    config.reject("head_dim", "even")
                view = view.select(np.arange(view.shape[0]).reshape(-1, size // 2, 2).swapaxes(1, 2).ravel())
            layer.put(f"{part}_proj.{suffix}", view)
    for stored_part in ("k", "v", "k_norm") if is_shared else ():
        layer.unused.pop(f"{layer.stored_prefix}attn_{stored_part}.weight", None)


def _add_linear_attention(layer: Finder) -> None:
    """Add a Gated DeltaNet's tensors, with the value heads back in transformers' order.

    There, the value heads of one key head are neighbours. The file has each key head's first, then each one's second.
    """
    config, hidden = layer.config, layer.hidden
    key_heads, heads = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
    size, keys = config.count("linear_value_head_dim"), 2 * key_heads * config.count("linear_key_head_dim")
    values = heads * size
    inputs = {"attn_qkv.weight": keys + values, "attn_gate.weight": values}
    qkv, gate = layer.take_stacked("attn_qkv_gate.weight", inputs, [hidden])
    gates = {"ssm_beta.weight": heads, "ssm_alpha.weight": heads}
    beta, alpha = layer.take_stacked("ssm_beta_alpha.weight", gates, [hidden])

    order = np.arange(heads)
    if config.file.flag(config.own_key("ssm.v_head_reordered"), True):  # only Ollama has the key
        order = order.reshape(-1, key_heads).T.ravel()
    value_rows = (order[:, None] * size + np.arange(size)).ravel()
    qkv_rows = np.concatenate([np.arange(keys), keys + value_rows])
    layer.put("in_proj_qkv.weight", qkv.select(qkv_rows))
    layer.put("in_proj_z.weight", gate.select(value_rows))
    layer.put("in_proj_a.weight", alpha.select(order))
    layer.put("in_proj_b.weight", beta.select(order))
    conv = layer.take("ssm_conv1d.weight", [keys + values, 1, config.count("linear_conv_kernel_dim")])
    layer.put("conv1d.weight", conv.select(qkv_rows))
    layer.put("dt_bias", layer.take("ssm_dt" if layer.has("ssm_dt") else "ssm_dt.bias", [heads]).select(order))
    layer.put("A_log", replace(layer.take("ssm_a", [heads]).select(order), restore=_restore_a_log))
    layer.add("ssm_norm.weight", "norm.weight", [size])
    layer.put("out_proj.weight", replace(layer.take("ssm_out.weight", [hidden, values]), columns=order))


@np.errstate(invalid="ignore")
def _restore_a_log(stored: Floats) -> Floats:
    """Undo -exp(A_log), which may have underflowed to zero."""
    return np.log(np.where(stored == 0, np.finfo(np.float32).tiny, -stored))


def _add_mlp(layer: Finder, width: int, ending: str = "") -> None:
    has_bias = layer.config.flag("mlp_bias")
    if layer.config.architecture == "phi3":
        layer.add_matrix("ffn_up", "gate_up_proj", 2 * width, layer.hidden)
    else:
        layer.add_matrix(f"ffn_gate{ending}", "gate_proj", width, layer.hidden, has_bias)
        layer.add_matrix(f"ffn_up{ending}", "up_proj", width, layer.hidden, has_bias)
    layer.add_matrix(f"ffn_down{ending}", "down_proj", layer.hidden, width, has_bias)


def _add_experts(layer: Finder) -> None:
    config, hidden = layer.config, layer.hidden
    count, width = config.count("num_experts"), config.count("moe_intermediate_size")
    shapes = {"gate": [width, hidden], "up": [width, hidden], "down": [hidden, width]}
    if layer.has("mlp.experts.0.down_proj.weight"):  # as in Ollama's MTP heads
        for expert in range(count):
            for part, (outputs, inputs) in shapes.items():
                layer.add_matrix(f"mlp.experts.{expert}.{part}_proj", f"experts.{expert}.{part}_proj", outputs, inputs)
    else:
        if layer.has("ffn_gate_up_exps.weight"):
            shapes = {"gate_up": [2 * width, hidden], "down": [hidden, width]}
        for part, shape in shapes.items():
            layer.add(f"ffn_{part}_exps.weight", f"experts.{part}_proj", [count, *shape])


def _add_qwen_experts(layer: Finder) -> None:
    config, hidden = layer.config, layer.hidden
    layer.add_matrix("ffn_gate_inp", "gate", config.count("num_experts"), hidden)
    _add_experts(layer)
    if config.architecture == "qwen35moe":
        layer.add_matrix("ffn_gate_inp_shexp", "shared_expert_gate", 1, hidden)
        _add_mlp(layer.within("", "shared_expert."), config.count("shared_expert_intermediate_size"), "_shexp")


def _add_gpt_oss_experts(layer: Finder) -> None:
    """Add each expert as a module of its own. Under the names of stacked ones, gpt-oss has them transposed."""
    count, width = layer.config.count("num_local_experts"), layer.config.count("intermediate_size")
    layer.add_matrix("ffn_gate_inp", "router", count, layer.hidden, has_bias=True)
    for part, shape in {
        "gate": [width, layer.hidden],
        "up": [width, layer.hidden],
        "down": [layer.hidden, width],
    }.items():
        for expert, view in enumerate(layer.take(f"ffn_{part}_exps.weight", [count, *shape]).unstack()):
            layer.put(f"experts.{expert}.{part}_proj.weight", view)
    gate, up = (layer.take(f"ffn_{part}_exps.bias", [count, width]) for part in ("gate", "up"))
    layer.put("experts.gate_up_proj_bias", replace(gate, shape=[count, 2 * width], odd_columns=up))
    layer.add("ffn_down_exps.bias", "experts.down_proj_bias", [count, layer.hidden])


def _add_mtp_head(model: Finder) -> None:
    """Add what there is of an MTP head. A faulty one is left incomplete, and must not stop its model."""
    config, first = model.config, model.config.count("num_hidden_layers")
    modules = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    if model.has(f"{MTP_PREFIX}fc.weight"):  # Ollama's converter keeps these names, and the norms as they were
        head, stored, inner = replace(model.within(MTP_PREFIX, MTP_PREFIX), adds_one=False), modules, "layers.0."
    else:
        head, inner = model.within(f"blk.{first}.", MTP_PREFIX), ""
        stored = ("nextn.eh_proj", "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
    with suppress(TreespecError):
        head.add_matrix(stored[0], modules[0], model.hidden, 2 * model.hidden)
        for name, module in zip(stored[1:], modules[1:], strict=True):
            head.add_norm(name, module, model.hidden)
        _add_layer(head.within(inner, "layers.0."), is_linear=False)
    prefixes = (MTP_PREFIX, *(f"blk.{first + index}." for index in range(config.count("mtp_num_hidden_layers"))))
    for name in [name for name in model.unused if name.startswith(prefixes)]:
        tensor = model.unused.pop(name)
        model.put(MTP_PREFIX + name, TensorView(tensor, tensor.shape, range(tensor.shape[0])))
