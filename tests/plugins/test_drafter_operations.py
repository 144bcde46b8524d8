"""The GPU operations of drafters against NumPy, on the simulated GPU and on a real one if there is one."""

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

from treespec.core.beam_search import DEAD, BeamSearchConfig, beam_search
from treespec_trt.arrays import run_operation
from treespec_trt.clusters import ClusteredHead
from treespec_trt.elementwise import BlockConv
from treespec_trt.matmul_check import Quantized, expected_matmul
from treespec_trt.norm import Quantize
from treespec_trt.packing import Format
from treespec_trt.search import BEAMS, CHILDREN, BeamSearch, padded


@pytest.mark.parametrize(("rows", "width", "taps", "group_size"), [(8, 576, 2, 16), (2, 64, 3, 1), (5, 192, 4, 6)])
@pytest.mark.parametrize("side", [0, 1])
def test_the_convolution_along_a_block_matches_numpy(device, rows, width, taps, group_size, side):
    generator = np.random.default_rng(0)
    shapes = {"values": (rows, width), "kernels": (rows, 2, taps, width // group_size), "base": (2, taps, width)}
    tensors = {name: generator.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    found = run_operation(device, BlockConv(width, taps, group_size, side), rows, tensors)
    weights = tensors["base"][side] + tensors["kernels"][:, side].repeat(group_size, axis=2)
    shifted = np.stack([np.pad(tensors["values"], ((tap, 0), (0, 0)))[:rows] for tap in range(taps)], axis=1)
    np.testing.assert_allclose(found["results"][0], (weights * shifted).sum(axis=1), atol=1e-5)
    quantized = run_operation(device, Quantize(width), rows, {"input.0": found["results"]})["quantized"]
    np.testing.assert_array_equal(found["quantized"], quantized)


@pytest.mark.parametrize(
    ("clusters", "size", "top", "rows"), [(40, 128, 3, 5), (129, 2, 7, 33), (700, 3, 300, 1), (3, 600, 1, 1)]
)
def test_a_clustered_head_scores_each_tokens_own_best_clusters(device, clusters, size, top, rows):
    generator = np.random.default_rng(clusters)
    head = Quantized.random_matrix(generator, clusters * size, 64, Format.INT8)
    activations = Quantized.random_activations(generator, rows, 64)
    inputs, centroids = np.float32(activations.dequantized()), generator.standard_normal((clusters, 64), np.float32)
    is_scored = (np.argsort(np.argsort(-inputs @ centroids.T)) < top).repeat(size, axis=1)
    tensors = {"input": inputs, "quantized": activations.as_activations(), "centroids": centroids}
    for bits, stored in [(8, head.pack_on(device)), (32, np.float32(head.dequantized()))]:
        found = run_operation(device, ClusteredHead(64, bits, clusters, size, top), rows, tensors | {"head": stored})
        expected = np.where(is_scored, expected_matmul(activations, head), np.float32(-1e30))
        np.testing.assert_allclose(found["results"][0], expected, rtol=0, atol=0 if bits == 8 else 1e-5)


@pytest.mark.parametrize(("candidates", "rank"), [(16, 64), (5, 20), (64, 128)])
def test_the_selector_searches_among_its_candidates_as_the_host_does(device, candidates, rank):
    generator, depth, hidden, vocab, root = np.random.default_rng(candidates), 4, 192, 300, 7
    bits = 32 if rank % 64 else 8
    if bits == 8:
        books = [Quantized.random_matrix(generator, vocab, rank, Format.INT8) for _ in range(2)]
        stored, books = [each.pack_on(device) for each in books], [each.dequantized() for each in books]
    else:
        stored = books = generator.standard_normal((2, vocab, rank), np.float32)
    predecessors, successors = books[0].astype(np.float16).astype(float), books[1]
    spread = predecessors.std() * successors.std() * np.sqrt(rank * hidden)  # so that a correction is about 1
    gate = (generator.normal(size=(rank, hidden)) / spread).astype(np.float16)
    states, logits = (generator.standard_normal((depth, size), np.float32) for size in (hidden, vocab))
    top_ids = np.argsort(-logits)[:, :128].astype(np.int32)

    def expand(at, parents, tokens):
        ids = top_ids[at, :candidates]
        scores = logits[at, ids] + (predecessors[tokens] * (gate.astype(float) @ states[at])) @ successors[ids].T
        scores -= np.logaddexp.reduce(scores, axis=1, keepdims=True)
        best = np.argsort(-scores)[:, :CHILDREN]
        return ids[best], np.take_along_axis(scores, best, 1)

    tensors = {"request": np.int32([root, BEAMS, CHILDREN]), "table": stored[0], "readout": stored[1]}
    tensors |= {"hidden": states, "markov_gate": np.pad(gate, ((0, padded(rank) - rank), (0, 0)))}
    tensors |= {"top_ids": top_ids, "top_logits": np.take_along_axis(logits, top_ids, 1)}
    tensors["log_totals"] = np.logaddexp.reduce(logits, axis=1)
    search = BeamSearch(depth, 0, 128, hidden, vocab, rank, bits, rank, bits, is_gated=True, candidates=candidates)
    found, expected = (
        run_operation(device, search, depth, tensors),
        beam_search(root, BeamSearchConfig(BEAMS, depth), expand),
    )

    is_beam, is_child = expected.scores > DEAD / 2, expected.log_probs > DEAD / 2
    assert is_beam[-1].all() and is_child[-1].sum() == BEAMS * min(candidates, CHILDREN)
    np.testing.assert_array_equal(found["scores"] > DEAD / 2, is_beam)
    np.testing.assert_array_equal(found["chosen"][is_beam], expected.chosen[is_beam])
    np.testing.assert_array_equal(found["ids"][is_child], expected.ids[is_child])
    np.testing.assert_allclose(found["log_probs"][is_child], expected.log_probs[is_child], atol=1e-4)
    assert (found["log_probs"][..., candidates:] == np.float32(DEAD)).all()
