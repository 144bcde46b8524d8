"""Gemma 4's assistant against transformers' class, at every node of random trees between random commits."""

from contextlib import closing

import numpy as np
import pytest

from assistant_checkpoints import ORDERED, UNSCORED, ReferenceAssistant, make_assistant
from checkpoints import quick_export, reference_model
from gemma4_checkpoints import make_gemma4
from hybrid_checks import SHAPES, make_mtp_drafts, make_script, mtp_errors
from treespec.backends.base import Batch, TreeBatch
from treespec.backends.cpu.backend import CpuBackend
from treespec.bundle.manifest import Bundle
from treespec.core.tree import Tree

EXACT = 2e-4  # the logits' deviation is about 1
ROUNDED = 0.08  # at the median node in int8


def head_errors(bundle, script, drafts):
    with closing(CpuBackend(Bundle.open(bundle.folder), 512, 1)) as backend:
        return mtp_errors(backend, script, drafts)[1]


@pytest.mark.parametrize(
    ("target", "changes", "context"),
    [
        ({"variant": "per_layer"}, ORDERED, 18),  # the text outgrows the window of 24
        ({"variant": "experts"}, {"tie_word_embeddings": False}, 40),
        ({"variant": "wide_heads", "unified": True}, ORDERED, 40),
        ({"variant": "wide_heads", "unified": True}, {}, 40),
    ],
    ids=["ordered", "untied", "unified-ordered", "unified"],
)
def test_logits_match_transformers(tmp_path, target, changes, context):
    model = reference_model(folder := make_gemma4(tmp_path / "target", **target))
    drafter, script = (
        make_assistant(tmp_path / "drafter", folder, **changes),
        make_script(model, 0, context, SHAPES[:3]),
    )
    drafts = make_mtp_drafts(ReferenceAssistant(model, drafter), script, size=7)
    bundle = quick_export(folder, drafter=drafter)
    assert head_errors(bundle, script, drafts).max() < EXACT
    assert {"mtp", "assistant", "gemma4"} <= set(bundle.manifest.requires)


@pytest.mark.parametrize(
    ("changes", "context"),
    [pytest.param({}, 400, marks=pytest.mark.large), (ORDERED, 3)],
    ids=["past-the-ring", "ordered"],
)
def test_the_cpu_kernels_see_exactly_the_window(tmp_path, changes, context):
    folder = make_gemma4(tmp_path / "target", "wide_heads", sliding_window=4)
    reference = ReferenceAssistant(model := reference_model(folder), make_assistant(tmp_path / "a", folder, **changes))
    bundle, script = quick_export(folder, "int8", drafter=tmp_path / "a"), make_script(model, 0, context, SHAPES[:3])
    errors = {}
    for reference.window in (3, 4, 5):
        with np.errstate(over="ignore"):  # at a few nodes, rounding changes which clusters are scored
            errors[reference.window] = np.median(
                head_errors(bundle, script, make_mtp_drafts(reference, script, size=4))
            )
    assert errors[4] < ROUNDED < min(errors[3], errors[5]) / 1.5, errors


@pytest.fixture(scope="module")
def ordered(tmp_path_factory):
    folder = make_gemma4(tmp_path_factory.mktemp("assistant") / "target")
    drafter = make_assistant(folder.with_name("drafter"), folder, **ORDERED)
    return folder, drafter, ReferenceAssistant(reference_model(folder), drafter)


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_the_best_ids_are_tokens_of_the_best_clusters(ordered, precision):
    folder, drafter, reference = ordered
    with closing(CpuBackend(quick_export(folder, precision, precision, drafter=drafter), 16, 1)) as backend:
        backend.forward(Batch.causal([5, 6, 7], 0), cache := backend.new_cache())
        cache.commit(range(3))
        logits = backend.forward_mtp(TreeBatch(Tree.root(8), 3, 1.0, reduced_head=True), cache)
        rows = np.argsort(-logits.full(0), kind="stable")[: logits.ids.shape[1]]
        assert logits.ids[0].tolist() == reference.token_ids[rows].tolist()
        assert (logits.full(0) > UNSCORED / 2).sum() == 2 * 258 // 6
