"""SmolLM2-135M-Instruct, from the Hugging Face hub."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers

import treespec
from caches import cache_of
from checkpoints import bundle_logits, reference_logits, reference_model
from commands import run_export, run_treespec, succeeded
from gpu_models import logits_on_cpu
from internals import loaded_of
from stored_weights import model_with_stored_weights
from treespec.backends.base import Batch
from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.nvidia.startup.check import tolerance_for
from treespec.backends.nvidia.startup.gpu_info import find_gpu
from treespec.backends.nvidia.startup.prepared import PreparedBackend
from treespec.backends.nvidia.startup.reference import Reference, backend_error
from treespec.bundle.manifest import Bundle
from treespec.drafters.ngram.warm_table import WarmTable
from treespec.utils.cpu_info import default_threads
from treespec.utils.progress import no_progress
from treespec_export.checkpoint.hub import download_checkpoint
from treespec_export.graph.rounding import Int8Rounding
from treespec_export.pipeline import export
from treespec_export.steps.numerics import measure_numerics, run_probe
from treespec_export.steps.verify import sample_ids
from treespec_export.steps.warmup import derive_warm_table

pytestmark = pytest.mark.real_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["Why does ice float?", "Write a Python function that doubles every number in a list.", "Repeat: é 日本 🦙"]


@pytest.fixture(scope="module")
def checkpoint():
    return download_checkpoint(MODEL, no_progress)


@pytest.fixture(scope="module")
def exact(checkpoint, tmp_path_factory):
    bundle, _ = export(checkpoint, tmp_path_factory.mktemp("exact") / "bundle", precision="fp32", warm_prompts=8)
    with treespec.load(bundle.folder) as model:
        yield bundle, model
    shutil.rmtree(bundle.folder)


def test_greedy_ids_and_logits_match_transformers(checkpoint, exact):
    (bundle, model), reference = exact, reference_model(checkpoint)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    for prompt in PROMPTS:
        ids = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)[
            "input_ids"
        ]
        expected = reference.generate(torch.tensor([ids]), max_new_tokens=40, do_sample=False)[0, len(ids) :].tolist()
        reply = model.generate(prompt, max_tokens=40)
        assert model.tokenize(prompt) == ids
        assert reply.token_ids == expected
        assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)
        np.testing.assert_allclose(bundle_logits(bundle, ids), reference_logits(reference, ids), atol=2e-3)


@pytest.mark.parametrize(
    "sampling",
    [{}, {"temperature": 0.9, "seed": 4}, {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1, "seed": 5}],
    ids=str,
)
def test_trees_give_the_ids_of_plain_decoding(exact, sampling):
    _, model = exact
    plain = model.generate(PROMPTS[1], tree="off", max_tokens=40, **sampling)
    for tree, budget in [("auto", None), ("auto", 3), ("auto", 31), ("chain", 4), ("goose", None), ("bastion", 8)]:
        model.reset()
        reply = model.generate(PROMPTS[1], tree=tree, budget=budget, max_tokens=40, **sampling)
        assert reply.token_ids == plain.token_ids
        is_sized_by_timing = (tree, budget) in [("auto", None), ("bastion", 8)]
        assert max(reply.accepted) > 1 or is_sized_by_timing


def test_in_int4_every_tree_and_seed_gives_the_very_ids_of_plain_decoding(quantised):
    with treespec.load(quantised.folder) as model:
        for sampling in ({}, {"temperature": 1, "seed": 1}, {"temperature": 0.7, "top_p": 0.9, "seed": 2}):
            plain = model.generate(PROMPTS[0], tree="off", max_tokens=48, **sampling).token_ids
            for tree, budget in [("auto", None), ("auto", 3), ("auto", 20), ("chain", 6), ("goose", 12)]:
                reply = model.generate(PROMPTS[0], tree=tree, budget=budget, max_tokens=48, **sampling)
                assert reply.token_ids == plain
                assert max(reply.accepted) > 1 or budget is None


@pytest.fixture(scope="module")
def quantised(checkpoint, tmp_path_factory):
    return export(checkpoint, tmp_path_factory.mktemp("int4") / "bundle", backends=["cpu"], warm_prompts=0)[0]


@pytest.fixture(scope="module")
def for_gpu(checkpoint, tmp_path_factory):
    pytest.importorskip("tensorrt_rtx")
    return export(checkpoint, tmp_path_factory.mktemp("gpu") / "bundle", backends=["tensorrt-rtx"], warm_prompts=0)[0]


def test_tensorrt_rtx_builds_the_model_and_its_graph_is_right(checkpoint, for_gpu):
    weights, engine = ((for_gpu.folder / name).stat().st_size for name in ("weights.bin", "tensorrt-rtx.engine"))
    assert weights < engine < 1.5 * weights  # they stay quantised
    ids = transformers.AutoTokenizer.from_pretrained(checkpoint).encode(" ".join(PROMPTS * 2))
    expected = reference_logits(model_with_stored_weights(checkpoint, for_gpu), ids)
    assert np.abs(logits_on_cpu(for_gpu, "tensorrt-rtx", ids) - expected).max() < tolerance_for("tensorrt-rtx", for_gpu)


@pytest.fixture(scope="module")
def in_fp16(checkpoint, tmp_path_factory):
    """In fp16, `tensorrt` uses its own products. In int4 it would run our kernels, which have a test below."""
    folder = tmp_path_factory.mktemp("fp16") / "bundle"
    return export(checkpoint, folder, precision="fp16", backends=["cuda"], warm_prompts=0)[0]


@pytest.mark.large
@pytest.mark.parametrize("fault", [None, "wrong mask", "wrong position"])
@pytest.mark.parametrize(("backend", "exported"), [("tensorrt", "in_fp16"), ("tensorrt-rtx", "for_gpu")])
def test_the_tolerance_parts_rounding_from_faults(request, simulate, backend, exported, fault, tmp_path):
    """With -s, it prints the figures of docs/internals/gpu-backends.md."""
    folder = request.getfixturevalue(exported).folder
    simulate(faults={backend: fault})
    bundle = Bundle.open(shutil.copytree(folder, tmp_path / "bundle", ignore=shutil.ignore_patterns("*.engine*")))
    with closing(PreparedBackend.prepare(backend, bundle, 256, find_gpu(), no_progress).open()) as gpu:
        error, tolerance = (
            Reference.load(bundle.folder / "reference.npz").error_of(gpu, cache_of(gpu)),
            tolerance_for(backend, bundle),
        )
    print(f"\n{backend}, {fault}: error {error:.3g}, tolerance {tolerance:.3g}")
    assert error > 2 * tolerance if fault else error < tolerance / 2


@pytest.fixture(scope="module")
def for_kernels(checkpoint, tmp_path_factory):
    return export(checkpoint, tmp_path_factory.mktemp("kernels") / "bundle", backends=["cuda-native"], warm_prompts=16)[
        0
    ]


@pytest.mark.large
def test_our_gpu_kernels_answer_with_trees_as_plain_decoding_does_and_as_the_cpu_would(
    checkpoint, for_kernels, gpu_kind, request
):
    """With -s, it prints the figures of docs/performance.md."""
    if gpu_kind == "simulated":
        request.getfixturevalue("simulate")(packages={})
    texts = np.reshape(sample_ids(for_kernels)[: 12 * 32], (12, 32)).tolist()
    with treespec.load(for_kernels.folder, backend="cuda-native", context=128) as model:
        drafted, plain = (
            model.generate(PROMPTS[1], max_tokens=40, **tree) for tree in ({"budget": 7}, {"tree": "off"})
        )
        prompt, backend, on_gpu = model.tokenize(PROMPTS[1]), loaded_of(model).backend, []
        for ids in texts:
            cache_of(backend).truncate(0)
            scores = backend.forward(Batch.causal(ids, 0), cache_of(backend))
            on_gpu += [scores.full(row) for row in range(len(ids))]
    assert drafted.token_ids == plain.token_ids and len(drafted.accepted) < 0.8 * len(plain.accepted)

    # Both round the activations to int8, each in its own way, and so stray alike from the same weights in fp32.
    # That takes several texts to show, since the rows of one share the errors of its first tokens.
    reference = model_with_stored_weights(checkpoint, for_kernels)
    exact = np.vstack([reference_logits(reference, ids) for ids in texts])
    on_cpu, likeliest = np.vstack([bundle_logits(for_kernels, ids) for ids in texts]), np.argsort(-exact)[:, :64]
    gpu_error, cpu_error = (
        np.sqrt(np.mean(np.square(np.take_along_axis(each - exact, likeliest, 1))))
        for each in (np.array(on_gpu), on_cpu)
    )
    along_reply = bundle_logits(for_kernels, prompt + drafted.token_ids[:-1])[-40:]
    gaps = along_reply.max(axis=1) - along_reply[np.arange(40), drafted.token_ids]  # below the CPU's own choice
    print(f"\n{drafted.text!r} in {len(drafted.accepted)} rounds. Error {gpu_error:.3f}, on the CPU {cpu_error:.3f}")
    print(f"The CPU prefers another token by {gaps[gaps > 0]} logits")
    assert gpu_error < 1.15 * cpu_error
    assert gaps.max() < 4 * cpu_error  # two standard deviations of a sum of four such errors


@pytest.mark.large
@pytest.mark.parametrize("fault", [None, "wrong mask", "wrong position"])
def test_the_tolerance_of_our_gpu_kernels_parts_rounding_from_faults(for_kernels, simulate, fault):
    """With -s, it prints the figures of the docs. Only rounding gets the long passes, as a fault shows at once."""
    simulate(faults={"kernels": fault})
    with closing(
        PreparedBackend.prepare("cuda-native", for_kernels, 256 if fault else 1280, find_gpu(), no_progress).open()
    ) as gpu:
        error, tolerance = backend_error(gpu, for_kernels), tolerance_for("cuda-native", for_kernels)
    print(f"\ncuda-native, {fault}: error {error:.3g}, tolerance {tolerance:.3g}")
    assert error > 2 * tolerance if fault else error < tolerance


@pytest.mark.large
def test_the_imitated_int8_activations_err_about_as_the_cpus_real_ones(checkpoint, tmp_path):
    """With -s, it prints the figures of docs/internals/gpu-backends.md."""
    bundle, _ = export(checkpoint, tmp_path / "bundle", backends=["cpu"], warm_prompts=0)
    numerics = measure_numerics(bundle, no_progress)
    reference = numerics.reference
    with closing(CpuBackend(bundle, 2048, default_threads())) as cpu:
        error = reference.error_of(cpu, cache_of(cpu))
        rows = (each.full(row) for each in reference.probe.run(cpu, cache_of(cpu)) for row in range(len(each.ids)))
        real = np.array([logits[ids] for logits, ids in zip(rows, reference.ids, strict=True)])
    imitated = run_probe(bundle, reference.probe, Int8Rounding(attention_overflows=False), reference.ids).wanted_logits
    medians = [np.median(np.sqrt(np.square(each - reference.logits).mean(axis=1))) for each in (imitated, real)]
    print(f"\nint8, worst row: imitated {numerics.int8_rounding:.3g}, on the CPU {error:.3g}")
    print(f"int8, median row: imitated {medians[0]:.3g}, on the CPU {medians[1]:.3g}; fp16: {numerics.rounding:.3g}")
    assert medians[0] == pytest.approx(medians[1], rel=0.15)
    # The worst row's error varies by a factor of two with the last bits of the sums, which decide each rounding.
    assert error / 3 < numerics.int8_rounding < 3 * error


def test_one_command_exports_and_answers_and_the_warm_table_pays(exact, empty_home):
    bundle, _ = exact
    reply = json.loads(
        succeeded(run_treespec("run", MODEL, "What is the capital of France?", "--json", "--max-tokens", 30))
    )
    assert "Paris" in reply["text"]
    succeeded(run_export(MODEL, "--warm-only"))

    def rounds_with(table):
        """In fp32, so that the text is the same with either table and on any processor."""
        loaded_of(model).decoder.warm_table, rounds = table, 0
        for prompt in PROMPTS[:2]:
            model.reset()
            rounds += len(model.generate(prompt, budget=7, max_tokens=64).accepted)
        return rounds

    with treespec.load(bundle.folder) as model:
        cold = derive_warm_table(bundle, None, 0, no_progress)
        warm = WarmTable.load(next(empty_home.glob("bundles/*/warm-table.npz")))
        assert rounds_with(cold) > 1.1 * rounds_with(warm)
