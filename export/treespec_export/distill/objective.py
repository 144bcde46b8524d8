"""What training lowers, and the acceptance that it is meant to raise."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treespec_export.distill.answers import SIZE_STEP, Batch
from treespec_export.distill.network import DraftNetwork
from treespec_export.distill.target import Target

_ANCHORS = 128  # for each answer, in one step
_SCORED_LOGITS = 1 << 26  # at once, in an evaluation
_NEGATIVES = 1024
_SHARPNESS = 2  # of the labels. Greedy decoding accepts the likeliest token alone
_LEAST_BASE_SHARE = 0.25  # the backbone's own logits choose the head's candidates, and serve ddtree

Forward = Callable[..., Any]  # the network, as Accelerate has wrapped it


def loss_of(forward: Forward, network: DraftNetwork, target: Target, batch: Batch, done: float) -> tuple[Tensor, int]:
    """`done` is the share of training that has passed. It also returns the number of anchors."""
    is_anchor = batch.is_answer[:, :-1] & batch.is_answer[:, 1:]
    most = int(is_anchor.sum(1).max())
    count = min(_ANCHORS, most + -most % (SIZE_STEP // 2), is_anchor.shape[1])
    anchors = (torch.rand(is_anchor.shape, device=target.device) + is_anchor).topk(count).indices
    paths, places, counts = _blocks(batch, anchors, network.depth)
    answers = torch.arange(len(anchors), device=target.device)[:, None, None]
    columns, labels, log_weights = _sampled_vocabulary(batch.ids, len(target.head))
    labels, shares = labels[answers, places], (_SHARPNESS * batch.logits).softmax(-1)[answers, places]
    weights = counts * torch.exp(-torch.arange(network.depth, device=target.device) / (0.375 * network.rows + 1))

    def cross_entropy(logits: Tensor) -> Tensor:
        log_probs = logits.log_softmax(-1).gather(-1, labels).float()
        return -((shares * log_probs).sum(-1) * weights).sum() / weights.sum()

    hidden, corrections = forward(target.taps(batch.tokens, network.taps), anchors, paths, target.embedding, columns)
    logits = torch.nn.functional.linear(hidden, target.head[columns], log_weights)
    loss = cross_entropy(logits)
    if corrections is not None:  # a head that is fed true tokens would cover for a weak backbone, so it comes in slowly
        base_share = max(1 - 4 * done, _LEAST_BASE_SHARE)
        loss = base_share * loss + (1 - base_share) * cross_entropy(logits + corrections)
    return loss, int(counts[..., 0].sum())


def _blocks(batch: Batch, anchors: Tensor, depth: int) -> tuple[Tensor, Tensor, Tensor]:
    """[answers, anchors, depth]: the token before each guess, the guess's position, and whether it is in the answer."""
    length = batch.tokens.shape[1]
    wanted = anchors[..., None] + torch.arange(depth + 1, device=anchors.device)
    places, answers = wanted.clamp(max=length - 1), torch.arange(len(anchors), device=anchors.device)[:, None, None]
    inside = batch.is_answer[answers, places] & (wanted < length)
    return batch.tokens[answers, places[..., :-1]], places[..., 1:], inside[..., 1:] & inside[..., :1]


def _sampled_vocabulary(ids: Tensor, vocab: int) -> tuple[Tensor, Tensor, Tensor]:
    """The batch's own tokens and a few that stand for all others, since the head would be most of a step's work.

    Return them, `ids` as indices into them, and the logarithm of how many tokens each stands for.
    """
    own, labels = ids.unique(return_inverse=True)
    others = torch.randperm(vocab, device=ids.device)
    others = others[~torch.isin(others, own)][: _NEGATIVES + -len(own) % (8 * SIZE_STEP)]
    log_weights = torch.zeros(len(own) + len(others), device=ids.device)
    log_weights[len(own) :] = math.log(max((vocab - len(own)) / max(len(others), 1), 1))
    return torch.cat([own, others]), labels, log_weights


@torch.no_grad()
def chain_rounds(network: DraftNetwork, target: Target, batch: Batch) -> tuple[int, int]:
    """The tokens and the rounds of `--tree chain` on these greedy answers."""
    taps, vocabulary = target.taps(batch.tokens, network.taps), torch.arange(len(target.head), device=target.device)
    first, lengths = batch.is_answer.int().argmax(1, keepdim=True), batch.is_answer.sum(1).tolist()
    accepted = []  # a guess counts only if all before it were right, so the head may as well be fed the true tokens
    at_once = max(_SCORED_LOGITS // (len(lengths) * network.depth * len(vocabulary)), 1)
    for offsets in torch.arange(max(lengths) - 1, device=target.device).split(min(at_once, _ANCHORS)):
        paths, places, counts = _blocks(batch, first + offsets, network.depth)
        hidden, corrections = network(taps, first + offsets, paths, target.embedding, vocabulary)
        logits = hidden @ target.head.T
        guesses = (logits if corrections is None else logits.add_(corrections)).flatten(1, 2).max(-1).indices
        accepted.append(
            ((guesses == batch.tokens.gather(1, places.flatten(1))).view_as(counts) & counts).cumprod(-1).sum(-1)
        )
    rounds = 0
    for own, length in zip(torch.cat(accepted, dim=1).tolist(), lengths, strict=True):
        anchor = 0
        while anchor < length - 1:
            anchor, rounds = anchor + own[anchor] + 1, rounds + 1
    return sum(lengths) - len(lengths), rounds
