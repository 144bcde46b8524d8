"""Finding each of transformers' tensors in a GGUF file, and what undoes the converter's changes to it.

Every tensor of the file is accounted for, and has the shape that the metadata implies, or the file is refused.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from treespec.errors import TreespecError
from treespec.utils.arrays import Floats
from treespec_export.checkpoint.gguf.architectures import DRAFTER_ARCHITECTURE
from treespec_export.checkpoint.gguf.blocks import can_dequantize
from treespec_export.checkpoint.gguf.header import GgufTensor
from treespec_export.checkpoint.gguf.metadata import USE_ANOTHER_FILE, TranslatedConfig
from treespec_export.checkpoint.gguf.model import GgufModel
from treespec_export.checkpoint.gguf.rope import FACTOR_TENSORS
from treespec_export.checkpoint.gguf.types import USE_A_COMMON_TYPE
from treespec_export.checkpoint.tensor_names import MTP_PREFIX

Indices = NDArray[np.intp]

# Ollama's vision towers and projectors, DSpark's confidence head, and what the config has taken.
_UNUSED = ("v.", "mm.", "conf_proj.", *FACTOR_TENSORS.values())
# In these, stored row 2i of a query or key head of size n is transformers' row i, and row 2i + 1 is row i + n / 2.
_INTERLEAVED_ROPE = ("llama", "mistral3", "smollm3")


@dataclass(frozen=True)
class TensorView:
    """A tensor as transformers has it, in terms of a stored one."""

    stored: GgufTensor
    shape: list[int]
    rows: Indices | range  # for each index of the first axis, the stored one
    columns: Indices | None = None  # the same for equally wide groups of columns
    restore: Callable[[Floats], Floats] | None = None  # undoes a change of the values

    def select(self, rows: Indices | range) -> "TensorView":
        """Return a view of some of the rows, in this order."""
        return replace(self, shape=[len(rows), *self.shape[1:]], rows=np.asarray(self.rows)[rows])


def find_tensors(model: GgufModel, config: TranslatedConfig) -> dict[str, TensorView]:
    """Return the file's tensors under transformers' names."""
    unused = {name: tensor for name, tensor in model.tensors.items() if not name.startswith(_UNUSED)}
    is_drafter = config.architecture == DRAFTER_ARCHITECTURE
    finder = _Finder(config, unused, adds_one=config.architecture.startswith(("gemma", "qwen35")))
    body, table = finder.within("", "" if is_drafter else "model."), [config.count("vocab_size"), finder.hidden]
    if "token_embd.weight" in unused:
        body.add("token_embd.weight", "embed_tokens.weight", table)
    if "output.weight" in unused:
        finder.add("output.weight", "lm_head.weight", table)
    body.add_norm("output_norm", "norm", finder.hidden)
    kinds = config.get("layer_types") or []
    for index in range(config.count("num_hidden_layers")):
        layer = body.within(f"blk.{index}.", f"layers.{index}.")
        _add_layer(layer, is_linear=kinds[index : index + 1] == ["linear_attention"])
    if is_drafter:
        _add_drafter(body)
    if config.get("mtp_num_hidden_layers"):
        _add_mtp_head(finder)
    if unused:
        others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise TreespecError(
            f"{model.origin} holds the tensor {next(iter(unused))!r:.80}{others}, which treespec does not implement in "
            f"{config.architecture}. Use another GGUF file of this model, or its original checkpoint."
        )
    return finder.views


@dataclass(frozen=True)
class _Finder:
    """Moves tensors from `unused` to `views`. Its methods take names without the two prefixes."""

    config: TranslatedConfig
    unused: dict[str, GgufTensor]
    adds_one: bool  # the norms' weights are stored with the 1 that transformers adds when it runs
    stored_prefix: str = ""
    prefix: str = ""
    views: dict[str, TensorView] = field(default_factory=dict)

    @property
    def hidden(self) -> int:
        return self.config.count("hidden_size")

    def within(self, stored_prefix: str, prefix: str) -> "_Finder":
        return replace(self, stored_prefix=self.stored_prefix + stored_prefix, prefix=self.prefix + prefix)

    def has(self, stored: str) -> bool:
        return self.stored_prefix + stored in self.unused

    def take(self, stored: str, shape: list[int]) -> TensorView:
        """Return a view of a whole tensor, which must have this shape but for axes of length 1."""
        name, origin = self.stored_prefix + stored, self.config.origin
        if (tensor := self.unused.pop(name, None)) is None:
            raise TreespecError(f"{origin} lacks the tensor {name}. {USE_ANOTHER_FILE}")
        if not can_dequantize(tensor.type):
            raise TreespecError(
                f"In {origin}, the tensor {name} has the type {tensor.type.name}, which treespec cannot read. "
                + USE_A_COMMON_TYPE
            )
        is_alike = [size for size in tensor.shape if size > 1] == [size for size in shape if size > 1]
        if not is_alike or math.prod(shape[1:]) % tensor.type.block:
            raise TreespecError(
                f"In {origin}, the tensor {name} is {tensor.type.name} of the shape {tensor.shape}, where the metadata "
                f"implies {shape}. {USE_ANOTHER_FILE}"
            )
        return TensorView(tensor, shape, range(shape[0]))

    def take_stacked(self, fused: str, heights: Mapping[str, int], rest: Sequence[int]) -> list[TensorView]:
        """Return views of several tensors, which the file may hold one above the other as the tensor `fused`."""
        if not self.has(fused):
            return [self.take(stored, [height, *rest]) for stored, height in heights.items()]
        whole, ends = self.take(fused, [sum(heights.values()), *rest]), np.cumsum(list(heights.values()))
        return [whole.select(range(end - height, end)) for end, height in zip(ends, heights.values(), strict=True)]

    def put(self, name: str, view: TensorView) -> None:
        self.views[self.prefix + name] = view

    def add(self, stored: str, name: str, shape: list[int]) -> None:
        self.put(name, self.take(stored, shape))

    def add_matrix(self, stored: str, module: str, outputs: int, inputs: int, has_bias: bool = False) -> None:
        self.add(f"{stored}.weight", f"{module}.weight", [outputs, inputs])
        if has_bias:
            self.add(f"{stored}.bias", f"{module}.bias", [outputs])

    def add_norm(self, stored: str, module: str, size: int) -> None:
        view = self.take(f"{stored}.weight", [size])
        self.put(f"{module}.weight", replace(view, restore=lambda values: values - 1) if self.adds_one else view)


def _add_layer(layer: _Finder, is_linear: bool) -> None:
    architecture = layer.config.architecture
    norms = {"attn_norm": "input_layernorm"}
    if architecture.startswith(("gemma", "qwen35")):
        norms["post_attention_norm"] = "post_attention_layernorm"
    else:
        norms["ffn_norm"] = "post_attention_layernorm"
    if architecture.startswith("gemma"):
        norms |= {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
    for stored, module in norms.items():
        layer.add_norm(stored, module, layer.hidden)
    if is_linear:
        _add_linear_attention(layer.within("", "linear_attn."))
    else:
        _add_attention(layer.within("", "self_attn."))
    if architecture.endswith("moe"):
        _add_experts(layer.within("", "mlp."))
    else:
        _add_mlp(layer.within("", "mlp."), layer.config.count("intermediate_size"))


def _add_attention(layer: _Finder) -> None:
    config, architecture, size = layer.config, layer.config.architecture, layer.config.count("head_dim")
    queries, keys = config.count("num_attention_heads") * size, config.count("num_key_value_heads") * size
    has_bias = config.flag("attention_bias")
    layer.add_matrix("attn_output", "o_proj", layer.hidden, queries, has_bias)
    if architecture.startswith(("qwen3", "gemma3", DRAFTER_ARCHITECTURE)):
        layer.add_norm("attn_q_norm", "q_norm", size)
        layer.add_norm("attn_k_norm", "k_norm", size)
    if architecture == "phi3":
        layer.add_matrix("attn_qkv", "qkv_proj", queries + 2 * keys, layer.hidden)
        return
    heights = {"q": 2 * queries if architecture.startswith("qwen35") else queries, "k": keys, "v": keys}
    for suffix in ("weight", "bias") if has_bias or architecture == "qwen2" else ("weight",):
        stored = {f"attn_{part}.{suffix}": height for part, height in heights.items()}
        views = layer.take_stacked(f"attn_qkv.{suffix}", stored, [layer.hidden] if suffix == "weight" else [])
        for part, view in zip(heights, views, strict=True):
            if part != "v" and architecture in _INTERLEAVED_ROPE:
                if size % 2:
                    config.reject("head_dim", "even")
                view = view.select(np.arange(view.shape[0]).reshape(-1, size // 2, 2).swapaxes(1, 2).ravel())
            layer.put(f"{part}_proj.{suffix}", view)


def _add_linear_attention(layer: _Finder) -> None:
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


def _add_mlp(layer: _Finder, width: int, ending: str = "") -> None:
    has_bias = layer.config.flag("mlp_bias")
    if layer.config.architecture == "phi3":
        layer.add_matrix("ffn_up", "gate_up_proj", 2 * width, layer.hidden)
    else:
        layer.add_matrix(f"ffn_gate{ending}", "gate_proj", width, layer.hidden, has_bias)
        layer.add_matrix(f"ffn_up{ending}", "up_proj", width, layer.hidden, has_bias)
    layer.add_matrix(f"ffn_down{ending}", "down_proj", layer.hidden, width, has_bias)


def _add_experts(layer: _Finder) -> None:
    config, hidden = layer.config, layer.hidden
    count, width = config.count("num_experts"), config.count("moe_intermediate_size")
    layer.add_matrix("ffn_gate_inp", "gate", count, hidden)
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
    if config.architecture == "qwen35moe":
        layer.add_matrix("ffn_gate_inp_shexp", "shared_expert_gate", 1, hidden)
        _add_mlp(layer.within("", "shared_expert."), config.count("shared_expert_intermediate_size"), "_shexp")


def _add_mtp_head(model: _Finder) -> None:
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


def _add_drafter(drafter: _Finder) -> None:
    """Add what a block drafter has beyond a decoder's tensors."""
    config, hidden, vocab = drafter.config, drafter.hidden, drafter.config.count("vocab_size")
    drafter.add_matrix("fc", "fc", hidden, len(config.get("target_layer_ids")) * hidden)
    drafter.add_norm("enc.output_norm", "hidden_norm", hidden)
    if rank := config.get("markov_rank"):
        drafter.add_matrix("markov_w1", "markov_head.markov_w1", vocab, rank)
        drafter.add_matrix("markov_w2", "markov_head.markov_w2", vocab, rank)
    if not config.get("selector_rank"):
        return
    rank, kernel = config.count("selector_rank"), config.count("conv_kernel_size")
    drafter.add_matrix("selector_predecessor", "candidate_selector.predecessor_codebook", vocab, rank)
    drafter.add_matrix("selector_successor", "candidate_selector.successor_codebook", vocab, rank)
    drafter.add_matrix("selector_hidden", "candidate_selector.hidden_projection", rank, hidden)
    outputs = 2 * kernel * (hidden // config.count("conv_group_size"))
    for index in range(config.count("num_hidden_layers")):
        for stored, module in (("attn_conv", "attention_conv"), ("ffn_conv", "mlp_conv")):
            conv = drafter.within(f"blk.{index}.{stored}_", f"layers.{index}.{module}.")
            conv.add("base", "base_kernel", [2, kernel, hidden])
            conv.add_matrix("proj", "kernel_projection", outputs, hidden)
