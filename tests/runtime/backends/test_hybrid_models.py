"""Trees over recurrent layers and MTP heads on the CPU, against transformers."""

from contextlib import closing
from functools import cache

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
KERNELS = {"stock": ("fp32", STOCK, 1e-4), "native": ("int8", None, 0.2)}


class Model:
    def __init__(self, folder, moe):
        self.folder, self.is_moe = make_hybrid(folder / "model", moe=moe, mtp=True), moe
        self.reference = reference_model(self.folder)
        self.script = make_script(self.reference, seed=int(moe))
        self.bundle = cache(lambda precision: quick_export(self.folder, precision, name=precision))

    def open(self, kernels):
        precision, name, _ = KERNELS[kernels]
        return closing(cpu_backend.CpuBackend(self.bundle(precision), 512, 1, name))

    def passes(self, errors, kernels):
        """Tell whether the errors are small. Rounding may change a few tokens' experts, and so all their logits."""
        print(kernels, np.quantile(errors, [.5,.9,1]))
        return np.quantile(errors, 0.9 if self.is_moe and kernels == "native" else 1) < KERNELS[kernels][2]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("dense"), moe=False)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("moe"), moe=True)


@pytest.fixture(params=KERNELS)
def kernels(request):
    return request.param


@pytest.mark.parametrize("kind", ["dense", "moe"])
def test_every_node_of_trees_and_forests_has_the_logits_of_its_own_text(request, kind, kernels):
    model = request.getfixturevalue(kind)
    with model.open(kernels) as backend:
        assert model.passes(script_errors(backend, model.script), kernels)


@pytest.mark.parametrize("stale", ["state", "conv_state"], ids=["a missed replay", "a stale convolution window"])
def test_the_comparison_notices_a_faulty_commit(dense, kernels, stale):
    with dense.open(kernels) as backend:
        commit = commit_without(dense.bundle("fp32").manifest, stale)
        assert not dense.passes(script_errors(backend, dense.script, commit), kernels)


def test_the_comparison_notices_a_wrong_parent_in_the_recurrent_layers_alone(dense, kernels, monkeypatch):
    # Each token continues from the row before it. The kernels read the parents, and the graphs read a mask.
    monkeypatch.setattr(cpu_backend, "parents_of", lambda masks: list(range(-1, len(masks) - 1)))
    monkeypatch.setattr(graphs, "unpack_mask", lambda batch: np.ones((len(batch.mask), len(batch.positions))))
    with dense.open(kernels) as backend:
        assert not dense.passes(script_errors(backend, dense.script), kernels)


@pytest.mark.parametrize("size", [64, 128, 256])
def test_a_long_chain_of_one_repeated_key_stays_accurate(dense, kernels, size):
    with dense.open(kernels) as backend:
        assert dense.passes(script_errors(backend, repeated_token_script(dense.reference, size)), kernels)


def test_a_forest_of_more_tokens_than_a_graph_takes_at_once(dense, kernels):
    script = make_script(dense.reference, context=2, shapes=[(2, [3, 140], 99), (1, [2], 0)])
    with dense.open(kernels) as backend:
        assert dense.passes(script_errors(backend, script), kernels)


@pytest.mark.parametrize("logits_start", [1, 127, 128, 129, 299])
def test_a_long_batch_has_logits_from_where_it_asks_for_them(dense, logits_start):
    ids = random_ids(300)
    with dense.open("stock") as backend:
        logits = backend.forward(Batch.causal(ids, 0, logits_start), backend.new_cache())
        expected = reference_logits(dense.reference, ids)[logits_start:]
        assert logits.ids[:, 0].tolist() == expected.argmax(axis=1).tolist()
        assert dense.passes(errors_of(logits, expected), "stock")


@pytest.mark.parametrize(("kind", "context"), [("dense", 130), ("dense", 2), ("moe", 20)])
def test_every_node_of_an_mtp_heads_tree_has_the_logits_of_its_own_path(request, kind, context):
    model = request.getfixturevalue(kind)
    script = make_script(model.reference, context=context, shapes=SHAPES[2:6])
    drafts = make_mtp_drafts(ReferenceMtp(reference_model(model.folder)), script)
    for kernels in KERNELS:
        with model.open(kernels) as backend:
            errors, head_errors = mtp_errors(backend, script, drafts)
            assert model.passes(errors, kernels) and model.passes(head_errors, kernels)
            stale = commit_without(model.bundle("fp32").manifest, "last_hidden")
            assert not model.passes(mtp_errors(backend, script, drafts, stale)[1], kernels)
