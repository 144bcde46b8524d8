"""Gemma 4 and gpt-oss on the CPU, against transformers at every node of trees and forests."""

from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from unittest.mock import patch

import numpy as np
import pytest
import transformers

import treespec
from checkpoints import edit_tensors, quick_export, reference_model
from gemma4_checkpoints import make_gemma4
from gpt_oss_checkpoints import make_gpt_oss, make_mxfp4_gpt_oss
from hybrid_checks import SHAPES, make_script, script_errors
from internals import loaded_of, run_at_once
from stored_weights import model_with_stored_weights
from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.cpu.native import STOCK
from treespec.core.layers import RopeSpec, ring_size
from treespec_export import pipeline
from treespec_export.steps.reference_models import round_activations

RING = ring_size(24)
EXACT = 1e-4  # the error to allow in fp32. The logits' own spread is about 1
# After a prompt of these lengths, the trees cross the end of the ring for the first time, and for the third.
ONCE, THRICE = RING - 4, 3 * RING - 4
_ALL = {"gemma": {"num_experts": 3, "top_k_experts": 3}, "gpt": {"num_local_experts": 3, "num_experts_per_tok": 3}}
MAKERS = {
    "per_layer": make_gemma4,
    "experts": partial(make_gemma4, variant="experts"),
    "wide_heads": partial(make_gemma4, variant="wide_heads"),
    "gpt-oss": make_gpt_oss,
    "mxfp4": make_mxfp4_gpt_oss,
    # Rounding changes some tokens' choice of experts, so here they take them all, and every node can be compared.
    "all experts": partial(make_gemma4, variant="experts", **_ALL["gemma"]),
    "all of gpt-oss": partial(make_gpt_oss, **_ALL["gpt"]),
    "all of mxfp4": partial(make_mxfp4_gpt_oss, **_ALL["gpt"]),
}


def large(*values):
    return pytest.param(*values, marks=pytest.mark.large)


class Model:
    def __init__(self, made):
        self.folder, self.floats = made if isinstance(made, tuple) else (made, made)
        self.bundle = cache(lambda precision: quick_export(self.folder, precision, name=str(precision)))
        self.script = cache(lambda context: script_of(reference_model(self.floats), context))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return cache(lambda kind: Model(MAKERS[kind](tmp_path_factory.mktemp("family") / "model")))


def script_of(model, context):
    """Draw a script. transformers reads the prompt once, into a cache of its own that keeps every position."""
    prompt_cache = transformers.DynamicCache()

    def run(ids, use_cache, logits_to_keep):
        if not prompt_cache.get_seq_length():
            model(ids[:1, :context], cache=prompt_cache, logits_to_keep=1)
        (copied := deepcopy(prompt_cache)).batch_repeat_interleave(len(ids))
        return model(ids[:, context:], cache=copied, logits_to_keep=logits_to_keep)

    return make_script(run, context=context, shapes=SHAPES if context > RING else SHAPES[2:6])


def errors_in(bundle, script, kernels=None):
    with closing(CpuBackend(bundle, len(script.prompt) + 100, 1, kernels)) as backend:
        return script_errors(backend, script)


@pytest.mark.parametrize("context", [30, large(THRICE)])
@pytest.mark.parametrize("kind", ["per_layer", "experts", "wide_heads", "gpt-oss", "mxfp4"])
def test_every_node_has_the_logits_of_its_own_text(models, kind, context):
    assert errors_in(models(kind).bundle("fp32"), models(kind).script(context), STOCK).max() < EXACT


@pytest.mark.parametrize(
    ("kind", "precision", "kernels", "context"),
    [
        ("per_layer", "int4", None, ONCE),
        ("all experts", "int8", None, ONCE),
        ("all of mxfp4", None, None, THRICE),
        *(large(kind, "int8", None, THRICE) for kind in ("per_layer", "wide_heads", "all of gpt-oss")),
        *(large(kind, "int4", None, THRICE) for kind in MAKERS),
        *(large(kind, "int4", STOCK, 30) for kind in ("per_layer", "all experts", "all of gpt-oss", "all of mxfp4")),
    ],
)
def test_quantized_bundles_differ_only_as_rounded_activations_explain(models, kind, precision, kernels, context):
    model = models(kind)
    bundle = model.bundle(precision)
    assert bundle.manifest.native_matrices
    reference = model_with_stored_weights(model.floats, bundle)
    script = script_of(reference, context)
    round_activations(reference)
    rounded = script_of(reference, context)
    pairs = zip(script.rounds, rounded.rounds, strict=True)
    explained = np.median(np.concatenate([(one.logits - other.logits).std(axis=1) for one, other in pairs]))
    errors = errors_in(bundle, script, kernels)
    assert np.median(errors) < 2 * explained < 0.25
    experts = bundle.manifest.shape.experts
    assert errors.max() < 5 * explained or (experts and experts.chosen < experts.count)


@pytest.mark.parametrize(
    ("kind", "precision"),
    [
        ("per_layer", "int4"),
        ("experts", "int4"),
        ("mxfp4", None),
        large("wide_heads", "int8"),
        large("gpt-oss", "int8"),
    ],
)
def test_trees_alone_and_in_a_forest_give_exactly_the_text_of_plain_decoding(models, kind, precision):
    # With only two likely tokens, drafts are often right. The log-probabilities would show one wrong bit.
    options = {"max_tokens": 60, "logit_bias": {65: 15, 66: 15}, "logprobs": 2, "budget": 8}
    prompts = ["One, two, three. " * count for count in (1, 20, 21)]  # the longer replies cross the end of the ring
    requests = [(prompt, options | {"temperature": seed / 2, "seed": seed}) for seed, prompt in enumerate(prompts)]
    with treespec.load(models(kind).bundle(precision).folder, threads=1) as model:
        backend = loaded_of(model).backend
        with patch.object(backend, "forward_many", wraps=backend.forward_many) as forward_many:
            together = run_at_once(model, requests)
        for (prompt, own), in_forest in zip(requests, together, strict=True):
            plain, alone = (model.generate(prompt, tree=tree, **own) for tree in ("off", "auto"))
            assert plain.logprobs == alone.logprobs == in_forest.logprobs and len(plain.logprobs) == 60
            assert min(max(alone.accepted), max(in_forest.accepted)) > 1
    assert max(len(call.args[0]) for call in forward_many.call_args_list) == len(requests)


def in_layers(part, **changes):
    """Return a fault that changes fields of every layer, or of its `part`. A function is given the old value."""

    def changed(spec):
        values = {key: each(getattr(spec, key)) if callable(each) else each for key, each in changes.items()}
        return replace(spec, **values)

    def plant(source):
        layers = source.manifest.layers
        layers = [
            replace(layer, **{part: changed(getattr(layer, part))}) if part else changed(layer) for layer in layers
        ]
        return replace(source, manifest=replace(source.manifest, layers=layers))

    return plant


def in_tensors(suffix, **changes):
    def plant(source):
        plan = [replace(each, **changes) if each.name.endswith(suffix) else each for each in source.plan]
        assert plan != source.plan
        return replace(source, plan=plan)

    return plant


def read_as(suffix, other):
    """Return a fault that stores another of the layer's tensors under the name of one."""

    def plant(source):
        by_name = {each.name: each for each in source.plan}
        return replace(source, plan=[replace(by_name[name.replace(suffix, other)], name=name) for name in by_name])

    return plant


def as_phi_would(rope):
    """Rotate a shorter head, in place of leaving some of a whole head's pairs still."""
    return RopeSpec(tuple(filter(None, rope.frequencies)), rope.attention_factor)


@pytest.mark.large
@pytest.mark.parametrize(
    ("kind", "plant"),
    [
        pytest.param(kind, plant, id=name)
        for name, (kind, plant) in {
            "norms of 1 + weight": ("per_layer", in_tensors("mlp_norm", offset=1)),
            "scaled scores": ("per_layer", in_layers("attention", scale=64**-0.5)),
            "no norm of the values": ("per_layer", in_layers("attention", value_norm=False)),
            "no scalar": ("per_layer", in_layers(None, has_scalar=False)),
            "no cap": ("per_layer", lambda each: replace(each, manifest=replace(each.manifest, logit_softcap=0))),
            "partial rotary": ("per_layer", in_layers("attention", rope=as_phi_would)),
            "the first cache": ("per_layer", in_layers("attention", kv_source=lambda old: 0 if old == 2 else old)),
            "a longer window": ("per_layer", in_layers("attention", window=lambda old: old and old + 1)),
            "unscaled per-layer embeddings": ("per_layer", in_tensors("per_layer_embedding", scale=64**-0.5)),
            "the router reads the experts' input": ("experts", read_as("router_norm", "experts_norm")),
            "the experts read the MLP's input": ("experts", read_as(".experts_norm", ".mlp_norm")),
            "one norm after both": ("experts", read_as("after_experts_norm", "after_dense_norm")),
            "an unscaled router": ("experts", in_tensors("router_norm", scale=1)),
            "equal experts": ("experts", in_tensors("expert_scales", offset=1e6, scale=1e-6)),
            "experts with SiLU": ("experts", in_layers("experts", activation="silu")),
            "no sinks": ("gpt-oss", in_layers("attention", sinks=False)),
            "scaled sinks": ("gpt-oss", in_tensors("sinks", scale=64**-0.5)),
            "plain SwiGLU": ("gpt-oss", in_layers("experts", activation="silu", swiglu_limit=0)),
            "no limit": ("gpt-oss", in_layers("experts", swiglu_limit=100)),
            "unnormalized scores": ("gpt-oss", in_layers("experts", normalize=False)),
            **{
                f"no {bias}": ("gpt-oss", in_tensors(bias, scale=1e-9))
                for bias in ("router.bias", "gate_up.bias", "down.bias", "attention_out.bias")
            },
        }.items()
    ],
)
def test_the_comparison_notices_a_misread_architecture(models, monkeypatch, kind, plant):
    model, read_source = models(kind), pipeline.read_source

    def read_with_fault(*arguments):
        source = plant(read_source(*arguments))
        window = max(layer.attention.window for layer in source.manifest.layers)
        return replace(source, manifest=replace(source.manifest, window=window))

    monkeypatch.setattr(pipeline, "read_source", read_with_fault)
    assert errors_in(quick_export(model.folder, name="faulty"), model.script(30), STOCK).max() > 10 * EXACT


@pytest.mark.large
@pytest.mark.parametrize(
    ("kind", "suffix", "misread"),
    [
        ("gpt-oss", "down_proj", lambda each: each.mT),
        ("gpt-oss", "gate_up_proj", lambda each: each.unflatten(2, (2, -1)).mT.flatten(2)),
        ("mxfp4", "_blocks", lambda each: each << 4 | each >> 4),
        ("mxfp4", "down_proj_scales", lambda each: each + 1),
    ],
    ids=["a missed transpose", "halves in place of turns", "swapped nibbles", "doubled weights"],
)
def test_the_comparison_notices_misread_experts(models, tmp_path, kind, suffix, misread):
    def edit(tensors):
        tensors.update({name: misread(each).contiguous() for name, each in tensors.items() if name.endswith(suffix)})

    edit_tensors(folder := Model(MAKERS[kind](tmp_path / "model")).folder, edit)
    assert errors_in(quick_export(folder), models(kind).script(30), STOCK).max() > 10 * EXACT
