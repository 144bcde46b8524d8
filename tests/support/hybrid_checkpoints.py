"""Tiny random checkpoints of Qwen3.5's architecture, and their MTP head computed by transformers' own modules."""

import torch
import transformers
from safetensors.torch import save_file
from transformers.modeling_layers import MtpModel

from byte_text import BOS, EOS
from checkpoints import write_byte_tokenizer

LINEAR, FULL = "linear_attention", "full_attention"
# No two sizes that could be confused are equal, and every matrix suits the GPU kernels.
SIZES = {
    "vocab_size": 258,
    "hidden_size": 128,
    "layer_types": [LINEAR, FULL, LINEAR, FULL],  # MtpModel needs the last to be full
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 1024,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
DENSE = {"intermediate_size": 192}
MOE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 192}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 4}
# The checkpoint's names for the modules of transformers' MtpLayer.
_MTP_MODULES = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "mtp_block": "layers.0",
    "post_norm": "norm",
}


def make_hybrid(folder, moe=False, mtp=False, tied=False, vision=False, dtype=torch.float32, seed=0, **changes):
    """Write a tiny random checkpoint with a byte tokenizer. `changes` override values of its text config.

    With `vision` it has the published form, with a text_config and a vision tower.
    """
    family, values = "qwen3_5_moe" if moe else "qwen3_5", SIZES | (MOE if moe else DENSE) | changes
    values |= {"num_hidden_layers": len(values["layer_types"]), "mtp_num_hidden_layers": 1, "tie_word_embeddings": tied}
    torch.manual_seed(seed)
    if vision:
        tower = _VISION | {"out_hidden_size": values["hidden_size"]}
        config = transformers.AutoConfig.for_model(
            family, text_config=values, vision_config=tower, tie_word_embeddings=tied
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        config = transformers.AutoConfig.for_model(f"{family}_text", **values)
        model = transformers.AutoModelForCausalLM.from_config(config)
    _randomize(model)
    tensors = {name: tensor for name, tensor in model.state_dict().items() if not (tied and name == "lm_head.weight")}
    if mtp:
        _randomize(layer := new_mtp_model(model).layers[0])
        tensors |= mtp_tensors(layer)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    tensors = {name: tensor.to(dtype).contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return write_byte_tokenizer(folder)


@torch.no_grad()
def _randomize(module):
    """Draw every parameter. Under transformers' own initialization, the state forgets a token at once."""
    for name, parameter in module.named_parameters():
        if name.endswith("A_log"):
            parameter.copy_(torch.linspace(-5, 0, len(parameter))[torch.randperm(len(parameter))])
        elif name.endswith("dt_bias"):
            parameter.normal_(-1, 0.3)
        elif "conv1d" in name:
            parameter.normal_(0, 0.5)
        elif parameter.ndim == 1:
            parameter.normal_(1 if "linear_attn.norm" in name else 0, 0.15)
        else:
            parameter.normal_(0, 0.15 if "embed_tokens" in name or "lm_head" in name else parameter.shape[-1] ** -0.5)


def new_mtp_model(model):
    """Return transformers' MtpModel for a model, with new weights in its one layer, `.layers[0]`."""
    _declare_mtp_layer(model)
    return MtpModel(model, 1)


def mtp_tensors(layer):
    """Return the weights of an MtpLayer under the names that checkpoints give them."""
    parts = ((*name.split(".", 1), tensor) for name, tensor in layer.state_dict().items())
    return {f"mtp.{_MTP_MODULES[module]}.{rest}": tensor for module, rest, tensor in parts}


def _declare_mtp_layer(model):
    config = model.config.get_text_config()
    config.num_mtp_layers, config.mtp_layer_types = 1, [FULL]


class ReferenceMtp:
    """A checkpoint's MTP head, loaded and run by transformers without a cache. `target` is its `reference_model`."""

    def __init__(self, target):
        _declare_mtp_layer(target)
        self.target, self.head = target, MtpModel.from_pretrained(target).eval()

    @torch.inference_mode()
    def logits(self, text, path=()):
        """Return the logits of the token after `text`, and then of the token after each drafted token of `path`.

        The text's last token is the root, which the target has not seen. The result is [1 + len(path), vocab].
        """
        ids = torch.tensor([[*text, *path]])
        hidden = self.target.get_decoder()(ids[:, : len(text) - 1], use_cache=False).last_hidden_state
        for end in range(len(text), ids.shape[1] + 1):
            outputs = self.head.forward_layer(0, hidden, torch.arange(1, end)[None], None, input_ids=ids[:, 1:end])
            hidden = torch.cat([hidden, outputs[:, -1:]], 1)
        return self.target.lm_head(hidden[0, len(text) - 1 :]).numpy()
