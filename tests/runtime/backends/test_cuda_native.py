"""The cuda-native backend as a whole: under emulation, and on a GPU if there is one."""

import gc
import json
import shutil
from collections import Counter
from contextlib import closing
from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest

import treespec
from caches import cache_of
from checkpoints import bundle_logits, edit_json, make_checkpoint, quick_export, random_ids, reference_logits
from drafter_checkpoints import make_drafter
from gpu_models import FAMILIES, path_to, random_tree, scaled_checkpoint, wide_checkpoint
from internals import loaded_of
from stored_weights import model_with_stored_weights
from treespec import TreespecError
from treespec.backends.base import Batch
from treespec.backends.correction_head import CorrectionHead
from treespec.backends.cpu.native import KERNELS_VARIABLE
from treespec.backends.nvidia.executors import kernel_model, weights
from treespec.backends.nvidia.executors.kernel_model import read_program
from treespec.backends.nvidia.footprint import stored_weights_size
from treespec.backends.nvidia.startup.check import tolerance_for
from treespec.backends.nvidia.startup.gpu_info import find_gpu
from treespec.backends.nvidia.startup.prepared import PreparedBackend
from treespec.backends.nvidia.startup.reference import backend_error, largest_error
from treespec.bundle.manifest import Bundle
from treespec.bundle.schema import DRAFTER, TARGET
from treespec.core.beam_search import BeamSearchConfig, beam_search
from treespec.utils.progress import no_progress
from treespec_export.pipeline import export

NATIVE = "cuda-native"
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "head_dim": 16}


@pytest.fixture
def gpu(gpu_kind, request):
    """Without any of NVIDIA's packages but cuda-bindings and NVRTC."""
    if gpu_kind == "simulated":
        request.getfixturevalue("simulate")(packages={})


@pytest.fixture(scope="module")
def story(data, tmp_path_factory):
    """The storyteller with Domino, in int4. Tests must not change it."""
    folder = tmp_path_factory.mktemp("native-story") / "bundle"
    return export(data / "storyteller", folder, drafter=data / "drafters/domino", backends=[NATIVE], warm_prompts=8)[0]


def opened(bundle, capacity=256):
    return closing(PreparedBackend.prepare(NATIVE, bundle, capacity, find_gpu(), no_progress).open())


def run_tree(backend, tree):
    return backend.forward(
        Batch(np.array(tree.tokens), len(cache_of(backend).tokens) + np.array(tree.depths), tree.attention_mask()),
        cache_of(backend),
    )


def assert_close(found, expected):
    """Rounding the activations to int8 gives a few percent, and a miswired layer about as much as the logits' size."""
    assert np.sqrt(np.mean(np.square(found - expected))) < 0.15 * np.std(expected)


VARIANTS = [(family, precision, {}) for family, precision in zip(FAMILIES, cycle(["int4", "int4", "int8"]))]
VARIANTS += [
    ("llama", "int4", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
    ("llama", "int8", {"mlp_bias": True, "intermediate_size": 101}),
    ("qwen2", "int4", {"hidden_size": 96, "num_attention_heads": 3, "num_key_value_heads": 1}),  # nearly all in fp32
    ("gemma2", "int4", {"tie_word_embeddings": False}),
]


@pytest.mark.parametrize(("family", "precision", "changes"), VARIANTS, ids=str)
def test_every_family_matches_transformers_at_the_nodes_of_trees(gpu, tmp_path, family, precision, changes):
    folder, generator = wide_checkpoint(tmp_path / "model", family, **changes), np.random.default_rng(0)
    bundle = quick_export(folder, precision, backends=[NATIVE])
    reference, text = model_with_stored_weights(folder, bundle), random_ids(40)
    with opened(bundle, 64) as backend:
        output = backend.forward(Batch.causal(text, 0, logits_start=39), cache_of(backend))
        assert_close(output.full(0), reference_logits(reference, text)[-1, :258])
        cache_of(backend).commit(range(40))
        for size in (13, 1, 5):
            output = run_tree(backend, tree := random_tree(generator, size))
            for node in range(size):
                path, full = [tree.tokens[each] for each in path_to(tree, node)], output.full(node)
                assert_close(full, reference_logits(reference, text + path)[-1, :258])
                assert output.ids[node].tolist() == np.argsort(-full, kind="stable")[:64].tolist()
            cache_of(backend).commit(path_to(tree, size - 1))
            text += path


@pytest.mark.parametrize(
    ("precision", "changes"), [("int4", {"norm_topk_prob": True}), ("int8", {"mlp_only_layers": [0]})]
)
def test_a_mixture_matches_the_cpu_but_for_near_ties_between_experts(gpu, tmp_path, monkeypatch, precision, changes):
    monkeypatch.setenv(KERNELS_VARIABLE, "plain")  # on any CPU, these round activations as the GPU does
    bundle = quick_export(
        make_checkpoint(tmp_path / "model", "qwen3_moe", **EXPERTS | changes), precision, backends=[NATIVE]
    )
    expected = bundle_logits(bundle, ids := random_ids(30))
    with opened(bundle, 32) as backend:
        output = backend.forward(Batch.causal(ids, 0), cache_of(backend))
        errors = np.array([np.sqrt(np.mean(np.square(output.full(row) - expected[row]))) for row in range(30)])
    assert largest_error(errors, outliers=2) < 0.05 * expected.std()


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_moe"])
def test_a_node_gets_the_very_logits_of_plain_decoding(gpu, tmp_path, family):
    if family == "qwen3_moe":
        folder = make_checkpoint(tmp_path / "model", family, **EXPERTS)
    else:
        folder = wide_checkpoint(tmp_path / "model", family, sliding_window=40)
    generator, text, in_trees = np.random.default_rng(1), random_ids(50), []
    with opened(quick_export(folder, "int4", backends=[NATIVE]), 128) as backend:
        backend.forward(Batch.causal(text, 0), cache_of(backend))
        cache_of(backend).commit(range(50))
        for size in (40, 3, 17, 9):
            output = run_tree(backend, tree := random_tree(generator, size))
            path = path_to(tree, int(np.argmax(tree.depths)))
            in_trees += [(output.full(node).tobytes(), output.logsumexp(node)) for node in path]
            cache_of(backend).commit(path)
        text, plain = list(cache_of(backend).tokens), []
        cache_of(backend).truncate(7)  # so the prompt is cut into other chunks too
        backend.forward(Batch.causal(text[7:50], 7), cache_of(backend))
        cache_of(backend).commit(range(43))
        for position in range(50, len(text)):
            output = backend.forward(Batch.causal(text[position : position + 1], position), cache_of(backend))
            plain.append((output.full(0).tobytes(), output.logsumexp(0)))
            cache_of(backend).commit([0])
    assert len(plain) > 15 and in_trees == plain


def test_every_rule_writes_the_ids_of_plain_decoding_and_of_the_cpu(gpu, story, stories):
    prompt, settings = stories[0]["prompt"], {"max_tokens": 20}
    with treespec.load(story.folder, context=64) as model, treespec.load(story.folder, backend="cpu") as cpu:
        assert model.backend == NATIVE
        for sampling in ({}, {"temperature": 1.3, "seed": 3}):
            plain = model.generate(prompt, tree="off", **settings, **sampling).token_ids
            for rule in ("chain", "ddtree", "dominotree", "dartree", "auto"):
                reply = model.generate(prompt, tree=rule, budget=15, **settings, **sampling)
                assert (reply.token_ids, max(reply.accepted) > 1) == (plain, True), rule
        assert model.generate(prompt, budget=7, **settings).token_ids == cpu.generate(prompt, **settings).token_ids


def test_a_small_model_drafts_on_the_same_gpu(gpu, data, tmp_path, stories):
    model = shutil.copytree(data / "storyteller", tmp_path / "model")
    bundle = quick_export(model, "int8", drafter=model, backends=[NATIVE])
    with treespec.load(bundle.folder, context=48, backend=NATIVE) as model:
        plain, drafted = (model.generate(stories[0]["prompt"], max_tokens=16, tree=rule) for rule in ("off", "chain"))
    assert drafted.token_ids == plain.token_ids and len(drafted.accepted) <= 3


def test_a_diffusion_model_writes_and_refines_as_on_the_cpu(gpu, data, tmp_path):
    large, small = (shutil.copytree(data / "sorters" / size, tmp_path / size) for size in ("large", "small"))
    bundle = quick_export(large, "int8", drafter=small, backends=[NATIVE])
    prompt = json.loads((data / "sorters/questions.jsonl").read_text().splitlines()[1])["prompt"]
    with treespec.load(bundle.folder, backend=NATIVE) as model, treespec.load(bundle.folder, backend="cpu") as cpu:
        for options in ({}, {"refine": "global"}):
            on_gpu, on_cpu = (each.generate(prompt, block_length=8, max_tokens=24, **options) for each in (model, cpu))
            assert on_gpu.token_ids == on_cpu.token_ids and len(on_gpu.token_ids) > 3
        # A canvas of more tokens than any other model's pass can have.
        canvas = Batch(np.array(random_ids(270)), np.arange(270), np.ones((270, 270), bool))
        backends = [loaded_of(each).backend for each in (model, cpu)]
        for backend in backends:
            cache_of(backend).truncate(0)
        on_gpu, on_cpu = (backend.forward(canvas, cache_of(backend)).values for backend in backends)
    assert np.median(np.abs(on_gpu - on_cpu).max(axis=1)) < 0.1


@pytest.mark.parametrize(
    ("family", "precision", "changes"),
    [
        ("dflash", "int4", {"own_tables": True, "target_layer_ids": [-1, 1], "attention_bias": True}),
        ("domino", "int4", {"pure_draft_prefix_len": 1}),
        ("dspark", "int8", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_block_drafter_passes_the_check_and_searches_as_the_host_does(gpu, tmp_path, family, precision, changes):
    target = wide_checkpoint(
        tmp_path / "target", num_hidden_layers=2, hidden_size=64, intermediate_size=64, head_dim=32
    )
    drafter = make_drafter(tmp_path / "drafter", target, family, **changes)
    bundle = quick_export(target, precision, drafter=drafter, backends=[NATIVE])
    depth = bundle.manifest.block_drafter.depth
    with opened(bundle) as backend:
        assert backend_error(backend, bundle) < tolerance_for(NATIVE, bundle) < 1.5
        for search in [BeamSearchConfig(1, depth, 1), BeamSearchConfig(7, depth, 3), BeamSearchConfig(32, depth)] * (
            family != "dflash"
        ):
            output = backend.draft(3, search, cache_of(backend))
            found, expected = (
                output.beams,
                beam_search(3, search, CorrectionHead(bundle).expansion(output, exact=False)),
            )
            alive = expected.scores > -1e8
            np.testing.assert_allclose(found.scores[:, : search.beams][alive], expected.scores[alive], atol=0.02)
            assert (found.scores > -1e8).sum() == alive.sum()
            assert found.chosen[:, 0].tolist() == expected.chosen[:, 0].tolist()
            assert found.ids[:, 0, :3].tolist() == expected.ids[:, 0, :3].tolist()


@pytest.mark.parametrize("model", ["storyteller", "sorters/large"])
def test_rounding_is_within_the_tolerance_and_a_planted_fault_is_outside(simulate, data, tmp_path, model):
    bundle = quick_export(shutil.copytree(data / model, tmp_path / "model"), "int4", backends=[NATIVE])
    faults = [None] if bundle.manifest.diffusion else [None, "wrong mask"]  # the second writes masks of 256 slots
    # A tiny model's logits depend little on the mask. test_real_model.py holds both faults to twice the tolerance.
    least_ratios = {"wrong mask": 1, "wrong position": 2}
    for fault in [*faults, "wrong position"]:
        simulate(faults={"kernels": fault})
        with opened(bundle) as backend:
            ratio = backend_error(backend, bundle) / tolerance_for(NATIVE, bundle)
        assert ratio > least_ratios[fault] if fault else 0 < ratio < 0.6, (fault, ratio)


def test_outliers_are_left_out_of_an_error_but_never_one_that_is_not_finite():
    assert [largest_error(np.array([1, 9, 2, 8.0]), outliers) for outliers in (0, 2)] == [9, 2]
    assert largest_error(np.array([1, np.nan, 2]), 2) == np.inf


def test_auto_falls_back_from_faulty_kernels_and_says_why(simulate, story, empty_home, caplog):
    simulate(faults={"kernels": "wrong mask"}, packages={})
    with treespec.load(story.folder, context=8) as model:
        assert model.backend == "cpu"
    assert "Skipped cuda-native: Its logits differ from the bundle's reference" in caplog.text


def test_a_dense_layer_is_ten_launches_and_a_round_replays_one_graph(simulate, tmp_path):
    device, launches = simulate(), []
    for layers in (1, 2):
        folder = wide_checkpoint(tmp_path / f"model{layers}", "gemma2", num_hidden_layers=layers)
        with opened(quick_export(folder, "int4", backends=[NATIVE]), 4) as backend:
            for backend.replays in (True, False):
                device.calls.clear()
                backend.forward(Batch.causal([1, 2], 0), cache_of(backend))
                cache_of(backend).truncate(0)
                launches.append(device.calls.copy())
    assert launches[2] == Counter(["cuCtxSetCurrent", "cuGraphLaunch", "cuStreamSynchronize"])
    assert launches[3] - launches[1] == {"cuLaunchKernel": 10}


@pytest.mark.parametrize("tied", [True, False])
def test_the_embedding_and_head_are_in_video_memory_once_at_most(simulate, tmp_path, tied):
    sizes = {"hidden_size": 512, "intermediate_size": 64, "head_dim": 32, "num_hidden_layers": 1, "vocab_size": 8192}
    target = wide_checkpoint(tmp_path / "target", tie_word_embeddings=tied, **sizes)
    drafter = make_drafter(tmp_path / "drafter", target, "domino") if tied else None
    bundle, device = quick_export(target, "int4", drafter=drafter, backends=[NATIVE]), simulate()
    assert ("tokens" in read_program(bundle, TARGET).inputs) == tied  # an embedding of its own stays on the host
    with opened(bundle, 1):
        allocations, table = [len(each.data) for each in device.device_memory.values()], 8192 * 512
    assert [size // table for size in allocations if size >= table] == [1]
    assert stored_weights_size(bundle.manifest) == pytest.approx(max(allocations), rel=0.03)


def test_weights_go_through_a_small_pinned_buffer_that_changes_no_bit(simulate, story, monkeypatch):
    device, results = simulate(), []
    for size in (weights._STAGING_BYTES, 4096):
        monkeypatch.setattr(weights, "_STAGING_BYTES", size)
        device.calls.clear()
        with opened(story, 4) as backend:
            backend.forward(Batch.causal([1, 2, 3], 0), cache_of(backend))
            cache_of(backend).commit(range(3))
            results.append(
                (
                    backend.draft(4, BeamSearchConfig(4, 8), cache_of(backend)).beams.scores.tobytes(),
                    device.calls["cuStreamSynchronize"],
                )
            )
    assert results[0][0] == results[1][0]
    assert results[1][1] > results[0][1] + 30  # the buffer has been used over and over


def test_tiles_are_timed_once_and_change_no_bit(simulate, story, empty_home, monkeypatch):
    simulate()
    timed, real = [], kernel_model.time_tiles
    monkeypatch.setattr(kernel_model, "time_tiles", lambda *arguments: timed.append(1) or real(*arguments))

    def load():
        timed.clear()
        with opened(story, 32) as backend:
            return backend.forward(Batch.causal(random_ids(32), 0), cache_of(backend)).values.tobytes(), len(timed)

    logits, all_products = load()
    (stored,) = empty_home.glob("kernels/tiles-*.json")
    tiles = json.loads(stored.read_text())["tiles"]
    assert (all_products, load()) == (len(tiles), (logits, 0))
    for tile in ("32x16", "32x32", "64x32"):
        edit_json(stored, tiles={key: tile if key.startswith("32 x") else chosen for key, chosen in tiles.items()})
        assert load() == (logits, 0)
    edit_json(stored, tiles=tiles | {next(key for key in tiles if key.startswith("1 x")): "64x32"})  # too tall
    assert load() == (logits, 1)
    for damaged in ("{", '{"tiles": [1]}'):
        stored.write_text(damaged)
        assert load() == (logits, all_products)


def test_any_call_that_fails_is_reported_and_leaks_nothing(simulate, story):
    device = simulate()
    target = PreparedBackend.prepare(NATIVE, story, 1, find_gpu(), no_progress)
    target.open().close()  # which times the tiles, so that each later start makes the same calls
    device.calls.clear()
    target.open().close()
    releases = ("Destroy", "Free", "Unload", "Release", "cuStreamSynchronize", "cuCtxSetCurrent")
    counts = {name: count for name, count in device.calls.items() if not any(word in name for word in releases)}
    for name, turn in {(name, turn) for name, count in counts.items() for turn in (1, (count + 1) // 2, count)}:
        device.calls.clear()
        device.fails = lambda called, name=name, turn=turn: called == name and device.calls[name] == turn
        with pytest.raises(TreespecError, match=name):
            target.open()
        gc.collect(0)
        assert device.holds_nothing, name


@pytest.mark.parametrize(
    ("changes", "precision", "words"),
    [
        ({}, "fp16", "run int4 and int8, and this model is in fp16"),
        ({"head_dim": 24}, "int4", "the head size is 24"),
        (
            {"hidden_size": 66, "head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 2},
            "int8",
            "hidden size is 66",
        ),
    ],
)
def test_a_model_that_the_kernels_cannot_run_is_refused_before_anything_is_written(tmp_path, changes, precision, words):
    with pytest.raises(TreespecError, match=rf"{words}.*Use "):
        quick_export(wide_checkpoint(tmp_path / "model", **changes), precision, backends=[NATIVE])
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_attention_that_overflows_fp16_gets_no_program(tmp_path):
    folder = scaled_checkpoint(tmp_path / "model", self_attn__v_proj=3e4, self_attn__o_proj=1e-4)
    manifest = quick_export(folder, "int4", backends=["cuda"]).manifest
    assert "overflows fp16" in manifest.gpu.refusals[NATIVE]
    assert (manifest.gpu.int8_rounding, manifest.requires) == (None, [])


def test_a_program_that_does_not_fit_its_bundle_is_refused_before_any_launch(simulate, story, tmp_path):
    device, manifest = simulate(), story.manifest
    folder = shutil.copytree(story.folder, tmp_path / "bundle")
    head = replace(manifest.tensors["head"], shape=[64, 64])
    for changed, words in [
        ({"tensors": manifest.tensors | {"head": head}}, "weights.head does not fit"),
        ({"text": replace(manifest.text, token_count=100)}, "does not fit its program's logits"),
    ]:
        with pytest.raises(TreespecError, match=words):
            opened(Bundle(folder, replace(manifest, **changed)))
    path = folder / f"{DRAFTER}cuda-native.json"
    text = path.read_text()
    for damaged in (
        text[:-9],
        "[]",
        text.replace('"Product"', '"Teleport"'),
        text.replace('"format_version": 1', '"format_version": 2'),
    ):
        path.write_text(damaged)
        with pytest.raises(TreespecError, match=r"Cannot run .*drafter.cuda-native.json.*Export the model again"):
            opened(Bundle(folder, manifest))
    assert device.holds_nothing


def test_the_first_release_would_refuse_a_bundle_with_programs(story):
    stored = json.loads((story.folder / "manifest.json").read_text())
    assert (stored["format_version"], stored["requires"]) == (2, ["gpu-kernels"])
