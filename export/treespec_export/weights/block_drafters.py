"""The tensors that a block drafter's checkpoint adds to a bundle."""

from dataclasses import replace
from functools import partial

from treespec.bundle.schema import DRAFTER, BlockDrafter, ModelDims, Precision, StoredTensor
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.models.block_config import BlockLayout
from treespec_export.weights.draft_vocabulary import VOCABULARY_MAPS, SpreadRows, plan_reduced_vocabulary
from treespec_export.weights.layer_tensors import plan_layers
from treespec_export.weights.layout import view_last_rows
from treespec_export.weights.mapping import check_plan
from treespec_export.weights.planned import PlannedTensor

_OWN_TABLES = {"embedding": "embed_tokens.weight", "head": "lm_head.weight"}


def plan_drafter(
    layout: BlockLayout, checkpoint: Checkpoint, target_plan: list[PlannedTensor]
) -> tuple[BlockDrafter, list[PlannedTensor]]:
    """Return the drafter's record for the manifest, and the tensors that it adds to the bundle.

    The drafter shares the target model's embedding and output head, unless it has different ones of its own.
    """
    drafter, hidden = layout.drafter, layout.drafter.shape.hidden
    tensors: dict[str, tuple[str, list[int], Precision]] = {
        "fuse": ("fc.weight", [hidden, len(drafter.taps) * hidden], "int8"),  # its inputs have large outliers
        "context_norm": ("hidden_norm.weight", [hidden], "fp32"),
        **layout.correction_tensors,
    }
    vocab = drafter.shape.vocab
    for (name, source), rows in zip(_OWN_TABLES.items(), (vocab, layout.draft_vocab), strict=True):
        if source in checkpoint.tensors or rows < vocab:
            tensors[name] = (source, [rows, hidden], "int8")
    plan = plan_layers(layout.architecture, checkpoint, "")
    for name, (source, shape, min_precision) in tensors.items():
        # DFlash 2's codebooks are published without the suffix that save_pretrained gives them.
        stored = f"{source}.weight" if f"{source}.weight" in checkpoint.tensors else source
        plan.append(PlannedTensor(DRAFTER + name, checkpoint, {stored: shape}, min_precision))
    # The final norm takes over the logits' multiplier, which the selector must not see.
    scales = {f"{DRAFTER}final_norm": layout.output_multiplier, f"{DRAFTER}markov_gate": 1 / layout.output_multiplier}
    plan = [replace(tensor, scale=scales.get(tensor.name, 1.0)) for tensor in plan]
    # DSpark's confidence head is left out, because the runtime calibrates the draft's probabilities itself.
    check_plan(plan, checkpoint, "confidence_head.", "verifier_", *VOCABULARY_MAPS)
    for token_ids in plan_reduced_vocabulary(checkpoint, layout.draft_vocab, vocab):
        # Every search looks its candidates up in `readout` by token.
        spread = partial(SpreadRows.of, ids=token_ids.ids, vocab=vocab)
        plan = [*(spread(each) if each.name == f"{DRAFTER}readout" else each for each in plan), token_ids]

    targets, tables = {tensor.name: tensor for tensor in target_plan}, {}
    for name, source in _OWN_TABLES.items():
        shared = targets.get(name, targets["head"])
        is_own = name in tensors and not checkpoint.are_equal(source, shared.checkpoint, *shared.sources)
        tables[name] = DRAFTER + name if is_own else shared.name
    copies = {DRAFTER + name for name in _OWN_TABLES} - set(tables.values())
    drafter = replace(drafter, embedding=tables["embedding"], head=tables["head"])
    return drafter, [tensor for tensor in plan if tensor.name not in copies]


def make_kv_views(drafter: ModelDims, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Return each drafter layer's `kv` matrix, as a view of the key and value rows of its `qkv`.

    These rows project the target hidden states into the drafter's KV cache.
    """
    rows = 2 * drafter.kv_heads * drafter.head_dim
    stacked = (name for name in tensors if name.startswith(DRAFTER) and ".qkv" in name)
    return {name.replace(".qkv", ".kv"): view_last_rows(tensors[name], rows) for name in stacked}
