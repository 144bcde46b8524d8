"""The passes of a probe as one batch for each part, so that each weight is read once for all of them."""

import numpy as np

from treespec.backends.nvidia.startup.reference import Probe
from treespec.bundle.manifest import DRAFTER, TARGET, BlockDrafter
from treespec.utils.arrays import Bools, Ints
from treespec_export.graph.lowering.eager import Batch


def flatten_probe(probe: Probe, drafter: BlockDrafter | None) -> tuple[dict[str, Batch], dict[str, Ints]]:
    """Return each part's batch, and where its scored rows come among all those that `Probe.run` yields."""
    count = len(probe.tokens)
    positions, visible, committed = np.zeros(count, np.int64), np.zeros((count, count), np.bool_), np.zeros(count, bool)
    scored: list[int] = []
    parts: list[str] = []  # of each scored row
    blocks: list[tuple[int, Bools]] = []  # each draft's root, and the rows that are committed by then
    for index, rows in enumerate(probe.passes()):
        # A row sees the kept rows of earlier passes, and its ancestors in its own.
        tree = probe.tree(rows)
        positions[rows] = committed.sum() + np.array(tree.depths)
        visible[rows] = committed
        visible[rows, rows] = tree.attention_mask()
        committed[rows] = probe.kept[rows]
        scored += range(rows.start + probe.logits_start[index], rows.stop)
        parts += [TARGET] * (probe.sizes[index] - probe.logits_start[index]) + [DRAFTER] * probe.drafts[index]
        if probe.drafts[index]:
            assert drafter and probe.drafts[index] == drafter.depth
            blocks.append((tree.tokens[-1], committed.copy()))
    batches = {TARGET: Batch(probe.tokens, positions, positions[:0], visible, np.array(scored))}
    if drafter:
        batches[DRAFTER] = _block_batch(drafter, blocks, positions)
    return batches, {part: np.flatnonzero(np.array(parts) == part) for part in batches}


def _block_batch(drafter: BlockDrafter, blocks: list[tuple[int, Bools]], context_positions: Ints) -> Batch:
    """Each row of a block sees the committed rows of the target, and the whole of its own block."""
    roots, committed = (np.array(each) for each in zip(*blocks, strict=True))
    block, row = np.divmod(np.arange(len(blocks) * drafter.rows), drafter.rows)
    return Batch(
        tokens=np.where(row == 0, roots[block], drafter.mask_token),
        positions=committed.sum(axis=1)[block] + row,
        context_positions=context_positions,
        visible=np.hstack([committed[block], block[:, None] == block]),
        scored=np.flatnonzero(row >= drafter.first_row),
    )
