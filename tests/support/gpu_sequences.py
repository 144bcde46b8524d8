"""Random interleavings of several sequences on one GPU backend, to compare with each sequence alone."""

import random
from contextlib import closing
from dataclasses import replace

import numpy as np

from gpu_models import path_to, random_tree
from treespec.backends.base import Batch, TreeBatch
from treespec.backends.kv_cache import SLOT_BLOCK
from treespec.backends.nvidia.startup.gpu_info import find_gpu
from treespec.backends.nvidia.startup.prepared import PreparedBackend
from treespec.backends.nvidia.startup.probe import run_mtp_head
from treespec.backends.nvidia.startup.shared_check import logits_bits
from treespec.bundle.schema import DRAFTER
from treespec.core.beam_search import BeamSearchConfig
from treespec.core.tree import Tree
from treespec.utils.progress import no_progress

CAPACITY = 160


def opened(bundle, name="cuda-native", regions=None, may_share=True, capacity=CAPACITY):
    """Open a backend that has video memory for `regions` caches, or for as many as fit."""
    prepared = PreparedBackend.prepare(name, bundle, capacity, find_gpu(), no_progress)
    backend = replace(prepared, may_share=may_share).open()
    if regions:
        backend._swapper.regions.limit, backend.max_sequences = regions, min(regions, backend.max_sequences)
    return closing(backend)


def prefilled(backend, tokens):
    cache = backend.new_cache()
    backend.forward(Batch.causal(tokens, 0, len(tokens) - 1), cache)
    cache.commit(range(len(tokens)))
    return cache


def next_bits(backend, cache):
    """Return the bits of one more token's logits, and drop that token."""
    bits = logits_bits(backend.forward(Batch.causal([5], len(cache.tokens)), cache))
    cache.commit([])
    return bits


def spoil_drafter_cache(device, backend):
    """Fill the drafter's keys and values in the first region with NaN."""
    group = backend._regions.groups[-1]
    assert group.part == DRAFTER
    device.view(backend._buffers.region + group.offset, group.shape.size).fill(0xFF)


def block_bits(backend, cache):
    return logits_bits(backend.draft(7, BeamSearchConfig(0, 2), cache))


def mtp_bits(backend, cache):
    tree = Tree.root(7)
    for token in (8, 9):
        tree.add(0, token, 1)
    return [logits_bits(logits) for logits in run_mtp_head(backend, tree, cache)]


class Conversation:
    """A cache, with a log of all that has happened to it and of the bits that it gave."""

    def __init__(self, backend, generator):
        self.backend, self.generator, self.cache = backend, generator, backend.new_cache()
        self.log, self.tree = [], None  # the tree is that of the pending tokens

    def propose(self):
        """Return a chunk of a prompt, the first nodes of a tree, or more nodes of the pending tree."""
        generator, start, pending = self.generator, len(self.cache.tokens), len(self.cache.pending_tokens)
        temperature = float(generator.choice([0.5, 1, 1.7]))
        if not pending and generator.random() < (0.2 if start > 30 else 0.8):
            size, self.tree = int(generator.integers(1, 28)), None
            tokens = generator.integers(256, size=size).tolist()
            return Batch.causal(tokens, start, int(generator.integers(size + 1)), temperature)
        tree = random_tree(generator, pending + int(generator.integers(1, 6)))
        if pending:
            tree, extra = self.tree, tree
            for node in range(pending, len(extra.tokens)):
                tree.add(extra.parents[node], extra.tokens[node], 1)
        self.tree, batch = tree, TreeBatch(tree, start, temperature, first=pending)
        return Batch(batch.tokens, batch.positions, batch.attention_mask, 0, temperature)

    def do(self, action):
        self.log.append((action, action(self.backend, self.cache)))

    def note(self, batch, logits):
        self.log.append((lambda backend, cache: logits_bits(backend.forward(batch, cache)), logits_bits(logits)))

    def commit(self):
        pending = len(self.cache.pending_tokens)
        path = path_to(self.tree, int(self.generator.integers(pending))) if self.tree else range(pending)
        self.do(lambda _, cache: cache.commit(path))

    def truncate(self, length):
        self.do(lambda _, cache: cache.truncate(length))

    def take_prefix(self, source, length, through_slots):
        if through_slots and source.cache.state_bytes:
            length, read = len(source.cache.tokens), source.cache.read_slots
            blocks = [read(start, min(start + SLOT_BLOCK, length)) for start in range(0, length, SLOT_BLOCK)]
            self.cache.truncate(0)
            assert self.cache.load_checkpoint(list(source.cache.tokens), blocks, source.cache.read_state())
            self.cache.checkpoints.copy_prefix(source.cache.checkpoints, length)
        elif through_slots:
            slots = source.cache.read_slots(0, length)
            self.cache.truncate(0)
            self.cache.append_slots(source.cache.tokens[:length], slots)
        else:
            self.cache.copy_prefix(source.cache, length)
        self.log = list(source.log)
        self.truncate(length)


def interleave(backend, seed, steps, draft=None):
    """Run random operations on five conversations, and return them. `draft` is `block_bits` or `mtp_bits`."""
    choices, generator = random.Random(seed), np.random.default_rng(seed)
    everyone = [Conversation(backend, generator) for _ in range(5)]
    for _ in range(steps):
        members = choices.sample(everyone, choices.randint(1, min(backend.max_sequences, 5)))
        for each in members:
            if each.cache.used_slots > CAPACITY - 40:
                each.truncate(50)
        batches = [(each.propose(), each.cache) for each in members]
        results = backend.forward_many(batches) if len(batches) > 1 else [backend.forward(*batches[0])]
        for each, (batch, _), logits in zip(members, batches, results, strict=True):
            each.note(batch, logits)
        for each in everyone:  # some commit only after others have had passes, and perhaps on the host
            if each.cache.pending_tokens and (not each.tree or choices.random() < 0.6):
                each.commit()
                if each.cache.state_bytes and choices.random() < 0.3:
                    each.do(lambda _, cache: cache.save_checkpoint())
        one, other = choices.sample(everyone, 2)
        kind, length = choices.random(), choices.randint(len(other.cache.tokens) // 2, len(other.cache.tokens))
        if other.cache.state_bytes and choices.random() < 0.6:  # a shorter prefix would need a checkpoint
            length = len(other.cache.tokens)
        if kind < 0.15:
            other.truncate(length)
        elif kind < 0.55:
            one.take_prefix(other, length, through_slots=kind < 0.3)
        elif draft and one.cache.tokens and not one.cache.pending_tokens:
            one.do(draft)
    for each in everyone:
        each.truncate(CAPACITY - 1)
        each.do(next_bits)
        each.do(lambda _, cache: list(cache.tokens))
    return everyone


def assert_each_is_as_alone(backend, conversations):
    cache = backend.new_cache()
    for conversation in conversations:
        cache.truncate(0)
        for turn, (action, found) in enumerate(conversation.log):
            assert action(backend, cache) == found, turn
