"""The probe: the fixed forward passes whose logits an export records, and a GPU backend must reproduce."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice, pairwise

import numpy as np

from treespec.backends.base import Backend, Batch, BlockDraftingBackend, Logits, MtpBackend, TreeBatch
from treespec.backends.kv_cache import KVCache
from treespec.backends.nvidia.buffers import BUCKETS, MTP_BUCKETS
from treespec.bundle.schema import TARGET, Manifest
from treespec.core.beam_search import BeamSearchConfig
from treespec.core.tree import Tree
from treespec.utils.arrays import Bools, Ints
from treespec_trt.layout import MAX_BATCH_TOKENS

# The smallest KV cache that a check needs. A probe's later passes run only if the cache has room for them.
CAPACITY = MAX_BATCH_TOKENS
TEMPERATURE = 0.7  # at which the target's log-sum-exps are computed

_LONGEST_PATH = 6
_SPLIT_TREE = 7
_LONG_TOKENS = 958  # further tokens that take the text past 1,100, beyond the sliding windows of Gemma 3 and 4
_LARGEST_RING = 2048  # going round a larger one would slow the export too much
_LOGITS_IN_LONG_CHUNK = 2
_LONG_TREE = 18


@dataclass(frozen=True)
class Probe:
    """A fixed series of forward passes. Each batch is a tree, of which one path is then committed."""

    sizes: Ints  # [passes]
    tokens: Ints  # [tokens of all passes]
    parents: Ints  # [tokens of all passes]: an index within the same pass, or -1 for its root
    kept: Bools  # [tokens of all passes]: whether the token is committed
    drafts: Ints  # [passes]: the rows of logits that the drafter is then asked for, after the pass's last token
    logits_start: Ints  # [passes]: the tokens before this index skip the output head
    splits: Ints  # [passes]: if not 0, the tokens before this index run on their own, and are pending for the rest
    # The tree that an MTP head scores in each draft, in the order of depth. Both are empty without such a head.
    mtp_tokens: Ints
    mtp_parents: Ints

    @classmethod
    def over(cls, text: Sequence[int], manifest: Manifest) -> "Probe":
        """Make a probe whose committed tokens follow `text`.

        It begins with a prefill, a tree for each of the other buckets, and a single token. As far as the model's
        context allows, it goes on with long prefill chunks, another tree and another single token.
        """
        generator, upcoming = np.random.default_rng(0), cycle(text)
        mtp_parents = _mtp_parents(generator) if manifest.mtp else []
        mtp_tokens = [int(generator.choice(text)) for _ in mtp_parents]
        draft_rows = manifest.block_drafter.depth if manifest.block_drafter else len(mtp_parents)
        passes: list[tuple[int, int, int, int]] = []  # the size, the draft's rows, logits_start and the split
        tokens: list[int] = []
        parents: list[int] = []
        kept: list[bool] = []

        def add_chunk(size: int, logits_start: int) -> None:
            passes.append((size, 0, logits_start, 0))
            tokens.extend(islice(upcoming, size))
            parents.extend(range(-1, size - 1))
            kept.extend([True] * size)

        def add_tree(size: int, draft: int = 0, split: int = 0) -> None:
            passes.append((size, draft, 0, split))
            # The path skips tokens, so that committing it has to move slots, and to pick rows of a recurrent log.
            path = np.linspace(0, size - 1, min(_LONGEST_PATH, (size + 1) // 2)).astype(int).tolist()
            steps = {child: parent for parent, child in pairwise([-1, *path])}
            for node in range(size):
                kept.append(node in steps)
                parents.append(steps[node] if kept[-1] else int(generator.integers(node)))
                tokens.append(next(upcoming) if kept[-1] else int(generator.choice(text)))

        prefill, *trees = (smaller + 2 for smaller in reversed(BUCKETS[:-1]))
        if manifest.mtp:  # only after a short text does it show whether the head attends to slot 0
            add_tree(trees[-1], draft_rows)
        add_chunk(prefill, logits_start=0)
        for size in trees:
            add_tree(size, draft=draft_rows if size == trees[0] and manifest.block_drafter else 0)
        if manifest.shape.linear:  # such layers take pending ancestors from their log
            add_tree(_SPLIT_TREE, split=_SPLIT_TREE // 2)
        add_tree(1, draft_rows)
        for size in _long_chunks(sum(kept), manifest):
            add_chunk(size, logits_start=max(size - _LOGITS_IN_LONG_CHUNK, 0))
        add_tree(_LONG_TREE, draft_rows)
        add_tree(1)
        sizes, drafts, logits_start, splits = np.array(passes).T
        by_token = np.array(tokens), np.array(parents), np.array(kept)
        mtp_tree = np.array(mtp_tokens, int), np.array(mtp_parents, int)
        return cls(sizes, *by_token, drafts, logits_start, splits, *mtp_tree).within(manifest.max_context)

    def within(self, capacity: int) -> "Probe":
        """Return a probe of the first passes: as many as fit a KV cache of `capacity`, or of CAPACITY if larger."""
        committed = np.cumsum([0, *(self.kept[rows].sum() for rows in self.passes())])
        # An MTP head's nodes take slots too.
        slots = np.maximum(committed[:-1] + self.sizes, committed[1:] + np.minimum(self.drafts, len(self.mtp_tokens)))
        count = int(np.logical_and.accumulate(slots <= max(capacity, CAPACITY)).sum())
        by_pass = {name: getattr(self, name)[:count] for name in ("sizes", "drafts", "logits_start", "splits")}
        by_token = {name: getattr(self, name)[: self.sizes[:count].sum()] for name in ("tokens", "parents", "kept")}
        return replace(self, **by_pass, **by_token)

    def passes(self) -> list[slice]:
        """Return each pass's slice of `tokens`, `parents` and `kept`."""
        return [slice(*ends) for ends in pairwise([0, *self.sizes.cumsum().tolist()])]

    def tree(self, rows: slice) -> Tree:
        """Build the tree of one of `passes`."""
        return _tree_of(self.tokens[rows].tolist(), self.parents[rows].tolist())

    def mtp_tree(self, root: int) -> Tree:
        return _tree_of([root, *self.mtp_tokens[1:].tolist()], self.mtp_parents.tolist())

    def run(self, backend: Backend, cache: KVCache) -> Iterator[Logits]:
        """Run the passes from an empty cache, and yield the logits of each forward pass, a drafter's included."""
        cache.truncate(0)
        for index, rows in enumerate(self.passes()):
            tree, logits_start = self.tree(rows), int(self.logits_start[index])
            positions, mask = len(cache.tokens) + np.array(tree.depths), tree.attention_mask()
            for first, end in pairwise(sorted({0, int(self.splits[index]), len(tree)})):
                tokens = self.tokens[rows][first:end]
                yield backend.forward(
                    Batch(tokens, positions[first:end], mask[first:end, :end], logits_start, TEMPERATURE), cache
                )
            cache.commit(np.flatnonzero(self.kept[rows]).tolist())
            if self.drafts[index] and len(self.mtp_tokens):
                assert isinstance(backend, MtpBackend)
                yield from run_mtp_head(backend, self.mtp_tree(tree.tokens[-1]), cache)
            elif self.drafts[index]:
                assert isinstance(backend, BlockDraftingBackend)
                yield backend.draft(tree.tokens[-1], BeamSearchConfig(0, int(self.drafts[index])), cache)


def run_mtp_head(backend: MtpBackend, tree: Tree, cache: KVCache) -> Iterator[Logits]:
    """Yield the MTP head's logits for each depth of a tree whose nodes are in the order of depth."""
    starts = [tree.depths.index(depth) for depth in range(tree.depths[-1] + 1)]
    for first, end in pairwise([*starts, len(tree)]):
        yield backend.forward_mtp(TreeBatch(tree.prefix(end), len(cache.tokens), 1.0, first=first), cache)


def _long_chunks(start: int, manifest: Manifest) -> list[int]:
    """Return the sizes of the chunks that lengthen a text of `start` tokens.

    If sliding layers have a ring, the chunks stop just before its end. The next tree and its path then wrap.
    """
    end, ring = start + _LONG_TOKENS, max(shape.ring for shape in manifest.kv_shapes(TARGET))
    if 0 < ring <= _LARGEST_RING:
        end += -(end + _LONGEST_PATH // 2) % ring
    return [min(end - first, MAX_BATCH_TOKENS) for first in range(start, end, MAX_BATCH_TOKENS)]


def _mtp_parents(generator: np.random.Generator) -> list[int]:
    """Draw a tree that has a depth for each of an MTP head's buckets."""
    parents, first = [-1], 0
    for smaller in MTP_BUCKETS[:-1]:
        first, parents = len(parents), parents + generator.integers(first, len(parents), smaller + 2).tolist()
    return parents


def _tree_of(tokens: list[int], parents: list[int]) -> Tree:
    tree = Tree.root(tokens[0])
    for token, parent in zip(tokens[1:], parents[1:], strict=True):
        tree.add(parent, token, 1)
    return tree
