"""Tiny random EAGLE-3 checkpoints in both layouts, and their logits computed with transformers' Llama modules."""

import json
import zlib

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from checkpoints import edit_tensors, make_checkpoint, text_config, write_checkpoint

TAPS = "eagle_aux_hidden_state_layer_ids"
DRAFT_VOCAB = 96
# The drafter's layer. Every matrix suits the GPU kernels.
LAYER = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "intermediate_size": 320,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 2048,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e4},
}
SLIDING = {"layer_types": ["sliding_attention"], "sliding_window": 12, "use_sliding_window": True}
# Arguments of `make_eagle3` for `make_deep_target`'s model. tests/data/eagle3.npz has speculators' logits of each.
VARIANTS = {
    "plain": {},
    "qwen3": {
        "layer": {"model_type": "qwen3", "attention_bias": True, "hidden_act": "gelu_pytorch_tanh"},
        "norm_before_residual": True,
        "norm_before_fc": True,
        "embedding": "own",
        TAPS: [0, 3, 5, 8],
    },
    "sliding": {"layer": SLIDING, "fc_norm": True, "norm_output": True, "embedding": "copy", TAPS: [1, 6]},
    "whole": {"draft_vocab_size": 258, TAPS: [7]},
}


def draw(name, shape, seed=0):
    """Draw a tensor from its name, so that its values depend on no library's order of initialization."""
    values = np.random.RandomState(zlib.crc32(name.encode()) ^ seed).standard_normal(shape)
    if len(shape) == 1:
        values = 0.2 * values + ("bias" not in name)
    else:
        values *= 0.15 if "embed_tokens" in name or "lm_head" in name else shape[-1] ** -0.5
    return torch.tensor(values, dtype=torch.float32)


def make_deep_target(folder):
    """Write a tiny Llama of eight layers, which is enough for EAGLE-3's default taps."""
    make_checkpoint(folder, num_hidden_layers=8, hidden_size=128, head_dim=64, max_position_embeddings=1024)
    edit_tensors(
        folder, lambda tensors: tensors.update({name: draw(name, each.shape) for name, each in tensors.items()})
    )
    return folder


def make_eagle3(folder, target, authors=False, layer=(), embedding=None, seed=1, **changes):
    """Write a drafter for the checkpoint in the folder `target`. Name TAPS for one of fewer than seven layers.

    `layer` and `changes` override values of the config. Both layouts get the same drafter from the same arguments, in
    which TAPS count inputs. `embedding` is None to store no table, "copy" for the target's, or "own".
    """
    sizes = text_config(target)
    layer = LAYER | {key: sizes[key] for key in ("hidden_size", "vocab_size")} | dict(layer)
    own = {"draft_vocab_size": DRAFT_VOCAB} | changes
    if layer["hidden_size"] != sizes["hidden_size"]:
        own["target_hidden_size"] = sizes["hidden_size"]
    shapes = _list_shapes(layer, own) | ({"embed_tokens.weight": [layer["vocab_size"], layer["hidden_size"]]})
    tensors = {name: draw(name, shape, seed) for name, shape in shapes.items()}
    if embedding != "own":
        del tensors["embed_tokens.weight"]
    if embedding == "copy":
        stored = load_file(target / "model.safetensors")
        tensors["embed_tokens.weight"] = next(stored[name] for name in stored if name.endswith("embed_tokens.weight"))
    if (rows := own["draft_vocab_size"]) < layer["vocab_size"]:
        tokens = torch.tensor(np.sort(np.random.RandomState(seed).permutation(layer["vocab_size"])[:rows]))
        tensors |= {"d2t": tokens - torch.arange(rows), "t2d": torch.isin(torch.arange(layer["vocab_size"]), tokens)}
    if authors:
        tensors = {name.replace("layers.0.", "midlayer."): each for name, each in tensors.items()}
        if taps := own.pop(TAPS, None):
            own["eagle_config"] = {TAPS: [tap - 1 for tap in taps], "use_aux_hidden_state": True}
        config = {"architectures": ["LlamaForCausalLMEagle3"], **layer, **own}
    else:
        proposal = {"proposal_type": "greedy", "speculative_tokens": 3}
        settings = {"algorithm": "eagle3", "default_proposal_method": "greedy", "proposal_methods": [proposal]}
        settings["verifier"] = {"name_or_path": str(target), "architectures": ["LlamaForCausalLM"]}
        config = {"architectures": ["Eagle3DraftModel"], "speculators_model_type": "eagle3", **own}
        config |= {"speculators_config": settings, "transformer_layer_config": layer}
    return write_checkpoint(folder, config, tensors)


def _list_shapes(layer, own):
    hidden, width, size = layer["hidden_size"], layer["intermediate_size"], layer["head_dim"]
    queries, keys = layer["num_attention_heads"] * size, layer["num_key_value_heads"] * size
    taps, tap_width = len(own.get(TAPS) or range(3)), own.get("target_hidden_size", hidden)
    attention = {"q": [queries, 2 * hidden], "k": [keys, 2 * hidden], "v": [keys, 2 * hidden], "o": [hidden, queries]}
    inner = {f"self_attn.{name}_proj": shape for name, shape in attention.items()}
    inner |= {"mlp.gate_proj": [width, hidden], "mlp.up_proj": [width, hidden], "mlp.down_proj": [hidden, width]}
    inner |= {name: [hidden] for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")}
    inner |= {f"self_attn.{name}_norm": [size] for name in "qk" if layer["model_type"] == "qwen3"}
    modules = {f"layers.0.{name}": shape for name, shape in inner.items()}
    modules |= {"fc": [hidden, taps * tap_width], "norm": [hidden], "lm_head": [own["draft_vocab_size"], hidden]}
    modules |= {f"fc_norm.{tap}": [tap_width] for tap in range(taps) if own.get("fc_norm")}
    modules |= {"input_norm": [taps * tap_width]} if own.get("norm_before_fc") else {}
    biases = {f"layers.0.self_attn.{name}_proj.bias": shape[:1] for name, shape in attention.items()}
    return {f"{name}.weight": shape for name, shape in modules.items()} | (
        biases if layer.get("attention_bias") else {}
    )


@torch.inference_mode()
def layer_inputs(target, ids, taps):
    """Concatenate these layers' inputs for a text. That of the layer after the last is the final norm's input."""
    decoder, last = target.get_decoder(), []
    with decoder.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0])):
        states = decoder(torch.tensor([ids]), use_cache=False, output_hidden_states=True).hidden_states
    return torch.cat([[*states[:-1], *last][tap] for tap in taps], -1)


class ReferenceEagle3:
    """A drafter in speculators' layout, run without a cache. `target` is its model's `reference_model`."""

    def __init__(self, target, folder):
        self.target, self.config = target, json.loads((folder / "config.json").read_text())
        self.tensors, depth = load_file(folder / "model.safetensors"), len(target.get_decoder().layers)
        self.taps = self.config.get(TAPS) or [2, depth // 2, depth - 3]
        rows = self.config["draft_vocab_size"]
        self.token_ids = (torch.arange(rows) + self.tensors.get("d2t", 0)).numpy()  # of the logits' columns
        values = self.config["transformer_layer_config"]
        self.window, self.epsilon = values.get("sliding_window"), values["rms_norm_eps"]
        config = transformers.AutoConfig.for_model(**{key: values[key] for key in values.keys() - SLIDING.keys()})
        model = transformers.AutoModel.from_config(config, attn_implementation="eager")
        self.layer, self.rope = model.layers[0], model.rotary_emb
        for name, parameter in self.layer.named_parameters():
            parameter.data = self.tensors[f"layers.0.{name}"]

    def _norm(self, values, name):
        return LlamaRMSNorm(values.shape[-1], self.epsilon)(values) * self.tensors[f"{name}.weight"]

    @torch.inference_mode()
    def logits(self, text, path=()):
        """Do what `ReferenceMtp.logits` does, but with a column for each of `token_ids`."""
        config, layer, ids = self.config, self.layer, torch.tensor([[*text, *path]])
        taps = layer_inputs(self.target, text[:-1], self.taps)
        if config.get("norm_before_fc"):
            taps = self._norm(taps, "input_norm")
        if config.get("fc_norm"):
            parts = enumerate(taps.chunk(len(self.taps), -1))
            taps = torch.cat([self._norm(part, f"fc_norm.{index}") for index, part in parts], -1)
        table = self.tensors.get("embed_tokens.weight", self.target.get_input_embeddings().weight)
        hidden, logits = taps @ self.tensors["fc.weight"].T, []
        for end in range(len(text), ids.shape[1] + 1):
            normed, positions = self._norm(hidden, "layers.0.hidden_norm"), torch.arange(1, end)
            inputs = torch.cat([layer.input_layernorm(table[ids[:, 1:end]]), normed], -1)
            # Only the last row is used, so all share its mask. It has the root's window.
            mask = torch.where(positions > len(text) - 1 - (self.window or end), 0, -torch.inf)
            attended, _ = layer.self_attn(inputs, self.rope(inputs, positions[None]), mask[None, None, None])
            output = ((normed if config.get("norm_before_residual") else hidden) + attended)[:, -1:]
            output = output + layer.mlp(layer.post_attention_layernorm(output))
            logits.append(self._norm(output, "norm")[0, 0] @ self.tensors["lm_head.weight"].T)
            hidden = torch.cat([hidden, self._norm(output, "norm") if config.get("norm_output") else output], 1)
        return torch.stack(logits).numpy()
