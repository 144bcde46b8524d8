"""Recurrent layers, MTP heads and DFlash 2 on the GPU backends: on the simulated device, and on any real GPU."""

from contextlib import closing
from dataclasses import replace
from functools import cache, cached_property
from itertools import product

import numpy as np
import pytest

import treespec
from checkpoints import quick_export, random_ids, reference_model
from dflash_checkpoints import SCALED, SLIDING, ReferenceDflash, make_dflash2, make_sliding_dflash
from dflash_checks import block_error, cache_after_a_tree
from gpu_models import SMALL_HYBRID, large, path_to, random_tree
from gpu_sequences import (
    assert_each_is_as_alone,
    interleave,
    mtp_bits,
    next_bits,
    opened,
    prefilled,
    spoil_drafter_cache,
)
from hybrid_checkpoints import FULL, ReferenceMtp, make_hybrid
from hybrid_checks import commit_without, make_mtp_drafts, make_script, mtp_errors, script_errors
from internals import loaded_of
from stored_weights import model_with_stored_weights
from treespec import TreespecError
from treespec.backends import reduced_head
from treespec.backends.base import Batch, TreeBatch
from treespec.backends.nvidia.executors.kernel_model import read_program
from treespec.backends.nvidia.startup import check
from treespec.backends.nvidia.startup.check import tolerance_for
from treespec.backends.nvidia.startup.gpu_info import find_gpu
from treespec.backends.nvidia.startup.memory import OVERHEAD
from treespec.backends.nvidia.startup.prepared import PreparedBackend, estimate_video_memory
from treespec.backends.nvidia.startup.reference import backend_error, beam_search_error
from treespec.backends.nvidia.startup.support import model_refusal
from treespec.core.options import GPU_BACKENDS
from treespec.core.tree import Tree
from treespec.utils.progress import no_progress
from treespec_export.pipeline import export

NATIVE = "cuda-native"
# Rounding would change some tokens' choice of experts, so they take them all.
EXPERTS = {"moe": True, "num_experts": 3, "num_experts_per_tok": 3, "shared_expert_intermediate_size": 64}
KINDS = {"dense": {"intermediate_size": 64}, "moe": EXPERTS}
# The largest error of a node to allow, by precision. The logits' own spread is about 1.2.
TOLERANCES = {"int4": 0.5, "int8": 0.5, "fp16": 0.03, "fp32": 0.01}
EACH_BACKEND = [(NATIVE, "int8"), ("tensorrt", "fp16"), ("tensorrt-rtx", "fp16"), ("cuda", "fp16")]


class Model:
    """A checkpoint with an MTP head, its bundles, and what transformers computes for it."""

    def __init__(self, folder):
        self.folder = folder
        self.bundle = cache(lambda precision: quick_export(folder, precision, name=precision, backends=["cuda"]))

    @cached_property
    def script(self):
        return make_script(reference_model(self.folder), context=70)

    @cached_property
    def drafts(self):
        return make_mtp_drafts(ReferenceMtp(reference_model(self.folder)), self.script, size=6)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def make(kind):
        return Model(
            make_hybrid(tmp_path_factory.mktemp("gpu-hybrid") / "model", mtp=True, **SMALL_HYBRID | KINDS[kind])
        )

    return cache(make)


@pytest.fixture
def dense(models):
    return models("dense")


def opened_for_check(bundle, name):
    return closing(PreparedBackend.prepare(name, bundle, 256, find_gpu(), no_progress).open())


@pytest.mark.parametrize(("name", "precision"), EACH_BACKEND)
def test_every_node_of_the_model_and_of_its_mtp_head_matches_transformers(require, dense, name, precision):
    require(name)
    with opened(dense.bundle(precision), name) as backend:
        errors, head_errors = mtp_errors(backend, dense.script, dense.drafts)
    assert max(errors.max(), head_errors.max()) < TOLERANCES[precision]


@pytest.mark.large
@pytest.mark.parametrize(("kind", "precision", "name"), [*product(KINDS, TOLERANCES, GPU_BACKENDS)])
def test_every_kind_and_precision_matches_transformers_and_passes_the_check(require, models, kind, precision, name):
    require(name)
    bundle = models(kind).bundle(precision)
    is_quantized = precision in ("int4", "int8")
    serves = {NATIVE: is_quantized, "tensorrt": is_quantized or kind == "dense", "tensorrt-rtx": kind == "dense"}
    assert (name in bundle.manifest.gpu.caches) == serves.get(name, True)
    if name in bundle.manifest.gpu.caches:
        script = make_script(model_with_stored_weights(models(kind).folder, bundle), context=200)
        with opened_for_check(bundle, name) as backend:
            errors = script_errors(backend, script).max(), backend_error(backend, bundle)
        assert errors[0] < TOLERANCES[precision] and errors[1] < tolerance_for(name, bundle)


@pytest.mark.parametrize("stale", ["state", "conv_state", "last_hidden"])
def test_the_comparison_notices_a_part_of_the_state_that_a_commit_leaves_stale(simulate, dense, stale):
    simulate()
    with opened(bundle := dense.bundle("fp16"), "cuda") as backend:
        errors, head_errors = mtp_errors(backend, dense.script, dense.drafts, commit_without(bundle.manifest, stale))
    assert head_errors.max() > 0.5 and (errors.max() > 0.5) == (stale != "last_hidden")


@pytest.mark.parametrize("name", [NATIVE, large("tensorrt")])
def test_a_node_gets_the_very_logits_and_state_of_plain_decoding(require, dense, name):
    require(name)
    generator, in_trees, plain = np.random.default_rng(1), [], []
    with opened(dense.bundle("int8"), name) as backend:
        cache = prefilled(backend, prompt := random_ids(12))
        for size in (20, 3, 9):
            logits = backend.forward(TreeBatch(tree := random_tree(generator, size), len(cache.tokens), 1.0), cache)
            path = path_to(tree, int(np.argmax(tree.depths)))
            in_trees += [logits.full(node).tobytes() for node in path]
            cache.commit(path)
        alone = prefilled(backend, prompt)
        for token in cache.tokens[12:]:
            plain.append(backend.forward(Batch.causal([token], len(alone.tokens)), alone).full(0).tobytes())
            alone.commit([0])
        assert len(plain) > 10 and in_trees == plain
        assert cache.read_state().tobytes() == alone.read_state().tobytes()


@pytest.mark.parametrize(
    ("name", "precision", "seed", "regions"),
    [
        (NATIVE, "int8", 0, 3),
        ("cuda", "fp16", 1, 2),
        large("cuda", "fp16", 2, 1),
        *(large(NATIVE, "int8", seed, regions) for seed, regions in enumerate((1, 2, 8), 3)),
        large("tensorrt", "int8", 6, 2),
        large("tensorrt-rtx", "fp16", 7, 2),
    ],
)
def test_any_interleaving_gives_each_sequence_the_bits_that_it_gets_alone(
    require, dense, name, precision, seed, regions
):
    require(name)
    with opened(dense.bundle(precision), name, regions) as backend:
        conversations = interleave(backend, seed, 10 if backend.max_sequences > 1 else 40, mtp_bits)
        assert bool(backend._shared_passes) == (name == NATIVE and regions > 1)
    with opened(dense.bundle(precision), name, regions=1, may_share=False) as backend:
        assert_each_is_as_alone(backend, conversations)


def test_a_cache_that_is_swapped_out_with_pending_tokens_keeps_their_log_until_it_is_replayed(simulate, dense):
    simulate()
    bundle, tree = dense.bundle("fp16"), random_tree(np.random.default_rng(0), 9)
    manifest, states = bundle.manifest, []
    log_bytes = 4 * len(tree) * (2 * manifest.shape.linear.spec.log_width + manifest.shape.hidden)
    with opened(bundle, "cuda", regions=1) as backend:
        for is_swapped in (False, True):
            cache = prefilled(backend, random_ids(5))
            backend.forward(TreeBatch(tree, 5, 1.0), cache)
            if is_swapped:
                prefilled(backend, [1])
            cache.commit(path_to(tree, 8))
            cache.free_log()
            assert cache.nbytes == len(cache.tokens) * cache.token_bytes + manifest.state_bytes + is_swapped * log_bytes
            states += [cache.read_state(), cache.read_state()]
    assert states[0].nbytes == manifest.state_bytes and all((state == states[0]).all() for state in states)


def test_a_pass_that_is_not_finite_leaves_nothing_in_its_region(simulate, dense):
    simulate()
    with opened(dense.bundle("fp16"), "cuda", regions=1) as backend:
        expected = next_bits(backend, cache := prefilled(backend, [1, 2, 3]))
        with pytest.raises(TreespecError, match="does not fit"):
            cache.write_state(cache.read_state()[1:])
        cache.write_state(np.full_like(cache.read_state(), np.nan))
        with pytest.raises(TreespecError, match="not finite"):
            backend.forward(Batch.causal(random_ids(20), 3), cache)
        assert not cache.tokens and not cache.read_state().any()
        assert next_bits(backend, prefilled(backend, [1, 2, 3])) == expected


def test_an_mtp_head_that_overflows_leaves_the_model_as_it_was(simulate, dense):
    device = simulate()
    with opened(dense.bundle("fp16"), "cuda") as backend:
        expected, root = next_bits(backend, cache := prefilled(backend, [1, 2, 3])), TreeBatch(Tree.root(4), 3, 1.0)
        spoil_drafter_cache(device, backend)
        assert [np.isfinite(backend.forward_mtp(root, cache).values).all() for _ in range(2)] == [False, True]
        assert next_bits(backend, cache) == expected


def test_a_mask_that_is_no_forest_is_refused_before_it_reaches_the_device(simulate, dense):
    simulate()
    two_parents = np.array([[1, 0, 0], [0, 1, 0], [1, 1, 1]], bool)
    with opened(dense.bundle("fp16"), "cuda") as backend, pytest.raises(ValueError, match="describes a tree"):
        backend.forward(Batch(np.arange(3), np.array([0, 0, 1]), two_parents), backend.new_cache())


def test_a_round_with_a_commit_and_a_draft_is_a_graph_for_each_pass(simulate, dense):
    device = simulate()
    with opened(dense.bundle("int8")) as backend:
        cache, tree = prefilled(backend, [1, 2, 3]), random_tree(np.random.default_rng(0), 4)
        device.calls.clear()
        backend.forward(TreeBatch(tree, 3, 1.0), cache)
        cache.commit(path_to(tree, 3))
        backend.forward_mtp(TreeBatch(Tree.root(4), len(cache.tokens), 1.0, reduced_head=True), cache)
        assert device.calls == dict.fromkeys(["cuCtxSetCurrent", "cuGraphLaunch", "cuStreamSynchronize"], 2)


def test_the_mtp_head_skips_rare_tokens_of_the_models_own_output_head(simulate, dense, monkeypatch):
    monkeypatch.setattr(reduced_head, "_MIN_FREQUENT", 128)
    monkeypatch.setattr(reduced_head, "_MAX_ADDED", 32)
    simulate()
    with opened(bundle := dense.bundle("int8")) as backend:
        cache, root = prefilled(backend, [1, 200, 3]), TreeBatch(Tree.root(4), 3, 1.0)
        whole = backend.forward_mtp(root, cache).full(0)
        reduced = backend.forward_mtp(root._replace(reduced_head=True), cache).full(0)
    scored = np.flatnonzero(reduced > -1e20)
    assert {*range(128), 200} <= set(scored) and len(scored) < len(whole) and (reduced == whole)[scored].all()
    assert all("weights.head" in read_program(bundle, part).weights for part in bundle.manifest.parts)


@pytest.mark.parametrize("fault", [None, "missed replay", "wrong path"])
@pytest.mark.parametrize(("name", "precision"), [("cuda", "fp16"), *(large(*each) for each in EACH_BACKEND[:3])])
def test_the_check_notices_a_wrong_replay(simulate, dense, name, precision, fault):
    simulate(faults={"kernels": fault})
    with opened_for_check(bundle := dense.bundle(precision), name) as backend:
        error, tolerance = backend_error(backend, bundle), tolerance_for(name, bundle)
    assert (error > tolerance) == bool(fault)


def test_the_check_notices_a_fault_in_the_mtp_head_alone(simulate, dense):
    simulate()
    with opened_for_check(bundle := dense.bundle("fp16"), "cuda") as backend:
        masks = backend._buffers.masks["drafter."]
        masks |= {name: mask._replace(skips_first=False) for name, mask in masks.items()}
        assert backend_error(backend, bundle) > tolerance_for("cuda", bundle)


@pytest.mark.parametrize(("name", "precision"), [("cuda", "fp16"), *(large(*each) for each in EACH_BACKEND[:3])])
@pytest.mark.parametrize("fault", [None, "missed replay"])
def test_the_model_is_checked_without_its_mtp_head(simulate, dense, name, precision, fault):
    simulate(faults={"kernels": fault})
    prepared = PreparedBackend.prepare(
        name, bundle := dense.bundle(precision), 256, find_gpu(), no_progress, with_mtp=False
    )
    with closing(prepared.open()) as backend:
        assert [*backend._executors] == [""] and not backend.runs_mtp
        assert (backend_error(backend, bundle, with_mtp=False) > tolerance_for(name, bundle)) == bool(fault)


def test_an_mtp_head_that_does_not_fit_costs_a_notice_unless_it_was_named(
    simulate, dense, empty_home, monkeypatch, caplog
):
    bundle = dense.bundle("fp16")
    needed = OVERHEAD + estimate_video_memory("cuda", bundle.manifest, 8)
    simulate(memory=int(needed) - 1000, packages={"nvidia-cublas": "13.0.0"})
    monkeypatch.setattr(check, "check", lambda *arguments: check.Errors(0, 0))  # which would take a child process
    with treespec.load(bundle.folder, context=8) as model:
        assert (model.backend, model.drafter) == ("cuda", None) and "MTP head is not used" in caplog.text
        assert len(model.generate("a", raw=True, tree="off", max_tokens=2).token_ids) == 2
    with pytest.raises(TreespecError, match="video memory"):
        treespec.load(bundle.folder, backend="cuda", context=8, drafter="mtp")
    caplog.clear()
    with treespec.load(bundle.folder, context=8, drafter="none") as model:
        assert model.backend == "cuda" and "MTP" not in caplog.text


@pytest.mark.large
def test_an_mtp_head_that_fails_the_check_costs_a_notice(simulate, dense, empty_home, monkeypatch, caplog):
    simulate(faults={"kernels": "wrong last state"}, packages={})
    for _ in range(2):
        caplog.clear()
        with treespec.load(dense.bundle("int8").folder, context=8) as model:
            assert (model.backend, model.drafter, loaded_of(model).backend.max_sequences > 1) == (NATIVE, None, True)
        assert "MTP head is not used" in caplog.text and "differ from the bundle's reference" in caplog.text
        monkeypatch.setattr(check, "check", lambda *arguments: pytest.fail("The verdicts were not remembered."))


@pytest.mark.large
def test_auto_falls_back_from_a_gpu_that_misses_a_replay(simulate, dense, empty_home, caplog):
    simulate(faults={"kernels": "missed replay"}, packages={"nvidia-cublas": "13.0.0"})
    with treespec.load(dense.bundle("fp16").folder, context=8) as model:
        assert model.backend == "cpu" and "differ from the bundle's reference" in caplog.text


@pytest.mark.parametrize(
    ("name", "precision"),
    [("cuda", "fp32"), large(NATIVE, "int4"), large("tensorrt", "int4"), large("tensorrt-rtx", "fp16")],
)
def test_a_trained_mtp_head_leaves_the_text_as_it_is_and_is_accepted_as_on_the_cpu(
    require, hybrid_story, held_out_prompts, name, precision
):
    require(name)
    tokens_a_round, prompts = {}, held_out_prompts[: 2 if precision == "fp32" else 6]
    for backend in (name, "cpu"):
        with treespec.load(hybrid_story(precision, "cuda").folder, backend=backend, context=128) as model:
            assert (model.backend, model.drafter) == (backend, "mtp")
            replies = []
            for prompt in prompts:
                plain = model.generate(prompt, tree="off", max_tokens=24)
                replies += [model.generate(prompt, tree=rule, budget=7, max_tokens=24) for rule in ("chain", "dartree")]
                sampled = [
                    model.generate(prompt, tree=rule, max_tokens=12, temperature=1, seed=1) for rule in ("off", "auto")
                ]
                if precision != "fp16":  # whose rounding depends on the batch, and may tip this model's near-ties
                    assert [reply.token_ids for reply in replies[-2:]] == [plain.token_ids] * 2
                    assert sampled[0].token_ids == sampled[1].token_ids
        rounds = [tokens for reply in replies for tokens in reply.accepted]
        tokens_a_round[backend] = np.mean(rounds)
    assert tokens_a_round[name] == pytest.approx(tokens_a_round["cpu"], rel=0.15) and tokens_a_round[name] > 2


@pytest.mark.parametrize(("name", "precision"), [large("cuda", "fp32"), large(NATIVE, "int8")])
def test_a_hybrid_draft_model_and_a_next_turn_write_the_text_of_a_cold_start(require, data, tmp_path, name, precision):
    require(name)
    settings = {"drafter": data / "hybrid", "precision": precision, "backends": ["cuda"], "warm_prompts": 0}
    bundle, messages = export(data / "hybrid", tmp_path / "bundle", **settings)[0], [{"role": "user", "content": "Ada"}]
    with treespec.load(bundle.folder, backend=name, context=128) as model:
        first = model.generate(messages, tree="dartree", budget=7, max_tokens=16)
        messages += [{"role": "assistant", "content": first.text[:-3]}, {"role": "user", "content": "Go on."}]
        second = model.generate(messages, tree="chain", max_tokens=16)
        model.reset()
        cold = model.generate(messages, tree="off", max_tokens=16)
    assert second.token_ids == cold.token_ids and second.cached_tokens > cold.cached_tokens == 0
    assert len(second.accepted) <= 3  # the drafter is the model itself


def test_sizes_and_cards_that_cannot_be_served_are_refused_from_the_manifest(dense):
    manifest = dense.bundle("int8").manifest
    linear = replace(manifest.shape.linear, spec=replace(manifest.shape.linear.spec, key_dim=48))
    odd = replace(manifest, shape=replace(manifest.shape, linear=linear))
    for name in GPU_BACKENDS:
        assert model_refusal(name, manifest, 89) is None
        assert "48" in (refused := model_refusal(name, odd, 89)) and refused.endswith("Use --backend cpu.")
    assert "no fp32" in model_refusal("tensorrt-rtx", dense.bundle("fp16").manifest, 75)


# Between them, these have every kind of mask: causal or not, and sliding or not.
DRAFTERS = {
    "dflash2": (make_dflash2, SCALED | {"conv_group_size": 4, "selector_top_k": 5}, {"layer_types": [SLIDING, FULL]}),
    "sliding": (make_sliding_dflash, {}, {}),
    "causal": (make_dflash2, {"conv_group_size": 4}, {"is_causal": True, "layer_types": [SLIDING, FULL]}),
}
QUICK = [("dflash2", NATIVE, "int8"), ("causal", "cuda", "fp16"), ("dflash2", "tensorrt-rtx", "fp16")]
OTHERS = [(layout, *each) for layout, each in product(DRAFTERS, [*EACH_BACKEND, ("tensorrt", "int8")])]


@pytest.mark.parametrize(
    ("layout", "name", "precision"), QUICK + [large(*case) for case in OTHERS if case not in QUICK]
)
def test_a_block_drafter_matches_its_authors_package(require, dense, tmp_path, layout, name, precision):
    require(name)
    maker, settings, changes = DRAFTERS[layout]
    drafter = maker(tmp_path / "drafter", dense.folder, settings, head_dim=32, intermediate_size=64, **changes)
    bundle = quick_export(dense.folder, precision, name=tmp_path.name, drafter=drafter, backends=["cuda"])
    reference = ReferenceDflash(drafter, reference_model(dense.folder))
    with opened(bundle, name) as backend:
        for length in (6, 40):  # within the window, and beyond it
            cache, text = cache_after_a_tree(backend, length)
            assert block_error(backend, reference, cache, text) < TOLERANCES[precision]
        assert beam_search_error(backend, cache, bundle) < 0.02
