"""The trainable block drafter: DFlash's backbone and Domino's correction head, run on many blocks at once.

A block starts at an anchor, a token of the text from which the drafter predicts the next ones. Parameters have the
names that the published checkpoints give them.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu


def _make_linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class FloatRmsNorm(nn.RMSNorm):
    """An RMSNorm that runs in float32 under autocast too."""

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs.float())


class Attention(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        hidden, self._head_dim, self._theta = config["hidden_size"], config["head_dim"], config["rope_theta"]
        queries, keys = config["num_attention_heads"] * self._head_dim, config["num_key_value_heads"] * self._head_dim
        self.q_proj = _make_linear(hidden, queries)
        self.k_proj = _make_linear(hidden, keys)
        self.v_proj = _make_linear(hidden, keys)
        self.o_proj = _make_linear(queries, hidden)
        self.q_norm, self.k_norm = (FloatRmsNorm(self._head_dim, config["rms_norm_eps"]) for _ in range(2))

    def forward(self, blocks: Tensor, positions: Tensor, context: Tensor) -> Tensor:
        """Attend from each token to its whole block, and to the context before the block's first position.

        The einsum indices are: b batch, a anchor, r and s tokens of a block, t context token, k KV head, g query head
        within its group, and d channel.
        """
        context_positions = torch.arange(context.shape[1], device=context.device)
        keys, values = self._project_kv(context, context_positions)
        block_keys, block_values = self._project_kv(blocks, positions)
        queries = self._apply_rope(self.q_norm(self._split_heads(self.q_proj(blocks))), positions)
        queries = (queries * self._head_dim**-0.5).unflatten(3, (keys.shape[2], -1))
        is_later = (context_positions >= positions[..., :1])[:, None, :, None, None]
        on_context = torch.einsum("barkgd,btkd->bkargt", queries, keys).masked_fill(is_later, -torch.inf)
        on_block = torch.einsum("barkgd,baskd->bkargs", queries, block_keys)
        weights = torch.cat([on_context, on_block], dim=-1).softmax(-1)
        on_context, on_block = weights.split([on_context.shape[-1], on_block.shape[-1]], dim=-1)
        from_context = torch.einsum("bkargt,btkd->barkgd", on_context, values)
        from_block = torch.einsum("bkargs,baskd->barkgd", on_block, block_values)
        return self.o_proj((from_context + from_block).flatten(3))

    def _project_kv(self, inputs: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        keys = self._apply_rope(self.k_norm(self._split_heads(self.k_proj(inputs))), positions)
        return keys, self._split_heads(self.v_proj(inputs))

    def _split_heads(self, packed: Tensor) -> Tensor:
        return packed.unflatten(-1, (-1, self._head_dim))

    def _apply_rope(self, heads: Tensor, positions: Tensor) -> Tensor:
        frequencies = self._theta ** -(torch.arange(0, self._head_dim, 2, device=heads.device) / self._head_dim)
        angles, (first, second) = positions[..., None, None] * frequencies, heads.chunk(2, dim=-1)
        cosines, sines = angles.cos(), angles.sin()
        return torch.cat([first * cosines - second * sines, second * cosines + first * sines], dim=-1)


class Layer(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        hidden, intermediate = config["hidden_size"], config["intermediate_size"]
        self.input_layernorm, self.post_attention_layernorm = (
            FloatRmsNorm(hidden, config["rms_norm_eps"]) for _ in range(2)
        )
        self.self_attn = Attention(config)
        self.mlp = nn.ModuleDict(
            {
                "gate_proj": _make_linear(hidden, intermediate),
                "up_proj": _make_linear(hidden, intermediate),
                "down_proj": _make_linear(intermediate, hidden),
            }
        )

    def forward(self, blocks: Tensor, positions: Tensor, context: Tensor) -> Tensor:
        blocks = blocks + self.self_attn(self.input_layernorm(blocks), positions, context)
        normed, mlp = self.post_attention_layernorm(blocks), self.mlp
        return blocks + mlp["down_proj"](silu(mlp["gate_proj"](normed)) * mlp["up_proj"](normed))


class TrainableDrafter(nn.Module):
    """A DFlash or Domino drafter. It uses the target model's embedding and output head, which are passed in."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        settings, hidden = config["dflash_config"], config["hidden_size"]
        self.target_layers, self.mask_token = settings["target_layer_ids"], settings["mask_token_id"]
        self.block_size = config["block_size"]
        self.has_head = "projector_type" in settings
        self.depth = self.block_size - (not self.has_head)  # without the head, the anchor's position predicts nothing
        self.fc = _make_linear(len(self.target_layers) * hidden, hidden)
        self.hidden_norm, self.norm = (FloatRmsNorm(hidden, config["rms_norm_eps"]) for _ in range(2))
        self.layers = nn.ModuleList(Layer(config) for _ in range(config["num_hidden_layers"]))
        # One scale for each target layer, since deep layers' hidden states are far larger than early ones'.
        # `to_checkpoint` folds the scales into `fc`. The name is a key of the saved training state.
        self.tap_scales = nn.Buffer(torch.ones(len(self.target_layers), 1))
        if self.has_head:
            state, rank = settings["gru_hidden_dim"], settings["emb_dim"]
            self.prefix_gru = nn.GRU(hidden, state, bias=False, batch_first=True)
            self.embed_proj = nn.Sequential(
                _make_linear(hidden + state, rank), nn.SiLU(), _make_linear(rank, config["vocab_size"])
            )

    @torch.no_grad()
    def initialize_from_target(self, target_states: Tensor, head: Tensor) -> None:
        """Fit the initial scales to the target hidden states, and start the readout from the target's output head."""
        self.tap_scales.copy_(
            1 / target_states.float().square().mean(-1).sqrt().median(0).values[:, None].clamp(min=1e-6)
        )
        centred = head.float() - head.float().mean(0)
        self.norm.weight.fill_(1 / centred.norm(dim=1).mean())
        for layer in self.layers:
            layer.self_attn.o_proj.weight.mul_(0.1)
            layer.mlp["down_proj"].weight.mul_(0.1)
        if self.has_head:
            readout = self.embed_proj[2].weight
            projected = centred @ torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -readout.shape[1] :]
            readout.copy_(2 * projected / projected.norm(dim=1).mean())

    def forward(self, target_states: Tensor, anchors: Tensor, paths: Tensor, embedding: Tensor, columns: Tensor) -> Any:
        """Return hidden states [batch, anchors, depth, hidden], and the logit corrections for the ids in `columns`.

        The hidden states are for the target model's output head. `paths` holds each anchor's token and the true tokens
        after it. The corrections are zero at the first depth, and None for a drafter without a correction head.
        """
        context = self.hidden_norm(self.fc((target_states * self.tap_scales).flatten(2)))
        offsets = torch.arange(self.block_size, device=anchors.device)
        blocks = embedding[torch.where(offsets == 0, paths[..., :1], self.mask_token)].float()
        for layer in self.layers:
            blocks = layer(blocks, anchors[..., None] + offsets, context)
        hidden = self.norm(blocks[:, :, -self.depth :])
        if not self.has_head:
            return hidden, None
        with torch.autocast(anchors.device.type, enabled=False):  # autocast would run a GPU's GRU in fp16
            states = self.prefix_gru(embedding[paths].float().flatten(0, 1))[0].unflatten(0, anchors.shape)
        features = self.embed_proj[:2](torch.cat([hidden, states], dim=-1)) * (offsets > 0)[:, None]
        return hidden, features @ self.embed_proj[2].weight[columns].T

    def to_checkpoint(self) -> dict[str, Tensor]:
        """Return the weights in the layout of the published checkpoints, in bfloat16."""
        tensors = dict(self.state_dict())
        scales = tensors.pop("tap_scales")
        tensors["fc.weight"] = (tensors["fc.weight"].unflatten(1, (len(scales), -1)) * scales).flatten(1)
        return {name: tensor.to("cpu", torch.bfloat16).contiguous() for name, tensor in tensors.items()}
