"""The frozen target model, which writes answers in batches and gives the hidden states that the drafter reads."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from treespec.bundle.schema import TARGET
from treespec.text.prompts import PromptEncoder
from treespec_export.steps.reference_models import load_reference
from treespec_export.steps.sources import ExportSource

LABELS = 4  # how many of the target model's likeliest tokens are kept for each position
_TEMPERATURE, _TOP_K = 0.7, 32
_PREFILL_TOKENS = 4096  # the most that one forward pass takes, over all the prompts of a batch


@dataclass(frozen=True)
class LabelledAnswer:
    """A prompt and the target model's answer, with the top logits that the drafter is trained to match."""

    tokens: Tensor  # [prompt + answer]
    ids: Tensor  # [answer, LABELS]: the likeliest tokens at each position of the answer
    logits: Tensor  # [answer, LABELS]: their logits, minus the largest


class FrozenTarget:
    """The target model in transformers, without gradients."""

    def __init__(self, source: ExportSource, device: torch.device, dtype: torch.dtype) -> None:
        transformers.AttentionInterface.register("treespec", _attend)
        transformers.AttentionMaskInterface.register("treespec", sdpa_mask)
        self._model = load_reference(source.checkpoint, dtype=dtype).to(device).requires_grad_(False)
        attentions = (layer.attention for layer in source.manifest.decoder(TARGET).layers)
        is_beyond_sdpa = any(each and (each.softcap or each.sinks) for each in attentions)
        self._model.set_attn_implementation("eager" if is_beyond_sdpa else "treespec")
        # Later releases of transformers call the `past_key_values` argument `cache`.
        is_renamed = "cache" in inspect.signature(self._model.forward).parameters
        self._cache_keyword = "cache" if is_renamed else "past_key_values"
        self._is_recurrent = source.manifest.shape.linear is not None
        self._text, self.device = source.manifest.text, device
        self._end_ids = PromptEncoder(source.tokenizer, self._text, source.manifest.max_context).chat_end_ids
        self.embedding: Tensor = self._model.get_input_embeddings().weight
        self.head: Tensor = (head := self._model.get_output_embeddings()).weight
        # The sequences' last tokens are not contiguous, which would make torch copy the whole head once for each.
        head.register_forward_pre_hook(lambda module, inputs: inputs[0].contiguous())

    def _new_cache(self) -> Any:
        # Only the config tells a cache of recurrent layers. It would also crop the caches of sliding layers.
        return transformers.DynamicCache(config=self._model.config if self._is_recurrent else None)

    @torch.no_grad()
    def hidden_states(self, tokens: Tensor, layers: list[int]) -> Tensor:
        """Return these layers' outputs [batch, length, layers, hidden], for right-padded tokens [batch, length]."""
        states = self._model(tokens, output_hidden_states=True, use_cache=False, logits_to_keep=1).hidden_states
        return torch.stack([states[layer + 1] for layer in layers], dim=2)

    @torch.no_grad()
    def answer(
        self,
        prompts: list[list[int]],
        samples: list[bool],
        max_tokens: int,
        should_stop: Callable[[], bool] = bool,
        should_abandon: Callable[[], bool] = bool,
    ) -> list[LabelledAnswer]:
        """Generate an answer to each prompt, sampling where `samples` is true and greedily elsewhere.

        The answers are cut short once `should_stop` returns true. If `should_abandon` returns true during the prefill,
        no answers are returned.
        """
        longest, device = max(map(len, prompts)), self.device
        tokens = torch.tensor([[0] * (longest - len(each)) + each for each in prompts], device=device)
        attention_mask = torch.tensor(
            [[0] * (longest - len(each)) + [1] * len(each) for each in prompts], device=device
        )
        cache, active = self._new_cache(), torch.arange(len(prompts), device=device)
        noise = _TEMPERATURE * torch.tensor(samples, device=device)
        end_ids = torch.tensor(self._end_ids, device=device)
        written = torch.full((len(prompts), max_tokens), -1, device=device)
        ids, logits = (
            torch.zeros(*written.shape, LABELS, dtype=kind, device=device) for kind in (torch.int32, torch.half)
        )

        def forward(new: Tensor, mask: Tensor) -> Any:
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -new.shape[1] :]
            settings = {self._cache_keyword: cache, "use_cache": True, "logits_to_keep": 1}
            return self._model(new, attention_mask=mask, position_ids=positions, **settings)

        for start in range(0, longest, chunk := max(_PREFILL_TOKENS // len(prompts), 1)):
            if should_abandon():
                return []
            output = forward(tokens[:, start : start + chunk], attention_mask[:, : start + chunk])
        is_running = torch.ones_like(active, dtype=torch.bool)
        for step in range(max_tokens):
            top = output.logits[:, -1, : self._text.token_count].float().topk(min(_TOP_K, self._text.token_count))
            gumbel = -torch.empty_like(top.values).exponential_().log()
            chosen = top.indices.gather(1, (top.values + noise[active, None] * gumbel).argmax(1, keepdim=True))
            written[active, step] = torch.where(is_running, chosen[:, 0], -1)
            ids[active, step] = top.indices[:, :LABELS].int()
            logits[active, step] = (top.values - top.values[:, :1])[:, :LABELS].half()
            is_running &= ~torch.isin(chosen[:, 0], end_ids)
            if not is_running.any() or step + 1 == max_tokens or (step >= LABELS and should_stop()):
                break
            if is_running.float().mean() < 0.9:
                # Dropping finished sequences copies the KV cache, so it waits until several have finished.
                cache.reorder_cache(kept := is_running.nonzero()[:, 0])
                active, attention_mask = active[kept], attention_mask[kept]
                chosen, is_running = chosen[kept], is_running[kept]
            output = forward(chosen, attention_mask := torch.nn.functional.pad(attention_mask, (0, 1), value=1))
        return [
            LabelledAnswer(
                torch.cat([torch.tensor(prompt), own[own >= 0]]).int(), own_ids[own >= 0], own_logits[own >= 0]
            )
            for prompt, own, own_ids, own_logits in zip(prompts, written.cpu(), ids.cpu(), logits.cpu(), strict=True)
        ]


def _attend(module: Any, queries: Tensor, keys: Tensor, values: Tensor, mask: Any, **settings: Any) -> Any:
    """Compute attention. For a single token, fold the query heads that share a KV head into the token axis.

    transformers would otherwise copy the whole KV cache for each of those heads.
    """
    batch, heads, length, size = queries.shape
    if length > 1:
        return sdpa_attention_forward(module, queries, keys, values, mask, **settings)
    grouped = queries.reshape(batch, keys.shape[1], -1, size)
    attended = torch.nn.functional.scaled_dot_product_attention(
        grouped, keys, values, mask, scale=settings.get("scaling")
    )
    return attended.reshape(batch, 1, heads, size), None
