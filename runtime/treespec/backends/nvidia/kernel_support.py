"""What treespec's own GPU kernels can run, and what they leave to the host."""

from treespec.bundle.manifest import DRAFTER, Manifest


def kernel_refusal(manifest: Manifest) -> str | None:
    """Say in a sentence why the kernels cannot run this model, if its precision and sizes show that they cannot."""
    from treespec_trt.attention import HEAD_DIMS  # a run on the CPU starts sooner without the launchers
    from treespec_trt.packing import BLOCK
    from treespec_trt.product import MOST_FLOAT_OUTPUTS
    from treespec_trt.top_logits import MOST_TOKENS

    if manifest.precision not in ("int4", "int8"):
        return f"treespec's GPU kernels run int4 and int8, and this model is in {manifest.precision}."
    for part, shape in manifest.parts.items():
        refused = f"treespec's GPU kernels cannot run this {'drafter' if part == DRAFTER else 'model'}"
        if shape.head_dim not in HEAD_DIMS:
            return f"{refused}: the head size is {shape.head_dim}, not one of {', '.join(map(str, HEAD_DIMS))}."
        if shape.vocab > (limit := MOST_FLOAT_OUTPUTS if shape.hidden % BLOCK else MOST_TOKENS):
            return f"{refused}: it has {shape.vocab:,} tokens, and the limit is {limit:,}."
        # A block drafter's taps are joined in whole blocks, and the norms load four numbers at a time.
        if shape.hidden % (step := BLOCK if part == DRAFTER else 4):
            return f"{refused}: the hidden size is {shape.hidden}, which is no multiple of {step}."
    return None


def is_looked_up_on_card(table: str, manifest: Manifest) -> bool:
    """Whether the kernels look tokens up in this embedding. If not, the host does, and it takes no video memory.

    They do if it is on the card anyway, as a head or as a correction head's table, or if its rows must be scaled.
    """
    drafter = manifest.block_drafter
    corrects = drafter is not None and drafter.correction != "none" and table == drafter.correction_table
    is_head = table in ("head", drafter.head if drafter else None)
    return corrects or is_head or (table == manifest.embedding and manifest.embedding_scale != 1)
