"""Comparing a block drafter on any backend with its authors' package, through a ReferenceDflash."""

import heapq

import numpy as np
import torch

from checkpoints import random_ids
from hybrid_checks import Round, prefill, run_round
from treespec.core.beam_search import BeamSearchConfig
from treespec.drafters.base import Limits
from treespec.drafters.neural.block_drafter import BlockDraftModel
from treespec.drafters.neural.rules import RULES, RuleDrafter


def cache_after_a_tree(backend, length, seed=0):
    """Return a cache and its text of this length, which ends with the root. Its last tokens were a path of a tree."""
    text, cache = random_ids(length, seed), backend.new_cache()
    prefill(backend, cache, text[:-3])
    run_round(backend, cache, Round([text[-3], 9, text[-2], 9], [-1, 0, 0, 2], [4], [0, 2], logits=np.zeros((4, 1))))
    cache.commit([0, 2])
    return cache, text


def block_error(backend, reference, cache, text):
    """Return the largest root mean square, at any depth, of the differences of the logits before the selector."""
    hidden = reference.hidden(text)
    found = backend.draft(text[-1], BeamSearchConfig(0, len(hidden)), cache)
    expected = [reference.logits(hidden, text[-1:] * (depth + 1))[0].numpy() for depth in range(len(hidden))]
    return max(np.sqrt(np.mean(np.square(found.full(depth) - row))) for depth, row in enumerate(expected))


def drafted_tree(backend, bundle, rule, cache, text, nodes):
    drafter = RuleDrafter(BlockDraftModel(backend, bundle).new_drafter(cache), RULES[rule])
    drafter.begin(text, 0)
    return drafter.propose(Limits(nodes, 100)).tree


@torch.inference_mode()
def authors_chain(reference, text):
    head = reference.target.get_output_embeddings()
    return reference.model.propose(reference.hidden(text)[None], torch.tensor(text[-1:]), head, 0.0)[0][0].tolist()


def likeliest_paths(reference, text, count, children, selected=True):
    """Return the log-probabilities of the likeliest paths from the root, by path. Only candidates have any.

    Unless `selected`, the candidates keep the logits that they have before the selector.
    """
    hidden, paths, waiting = reference.hidden(text), {}, [(0.0, tuple(text[-1:]))]
    while waiting and len(paths) < count:
        cost, path = heapq.heappop(waiting)
        paths[path] = -cost
        if len(path) <= len(hidden):
            base, scores = reference.logits(hidden, path)
            best = (scores if selected else base.masked_fill(scores.isinf(), -torch.inf)).log_softmax(0).topk(children)
            for log_prob, token in zip(best.values.tolist(), best.indices.tolist(), strict=True):
                if log_prob > -np.inf:
                    heapq.heappush(waiting, (cost - log_prob, (*path, token)))
    return paths


def paths_of(tree):
    """Return a tree's nodes in the form of `likeliest_paths`."""
    paths = (tuple(np.array(tree.tokens)[row].tolist()) for row in tree.attention_mask())
    return dict(zip(paths, np.log(tree.probabilities).tolist(), strict=True))
