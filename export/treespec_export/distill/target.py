"""The frozen target: writing answers in batches, and giving the hidden states that the drafter reads."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from treespec.bundle.manifest import TARGET
from treespec_export.steps.reference_models import load_reference
from treespec_export.steps.sources import Source

LABELS = 4  # the target's likeliest tokens that are kept for each position
_TEMPERATURE, _SAMPLED_AMONG = 0.7, 32
_PREFILL_TOKENS = 4096  # of a batch in one pass


@dataclass(frozen=True)
class Answer:
    tokens: Tensor  # [prompt + answer]
    ids: Tensor  # [answer, LABELS]: the likeliest for each token of the answer
    logits: Tensor  # the same, less the best one


class Target:
    def __init__(self, source: Source, device: torch.device, dtype: torch.dtype) -> None:
        transformers.AttentionInterface.register("treespec", _attention)
        transformers.AttentionMaskInterface.register("treespec", sdpa_mask)
        self._model = load_reference(source.folder, dtype=dtype).to(device).requires_grad_(False)
        has_softcap = any(layer.attention.softcap for layer in source.manifest.decoder(TARGET).layers)
        self._model.set_attn_implementation("eager" if has_softcap else "treespec")
        is_renamed = "cache" in inspect.signature(self._model.forward).parameters  # in later transformers
        self._cache_keyword = "cache" if is_renamed else "past_key_values"
        self._text, self.device = source.manifest.text, device
        self.embedding: Tensor = self._model.get_input_embeddings().weight
        self.head: Tensor = (head := self._model.get_output_embeddings()).weight
        # For the last rows of a batch, which lie apart, torch would copy the whole head once for each.
        head.register_forward_pre_hook(lambda module, inputs: inputs[0].contiguous())

    @torch.no_grad()
    def taps(self, tokens: Tensor, layers: list[int]) -> Tensor:
        """[batch, length] -> [batch, length, taps, hidden]. Padding goes on the right."""
        states = self._model(tokens, output_hidden_states=True, use_cache=False, logits_to_keep=1).hidden_states
        return torch.stack([states[layer + 1] for layer in layers], dim=2)

    @torch.no_grad()
    def answer(
        self,
        prompts: list[list[int]],
        samples: list[bool],
        max_tokens: int,
        must_end: Callable[[], bool] = bool,
        gives_up: Callable[[], bool] = bool,
    ) -> list[Answer]:
        """After `must_end` they are cut short, and after `gives_up` in the prefill there are none."""
        longest, device = max(map(len, prompts)), self.device
        tokens = torch.tensor([[0] * (longest - len(each)) + each for each in prompts], device=device)
        seen = torch.tensor([[0] * (longest - len(each)) + [1] * len(each) for each in prompts], device=device)
        cache, rows = transformers.DynamicCache(), torch.arange(len(prompts), device=device)
        noise, end_ids = (
            _TEMPERATURE * torch.tensor(samples, device=device),
            torch.tensor(self._text.end_ids, device=device),
        )
        written = torch.full((len(prompts), max_tokens), -1, device=device)
        ids, logits = (
            torch.zeros(*written.shape, LABELS, dtype=kind, device=device) for kind in (torch.int32, torch.half)
        )

        def run(new: Tensor, mask: Tensor) -> Any:
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -new.shape[1] :]
            settings = {self._cache_keyword: cache, "use_cache": True, "logits_to_keep": 1}
            return self._model(new, attention_mask=mask, position_ids=positions, **settings)

        for start in range(0, longest, chunk := max(_PREFILL_TOKENS // len(prompts), 1)):
            if gives_up():
                return []
            output = run(tokens[:, start : start + chunk], seen[:, : start + chunk])
        is_open = torch.ones_like(rows, dtype=torch.bool)
        for step in range(max_tokens):
            top = (
                output.logits[:, -1, : self._text.token_count].float().topk(min(_SAMPLED_AMONG, self._text.token_count))
            )
            gumbel = -torch.empty_like(top.values).exponential_().log()
            chosen = top.indices.gather(1, (top.values + noise[rows, None] * gumbel).argmax(1, keepdim=True))
            written[rows, step] = torch.where(is_open, chosen[:, 0], -1)
            ids[rows, step], logits[rows, step] = (
                top.indices[:, :LABELS].int(),
                (top.values - top.values[:, :1])[:, :LABELS].half(),
            )
            is_open &= ~torch.isin(chosen[:, 0], end_ids)
            if not is_open.any() or step + 1 == max_tokens or (step >= LABELS and must_end()):
                break
            if is_open.float().mean() < 0.9:  # dropping rows copies the cache, so several go at once
                cache.batch_select_indices(kept := is_open.nonzero()[:, 0])
                rows, seen, chosen, is_open = rows[kept], seen[kept], chosen[kept], is_open[kept]
            output = run(chosen, seen := torch.nn.functional.pad(seen, (0, 1), value=1))
        return [
            Answer(torch.cat([torch.tensor(prompt), own[own >= 0]]).int(), own_ids[own >= 0], own_logits[own >= 0])
            for prompt, own, own_ids, own_logits in zip(prompts, written.cpu(), ids.cpu(), logits.cpu(), strict=True)
        ]


def _attention(module: Any, queries: Tensor, keys: Tensor, values: Tensor, mask: Any, **settings: Any) -> Any:
    """For one token, a group's heads become rows. transformers would copy the whole cache for each of them."""
    batch, heads, length, size = queries.shape
    if length > 1:
        return sdpa_attention_forward(module, queries, keys, values, mask, **settings)
    rows = queries.reshape(batch, keys.shape[1], -1, size)
    attended = torch.nn.functional.scaled_dot_product_attention(rows, keys, values, mask, scale=settings.get("scaling"))
    return attended.reshape(batch, 1, heads, size), None
