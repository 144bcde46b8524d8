"""Choosing how each tensor is stored. A matrix of fewer than 8 bits is never rounded to int4 again.

Throughout, `precision` is the export's, and None if it was left out.
"""

from collections.abc import Iterable

from treespec.bundle.schema import BYTES_PER_NUMBER, Precision
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.quantization.blocks import MXFP4_FORMAT, BlockFormat, common_format
from treespec_export.quantization.rtn import block_for
from treespec_export.weights.planned import PlannedTensor

Encoding = Precision | BlockFormat  # a float type, or the format of a quantized matrix

_TWINS = {"gate": "up", "up": "gate"}  # one kernel multiplies by both, so they have one format


def rounding_for(checkpoint: Checkpoint, precision: Precision | None) -> Precision:
    """Return the precision of those of a checkpoint's matrices that do not keep their own integers."""
    quantized = {name: tensor for name, tensor in checkpoint.tensors.items() if tensor.bits}
    if precision is None:
        return "int8" if quantized else "int4"
    # Experts in MXFP4 are how a model was trained, and say nothing of how its other matrices may be rounded.
    others = (
        each for name, each in quantized.items() if not (each.block_format == MXFP4_FORMAT and ".experts." in name)
    )
    return "int8" if precision == "int4" and any(each.bits and each.bits < 8 for each in others) else precision


def choose_encodings(plan: list[PlannedTensor], precision: Precision | None) -> dict[str, Encoding]:
    """Return each tensor's encoding, by name."""
    checkpoints = {id(tensor.checkpoint): tensor.checkpoint for tensor in plan}
    roundings = {key: rounding_for(checkpoint, precision) for key, checkpoint in checkpoints.items()}
    by_name, encodings = {tensor.name: tensor for tensor in plan}, {}
    for tensor in plan:
        layer, _, kind = tensor.name.rpartition(".")
        alike = [tensor, by_name[f"{layer}.{_TWINS[kind]}"]] if kind in _TWINS else [tensor]
        kept = _kept_int4(alike) if precision in ("int4", None) else None
        encodings[tensor.name] = kept or _converted(tensor, roundings[id(tensor.checkpoint)])
    return encodings


def precision_of(plan: list[PlannedTensor], precision: Precision | None) -> Precision:
    """Return the precision that the manifest gives for a model: int4 if any of its matrices keeps 4-bit integers."""
    encodings = choose_encodings(plan, precision).values()
    has_int4 = any(isinstance(each, BlockFormat) and each.bits == 4 for each in encodings)
    return "int4" if has_int4 else rounding_for(plan[0].checkpoint, precision)


def _kept_int4(alike: Iterable[PlannedTensor]) -> BlockFormat | None:
    """Return the 4-bit format in which all these matrices can keep their integers, if there is one."""
    kept = common_format(
        tensor.source_format if tensor.min_precision == "int4" and _can_be_quantized(tensor) else None
        for tensor in alike
    )
    return kept if kept and kept.bits == 4 else None


def _converted(tensor: PlannedTensor, rounding: Precision) -> Encoding:
    """Return the encoding of a tensor that keeps no int4. Vectors, and matrices that cannot be quantized, stay fp32."""
    encoding = max(rounding, tensor.min_precision, key=BYTES_PER_NUMBER.__getitem__)
    if encoding in ("fp16", "fp32"):
        return "fp32" if len(tensor.shape) == 1 else encoding
    if not (block := _can_be_quantized(tensor) and block_for(tensor.shape[1])):
        return "fp32"
    return BlockFormat(4, block) if encoding == "int4" else BlockFormat(8, tensor.shape[1])


def _can_be_quantized(tensor: PlannedTensor) -> bool:
    return len(tensor.shape) > 1 and block_for(tensor.shape[1]) is not None
