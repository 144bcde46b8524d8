"""Tiny checkpoints that are wide enough for TensorRT, and a way to run a GPU graph on the CPU."""

from unittest import mock

import numpy as np
import onnxruntime
import pytest

from checkpoints import edit_tensors, make_checkpoint
from hybrid_checkpoints import FULL, LINEAR
from treespec.backends.embedding import Embedding
from treespec.backends.nvidia.registry import SPECS
from treespec.backends.nvidia.startup.builder import sized_graph
from treespec.backends.nvidia.startup.rewrites import rewrite_for_tensorrt
from treespec.bundle.manifest import graph_file
from treespec.core.tree import Tree

GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 40, "sliding_window": 12}
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "num_key_value_heads": 4},
    "mistral": {"sliding_window": 12},
    "qwen2": {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1},
    "qwen3": {
        "head_dim": 64,
        "vocab_size": 272,
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0},
    },
    "phi3": {"partial_rotary_factor": 0.5, "sliding_window": 12},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "smollm3": {"no_rope_layers": [1, 0]},
}
PRECISIONS = ("int4", "int8", "fp16", "fp32")
# A layer's convolution window is no multiple of 256 bytes here, so the layers' arrays have gaps between them.
SMALL_HYBRID = {"hidden_size": 64, "head_dim": 16, "layer_types": [LINEAR, LINEAR, FULL]}
SMALL_HYBRID |= {"linear_num_key_heads": 3, "linear_key_head_dim": 16, "linear_value_head_dim": 32}
SMALL_HYBRID["max_position_embeddings"] = 320  # which leaves out the long passes of the check


def large(*values):
    return pytest.param(*values, marks=pytest.mark.large)


def wide_checkpoint(folder, family="llama", **changes):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "max_position_embeddings": 512}
    return make_checkpoint(folder, family, **sizes | FAMILIES[family] | changes)


def without_own_kernels():
    """Within the block, an export treats a quantized model as one that treespec's GPU kernels refuse.

    Its tensorrt graph is then the one with TreeAttention, as in the first release.
    """
    return mock.patch("treespec.backends.nvidia.registry.kernel_refusal", return_value="The kernels are left out.")


def logits_on_cpu(bundle, backend, ids):
    """Run the graph as it is handed to the backend, with masks that are worked out here."""
    slots = 96
    manifest, model = bundle.manifest, sized_graph(bundle.folder / graph_file(backend), slots)
    if SPECS[backend].builds_engine:
        rewrite_for_tensorrt(model, fp32_sums=True)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(bundle.folder))
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # or it would round activations to int8
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    dims, dtype = manifest.shape, {"fp16": np.float16, "fp32": np.float32}[manifest.gpu.caches[backend]]
    names = [graph_input.name for graph_input in session.get_inputs()]
    cache = {
        f"past_{kind}.{index}": np.zeros((1, shape.kv_heads, slots, shape.head_dim), dtype)
        for index, shape in enumerate(manifest.kv_shapes(""))
        for kind in ("keys", "values")
    }
    logits = []
    for size in (7, 1, 20, len(ids)):
        positions = np.arange(len(ids), dtype=np.int32)[len(logits) : len(logits) + size]
        distances = np.tile(positions[:, None] - np.arange(slots), (1, 1, dims.heads // dims.kv_heads, 1))
        inputs = {
            "embeddings": Embedding(bundle)(np.array(ids)[positions])[None],
            **{
                f"lookup.{name}": Embedding(bundle, name)(np.array(ids)[positions])[None]
                for name in manifest.lookups("")
            },
            "positions": positions,
            "first_slot": np.array([len(logits)]),
            "used_slots": np.array([len(logits) + len(positions)]),
            "temperature": np.ones(1, np.float32),
            "mask": np.where(distances >= 0, 0, -6e4).astype(dtype),
            "window_mask": np.where((distances >= 0) & (distances < (manifest.window or 0)), 0, -6e4).astype(dtype),
            **cache,
        }
        results = session.run(None, {name: inputs[name] for name in names})
        outputs = {output.name: result for output, result in zip(session.get_outputs(), results, strict=True)}
        cache = {name: outputs[name.replace("past_", "present_")] for name in cache}
        logits += list(outputs["logits"][0])
    return np.array(logits)


def scaled_checkpoint(folder, **factors):
    """Write a checkpoint with some of its first layer's matrices scaled. In a keyword, "__" stands for "."."""

    def scale(tensors):
        for name, factor in factors.items():
            tensors[f"model.layers.0.{name.replace('__', '.')}.weight"] *= factor

    edit_tensors(wide_checkpoint(folder, "mistral"), scale)
    return folder


def random_tree(generator, size):
    tree = Tree.root(int(generator.integers(256)))
    for node in range(1, size):
        tree.add(int(generator.choice([node - 1, generator.integers(node)])), int(generator.integers(256)), 1)
    return tree


def path_to(tree, node):
    return [*path_to(tree, tree.parents[node]), node] if node >= 0 else []
