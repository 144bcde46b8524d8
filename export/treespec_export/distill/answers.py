"""Storing the target model's answers in shards, and batching them. Only a few shards are in memory at a time."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from treespec.utils.files import write_atomically
from treespec_export.distill.target import LabelledAnswer
from treespec_export.distill.workspace import Shard, Workspace

_SHARDS_AT_ONCE = 16
SIZE_STEP = 32  # sizes are rounded up to this, since torch compiles and keeps a CPU kernel for each shape


@dataclass(frozen=True)
class TrainingBatch:
    """Answers with their prompts, padded on the right. A token's labels are at that token's own position."""

    tokens: Tensor  # [answers, length]
    is_answer: Tensor  # [answers, length]
    ids: Tensor  # [answers, length, labels]
    logits: Tensor  # [answers, length, labels]

    @classmethod
    def of(cls, answers: Sequence[LabelledAnswer], device: torch.device) -> "TrainingBatch":
        def align_with_tokens(parts: list[Tensor]) -> Tensor:
            whole = [
                pad(part, (0, 0, len(each.tokens) - len(part), 0)) for part, each in zip(parts, answers, strict=True)
            ]
            return pad_sequence(whole, batch_first=True).to(device)

        tokens = pad_sequence([each.tokens for each in answers], batch_first=True).to(device)
        is_answer = align_with_tokens([torch.ones(len(each.ids), 1, dtype=torch.bool) for each in answers])[..., 0]
        ids = align_with_tokens([each.ids for each in answers])
        logits = align_with_tokens([each.logits for each in answers])
        padding = -tokens.shape[1] % SIZE_STEP
        tokens, is_answer = (pad(each, (0, padding)) for each in (tokens, is_answer))
        ids, logits = (pad(each, (0, 0, 0, padding)) for each in (ids, logits))
        return cls(tokens.long(), is_answer, ids.long(), logits.float())


def write_shard(path: Path, answers: list[LabelledAnswer]) -> Shard:
    """Save answers in one file. Answers of a single token are left out, since they leave nothing to draft."""
    if answers := [each for each in answers if len(each.ids) > 1]:
        tensors = {name: torch.cat([getattr(each, name) for each in answers]) for name in ("tokens", "ids", "logits")}
        lengths = torch.tensor([(len(each.tokens), len(each.ids)) for each in answers])
        write_atomically(path, memoryview(save(tensors | {"lengths": lengths})))
    return Shard(path.name, sum(len(each.ids) for each in answers))


def read_shard(workspace: Workspace, shard: Shard) -> list[LabelledAnswer]:
    """Load a shard's answers, sorted by length so that a batch of neighbours needs little padding."""
    with workspace.wrap_errors():
        stored = load_file(workspace.training / Path(shard.name).name)
    total_lengths, answer_lengths = stored["lengths"].T.tolist()
    parts = zip(
        stored["tokens"].split(total_lengths),
        stored["ids"].split(answer_lengths),
        stored["logits"].split(answer_lengths),
        strict=True,
    )
    return sorted((LabelledAnswer(*each) for each in parts), key=lambda each: (len(each.ids) // 32, len(each.tokens)))


def shuffled_batches(workspace: Workspace, size: int, seed: int) -> Iterator[list[LabelledAnswer]]:
    """Yield shuffled batches of the training answers without end, in the same order in every process."""
    generator, shards = random.Random(seed), workspace.record.shards[1:]
    while True:
        generator.shuffle(shards)
        for first in range(0, len(shards), _SHARDS_AT_ONCE):
            loaded = [read_shard(workspace, shard) for shard in shards[first : first + _SHARDS_AT_ONCE]]
            batches = [answers[at : at + size] for answers in loaded for at in range(0, len(answers), size)]
            generator.shuffle(batches)
            yield from batches
            del loaded, batches
