"""What treespec's own GPU kernels can run, and what they leave to the host."""

from treespec.bundle.schema import DRAFTER, Manifest


def kernel_refusal(manifest: Manifest) -> str | None:
    """Return a sentence on why the kernels cannot run a model of this precision and these dims, or None."""
    from treespec_trt.attention import HEAD_DIMS  # imported late, so that a run on the CPU starts sooner
    from treespec_trt.clusters import MAX_CLUSTERS
    from treespec_trt.matmul import MAX_FLOAT_OUTPUTS
    from treespec_trt.packing import BLOCK
    from treespec_trt.search import CANDIDATES
    from treespec_trt.top_logits import MAX_VOCAB

    if manifest.precision not in ("int4", "int8"):
        return f"treespec's GPU kernels run int4 and int8, and this model is in {manifest.precision}."
    for part, dims in manifest.parts.items():
        refused = f"treespec's GPU kernels cannot run this {'drafter' if part == DRAFTER else 'model'}"
        if unfit := [group.head_dim for group in dims.attention_groups if group.head_dim not in HEAD_DIMS]:
            return f"{refused}: the head size is {unfit[0]}, not one of {', '.join(map(str, HEAD_DIMS))}."
        if (dims.per_layer_width or 0) % 4:
            return f"{refused}: its per-layer embeddings have {dims.per_layer_width} numbers, not a multiple of 4."
        if dims.vocab > (limit := MAX_FLOAT_OUTPUTS if dims.hidden % BLOCK else MAX_VOCAB):
            return f"{refused}: it has {dims.vocab:,} tokens, and the limit is {limit:,}."
        # A drafter joins its inputs and the target's in whole blocks, and the norms load four numbers at a time.
        if dims.hidden % (step := BLOCK if DRAFTER in manifest.parts else 4):
            return f"{refused}: the hidden size is {dims.hidden}, which is not a multiple of {step}."
    if (drafter := manifest.block_drafter) and (drafter.candidates or 0) > CANDIDATES:
        reason = f"its selector has {drafter.candidates} candidates, and the limit is {CANDIDATES}"
        return f"treespec's GPU kernels cannot run this drafter: {reason}."
    if (centroids := manifest.tensors.get(f"{DRAFTER}centroids")) and centroids.shape[0] > MAX_CLUSTERS:
        reason = f"its head has {centroids.shape[0]:,} clusters, and the limit is {MAX_CLUSTERS:,}"
        return f"treespec's GPU kernels cannot run this drafter: {reason}."
    return replay_refusal(manifest)


def replay_refusal(manifest: Manifest) -> str | None:
    """Return a sentence on why no GPU backend can commit to this model's recurrent state, or None."""
    from treespec_trt.deltanet import DeltaNetSizes, size_refusal

    if (linear := manifest.shape.linear) and (reason := size_refusal(DeltaNetSizes(**vars(linear.spec)))):
        return f"treespec's GPU kernels cannot run this model: {reason}."
    return None


def is_looked_up_on_gpu(table: str, manifest: Manifest) -> bool:
    """Tell whether the kernels, and not the host, look tokens up in this embedding table.

    They do if the table is on the GPU anyway, as an output head or for a correction head, or if its rows must be
    scaled. Any other table takes no video memory.
    """
    drafter = manifest.block_drafter
    corrects = drafter is not None and drafter.correction != "none" and table == drafter.correction_table
    is_head = table in map(manifest.head_of, manifest.parts)
    is_scaled = table == manifest.embedding and manifest.embedding_scale != 1
    is_scaled |= drafter is not None and table == drafter.embedding and drafter.embedding_scale != 1
    return corrects or is_head or is_scaled
