"""The programs of Gemma 4 and gpt-oss at their published sizes. The launches are listed, and none is run."""

import math
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest

pytest.importorskip("treespec_export")

from simulated.counted_pass import planned_manifest
from treespec.backends.nvidia.kernel_support import kernel_refusal
from treespec.bundle.schema import GPU_RINGS, TARGET
from treespec_export.graph.lowering.kernels import build_program
from treespec_trt.attention import Attention
from treespec_trt.layout import MAX_BATCH_TOKENS
from treespec_trt.operation import Call
from treespec_trt.program import Program

SLOTS = 131_072
GPT_OSS_120B = {"num_local_experts": 128}


class ListingDevice:
    """Stands in for a GPU, with launches that are just their grids."""

    multiprocessors, shared_memory, tiles = 170, 100 * 1024, {}

    def kernel(self, *arguments, **options):
        return SimpleNamespace(launch=lambda grid, addresses, numbers: grid)


@pytest.fixture
def plan(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")

    def plan(name, **changes):
        config = getattr(import_module("random_checkpoints"), name) | changes
        manifest = planned_manifest(import_module("random_bundles").write_empty_checkpoint(tmp_path, config, 300), None)
        text = replace(manifest.text, token_count=config["vocab_size"])
        manifest = replace(manifest, text=text, requires=[GPU_RINGS])
        return manifest, build_program(manifest, TARGET)

    return plan


# Outside its layers, a pass has a norm, the head, two launches for the top logits, and any lookup of embeddings. E2B
# also quantizes and projects those for its layers.
@pytest.mark.parametrize(
    ("name", "changes", "in_a_layer", "outside"),
    [
        ("GEMMA4_E2B", {}, 14, 7),
        ("GEMMA4_26B_A4B", {}, 21, 5),
        ("GEMMA4_31B", {}, 10, 5),
        ("GPT_OSS_20B", {}, 14, 4),
        ("GPT_OSS_20B", GPT_OSS_120B, 14, 4),
    ],
)
def test_a_model_fits_the_limits_of_grids_and_of_tensorrts_tensors(plan, name, changes, in_a_layer, outside):
    manifest, program = plan(name, **changes)
    assert kernel_refusal(manifest) is None and Program.from_json(program.to_json()) == program
    calls = (Call(ListingDevice(), {}, MAX_BATCH_TOKENS, SLOTS) for _ in program.nodes)
    grids = [grid for node in program.nodes for grid in node.operation.launches(next(calls))]
    assert len(grids) == in_a_layer * manifest.shape.layers + outside
    assert max(max(grid[1:]) for grid in grids) < 2**16
    assert max(math.prod(each.dimensions(MAX_BATCH_TOKENS, SLOTS)) for each in program.tensors.values()) < 2**31


def test_a_layer_that_shares_a_cache_takes_it_from_the_node_that_writes_it(plan):
    """Only that makes TensorRT run the two in order."""
    _, program = plan("GEMMA4_E2B")
    layers = [node for node in program.nodes if isinstance(node.operation, Attention)]
    for index, layer in enumerate(layers[15:], 15):
        owner = layers[14 if index % 5 == 4 else 13]
        assert [layer.inputs[kind] for kind in ("keys", "values")] == list(owner.outputs.values())[:2]
        assert layer.operation.ring == owner.operation.ring == (0 if index % 5 == 4 else 832)
    ring = program.tensors["past_keys.0"]
    assert (ring.dimensions(1, 384), ring.dimensions(1, SLOTS)) == ((1, 1, 384, 256), (1, 1, 832, 256))
