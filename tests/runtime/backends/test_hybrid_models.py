"""Trees over recurrent layers and MTP heads on the CPU, against transformers."""

from contextlib import closing
from functools import cache, partial

import numpy as np
import pytest

from checkpoints import quick_export, random_ids, reference_logits, reference_model
from hybrid_checkpoints import ReferenceMtp, make_hybrid
from hybrid_checks import (
    SHAPES,
    commit_without,
    errors_of,
    make_mtp_drafts,
    make_script,
    mtp_errors,
    repeated_token_script,
    script_errors,
)
from treespec.backends.base import Batch
from treespec.backends.cpu import backend as cpu_backend
from treespec.backends.cpu import graphs
from treespec.backends.cpu.native import STOCK

# For each way to run a model: its precision, its kernels, and the error to allow. The logits' own spread is about 1.7.
KERNELS = {"stock": ("fp32", STOCK, 1e-4), "native": ("int8", None, 0.5)}
# Rounding to int8 would change some tokens' choice of experts, so the last model's tokens take them all.
KINDS = {"dense": {}, "moe": {"moe": True}, "all experts": {"moe": True, "num_experts": 3, "num_experts_per_tok": 3}}
CASES = [("dense", "stock"), ("dense", "native"), ("moe", "stock"), ("all experts", "native")]


class Model:
    def __init__(self, folder):
        self.folder, self.reference = folder, reference_model(folder)
        self.script = cache(partial(make_script, self.reference))
        self.bundle = cache(lambda precision: quick_export(folder, precision, name=precision))

    def open(self, kernels):
        precision, name, _ = KERNELS[kernels]
        return closing(cpu_backend.CpuBackend(self.bundle(precision), 512, 1, name))


def are_small(errors, kernels):
    return max(errors) < KERNELS[kernels][2]


def are_large(errors, kernels):
    return max(errors) > 2 * KERNELS[kernels][2]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return cache(lambda kind: Model(make_hybrid(tmp_path_factory.mktemp("hybrid") / "model", mtp=True, **KINDS[kind])))


@pytest.fixture
def dense(models):
    return models("dense")


@pytest.fixture(params=KERNELS)
def kernels(request):
    return request.param


@pytest.mark.parametrize(("kind", "kernels"), CASES)
def test_every_node_of_trees_and_forests_has_the_logits_of_its_own_text(models, kind, kernels):
    with models(kind).open(kernels) as backend:
        assert are_small(script_errors(backend, models(kind).script()), kernels)


@pytest.mark.parametrize("stale", ["state", "conv_state"], ids=["a missed replay", "a stale convolution window"])
def test_the_comparison_notices_a_faulty_commit(dense, kernels, stale):
    with dense.open(kernels) as backend:
        commit = commit_without(dense.bundle("fp32").manifest, stale)
        assert are_large(script_errors(backend, dense.script(), commit), kernels)


def test_the_comparison_notices_a_wrong_parent_in_the_recurrent_layers_alone(dense, kernels, monkeypatch):
    # Each token continues from the row before it. The kernels read the parents, and the graphs read a mask.
    monkeypatch.setattr(cpu_backend, "parents_of", lambda masks: list(range(-1, len(masks) - 1)))
    monkeypatch.setattr(graphs, "unpack_mask", lambda batch: np.ones((len(batch.mask), len(batch.positions))))
    with dense.open(kernels) as backend:
        assert are_large(script_errors(backend, dense.script()), kernels)


@pytest.mark.parametrize("size", [64, 256])
def test_a_long_chain_of_one_repeated_key_stays_accurate(dense, kernels, size):
    with dense.open(kernels) as backend:
        assert are_small(script_errors(backend, repeated_token_script(dense.reference, size)), kernels)


def test_a_forest_of_more_tokens_than_a_graph_takes_at_once(dense, kernels):
    script = make_script(dense.reference, context=2, shapes=[(2, [3, 140], 99), (1, [2], 0)])
    with dense.open(kernels) as backend:
        assert are_small(script_errors(backend, script), kernels)


@pytest.mark.parametrize("logits_start", [1, 127, 128, 129, 299])
def test_a_long_batch_has_logits_from_where_it_asks_for_them(dense, logits_start):
    ids = random_ids(300)
    with dense.open("stock") as backend:
        logits = backend.forward(Batch.causal(ids, 0, logits_start), backend.new_cache())
        expected = reference_logits(dense.reference, ids)[logits_start:]
        assert logits.ids[:, 0].tolist() == expected.argmax(axis=1).tolist()
        assert are_small(errors_of(logits, expected), "stock")


@pytest.mark.parametrize("context", [2, pytest.param(260, marks=pytest.mark.large)])
@pytest.mark.parametrize(("kind", "kernels"), CASES)
def test_every_node_of_an_mtp_heads_tree_has_the_logits_of_its_own_path(models, kind, kernels, context):
    model = models(kind)
    script = make_script(model.reference, context=context, shapes=SHAPES[2:5])
    drafts = make_mtp_drafts(ReferenceMtp(reference_model(model.folder)), script)
    with model.open(kernels) as backend:
        errors, head_errors = mtp_errors(backend, script, drafts)
        assert are_small(errors, kernels) and are_small(head_errors, kernels)
        stale = commit_without(model.bundle(KERNELS[kernels][0]).manifest, "last_hidden")
        assert are_large(mtp_errors(backend, script, drafts, stale)[1], kernels)
