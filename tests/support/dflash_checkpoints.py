"""Random DFlash 2 and sliding DFlash drafters, written and run by their authors' package, `dflash`."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from checkpoints import text_config

SLIDING, FULL = "sliding_attention", "full_attention"
_BACKBONE = {"model_type": "qwen3", "intermediate_size": 192, "num_attention_heads": 2, "num_key_value_heads": 1}
_BACKBONE |= {"head_dim": 64, "rope_theta": 300.0, "use_sliding_window": True, "sliding_window": 12}
_BLOCK = {"block_size": 5, "mask_token_id": 7, "target_layer_ids": [0, 1]}
_DFLASH2 = {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 64, "selector_top_k": 16}
SCALED = {"input_embedding_scale": 1.7, "output_multiplier": 0.6, "final_logit_softcapping": 4.0}


def make_dflash2(folder, target, settings=(), **changes):
    """Write a DFlash 2 drafter, whose layers slide and are not causal, as in the published ones.

    `settings`, such as SCALED, override values of its dflash_config, and `changes` those of the rest of its config.
    """
    config = {"architectures": ["DFlash2DraftModel"], "layer_types": [SLIDING, SLIDING], "is_causal": False}
    return _write(folder, target, config | changes, _DFLASH2 | dict(settings))


def make_sliding_dflash(folder, target, settings=(), **changes):
    """Write a DFlash drafter with a causal sliding layer and a full one that is not causal."""
    config = {"architectures": ["DFlashDraftModel"], "layer_types": [SLIDING, FULL]}
    return _write(folder, target, config | changes, dict(settings))


def authors_class(config):
    # It is in no extra, since its pins, which only its own benchmarks need, would hold back huggingface_hub.
    module = pytest.importorskip("dflash.model", reason="needs `pip install --no-deps dflash==0.1.0`")
    return getattr(module, config["architectures"][0])


def published_tensors(model):
    """Return a drafter's tensors under their published names."""
    return {name.replace("codebook.weight", "codebook"): tensor for name, tensor in model.state_dict().items()}


def _write(folder, target, changes, settings):
    sizes = text_config(target)
    config = {key: sizes[key] for key in ("hidden_size", "vocab_size", "max_position_embeddings")} | _BACKBONE | changes
    config |= {"num_target_layers": sizes["num_hidden_layers"], "num_hidden_layers": len(config["layer_types"])}
    config["dflash_config"] = _BLOCK | settings
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(1)
    tensors = published_tensors(authors_class(config)(transformers.Qwen3Config.from_pretrained(folder)))
    for name, tensor in tensors.items():
        if "base_kernel" in name:
            tensor.normal_(0.5, 0.3)
        elif "kernel_projection" in name:
            tensor.normal_(0, 0.3 * tensor.shape[-1] ** -0.5)
        elif "codebook" in name:
            tensor.normal_(0, 0.3)
        else:
            tensor.normal_(1 if "norm" in name else 0, 0.15 if tensor.ndim == 1 else tensor.shape[-1] ** -0.5)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


class ReferenceDflash:
    """A drafter as `dflash` runs it, without a KV cache. Its methods are those of ReferenceDrafter."""

    def __init__(self, folder, target):
        self.config, self.target = json.loads((folder / "config.json").read_text()), target
        self.model = authors_class(self.config).from_pretrained(folder, dtype=torch.float32).eval()

    @torch.inference_mode()
    def hidden(self, text):
        """Return the hidden state at each depth of the block that starts with the text's last token."""
        model, scale = self.model, self.config["dflash_config"].get("input_embedding_scale", 1)
        states = self.target(torch.tensor([text[:-1]]), output_hidden_states=True, use_cache=False).hidden_states
        block = [text[-1]] + [model.mask_token_id] * (model.block_size - 1)
        return model(
            position_ids=torch.arange(len(text) - 1 + len(block))[None],
            noise_embedding=self.target.get_input_embeddings().weight[block][None] * scale,
            target_hidden=torch.cat([states[layer + 1] for layer in model.target_layer_ids], -1),
        )[0, 1:]

    @torch.inference_mode()
    def logits(self, hidden, path):
        """Return the base logits of the token after `path`, which begins with the root, and the selector's scores.

        A token that is no candidate scores minus infinity. Without a selector, the scores are None.
        """
        state = hidden[len(path) - 1]
        base = self.model.compute_logits(state, self.target.get_output_embeddings())
        if not (selector := getattr(self.model, "candidate_selector", None)):
            return base, None
        gated = selector.predecessor_codebook.weight[path[-1]] * selector.hidden_projection(state)
        scores = base + selector.successor_codebook.weight @ gated
        scores = scores.masked_fill(base < base.topk(selector.top_k).values[-1], -torch.inf)
        # The package gives out only the softmax of the scores, which must be that of these.
        _, ids, shares = selector.select(state[None, None], base[None, None], torch.tensor(path[-1:]), 1.0)
        torch.testing.assert_close(scores.softmax(0)[ids[0, 0]], shares[0, 0])
        return base, scores
