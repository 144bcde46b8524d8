"""Merging a probe's forward passes into one batch for each model part, so that each weight is read only once."""

import numpy as np

from treespec.backends.nvidia.startup.reference import Probe
from treespec.bundle.schema import DRAFTER, TARGET, BlockDrafter
from treespec.utils.arrays import Bools, Ints
from treespec_export.graph.lowering.eager import EagerBatch


def flatten_probe(probe: Probe, drafter: BlockDrafter | None) -> tuple[dict[str, EagerBatch], dict[str, Ints]]:
    """Return each part's batch, and the indices of its logits among all those that `Probe.run` yields."""
    count = len(probe.tokens)
    positions, committed = np.zeros(count, np.int64), np.zeros(count, bool)
    attention_mask = np.zeros((count, count), np.bool_)
    logits_indices: list[int] = []
    parts: list[str] = []  # the part that computes each row of logits
    blocks: list[tuple[int, Bools]] = []  # each draft's root token, and which tokens are committed by then
    for index, span in enumerate(probe.passes()):
        # A token attends to the committed tokens of earlier passes, and to its ancestors in its own pass.
        tree = probe.tree(span)
        positions[span] = committed.sum() + np.array(tree.depths)
        attention_mask[span] = committed
        attention_mask[span, span] = tree.attention_mask()
        committed[span] = probe.kept[span]
        logits_indices += range(span.start + probe.logits_start[index], span.stop)
        parts += [TARGET] * (probe.sizes[index] - probe.logits_start[index]) + [DRAFTER] * probe.drafts[index]
        if probe.drafts[index]:
            assert drafter and probe.drafts[index] == drafter.depth
            blocks.append((tree.tokens[-1], committed.copy()))
    batches = {TARGET: EagerBatch(probe.tokens, positions, positions[:0], attention_mask, np.array(logits_indices))}
    if drafter:
        batches[DRAFTER] = _make_block_batch(drafter, blocks, positions)
    return batches, {part: np.flatnonzero(np.array(parts) == part) for part in batches}


def _make_block_batch(drafter: BlockDrafter, blocks: list[tuple[int, Bools]], context_positions: Ints) -> EagerBatch:
    """Make the drafter's batch. Each token attends to the committed tokens and to the whole of its own block."""
    roots, committed = (np.array(each) for each in zip(*blocks, strict=True))
    block, offset = np.divmod(np.arange(len(blocks) * drafter.rows), drafter.rows)
    return EagerBatch(
        tokens=np.where(offset == 0, roots[block], drafter.mask_token),
        positions=committed.sum(axis=1)[block] + offset,
        context_positions=context_positions,
        attention_mask=np.hstack([committed[block], block[:, None] == block]),
        logits_indices=np.flatnonzero(offset >= drafter.first_row),
    )
