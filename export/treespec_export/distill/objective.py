"""The training loss, and the acceptance length that evaluation measures."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treespec_export.distill.answers import SIZE_STEP, TrainingBatch
from treespec_export.distill.drafter import TrainableDrafter
from treespec_export.distill.target import FrozenTarget

_ANCHORS = 128  # the most blocks that one step draws from an answer
_MAX_EVALUATION_LOGITS = 1 << 26  # in memory at a time
_NEGATIVES = 1024  # random tokens that stand for the rest of the vocabulary in the softmax
_SHARPNESS = 2  # multiplies the labels' logits, since greedy decoding accepts only the likeliest token
# The uncorrected logits keep this share of the loss, since they choose the head's candidates and ddtree uses them.
_MIN_BACKBONE_SHARE = 0.25

Forward = Callable[..., Any]  # the drafter, as Accelerate has wrapped it


def compute_loss(
    forward: Forward, drafter: TrainableDrafter, target: FrozenTarget, batch: TrainingBatch, done: float
) -> tuple[Tensor, int]:
    """Return the loss on random blocks of the batch, and the number of anchors used.

    `done` is the share of training that has passed.
    """
    is_anchor = batch.is_answer[:, :-1] & batch.is_answer[:, 1:]
    most = int(is_anchor.sum(1).max())
    count = min(_ANCHORS, most + -most % (SIZE_STEP // 2), is_anchor.shape[1])
    anchors = (torch.rand(is_anchor.shape, device=target.device) + is_anchor).topk(count).indices
    paths, positions, in_answer = _gather_blocks(batch, anchors, drafter.depth)
    answers = torch.arange(len(anchors), device=target.device)[:, None, None]
    columns, labels, log_weights = _sample_vocabulary(batch.ids, len(target.head))
    labels, shares = labels[answers, positions], (_SHARPNESS * batch.logits).softmax(-1)[answers, positions]
    depths = torch.arange(drafter.depth, device=target.device)
    weights = in_answer * torch.exp(-depths / (0.375 * drafter.block_size + 1))  # early draft tokens matter most

    def cross_entropy(logits: Tensor) -> Tensor:
        log_probs = logits.log_softmax(-1).gather(-1, labels).float()
        return -((shares * log_probs).sum(-1) * weights).sum() / weights.sum()

    hidden, corrections = forward(
        target.hidden_states(batch.tokens, drafter.target_layers), anchors, paths, target.embedding, columns
    )
    logits = torch.nn.functional.linear(hidden, target.head[columns], log_weights)
    loss = cross_entropy(logits)
    if corrections is not None:
        # A head that is fed the true tokens would cover for a weak backbone, so its share of the loss grows slowly.
        backbone_share = max(1 - 4 * done, _MIN_BACKBONE_SHARE)
        loss = backbone_share * loss + (1 - backbone_share) * cross_entropy(logits + corrections)
    return loss, int(in_answer[..., 0].sum())


def _gather_blocks(batch: TrainingBatch, anchors: Tensor, depth: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the true token before each draft position, that position, and whether it is within the answer.

    Each of the three is [answers, anchors, depth].
    """
    length = batch.tokens.shape[1]
    wanted = anchors[..., None] + torch.arange(depth + 1, device=anchors.device)
    positions, answers = wanted.clamp(max=length - 1), torch.arange(len(anchors), device=anchors.device)[:, None, None]
    inside = batch.is_answer[answers, positions] & (wanted < length)
    return batch.tokens[answers, positions[..., :-1]], positions[..., 1:], inside[..., 1:] & inside[..., :1]


def _sample_vocabulary(ids: Tensor, vocab: int) -> tuple[Tensor, Tensor, Tensor]:
    """Choose the tokens for a sampled softmax, since the whole output head would be most of a step's work.

    They are the batch's label tokens and some random others. Return them, `ids` as indices into them, and the logarithm
    of how many tokens of the vocabulary each stands for.
    """
    label_ids, labels = ids.unique(return_inverse=True)
    others = torch.randperm(vocab, device=ids.device)
    others = others[~torch.isin(others, label_ids)][: _NEGATIVES + -len(label_ids) % (8 * SIZE_STEP)]
    log_weights = torch.zeros(len(label_ids) + len(others), device=ids.device)
    log_weights[len(label_ids) :] = math.log(max((vocab - len(label_ids)) / max(len(others), 1), 1))
    return torch.cat([label_ids, others]), labels, log_weights


@torch.no_grad()
def count_chain_rounds(drafter: TrainableDrafter, target: FrozenTarget, batch: TrainingBatch) -> tuple[int, int]:
    """Return how many tokens `--tree chain` would decode for these greedy answers, and in how many rounds."""
    target_states = target.hidden_states(batch.tokens, drafter.target_layers)
    vocabulary = torch.arange(len(target.head), device=target.device)
    first, lengths = batch.is_answer.int().argmax(1, keepdim=True), batch.is_answer.sum(1).tolist()
    # A draft token is accepted only if all before it were right, so the head can be fed the true tokens.
    accepted = []
    at_once = max(_MAX_EVALUATION_LOGITS // (len(lengths) * drafter.depth * len(vocabulary)), 1)
    for offsets in torch.arange(max(lengths) - 1, device=target.device).split(min(at_once, _ANCHORS)):
        paths, positions, in_answer = _gather_blocks(batch, first + offsets, drafter.depth)
        hidden, corrections = drafter(target_states, first + offsets, paths, target.embedding, vocabulary)
        logits = hidden @ target.head.T
        draft_tokens = (logits if corrections is None else logits.add_(corrections)).flatten(1, 2).max(-1).indices
        is_right = (draft_tokens == batch.tokens.gather(1, positions.flatten(1))).view_as(in_answer) & in_answer
        accepted.append(is_right.cumprod(-1).sum(-1))
    rounds = 0
    for accepted_by_anchor, length in zip(torch.cat(accepted, dim=1).tolist(), lengths, strict=True):
        anchor = 0
        while anchor < length - 1:
            anchor, rounds = anchor + accepted_by_anchor[anchor] + 1, rounds + 1
    return sum(lengths) - len(lengths), rounds
