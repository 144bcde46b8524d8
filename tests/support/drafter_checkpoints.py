"""Random block drafters in the published layouts, and their arithmetic spelled out in torch."""

import json

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from checkpoints import text_config

CONFIGS = {
    "dflash": {"architectures": ["DFlashDraftModel"]},
    "domino": {"architectures": ["DominoDraftModel"], "projector_type": "domino", "gru_hidden_dim": 24, "emb_dim": 64},
    "dspark": {"architectures": ["Qwen3DSparkModel"], "markov_rank": 64},
}


def make_drafter(folder, target, family, own_tables=False, **changes):
    """Write a random block drafter for the `target` checkpoint. Its attention sizes differ from every test target's."""
    sizes = text_config(target)
    hidden, vocab = sizes["hidden_size"], sizes["vocab_size"]
    config = {"hidden_size": hidden, "vocab_size": vocab, "num_target_layers": sizes["num_hidden_layers"]}
    config |= {"num_hidden_layers": 2, "intermediate_size": 128, "rope_theta": 300.0, "block_size": 5}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "mask_token_id": 7}
    config |= {"target_layer_ids": [0], **CONFIGS[family], **changes}
    shapes = {"fc": [hidden, len(config["target_layer_ids"]) * hidden], "hidden_norm": [hidden], "norm": [hidden]}
    matrices = {"q_proj": [128, hidden], "k_proj": [64, hidden], "v_proj": [64, hidden], "o_proj": [hidden, 128]}
    layer = {f"self_attn.{name}": shape for name, shape in (matrices | {"q_norm": [64], "k_norm": [64]}).items()}
    layer |= {"mlp.gate_proj": [128, hidden], "mlp.up_proj": [128, hidden], "mlp.down_proj": [hidden, 128]}
    layer |= {"input_layernorm": [hidden], "post_attention_layernorm": [hidden]}
    shapes |= {f"layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    if own_tables:
        shapes |= {"embed_tokens": [vocab, hidden], "lm_head": [vocab, hidden]}
    if family == "domino":
        shapes |= {"embed_proj.0": [64, hidden + 24], "embed_proj.2": [vocab, 64]}
    if config.get("markov_rank"):
        shapes |= {f"markov_head.markov_w{index}": [vocab, 64] for index in (1, 2)}
    shapes = {f"{name}.weight": shape for name, shape in shapes.items()}
    if family == "domino":
        shapes |= {"prefix_gru.weight_ih_l0": [72, hidden], "prefix_gru.weight_hh_l0": [72, 24]}
    if config.get("attention_bias"):
        shapes |= {f"layers.{at}.self_attn.{name}.bias": shape[:1] for at in (0, 1) for name, shape in matrices.items()}
    torch.manual_seed(1)
    folder.mkdir()
    tensors = {name: torch.randn(shape) * 0.15 + ("norm" in name) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class ReferenceDrafter:
    """A block drafter in plain torch, without a KV cache. `target` is a transformers model."""

    def __init__(self, folder, target):
        self.config, self.target = json.loads((folder / "config.json").read_text()), target
        self.tensors = load_file(folder / "model.safetensors")
        self.embedding = self.tensors.get("embed_tokens.weight", target.get_input_embeddings().weight)
        self.head = self.tensors.get("lm_head.weight", target.get_output_embeddings().weight)

    def linear(self, inputs, name):
        return inputs @ self.tensors[f"{name}.weight"].T + self.tensors.get(f"{name}.bias", 0)

    def norm(self, inputs, name):
        return rms_norm(inputs, inputs.shape[-1:], self.tensors[f"{name}.weight"], 1e-6)

    def heads(self, inputs, layer, kind, first):
        heads = self.linear(inputs, f"{layer}.self_attn.{kind}_proj").unflatten(1, (-1, 64)).transpose(0, 1)
        if kind == "v":
            return heads
        angles = torch.outer(torch.arange(first, first + len(inputs)), 300.0 ** -(torch.arange(32) / 32))
        rotated = torch.complex(*self.norm(heads, f"{layer}.self_attn.{kind}_norm").chunk(2, -1)) * (1j * angles).exp()
        return torch.cat([rotated.real, rotated.imag], -1)

    @torch.inference_mode()
    def hidden(self, text):
        """Return the hidden state at each depth of the block that starts with the text's last token."""
        config, start = self.config, len(text) - 1
        states = self.target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        target_states = torch.cat([states[layer + 1][0] for layer in config["target_layer_ids"]], 1)
        context = self.norm(self.linear(target_states, "fc"), "hidden_norm")
        block = self.embedding[[text[-1]] + [config["mask_token_id"]] * (config["block_size"] - 1)]
        for layer in ("layers.0", "layers.1"):
            normed = self.norm(block, f"{layer}.input_layernorm")
            keys, values = (self.heads(torch.cat([context, normed]), layer, kind, 0) for kind in "kv")
            attended = scaled_dot_product_attention(self.heads(normed, layer, "q", start), keys, values)
            block = block + self.linear(attended.transpose(0, 1).flatten(1), f"{layer}.self_attn.o_proj")
            normed = self.norm(block, f"{layer}.post_attention_layernorm")
            gate, up = (self.linear(normed, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
            block = block + self.linear(silu(gate) * up, f"{layer}.mlp.down_proj")
        return self.norm(block, "norm")[0 if config.get("shift_label") or "markov_rank" in config else 1 :]

    @torch.inference_mode()
    def logits(self, hidden, path):
        """Return the base and the corrected logits of the token after `path`, which begins with the root."""
        base, tensors = self.head @ hidden[len(path) - 1], self.tensors
        if self.config.get("markov_rank"):
            return base, base + tensors["markov_head.markov_w2.weight"] @ tensors["markov_head.markov_w1.weight"][
                path[-1]
            ]
        if "gru_hidden_dim" not in self.config or len(path) <= self.config.get("pure_draft_prefix_len", 0):
            return base, None
        gru = torch.nn.GRU(len(hidden[0]), 24, bias=False)
        gru.load_state_dict({name: tensors[f"prefix_gru.{name}"] for name in gru.state_dict()})
        mixed = self.linear(torch.cat([hidden[len(path) - 1], gru(self.embedding[path])[1][0]]), "embed_proj.0")
        return base, base + self.linear(silu(mixed), "embed_proj.2")
