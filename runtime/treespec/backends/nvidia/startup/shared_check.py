"""The check of shared passes: each sequence must get exactly the logits that it gets alone.

The logits of lone sequences are checked against the bundle's reference, so this needs no stored data.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from treespec.backends.base import Batch, Logits, TreeBatch
from treespec.backends.kv_cache import KVCache
from treespec.backends.nvidia.backend import GpuBackend
from treespec.bundle.schema import Manifest
from treespec.core.beam_search import BeamSearchConfig
from treespec.core.tree import Tree
from treespec.errors import TreespecError

# Each sequence's prompt, tree and single token. The first prompt is longer than the part that attention gathers.
_SIZES = ((45, 7, 1), (13, 4, 1), (3, 3, 1))


class _Step(NamedTuple):
    batch: Batch
    path: list[int]  # what is committed afterwards


def shares_exactly(gpu: GpuBackend, manifest: Manifest) -> bool | None:
    """Tell whether a few sequences get the same bits together as alone. Return None if no two fit in video memory."""
    if gpu.max_sequences == 1:
        return None
    scripts = [list(_script(index, manifest)) for index in range(min(gpu.max_sequences, len(_SIZES)))]
    caches, together = [gpu.new_cache() for _ in scripts], [list[bytes]() for _ in scripts]
    for steps in zip(*scripts, strict=True):
        results = gpu.forward_many([(step.batch, cache) for step, cache in zip(steps, caches, strict=True)])
        for found, logits, step, cache in zip(together, results, steps, caches, strict=True):
            if isinstance(logits, TreespecError):
                return False
            found.append(logits_bits(logits))
            cache.commit(step.path)
    for found, cache in zip(together, caches, strict=True):
        found += _draft_bits(gpu, cache, manifest)
    if gpu.max_sequences == 1:  # the memory was gone, so they ran one by one
        return None

    cache = caches[0]
    for found, script in zip(together, scripts, strict=True):
        alone = []
        cache.truncate(0)
        for step in script:
            alone.append(logits_bits(gpu.forward(step.batch, cache)))
            cache.commit(step.path)
        if found != alone + _draft_bits(gpu, cache, manifest):
            return False
    return True


def logits_bits(logits: Logits) -> bytes:
    """Return the bytes of every row's top logits and log-sum-exp, and of all the last row's logits."""
    rows = len(logits.ids)
    arrays = [logits.ids, logits.values, np.array([logits.logsumexp(row) for row in range(rows)])]
    return b"".join(array.tobytes() for array in ([*arrays, logits.full(rows - 1)] if rows else []))


def _draft_bits(gpu: GpuBackend, cache: KVCache, manifest: Manifest) -> list[bytes]:
    """Return the bits of any drafter's logits, which depend on what the target's passes stored for it."""
    root, drafter = cache.tokens[-1], manifest.block_drafter
    if gpu.runs_mtp:
        return [logits_bits(gpu.forward_mtp(TreeBatch(Tree.root(root), len(cache.tokens), 1.0), cache))]
    return [logits_bits(gpu.draft(root, BeamSearchConfig(0, drafter.depth), cache))] if drafter else []


def _script(index: int, manifest: Manifest) -> Iterator[_Step]:
    """Yield one sequence's passes over random tokens, at a temperature of its own."""
    generator, start, temperature = np.random.default_rng(index), 0, 0.5 + index / 4
    for size in _SIZES[index]:
        tokens = generator.integers(manifest.text.token_count, size=size).tolist()
        if start == 0:
            step = _Step(Batch.causal(tokens, 0, size - 2, temperature), [*range(size)])
        else:
            tree = Tree.root(tokens[0])
            for node in range(1, size):  # two branches, so that committing one has to move slots
                tree.add(max(node - 2, 0), tokens[node], 1)
            batch = Batch(np.array(tokens), start + np.array(tree.depths), tree.attention_mask(), 0, temperature)
            step = _Step(batch, [*range(0, size, 2)])
        yield step
        start += len(step.path)
