"""DFlash's backbone and Domino's head, for many blocks of a text at once. Parameters have their published names."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Norm(nn.RMSNorm):
    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs.float())


class Attention(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        hidden, self._size, self._theta = config["hidden_size"], config["head_dim"], config["rope_theta"]
        queries, keys = config["num_attention_heads"] * self._size, config["num_key_value_heads"] * self._size
        self.q_proj, self.k_proj, self.v_proj = _linear(hidden, queries), _linear(hidden, keys), _linear(hidden, keys)
        self.o_proj = _linear(queries, hidden)
        self.q_norm, self.k_norm = (Norm(self._size, config["rms_norm_eps"]) for _ in range(2))

    def forward(self, blocks: Tensor, positions: Tensor, context: Tensor) -> Tensor:
        """A row sees its own block, and the context before the block's first position.

        In the sums: b batch, a anchor, r and s rows of a block, t context, k key head, g head of its group, d channel.
        """
        places = torch.arange(context.shape[1], device=context.device)
        (keys, values), (own_keys, own_values) = (
            self._keys_and_values(context, places),
            self._keys_and_values(blocks, positions),
        )
        queries = self._rotated(self.q_norm(self._heads(self.q_proj(blocks))), positions) * self._size**-0.5
        queries = queries.unflatten(3, (keys.shape[2], -1))
        is_later = (places >= positions[..., :1])[:, None, :, None, None]
        far = torch.einsum("barkgd,btkd->bkargt", queries, keys).masked_fill(is_later, -torch.inf)
        near = torch.einsum("barkgd,baskd->bkargs", queries, own_keys)
        far, near = torch.cat([far, near], dim=-1).softmax(-1).split([far.shape[-1], near.shape[-1]], dim=-1)
        attended = torch.einsum("bkargt,btkd->barkgd", far, values) + torch.einsum(
            "bkargs,baskd->barkgd", near, own_values
        )
        return self.o_proj(attended.flatten(3))

    def _keys_and_values(self, inputs: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self._rotated(self.k_norm(self._heads(self.k_proj(inputs))), positions), self._heads(self.v_proj(inputs))

    def _heads(self, packed: Tensor) -> Tensor:
        return packed.unflatten(-1, (-1, self._size))

    def _rotated(self, heads: Tensor, positions: Tensor) -> Tensor:
        frequencies = self._theta ** -(torch.arange(0, self._size, 2, device=heads.device) / self._size)
        angles, (first, second) = positions[..., None, None] * frequencies, heads.chunk(2, dim=-1)
        cosines, sines = angles.cos(), angles.sin()
        return torch.cat([first * cosines - second * sines, second * cosines + first * sines], dim=-1)


class Layer(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        hidden, wide = config["hidden_size"], config["intermediate_size"]
        self.input_layernorm, self.post_attention_layernorm = (Norm(hidden, config["rms_norm_eps"]) for _ in range(2))
        self.self_attn = Attention(config)
        self.mlp = nn.ModuleDict(
            {"gate_proj": _linear(hidden, wide), "up_proj": _linear(hidden, wide), "down_proj": _linear(wide, hidden)}
        )

    def forward(self, blocks: Tensor, positions: Tensor, context: Tensor) -> Tensor:
        blocks = blocks + self.self_attn(self.input_layernorm(blocks), positions, context)
        normed, mlp = self.post_attention_layernorm(blocks), self.mlp
        return blocks + mlp["down_proj"](silu(mlp["gate_proj"](normed)) * mlp["up_proj"](normed))


class DraftNetwork(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        own, hidden = config["dflash_config"], config["hidden_size"]
        self.taps, self.mask_token, self.rows = own["target_layer_ids"], own["mask_token_id"], config["block_size"]
        self.has_head = "projector_type" in own
        self.depth = self.rows - (not self.has_head)  # without the head, the anchor's row guesses nothing
        self.fc = _linear(len(self.taps) * hidden, hidden)
        self.hidden_norm, self.norm = (Norm(hidden, config["rms_norm_eps"]) for _ in range(2))
        self.layers = nn.ModuleList(Layer(config) for _ in range(config["num_hidden_layers"]))
        # Deep layers' states are far larger than early ones'. The published `fc` has these multiplied in.
        self.tap_scales = nn.Buffer(torch.ones(len(self.taps), 1))
        if self.has_head:
            state, rank = own["gru_hidden_dim"], own["emb_dim"]
            self.prefix_gru = nn.GRU(hidden, state, bias=False, batch_first=True)
            self.embed_proj = nn.Sequential(
                _linear(hidden + state, rank), nn.SiLU(), _linear(rank, config["vocab_size"])
            )

    @torch.no_grad()
    def adapt(self, taps: Tensor, head: Tensor) -> None:
        """Start from the target's scales, and from what its head knows about which tokens are alike."""
        self.tap_scales.copy_(1 / taps.float().square().mean(-1).sqrt().median(0).values[:, None].clamp(min=1e-6))
        centred = head.float() - head.float().mean(0)
        self.norm.weight.fill_(1 / centred.norm(dim=1).mean())
        for layer in self.layers:
            layer.self_attn.o_proj.weight.mul_(0.1)
            layer.mlp["down_proj"].weight.mul_(0.1)
        if self.has_head:
            readout = self.embed_proj[2].weight
            projected = centred @ torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -readout.shape[1] :]
            readout.copy_(2 * projected / projected.norm(dim=1).mean())

    def forward(self, taps: Tensor, anchors: Tensor, paths: Tensor, embedding: Tensor, columns: Tensor) -> Any:
        """The states for the target's head, [batch, anchors, depth, hidden], and the corrections of `columns`.

        `paths` are each anchor's token and the true ones after it. The first depth has no correction.
        """
        context = self.hidden_norm(self.fc((taps * self.tap_scales).flatten(2)))
        offsets = torch.arange(self.rows, device=anchors.device)
        blocks = embedding[torch.where(offsets == 0, paths[..., :1], self.mask_token)].float()
        for layer in self.layers:
            blocks = layer(blocks, anchors[..., None] + offsets, context)
        hidden = self.norm(blocks[:, :, -self.depth :])
        if not self.has_head:
            return hidden, None
        with torch.autocast(anchors.device.type, enabled=False):  # a GPU would run it in fp16, whatever was asked for
            states = self.prefix_gru(embedding[paths].float().flatten(0, 1))[0].unflatten(0, anchors.shape)
        features = self.embed_proj[:2](torch.cat([hidden, states], dim=-1)) * (offsets > 0)[:, None]
        return hidden, features @ self.embed_proj[2].weight[columns].T

    def published(self) -> dict[str, Tensor]:
        tensors = dict(self.state_dict())
        scales = tensors.pop("tap_scales")
        tensors["fc.weight"] = (tensors["fc.weight"].unflatten(1, (len(scales), -1)) * scales).flatten(1)
        return {name: tensor.to("cpu", torch.bfloat16).contiguous() for name, tensor in tensors.items()}
