"""Tiny random checkpoints of Gemma 4's assistant, and their logits computed by transformers' own class."""

import numpy as np
import torch
import transformers

from checkpoints import text_config
from gemma4_checkpoints import FULL, SLIDING, randomize_gemma4

ORDERED = {"use_ordered_embeddings": True, "num_centroids": 6, "centroid_intermediate_top_k": 2}  # for 258 tokens
UNSCORED = -1e30  # the logit of a token outside the best clusters

_SIZES = {"hidden_size": 64, "intermediate_size": 128, "layer_types": [SLIDING, SLIDING, FULL]}
_SAME = ("vocab_size", "sliding_window", "num_attention_heads", "num_key_value_heads", "head_dim", "attention_k_eq_v")


def make_assistant(folder, target, text=(), seed=1, **changes):
    """Write an assistant for the Gemma 4 in the folder `target`. It has the unified class if that does.

    `changes` override values of its config, as ORDERED does, and `text` those of its text config.
    """
    outer = text_config(target)
    values = {key: outer[key] for key in _SAME} | _SIZES | dict(text)
    layers, full = len(values["layer_types"]), outer["per_layer_config"][max(outer["per_layer_config"], key=int)]
    values |= {"model_type": outer["model_type"], "num_hidden_layers": layers, "pad_token_id": None}
    values |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    values["per_layer_config"] = {index: full for index, kind in enumerate(values["layer_types"]) if kind == FULL}
    family = outer["model_type"].replace("_text", "_assistant")
    config = transformers.AutoConfig.for_model(
        family, text_config=values, backbone_hidden_size=outer["hidden_size"], **changes
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    clusters, model.masked_embedding = model.masked_embedding, None
    randomize_gemma4(model)
    for layer in model.model.layers:  # or each step would multiply the rounding errors of the one before
        layer.post_attention_layernorm.weight.data *= 0.4
        layer.post_feedforward_layernorm.weight.data *= 0.4
    if clusters:
        clusters.centroids.weight.data.normal_()
        clusters.token_ordering.copy_(torch.randperm(outer["vocab_size"]))
    model.masked_embedding = clusters
    model.save_pretrained(folder)
    return folder


class ReferenceAssistant:
    """An assistant, loaded and run by transformers. `target` is its model's `reference_model`."""

    def __init__(self, target, folder):
        self.target = target
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").float()
        self.window, clusters = self.model.config.text_config.sliding_window, self.model.masked_embedding
        self.token_ids = clusters.token_ordering.numpy() if clusters else np.arange(self.model.vocab_size)

    @torch.inference_mode()
    def logits(self, text, path=()):
        """Do what `ReferenceMtp.logits` does, but with a column for each of `token_ids`."""
        seen = self.target.get_decoder()(torch.tensor([text[:-1]]), use_cache=False, return_shared_kv_states=True)
        # The root's window includes the root, which has no key.
        shared = {**seen.shared_kv_states}
        shared[SLIDING] = tuple(each[:, :, 1 - self.window :] for each in shared[SLIDING])
        hidden, position, rows = seen.last_hidden_state[:, -1:], torch.tensor([[len(text) - 1]]), []
        for token in (text[-1], *path):
            inputs = torch.cat([self.target.get_input_embeddings()(torch.tensor([[token]])), hidden], -1)
            output = self.model(inputs_embeds=inputs, position_ids=position, shared_kv_states=shared)
            hidden, row = output.last_hidden_state, output.logits[0, 0].numpy()
            rows.append(np.where(row == row.min(), UNSCORED, row) if self.model.masked_embedding else row)
        return np.array(rows, np.float32)[:, self.token_ids]
