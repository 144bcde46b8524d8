"""The target's answers on disk, and batches of them. Only a few files are in memory at a time."""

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
from treespec_export.distill.target import Answer
from treespec_export.distill.workspace import Shard, Workspace

_SHARDS_AT_ONCE = 16
SIZE_STEP = 32  # sizes are rounded up to this, since torch compiles and keeps a CPU kernel for each shape


@dataclass(frozen=True)
class Batch:
    """Padded on the right. Labels lie at the positions of their tokens."""

    tokens: Tensor  # [answers, length]
    is_answer: Tensor  # the same
    ids: Tensor  # [answers, length, labels]
    logits: Tensor  # the same

    @classmethod
    def of(cls, answers: Sequence[Answer], device: torch.device) -> "Batch":
        def aligned(parts: list[Tensor]) -> Tensor:
            whole = [
                pad(part, (0, 0, len(each.tokens) - len(part), 0)) for part, each in zip(parts, answers, strict=True)
            ]
            return pad_sequence(whole, batch_first=True).to(device)

        tokens = pad_sequence([each.tokens for each in answers], batch_first=True).to(device)
        is_answer = aligned([torch.ones(len(each.ids), 1, dtype=torch.bool) for each in answers])[..., 0]
        ids, logits = aligned([each.ids for each in answers]), aligned([each.logits for each in answers])
        further = -tokens.shape[1] % SIZE_STEP
        tokens, is_answer = (pad(each, (0, further)) for each in (tokens, is_answer))
        ids, logits = (pad(each, (0, 0, 0, further)) for each in (ids, logits))
        return cls(tokens.long(), is_answer, ids.long(), logits.float())


def write_shard(path: Path, answers: list[Answer]) -> Shard:
    """An answer of one token holds nothing to guess, and is left out."""
    if answers := [each for each in answers if len(each.ids) > 1]:
        tensors = {name: torch.cat([getattr(each, name) for each in answers]) for name in ("tokens", "ids", "logits")}
        lengths = torch.tensor([(len(each.tokens), len(each.ids)) for each in answers])
        write_atomically(path, memoryview(save(tensors | {"lengths": lengths})))
    return Shard(path.name, sum(len(each.ids) for each in answers))


def read_shard(workspace: Workspace, shard: Shard) -> list[Answer]:
    """Sorted by length, so that neighbours need little padding."""
    with workspace.explained():
        stored = load_file(workspace.training / Path(shard.name).name)
    whole, own = stored["lengths"].T.tolist()
    parts = zip(stored["tokens"].split(whole), stored["ids"].split(own), stored["logits"].split(own), strict=True)
    return sorted((Answer(*each) for each in parts), key=lambda each: (len(each.ids) // 32, len(each.tokens)))


def shuffled_batches(workspace: Workspace, size: int, seed: int) -> Iterator[list[Answer]]:
    """Without end, and in the same order in every process."""
    chance, shards = random.Random(seed), workspace.record.shards[1:]
    while True:
        chance.shuffle(shards)
        for first in range(0, len(shards), _SHARDS_AT_ONCE):
            loaded = [read_shard(workspace, shard) for shard in shards[first : first + _SHARDS_AT_ONCE]]
            batches = [answers[at : at + size] for answers in loaded for at in range(0, len(answers), size)]
            chance.shuffle(batches)
            yield from batches
            del loaded, batches
