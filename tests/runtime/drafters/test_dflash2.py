"""DFlash 2 and DFlash with sliding layers on the CPU, against their authors' package."""

from contextlib import closing
from functools import cache

import pytest

import treespec
from checkpoints import quick_export, reference_model
from dflash_checkpoints import FULL, SCALED, SLIDING, ReferenceDflash, make_dflash2, make_sliding_dflash
from dflash_checks import authors_chain, block_error, cache_after_a_tree, drafted_tree, likeliest_paths, paths_of
from hybrid_checkpoints import LINEAR, make_hybrid
from treespec.backends.cpu.backend import CpuBackend
from treespec.drafters.neural.rules import RULES

# Each drafter's maker, its dflash_config and the rest of its config. A window is 12 tokens.
LAYOUTS = {
    "published": (make_dflash2, {}, {}),
    "scaled and capped": (make_dflash2, SCALED | {"conv_kernel_size": 3}, {"layer_types": [SLIDING, FULL]}),
    "causal, with few candidates": (
        make_dflash2,
        {"selector_top_k": 3},
        {"is_causal": True, "layer_types": [FULL] * 2},
    ),
    "sliding DFlash": (make_sliding_dflash, {}, {}),
}
WITH_SELECTORS = list(LAYOUTS)[:3]


@pytest.fixture(scope="module")
def drafters(tmp_path_factory):
    """Call it with a layout and a precision for the bundle and its reference."""
    folder = tmp_path_factory.mktemp("dflash2")
    target = make_hybrid(folder / "target", layer_types=[LINEAR, FULL, LINEAR])

    @cache
    def make(layout, precision):
        maker, settings, changes = LAYOUTS[layout]
        drafter = maker(folder / f"{layout} {precision}", target, settings, **changes)
        bundle = quick_export(target, precision, name=f"{drafter.name} bundle", drafter=drafter)
        return bundle, ReferenceDflash(drafter, reference_model(target))

    return make


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("int8", 0.25)], ids=["stock", "native"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_logits_equal_the_authors_within_and_beyond_the_window(drafters, layout, precision, tolerance):
    bundle, reference = drafters(layout, precision)
    with closing(CpuBackend(bundle, 64, 1)) as backend:
        for length in (6, 40):
            assert block_error(backend, reference, *cache_after_a_tree(backend, length)) < tolerance


@pytest.mark.parametrize("layout", WITH_SELECTORS)
def test_the_chain_is_the_authors(drafters, layout):
    bundle, reference = drafters(layout, "fp32")
    with closing(CpuBackend(bundle, 64, 1)) as backend:
        for seed in range(6):
            cache, text = cache_after_a_tree(backend, 30, seed)
            assert drafted_tree(backend, bundle, "chain", cache, text, 16).tokens[1:] == authors_chain(reference, text)


@pytest.mark.parametrize(("rule", "children"), [("dominotree", 8), ("ddtree", 128)])
@pytest.mark.parametrize("layout", WITH_SELECTORS)
def test_a_tree_has_the_likeliest_paths_through_the_candidates(drafters, layout, rule, children):
    bundle, reference = drafters(layout, "fp32")
    with closing(CpuBackend(bundle, 64, 1)) as backend:
        cache, text = cache_after_a_tree(backend, 30)
        tree = drafted_tree(backend, bundle, rule, cache, text, 60)
    expected = likeliest_paths(reference, text, 61, children, selected=rule == "dominotree")
    assert paths_of(tree) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("layout", "precision"),
    [
        ("published", "fp32"),
        pytest.param("published", "int8", marks=pytest.mark.large),
        ("causal, with few candidates", "int8"),
    ],
)
def test_every_tree_rule_gives_the_text_of_plain_decoding(drafters, layout, precision):
    with treespec.load(drafters(layout, precision)[0].folder) as model:
        settings = {"prompt": "Once upon a time, there was", "max_tokens": 24, "temperature": 0}
        expected = model.generate(tree="off", **settings).token_ids
        assert len(expected) == 24
        for rule in ("auto", *RULES):
            reply = model.generate(tree=rule, budget=12, **settings)
            assert reply.token_ids == expected and max(reply.tree_sizes) > 1
