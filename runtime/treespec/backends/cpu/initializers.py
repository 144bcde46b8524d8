"""Reading the tensors that ONNX Runtime would otherwise keep mapped from the weights file.

It packs the matrices of its products into its own memory as it loads a graph. But it uses norms, biases, routers and
unquantized experts as they are stored, and a mapping of them would end the process if the file were truncated.
"""

import numpy as np
from numpy.typing import NDArray

from treespec.bundle.schema import Manifest
from treespec.bundle.weights_file import WeightsFile


def read_initializers(manifest: Manifest, weights: WeightsFile) -> dict[str, NDArray[np.float32]]:
    """Return those tensors by name, in the shapes that the CPU graphs give them."""
    arrays, experts = {}, manifest.shape.experts
    for name, stored in manifest.tensors.items():
        if stored.encoding != "fp32":  # the graph converts it as it is loaded
            continue
        if len(stored.shape) == 1 or name.endswith((".router", ".conv", ".decay_and_beta", "_conv.base", ".centroids")):
            arrays[name] = np.empty(stored.shape, np.float32)
        elif experts and ".experts." in name:
            arrays[name] = np.empty((experts.count, stored.shape[0] // experts.count, stored.shape[1]), np.float32)
    weights.read((manifest.tensors[name].offset, array) for name, array in arrays.items())
    return arrays
