"""What `GpuBackend` hands to an executor and takes from it, on the simulated device."""

from contextlib import closing
from unittest import mock

import numpy as np
import pytest

from caches import cache_of
from treespec import TreespecError
from treespec.backends.base import Batch, TreeBatch
from treespec.backends.embedding import Embedding
from treespec.backends.nvidia.backend import GpuBackend
from treespec.bundle.schema import DRAFTER, TARGET
from treespec.core.beam_search import BeamSearchConfig
from treespec.core.tree import Tree

BY_TOKENS = ["tokens", "first_scored", "temperature", "layout", "visible"]


class NotingExecutor:
    """Notes the inputs of each pass as the device has them. Its log totals are NaN before `first_finite`."""

    needs_warm_up, max_tree_depth, first_finite = False, 32, 0

    def __init__(self, driver, part, inputs):
        self.names = [*inputs, *(part + name for name in ("top_ids", "top_logits", "log_totals"))]
        self.driver, self.bound, self.passes = driver, {}, []

    def bind(self, rows, tensors):
        self.bound[rows] = [self.driver.array(each.address, each.dtype, each.shape) for each in tensors.values()]

    def enqueue(self, rows, may_replay):
        def run():
            *inputs, ids, logits, logsumexps = self.bound[rows]
            self.passes.append({name: array.copy() for name, array in zip(self.names, inputs, strict=False)})
            ids[:], logits[:], logsumexps[:] = 7, 0.5, 2.0
            logsumexps[0, : self.first_finite] = np.nan

        self.driver.submit(self.stream, lambda: run)

    def can_capture(self, rows):
        return True

    def save_caches(self):
        pass

    def close(self):
        pass


def opened(bundle, executors):
    def open_executor(part, device):
        executors[part].stream = device.stream
        return executors[part]

    return closing(GpuBackend("cuda", bundle, 64, open_executor))


def bytes_uploaded(driver):
    return driver.samples["cuMemcpyHtoDAsync"][2]


def test_an_executor_that_takes_tokens_gets_them_padded_and_no_embeddings(simulate, gpu_story_bundle):
    executor = NotingExecutor(simulate(kernels_only=True), TARGET, BY_TOKENS)
    with (
        mock.patch("treespec.backends.nvidia.backend.Embedding", None),
        opened(gpu_story_bundle, {TARGET: executor}) as gpu,
    ):
        scores = gpu.forward(Batch.causal([5, 6, 9], 0, logits_start=1, temperature=0.5), cache_of(gpu))
        assert gpu.max_tree_depth == 32
    (inputs,) = executor.passes  # none ran as it was loaded
    assert (inputs["tokens"].dtype, inputs["first_scored"].dtype) == (np.int32, np.int32)
    assert [inputs[name].tolist() for name in BY_TOKENS[:3]] == [[5, 6, 9, 9], [1], [0.5]]
    assert (inputs["layout"][:6].tolist(), inputs["visible"][:, 0].tolist()) == ([0, 0, 0, 1, 2, 2], [1, 3, 7, 7])
    assert (scores.ids.shape, scores.ids[1, 63], scores.values[1, 63], scores.logsumexp(1)) == ((2, 64), 7, 0.5, 2)


@pytest.mark.parametrize("size", [1, 9, 33, 64])
def test_a_tree_is_staged_as_its_arrays_are(simulate, gpu_story_bundle, size):
    executor, tree = NotingExecutor(simulate(kernels_only=True), TARGET, BY_TOKENS), Tree.root(1)
    for node in range(1, size):
        tree.add(node * 2 // 3, node, 0.0)
    rows = TreeBatch(tree, 0, 0.5)
    with opened(gpu_story_bundle, {TARGET: executor}) as gpu:
        for each in (rows, Batch(rows.tokens, rows.positions, rows.attention_mask, 0, 0.5)):
            cache_of(gpu).truncate(0)
            gpu.forward(each, cache_of(gpu))
    np.testing.assert_equal(*executor.passes)
    bits = np.unpackbits(executor.passes[0]["visible"].view(np.uint8), axis=1, bitorder="little")
    assert (bits[:size, :size] == tree.attention_mask()).all() and not bits[:, size:].any()


def test_only_the_requested_logits_must_be_finite(simulate, gpu_story_bundle):
    executor = NotingExecutor(simulate(kernels_only=True), TARGET, BY_TOKENS)
    executor.first_finite = 2
    with opened(gpu_story_bundle, {TARGET: executor}) as gpu:
        assert gpu.forward(Batch.causal([5, 6, 9], 0, logits_start=2), cache_of(gpu)).logsumexp(0) == 2
        cache_of(gpu).truncate(0)
        with pytest.raises(TreespecError, match="not finite"):
            gpu.forward(Batch.causal([5, 6, 9], 0, logits_start=1), cache_of(gpu))


@pytest.mark.parametrize("embedded", [TARGET, DRAFTER])
def test_each_part_is_sent_what_it_names_with_one_copy_each_way(simulate, drafted_story, embedded):
    bundle, driver = drafted_story("domino", "cuda"), simulate(kernels_only=True)
    drafter, sent = bundle.manifest.block_drafter, {}
    executors = {
        part: NotingExecutor(driver, part, [*BY_TOKENS, "embeddings"] if part == embedded else BY_TOKENS)
        for part in (TARGET, DRAFTER)
    }
    with opened(bundle, executors) as gpu:
        gpu.replays = False
        driver.calls.clear()
        gpu.draft(3, BeamSearchConfig(0, drafter.depth), cache_of(gpu))
        sent[DRAFTER] = bytes_uploaded(driver)
        gpu.forward(Batch.causal([3] * 8, 0), cache_of(gpu))
        sent[TARGET] = bytes_uploaded(driver)
        assert driver.calls["cuMemcpyHtoDAsync"] == driver.calls["cuMemcpyDtoHAsync"] == 2
    (inputs,), table = executors[embedded].passes, drafter.embedding if embedded == DRAFTER else None
    assert (inputs["embeddings"][0] == Embedding(bundle, table)(inputs["tokens"])).all()
    assert sent.pop(embedded) - sent.popitem()[1] >= inputs["embeddings"].nbytes - 256  # as the batch sizes differ
