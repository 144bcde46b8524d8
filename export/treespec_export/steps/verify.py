"""`--verify`: comparing a bundle with transformers, in float32, on the same text.

The KL divergence from the original model is what the user is told. It cannot show that an export is right, because
rounding to int4 costs a small model as much as a fault would cost a large one. So a bundle with rounded weights must
pass two more checks: its weights are a rounding of the checkpoint's, and it computes what transformers computes with
those same weights.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from treespec.backends.base import Batch
from treespec.backends.cpu.backend import CpuBackend
from treespec.bundle.manifest import TOKENIZER, Bundle
from treespec.diagnostics.bench import BUILT_IN_PROMPTS, read_prompts
from treespec.errors import TreespecError
from treespec.text.prompts import load_tokenizer
from treespec.utils.arrays import Floats
from treespec.utils.cpu_info import default_threads
from treespec.utils.extras import install_advice
from treespec.utils.progress import Progress
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.steps.verify_weights import read_checked_weights

_MAX_TOKENS = 1024
_PREFILL_CHUNK = 128
# Above these divergences from the original model, even a correct bundle is too poor to use.
_MAX_DIVERGENCE = {"fp32": 1e-4, "fp16": 1e-2, "int8": 0.25, "int4": 2.0}
# With equal weights, only the backend's int8 activations set it apart from transformers. What they cost depends on the
# model, so it is measured in transformers, and the bundle may diverge this many times as far.
_ACTIVATION_MARGIN = 4
# In a mixture of experts, rounding sends a few tokens to other experts, by chance, and those would dominate the mean.
_REROUTED_SHARE = 0.05


@dataclass(frozen=True)
class Agreement:
    """How close a bundle's predictions are to those of the original model."""

    tokens: int
    divergence: float  # KL(transformers || bundle) in nats, the mean over positions
    same_top_token: float  # the share of positions at which both have the same top token

    def __str__(self) -> str:
        return (
            f"Against transformers over {self.tokens} tokens: KL divergence {self.divergence:.3g}, "
            f"top-token agreement {self.same_top_token:.1%}"
        )


def require_reference() -> None:
    """Raise unless torch and transformers are installed."""
    if not (find_spec("torch") and find_spec("transformers")):
        raise TreespecError(f"--verify needs torch and transformers. {install_advice('train')}")


def sample_ids(bundle: Bundle) -> list[int]:
    """Return the built-in benchmark prompts as one text, in the bundle's token ids."""
    text = "\n\n".join(prompt.text for prompt in read_prompts(BUILT_IN_PROMPTS))
    encoded = load_tokenizer(bundle.folder / TOKENIZER).encode(text).ids
    return [token for token in encoded if token < bundle.manifest.text.token_count] or [0]


def verified_ids(bundle: Bundle) -> list[int]:
    """Return the part of `sample_ids` that `--verify` runs."""
    return sample_ids(bundle)[: min(_MAX_TOKENS, bundle.manifest.max_context)]


def bundle_logits(bundle: Bundle, ids: list[int], progress: Progress) -> Iterator[Floats]:
    """Yield the bundle's logits for each token, computed on the CPU."""
    with closing(CpuBackend(bundle, len(ids), default_threads())) as backend:
        cache = backend.new_cache()
        for start in range(0, len(ids), _PREFILL_CHUNK):
            chunk = ids[start : start + _PREFILL_CHUNK]
            yield from backend.forward(Batch.causal(chunk, start), cache).all_logits
            cache.commit(range(len(chunk)))
            progress("Verifying", start + len(chunk), len(ids))


def measure_agreement(reference: Floats, logits: Iterable[Floats]) -> Agreement:
    """Compare two sets of logits. The reference is cut to the width of `logits`, which may omit padding tokens."""
    divergence, same = 0.0, 0
    for token_divergence, has_same_top in _compare_tokens(reference, logits):
        divergence += token_divergence
        same += has_same_top
    return Agreement(len(reference), divergence / len(reference), same / len(reference))


def _compare_tokens(reference: Floats, logits: Iterable[Floats]) -> Iterator[tuple[float, bool]]:
    """Yield each position's KL divergence, and whether its top token is the reference's."""
    for row, other in zip(reference, logits, strict=True):
        expected, found = _log_softmax(row[: len(other)]), _log_softmax(other)
        yield float((np.exp(expected) * (expected - found)).sum()), bool(expected.argmax() == found.argmax())


def compare_with_reference(
    checkpoint: Checkpoint, bundle: Bundle, progress: Progress, allow_gptq: bool = False
) -> Agreement:
    """Return the bundle's agreement with the checkpoint. Raise if the bundle is wrong or too poor.

    Without `allow_gptq`, int4 weights must have been rounded to nearest, which is a much tighter check.
    """
    manifest, ids = bundle.manifest, verified_ids(bundle)
    progress("Verifying", 0, len(ids))
    logits = [row.copy() for row in bundle_logits(bundle, ids, progress)]
    if manifest.precision != "fp32":
        _check_with_stored_weights(checkpoint, bundle, ids, logits, allow_gptq)
    agreement = measure_agreement(reference_logits(checkpoint, ids, manifest.max_context), logits)
    if not agreement.divergence <= _MAX_DIVERGENCE[manifest.precision]:
        raise TreespecError(
            f"{agreement}. That is too far off for {manifest.precision}, so no bundle was written. "
            "Try a higher --precision. If fp32 fails too, treespec does not implement this model faithfully."
        )
    return agreement


def _check_with_stored_weights(
    checkpoint: Checkpoint, bundle: Bundle, ids: list[int], logits: list[Floats], allow_gptq: bool
) -> None:
    """Raise unless the bundle's `logits` are those that transformers computes from the bundle's own weights."""
    from treespec_export.steps.reference_models import load_reference, round_activations

    manifest, limit = bundle.manifest, _MAX_DIVERGENCE["fp32"]
    model = load_reference(
        checkpoint, manifest.max_context, weights=read_checked_weights(checkpoint, bundle, allow_gptq)
    )
    expected = _run(model, ids)
    counted = len(ids) - (int(_REROUTED_SHARE * len(ids)) if manifest.shape.experts else 0)

    def mean_divergence(found: Iterable[Floats]) -> float:
        return float(np.sort([each for each, _ in _compare_tokens(expected, found)])[:counted].mean())

    if manifest.precision in ("int4", "int8"):
        round_activations(model)
        limit += _ACTIVATION_MARGIN * mean_divergence(_run(model, ids)[:, : len(logits[0])])
    if not (divergence := mean_divergence(logits)) <= limit:
        raise TreespecError(
            f"Against transformers with the same rounded weights, the KL divergence is {divergence:.3g}, and rounding "
            f"explains at most {limit:.3g}. That is too far off, so no bundle was written. Try --precision fp32. "
            "If that fails too, treespec does not implement this model faithfully."
        )


def reference_logits(checkpoint: Checkpoint | Path, ids: list[int], context: int = 0) -> Floats:
    """Return the logits that transformers computes from the checkpoint, one row for each token."""
    from treespec_export.steps.reference_models import load_reference

    return _run(load_reference(checkpoint, context), ids)


def _run(model: Any, ids: list[int]) -> Floats:
    import torch

    with torch.inference_mode():
        logits: Floats = model(torch.tensor([ids]), use_cache=False).logits[0].numpy()
    return logits


def _log_softmax(logits: Floats) -> Floats:
    shifted = logits.astype(np.float64) - logits.max()
    result: Floats = shifted - np.log(np.exp(shifted).sum())
    return result
