"""Seeded trees and forests with the logits that transformers gives at each node, to run on any backend.

The expected logits are computed once, from each node's whole text and without a cache. Each function that runs them
returns an error for every node: the root mean square of the differences of its logits.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from checkpoints import random_ids
from treespec.backends.base import Batch, TreeBatch
from treespec.core.tree import Tree


class Round(NamedTuple):
    """A forest that runs in one or more batches, and the path of it that is committed."""

    tokens: list[int]
    parents: list[int]  # -1 for a root
    ends: list[int]  # of the batches. In each but the first, the nodes before it are pending
    accepted: list[int]
    logits: np.ndarray  # [nodes, vocab]


class Script(NamedTuple):
    prompt: list[int]
    rounds: list[Round]


# Each round's number of roots, the ends of its batches, and how many nodes it commits at most. Paths of one and two
# nodes leave older tokens in the convolution's window.
SHAPES = [(1, [14], 99), (1, [1], 1), (3, [12], 2), (1, [1, 3, 4, 13], 99), (1, [5], 0), (2, [6, 20], 99), (1, [6], 1)]


def path_of(parents, node):
    return [*path_of(parents, parents[node]), node] if node >= 0 else []


def random_parents(generator, size, roots=1):
    later = (generator.choice([node - 1, generator.integers(node)]) for node in range(roots, size))
    return [-1] * roots + [int(parent) for parent in later]


def make_script(model, seed=0, context=260, shapes=SHAPES):
    """Draw a prompt and some rounds for a transformers model."""
    generator, prompt = np.random.default_rng(seed), random_ids(context, seed)
    text, rounds = list(prompt), []
    for roots, ends, most in shapes:
        tokens, parents = generator.integers(0, 256, ends[-1]).tolist(), random_parents(generator, ends[-1], roots)
        paths = [path_of(parents, node) for node in range(len(tokens))]
        accepted = max(paths[::-1], key=len)[:most]
        rounds.append(Round(tokens, parents, ends, accepted, _node_logits(model, text, tokens, paths)))
        text += [tokens[node] for node in accepted]
    return Script(prompt, rounds)


def repeated_token_script(model, size):
    """Make one batch of a single token over and over, so that its keys repeat too, and a second batch after it."""
    prompt, tokens = random_ids(5), [7] * size + random_ids(3)
    logits = _node_logits(model, prompt, tokens, [list(range(len(tokens)))])
    rounds = [
        Round(tokens[span], list(range(-1, count - 1)), [count], list(range(count)), logits[span])
        for span, count in ((slice(size), size), (slice(size, None), 3))
    ]
    return Script(prompt, rounds)


@torch.inference_mode()
def _node_logits(model, text, tokens, paths):
    inner = {node for path in paths for node in path[:-1]}
    paths = [path for path in paths if path[-1] not in inner]
    longest = max(map(len, paths))
    ids = [text + [tokens[node] for node in path] + [0] * (longest - len(path)) for path in paths]
    found = model(torch.tensor(ids), use_cache=False, logits_to_keep=longest).logits.numpy()
    logits = np.empty((len(tokens), found.shape[2]), np.float32)
    for path, rows in zip(paths, found, strict=True):
        logits[path] = rows[: len(path)]
    return logits


def prefill(backend, cache, tokens):
    for start in range(0, len(tokens), backend.prefill_chunk):
        chunk = tokens[start : start + backend.prefill_chunk]
        backend.forward(Batch.causal(chunk, len(cache.tokens), len(chunk) - 1), cache)
        cache.commit(range(len(chunk)))


def run_round(backend, cache, each):
    """Run a round's batches, and leave its nodes pending."""
    mask = np.zeros((len(each.tokens),) * 2, bool)
    for node in range(len(mask)):
        mask[node, path_of(each.parents, node)] = True
    tokens, positions, errors = np.array(each.tokens), len(cache.tokens) + mask.sum(axis=1) - 1, []
    for start, end in pairwise([0, *each.ends]):
        logits = backend.forward(Batch(tokens[start:end], positions[start:end], mask[start:end, :end]), cache)
        errors += errors_of(logits, each.logits[start:end])
    return errors


def script_errors(backend, script, commit=lambda cache, path: cache.commit(path)):
    """Run a script in a new cache. `commit` is called after each round, and may plant a fault."""
    cache, errors = backend.new_cache(), []
    prefill(backend, cache, script.prompt)
    for each in script.rounds:
        errors += run_round(backend, cache, each)
        commit(cache, each.accepted)
    return np.array(errors)


def errors_of(logits, expected):
    return [np.sqrt(np.mean(np.square(logits.full(row) - each))) for row, each in enumerate(expected)]


def commit_without(manifest, name):
    """Return a `commit` that leaves one of the manifest's `state_shapes` as it was."""
    sizes = {each: math.prod(shape) for each, shape in manifest.state_shapes.items()}
    stale = np.repeat([each == name for each in sizes], list(sizes.values()))

    def commit(cache, path):
        before = cache.read_state()
        cache.commit(path)
        cache.write_state(np.where(stale, before, cache.read_state()))

    return commit


class MtpDraft(NamedTuple):
    """A tree for an MTP head, with its nodes in the order of their depths."""

    tree: Tree
    logits: np.ndarray  # [nodes, vocab]


def make_mtp_drafts(reference, script, size=9):
    """Draw a tree after the script's prompt and after each of its rounds. `reference` is a ReferenceMtp."""
    generator, text, drafts = np.random.default_rng(0), list(script.prompt), []
    for accepted in [[], *([each.tokens[node] for node in each.accepted] for each in script.rounds)]:
        text += accepted
        tree = Tree.root(int(generator.integers(256)))
        for parent in np.sort(generator.integers(0, np.arange(1, size))).tolist():
            tree.add(parent, int(generator.integers(256)), 1)
        logits = {}
        for leaf in set(range(size)) - set(tree.parents):
            path = path_of(tree.parents, leaf)
            rows = reference.logits([*text, tree.tokens[0]], [tree.tokens[node] for node in path[1:]])
            logits |= dict(zip(path, rows, strict=True))
        drafts.append(MtpDraft(tree, np.array([logits[node] for node in range(size)])))
    return drafts


def mtp_errors(backend, script, drafts, commit=lambda cache, path: cache.commit(path)):
    """Run a script with a draft between its rounds. Return the errors of the target model, and those of its head."""
    cache, errors, head_errors = backend.new_cache(), [], []
    prefill(backend, cache, script.prompt)
    for each, (tree, expected) in zip([None, *script.rounds], drafts, strict=True):
        if each:
            errors += run_round(backend, cache, each)
            commit(cache, each.accepted)
        bounds = np.searchsorted(tree.depths, range(max(tree.depths) + 2)).tolist()
        for first, end in pairwise(bounds):
            logits = backend.forward_mtp(TreeBatch(tree.prefix(end), len(cache.tokens), 1.0, first=first), cache)
            head_errors += errors_of(logits, expected[first:end])
    return np.array(errors), np.array(head_errors)
