"""Merging a probe's forward passes into one batch for each model part, so that each weight is read only once."""

import numpy as np

from treespec.backends.nvidia.startup.probe import Probe
from treespec.bundle.schema import DRAFTER, TARGET, BlockDrafter, Manifest
from treespec.utils.arrays import Bools, Ints
from treespec_export.graph.lowering.eager import EagerBatch


def flatten_probe(probe: Probe, manifest: Manifest) -> tuple[dict[str, EagerBatch], dict[str, Ints]]:
    """Return each part's batch, and the indices of its logits among all those that `Probe.run` yields."""
    count = len(probe.tokens)
    positions, committed = np.zeros(count, np.int64), np.zeros(count, bool)
    attention_mask = np.zeros((count, count), np.bool_)
    logits_indices: list[int] = []
    parts: list[str] = []  # the part that computes each row of logits
    drafts: list[tuple[int, Bools]] = []  # each draft's root token, and which tokens are committed by then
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
            drafts.append((tree.tokens[-1], committed.copy()))
    batches = {TARGET: EagerBatch(probe.tokens, positions, positions[:0], attention_mask, np.array(logits_indices))}
    if manifest.block_drafter:
        batches[DRAFTER] = _make_block_batch(manifest.block_drafter, drafts, positions)
    elif manifest.mtp:
        batches[DRAFTER] = _make_mtp_batch(probe, drafts, batches[TARGET], manifest.mtp.family == "assistant")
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


def _make_mtp_batch(
    probe: Probe, drafts: list[tuple[int, Bools]], target: EagerBatch, stays_at_root: bool
) -> EagerBatch:
    """Make the MTP head's batch. Each node attends to the committed tokens and to its ancestors in its own draft."""
    roots, committed = (np.array(each) for each in zip(*drafts, strict=True))
    tree = probe.mtp_tree(0)
    draft, node = np.divmod(np.arange(len(drafts) * len(tree)), len(tree))
    ancestors = (draft[:, None] == draft) & tree.attention_mask()[np.ix_(node, node)]
    return EagerBatch(
        tokens=np.where(node == 0, roots[draft], probe.mtp_tokens[node]),
        positions=committed.sum(axis=1)[draft] + (0 if stays_at_root else np.array(tree.depths)[node]),
        context_positions=target.positions,
        attention_mask=np.hstack([committed[draft], ancestors]),
        logits_indices=np.arange(len(node)),
        context_parents=target.parents,
    )
