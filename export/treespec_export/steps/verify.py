"""`--verify`: a bundle's logits against those of transformers, in float32, on the same text."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from treespec.backends.base import Batch
from treespec.backends.cpu.backend import CpuBackend
from treespec.bundle.manifest import TOKENIZER, Bundle
from treespec.diagnostics.bench import BUILT_IN_PROMPTS, read_prompts
from treespec.errors import TreespecError
from treespec.text.prompts import load_tokenizer
from treespec.utils.arrays import Floats
from treespec.utils.cpu_info import default_threads
from treespec.utils.progress import Progress

_TOKENS = 1024
_CHUNK = 128
# Rounding stays far below these; a model that is wired wrongly does not.
_LARGEST_DIVERGENCE = {"fp32": 1e-4, "fp16": 1e-2, "int8": 0.25, "int4": 2.0}


@dataclass(frozen=True)
class Agreement:
    tokens: int
    divergence: float  # KL(transformers || bundle) in nats, the mean over positions
    same_top_token: float  # the share of positions

    def __str__(self) -> str:
        return (
            f"Against transformers over {self.tokens} tokens: KL divergence {self.divergence:.3g}, "
            f"top-token agreement {self.same_top_token:.1%}"
        )


def require_reference() -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        raise TreespecError('--verify needs torch and transformers. Install them with: pip install ".[train]"')


def sample_ids(bundle: Bundle) -> list[int]:
    """Ordinary text, in the bundle's tokens."""
    text = "\n\n".join(prompt.text for prompt in read_prompts(BUILT_IN_PROMPTS))
    encoded = load_tokenizer(bundle.folder / TOKENIZER).encode(text).ids
    return [token for token in encoded if token < bundle.manifest.text.token_count] or [0]


def verified_ids(bundle: Bundle) -> list[int]:
    return sample_ids(bundle)[: min(_TOKENS, bundle.manifest.max_context)]


def bundle_logits(bundle: Bundle, ids: list[int], progress: Progress) -> Iterator[Floats]:
    with closing(CpuBackend(bundle, len(ids), default_threads())) as backend:
        cache = backend.new_cache()
        for start in range(0, len(ids), _CHUNK):
            chunk = ids[start : start + _CHUNK]
            yield from backend.forward(Batch.causal(chunk, start), cache).all_logits
            cache.commit(range(len(chunk)))
            progress("Verifying", start + len(chunk), len(ids))


def agreement_of(reference: Floats, logits: Iterable[Floats]) -> Agreement:
    """The reference's rows are cut to the width of the others, which may leave out padding."""
    divergence, same = 0.0, 0
    for row, other in zip(reference, logits, strict=True):
        expected, found = _log_softmax(row[: len(other)]), _log_softmax(other)
        divergence += float((np.exp(expected) * (expected - found)).sum())
        same += int(expected.argmax() == found.argmax())
    return Agreement(len(reference), divergence / len(reference), same / len(reference))


def compare_with_reference(folder: Path, bundle: Bundle, progress: Progress) -> Agreement:
    manifest, ids = bundle.manifest, verified_ids(bundle)
    progress("Verifying", 0, len(ids))
    agreement = agreement_of(reference_logits(folder, ids, manifest.max_context), bundle_logits(bundle, ids, progress))
    if not agreement.divergence <= _LARGEST_DIVERGENCE[manifest.precision]:
        raise TreespecError(
            f"{agreement}. That is too far off for {manifest.precision}, so no bundle was written. "
            "Try a higher --precision. If fp32 fails too, treespec does not implement this model faithfully."
        )
    return agreement


def reference_logits(folder: Path, ids: list[int], context: int = 0) -> Floats:
    import torch

    from treespec_export.steps.reference_models import load_reference

    model = load_reference(folder, context)
    with torch.inference_mode():
        logits: Floats = model(torch.tensor([ids]), use_cache=False).logits[0].numpy()
    return logits


def _log_softmax(logits: Floats) -> Floats:
    shifted = logits.astype(np.float64) - logits.max()
    result: Floats = shifted - np.log(np.exp(shifted).sum())
    return result
