"""Which models treespec's own GPU kernels can run."""

from treespec.bundle import DRAFTER, Manifest
from treespec_trt.attention import HEAD_DIMS
from treespec_trt.packing import BLOCK
from treespec_trt.top_logits import MOST_TOKENS


def kernel_refusal(manifest: Manifest) -> str | None:
    """Say in a sentence why the kernels cannot run this model, if its precision and sizes show that they cannot."""
    if manifest.precision not in ("int4", "int8"):
        return f"treespec's GPU kernels run int4 and int8, and this model is in {manifest.precision}."
    for part, shape in manifest.parts.items():
        refused = f"treespec's GPU kernels cannot run this {'drafter' if part == DRAFTER else 'model'}"
        if shape.head_dim not in HEAD_DIMS:
            return f"{refused}: the head size is {shape.head_dim}, not one of {', '.join(map(str, HEAD_DIMS))}."
        if shape.vocab > MOST_TOKENS:
            return f"{refused}: it has {shape.vocab:,} tokens, and the limit is {MOST_TOKENS:,}."
        # Export leaves a matrix in fp32 if its inputs do not fill whole blocks.
        for name, width in {"hidden size": shape.hidden, "width of all heads": shape.heads * shape.head_dim}.items():
            if width % BLOCK:
                return f"{refused}: the {name} is {width}, which is no multiple of {BLOCK}."
    return None
