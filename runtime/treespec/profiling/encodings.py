"""Naming a model's mix of encodings, on which the cost of a pass depends as much as on its dims."""

import math
from collections import Counter

from treespec.bundle.schema import TARGET, Manifest, StoredTensor

_STEP = 5  # shares are rounded to this many percent, so that imports which differ in a matrix or two are alike


def describe_encodings(manifest: Manifest) -> str:
    """Return the model's precision, or for an import in four bits the share of its layers' weights in each encoding."""
    if manifest.precision != "int4" or not manifest.quantization:
        return manifest.precision
    counts = Counter[str]()
    for tensor in manifest.layer_matrices(TARGET).values():
        counts[_name(tensor)] += math.prod(tensor.shape)
    shares = {name: _STEP * round(100 / _STEP * count / counts.total()) for name, count in sorted(counts.items())}
    return ", ".join(f"{share}% {name}" for name, share in shares.items() if share)


def _name(tensor: StoredTensor) -> str:
    if tensor.encoding != "int4":
        return tensor.encoding
    return f"int4/{tensor.block}" + "+min" * (tensor.minima_offset is not None)
