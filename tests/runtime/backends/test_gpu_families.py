"""Gemma 4, gpt-oss, EAGLE-3 and Gemma's assistant on the GPU backends: on the simulated device, and on any real GPU."""

from functools import cache

import numpy as np
import pytest

import treespec
from assistant_checkpoints import ORDERED, ReferenceAssistant, make_assistant
from checkpoints import quick_export, reference_model
from eagle_checkpoints import SLIDING, TAPS, ReferenceEagle3, make_eagle3
from gemma4_checkpoints import make_gemma4
from gpt_oss_checkpoints import make_gpt_oss, make_mxfp4_gpt_oss
from gpu_models import large
from gpu_sequences import assert_each_is_as_alone, interleave, mtp_bits, next_bits, opened, prefilled
from hybrid_checks import SHAPES, make_mtp_drafts, make_script, mtp_errors, script_errors
from internals import loaded_of
from treespec.backends.draft_tokens import DraftTokens
from treespec.backends.nvidia.startup.check import tolerance_for
from treespec.backends.nvidia.startup.reference import backend_error, largest_error
from treespec.backends.nvidia.startup.shared_check import shares_exactly

NATIVE = "cuda-native"
# The median and the largest error of a node. The logits' own spread is about 1. In int8, the CPU is as far off.
TOLERANCES = {"int8": (0.2, 0.6), "fp16": (0.01, 0.05)}
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
SHORT = {"max_position_embeddings": 512}  # the check's text then passes the ring's end just once
EAGLE_LAYER = {"intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


def gemma4(variant, **changes):
    return lambda folder: [make_gemma4(folder, variant, **SHORT | changes)] * 2


# Each returns the checkpoint to export, and the one for transformers.
MODELS = {
    "per_layer": gemma4("per_layer", **SMALL, global_head_dim=64),
    "experts": gemma4("experts", num_experts=3, top_k_experts=3),  # rounding would change too many tokens' choice
    "wide_heads": gemma4("wide_heads"),
    "mxfp4": lambda folder: make_mxfp4_gpt_oss(folder, **SMALL | SHORT),
    "gpt_oss": lambda folder: [make_gpt_oss(folder, **SHORT)] * 2,
}
DRAFTERS = {
    "assistant": (make_assistant, {}),
    "clustered": (make_assistant, ORDERED),
    "eagle3": (make_eagle3, {"layer": EAGLE_LAYER | SLIDING, "fc_norm": True, TAPS: [1, 2]}),
    "wider_eagle3": (
        make_eagle3,
        {"layer": EAGLE_LAYER | {"hidden_size": 192}, "embedding": "own", "norm_before_fc": True, TAPS: [0, 1, 2]},
    ),
    "whole_eagle3": (make_eagle3, {"layer": EAGLE_LAYER, "draft_vocab_size": 258, "norm_output": True, TAPS: [1]}),
}


class Pair:
    """A model and any drafter, their bundles, and what transformers computes for them."""

    def __init__(self, folder, model, drafter):
        checkpoint, floats = MODELS[model](folder / "model")
        self.model, self.drafter, source = reference_model(floats), None, None
        if drafter:
            make, settings = DRAFTERS[drafter]
            source = make(folder / "drafter", checkpoint, **settings)
            self.drafter = (ReferenceEagle3 if make is make_eagle3 else ReferenceAssistant)(self.model, source)
        backends = {"int8": [NATIVE], "fp16": ["cuda"]}
        self.bundle = cache(lambda at: quick_export(checkpoint, at, at, backends[at], drafter=source))

    def errors(self, backend, context, shapes):
        """Return the errors of the model's nodes, and of the drafter's."""
        script = make_script(self.model, context=context, shapes=shapes)
        if not self.drafter:
            return script_errors(backend, script), np.zeros(10)
        tokens, drafts = DraftTokens(self.drafter.token_ids, 258), make_mtp_drafts(self.drafter, script, size=6)
        with np.errstate(over="ignore"):  # where rounding changes which clusters are scored
            return mtp_errors(backend, script, [each._replace(logits=tokens.spread(each.logits)) for each in drafts])


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return cache(lambda model, drafter: Pair(tmp_path_factory.mktemp("gpu-family"), model, drafter))


def assert_matches(pair, backend, precision, context, shapes):
    """Rounding may tip a near-tie between experts or clusters, so a fifth of such a model's nodes may be far off."""
    manifest = pair.bundle(precision).manifest
    has_choice = manifest.shape.experts and manifest.shape.experts.chosen < manifest.shape.experts.count
    may_tip = has_choice, has_choice or (manifest.mtp and manifest.mtp.top_clusters)
    for errors, tips in zip(pair.errors(backend, context, shapes), may_tip, strict=True):
        found = np.median(errors), largest_error(np.minimum(errors, 99), len(errors) // 5 if tips else 0)
        assert np.less(found, TOLERANCES[precision]).all(), found


@pytest.mark.parametrize(("model", "drafter"), [("per_layer", "clustered"), ("mxfp4", "wider_eagle3")])
def test_every_node_matches_transformers_past_the_window(require, pairs, model, drafter):
    require(NATIVE)
    with opened((pair := pairs(model, drafter)).bundle("int8"), capacity=64) as backend:
        assert_matches(pair, backend, "int8", 22, [(1, [3, 7], 99), (1, [4], 99)])


KERNEL_PAIRS = [("per_layer", "clustered"), ("per_layer", "eagle3"), ("experts", "assistant")]
KERNEL_PAIRS += [("wide_heads", "clustered"), ("mxfp4", "wider_eagle3"), ("gpt_oss", "whole_eagle3"), ("mxfp4", None)]
GRAPH_PAIRS = [("per_layer", "clustered"), ("per_layer", "wider_eagle3"), ("wide_heads", "assistant")]
GRAPH_PAIRS += [("wide_heads", "eagle3")]


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "precision", "model", "drafter"),
    [(name, "int8", *pair) for name in (NATIVE, "tensorrt") for pair in KERNEL_PAIRS]
    + [(name, "fp16", *pair) for name in ("cuda", "tensorrt-rtx") for pair in GRAPH_PAIRS]
    + [("tensorrt", "fp16", "wide_heads", "eagle3")],
)
def test_every_node_matches_transformers_round_the_ring_and_passes_the_check(
    require, pairs, name, precision, model, drafter
):
    require(name)
    bundle = (pair := pairs(model, drafter)).bundle(precision)
    with opened(bundle, name, capacity=512) as backend:
        assert (backend.new_cache().ring is not None) == (precision == "int8")
        assert_matches(pair, backend, precision, 380, SHAPES)
        error, tolerance = backend_error(backend, bundle), tolerance_for(name, bundle)
        print(f"error {error:.2g}, tolerance {tolerance:.2g}")
        assert error < tolerance < 5
        assert name != NATIVE or shares_exactly(backend, bundle.manifest)


@pytest.mark.parametrize(
    ("name", "precision", "model", "drafter", "regions"),
    [
        large(NATIVE, "int8", "per_layer", "clustered", 3),
        large(NATIVE, "int8", "mxfp4", "wider_eagle3", 2),
        large(NATIVE, "int8", "experts", "assistant", 8),
        large("tensorrt", "int8", "per_layer", "eagle3", 2),
        large("cuda", "fp16", "per_layer", "clustered", 1),
    ],
)
def test_any_interleaving_gives_each_sequence_the_bits_that_it_gets_alone(
    require, pairs, name, precision, model, drafter, regions
):
    require(name)
    bundle = pairs(model, drafter).bundle(precision)
    with opened(bundle, name, regions) as backend:
        conversations = interleave(backend, regions, 14 if backend.max_sequences > 1 else 40, mtp_bits)
    with opened(bundle, name, regions=1, may_share=False) as backend:
        assert_each_is_as_alone(backend, conversations)


def test_a_rewind_loses_the_drafter_s_last_hidden_state_but_no_tokens(simulate, pairs):
    simulate()
    with opened(pairs("per_layer", "clustered").bundle("int8"), capacity=64) as backend:
        short, longer = prefilled(backend, [1, 2]), prefilled(backend, [1, 2, 3])
        assert longer.truncate(2) == 2 and short.read_state().any() and not longer.read_state().any()
        assert next_bits(backend, longer) == next_bits(backend, short)


@pytest.mark.large
@pytest.mark.parametrize(("model", "drafter"), [("per_layer", "clustered"), ("mxfp4", "wider_eagle3")])
def test_a_reply_with_the_drafter_is_that_of_plain_decoding(simulate, pairs, model, drafter):
    simulate(packages={})
    options = {"raw": True, "max_tokens": 30, "temperature": 1.0, "seed": 1}
    with treespec.load(pairs(model, drafter).bundle("int8").folder, context=128) as loaded:
        assert loaded.backend == NATIVE and loaded_of(loaded).backend.runs_mtp
        plain, drafted = (loaded.generate("Once", **options | each) for each in ({"tree": "off"}, {"budget": 7}))
    assert drafted.token_ids == plain.token_ids and len(plain.token_ids) > 24
