"""EAGLE-3 against the logits of speculators' own class, at every node of random trees between random commits."""

from contextlib import closing
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from checkpoints import edit_json, edit_tensors, quick_export, reference_model
from eagle_checkpoints import TAPS, VARIANTS, ReferenceEagle3, make_deep_target, make_eagle3
from gemma4_checkpoints import make_gemma4
from gpt_oss_checkpoints import make_gpt_oss
from hybrid_checkpoints import make_hybrid
from hybrid_checks import SHAPES, make_mtp_drafts, make_script, mtp_errors
from record_eagle3 import RECORDED, make_recorded_script
from treespec.backends.base import Batch, TreeBatch
from treespec.backends.cpu.backend import CpuBackend
from treespec.bundle.manifest import Bundle
from treespec.core.tree import Tree

EXACT = 1e-4  # the logits' deviation is about 1.7
ROUNDED = 0.2  # in int8, where the target's own logits are off by up to 0.16


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = make_deep_target(tmp_path_factory.mktemp("eagle3") / "target")
    model = reference_model(folder)
    script = make_recorded_script(model)
    trees = make_mtp_drafts(SimpleNamespace(logits=lambda text, path: [0] * (1 + len(path))), script)

    @cache
    def recorded(variant):
        return [draft._replace(logits=logits) for draft, logits in zip(trees, np.load(RECORDED)[variant], strict=True)]

    return SimpleNamespace(folder=folder, model=model, script=script, recorded=recorded)


def export_with(target, drafter, precision="fp32"):
    bundle = quick_export(target, precision, name=f"{drafter.parent.name}-{drafter.name}-{precision}", drafter=drafter)
    return Bundle.open(bundle.folder)  # which validates the manifest


def head_errors(bundle, script, drafts):
    with closing(CpuBackend(bundle, 128, 1)) as backend:
        return mtp_errors(backend, script, drafts)[1]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", EXACT), ("int8", ROUNDED)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_speculators(target, tmp_path, variant, precision, tolerance):
    bundle = export_with(target.folder, make_eagle3(tmp_path / variant, target.folder, **VARIANTS[variant]), precision)
    assert head_errors(bundle, target.script, target.recorded(variant)).max() < tolerance
    assert {"mtp", "eagle3"} <= set(bundle.manifest.requires)
    assert ("drafter.embedding" in bundle.manifest.tensors) == (VARIANTS[variant].get("embedding") == "own")


@pytest.mark.parametrize("variant", ["plain", "sliding", "whole"])
def test_the_authors_layout_gives_the_same_logits(target, tmp_path, variant):
    drafter = make_eagle3(tmp_path / variant, target.folder, authors=True, **VARIANTS[variant])
    assert head_errors(export_with(target.folder, drafter), target.script, target.recorded(variant)).max() < EXACT


def test_other_spellings_of_the_authors_layout(target, tmp_path):
    def respell(tensors):
        for name in [name for name in tensors if name not in ("d2t", "t2d", "lm_head.weight")]:
            tensors[f"model.{name}".replace("midlayer", "layers.0")] = tensors.pop(name)
        tensors["d2t"] = tensors["d2t"].int()

    drafter = make_eagle3(tmp_path / "drafter", target.folder, authors=True, **VARIANTS["qwen3"])
    edit_tensors(drafter, respell)
    # This list reaches past the last layer, so it counts inputs.
    nested = {TAPS: [8, 0, 5, 3], "norm_before_fc": True}
    edit_json(drafter / "config.json", layer_types=["sliding_attention", "full_attention"] * 4, sliding_window=4)
    edit_json(
        drafter / "config.json", ["norm_before_fc"], architectures=["Eagle3LlamaForCausalLM"], eagle_config=nested
    )
    assert head_errors(export_with(target.folder, drafter), target.script, target.recorded("qwen3")).max() < EXACT


@pytest.mark.parametrize("taps", [[1, 4, 5], [2, 3, 5], [2, 4, 6]])
def test_a_tap_that_is_off_by_one_is_far_outside_the_tolerance(target, tmp_path, taps):
    drafter = make_eagle3(tmp_path / "drafter", target.folder, **{TAPS: taps})  # the default is [2, 4, 5]
    errors = head_errors(export_with(target.folder, drafter), target.script, target.recorded("plain"))
    assert np.median(errors) > 2 * ROUNDED


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_reference_for_other_targets_matches_speculators(target, tmp_path, variant):
    reference = ReferenceEagle3(target.model, make_eagle3(tmp_path, target.folder, **VARIANTS[variant]))
    drafts = make_mtp_drafts(reference, target.script._replace(rounds=[]))
    np.testing.assert_allclose(drafts[0].logits, target.recorded(variant)[0].logits, atol=EXACT)


@pytest.mark.parametrize(
    ("make_target", "arguments"),
    [
        (make_gemma4, {TAPS: [0, 2, 5]}),  # the drafter reads embeddings that are not scaled, and logits have no cap
        (make_gpt_oss, {TAPS: [1, 2], "layer": {"hidden_size": 192}, "embedding": "own", "fc_norm": True}),
        (lambda folder: make_hybrid(folder, mtp=True), {TAPS: [1, 2, 3]}),  # it takes the place of the model's head
    ],
    ids=["gemma4", "gpt-oss", "hybrid"],
)
def test_with_other_families(tmp_path, make_target, arguments):
    model = reference_model(folder := make_target(tmp_path / "target"))
    drafter, script = make_eagle3(tmp_path / "drafter", folder, **arguments), make_script(model, 1, 40, SHAPES[:2])
    drafts = make_mtp_drafts(ReferenceEagle3(model, drafter), script)
    assert head_errors(export_with(folder, drafter), script, drafts).max() < 2e-3  # the norm's epsilon meets the scale


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_the_best_ids_are_the_targets_tokens(target, tmp_path, precision):
    drafter = make_eagle3(tmp_path / "drafter", target.folder)
    with closing(CpuBackend(export_with(target.folder, drafter, precision), 16, 1)) as backend:
        backend.forward(Batch.causal([5, 6, 7], 0), cache := backend.new_cache())
        cache.commit(range(3))
        logits = backend.forward_mtp(TreeBatch(Tree.root(8), 3, 1.0, reduced_head=True), cache)
        rows = np.argsort(-logits.full(0), kind="stable")[: logits.ids.shape[1]]
        assert logits.ids[0].tolist() == ReferenceEagle3(target.model, drafter).token_ids[rows].tolist()


@pytest.mark.parametrize("has_copy", [False, True])
def test_the_targets_head_is_shared(target, tmp_path, has_copy):
    drafter = make_eagle3(tmp_path / "drafter", target.folder, **VARIANTS["whole"])
    edit_tensors(drafter, lambda tensors: tensors.update({"lm_head.weight": target.model.lm_head.weight.data}))
    script = target.script._replace(rounds=[])
    drafts = make_mtp_drafts(ReferenceEagle3(target.model, drafter), script)
    if not has_copy:
        edit_tensors(drafter, lambda tensors: tensors.pop("lm_head.weight"))
    bundle = export_with(target.folder, drafter)
    assert "drafter.head" not in bundle.manifest.tensors and head_errors(bundle, script, drafts).max() < EXACT
