"""TensorRT with every operation as a plugin of ours: on TensorRT's double, and on a real GPU if there is one."""

import json
import shutil
import subprocess
import sys
from contextlib import closing

import numpy as np
import onnx
import pytest

import treespec
from caches import cache_of
from checkpoints import edit_tensors, make_checkpoint, quick_export, random_ids
from drafter_checkpoints import make_drafter
from gpu_models import path_to, random_tree, scaled_checkpoint, wide_checkpoint
from treespec import TreespecError
from treespec.backends.base import Batch
from treespec.backends.nvidia.executors.kernel_model import read_program
from treespec.backends.nvidia.registry import SPECS
from treespec.backends.nvidia.startup import builder
from treespec.backends.nvidia.startup.check import tolerance_for
from treespec.backends.nvidia.startup.engines import EngineKey
from treespec.backends.nvidia.startup.gpu_info import find_gpu
from treespec.backends.nvidia.startup.prepared import PreparedBackend, estimate_video_memory
from treespec.backends.nvidia.startup.reference import backend_error, beam_search_error
from treespec.backends.nvidia.startup.support import survey_machine
from treespec.bundle.manifest import WEIGHTS, Bundle
from treespec.bundle.schema import TARGET
from treespec.core.beam_search import BeamSearchConfig
from treespec.utils.progress import no_progress
from treespec_trt import CudaError, plugin
from treespec_trt.attention import EXACT_DEPTH
from treespec_trt.plugin_node import PluginNode

pytest.importorskip("tensorrt_rtx")

TENSORRT, NATIVE = "tensorrt", "cuda-native"
SMALL = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "head_dim": 16}


@pytest.fixture
def gpu(gpu_kind, request):
    if gpu_kind == "simulated":
        request.getfixturevalue("simulate")()
    if reason := survey_machine().skip_reasons.get(TENSORRT):
        pytest.skip(reason)


@pytest.fixture(scope="module")
def drafted(tmp_path_factory):
    """A small dense model with Domino, in int4. Tests must not change it."""
    folder = tmp_path_factory.mktemp("plugins")
    target = wide_checkpoint(folder / "target", **SMALL)
    drafter = make_drafter(folder / "drafter", target, "domino", pure_draft_prefix_len=1)
    return quick_export(target, "int4", drafter=drafter, backends=[NATIVE])


def opened(backend, bundle, capacity=32):
    return closing(PreparedBackend.prepare(backend, bundle, capacity, find_gpu(), no_progress).open())


def bits_of(backend, bundle):
    """Return the bytes of every result of a prompt, two trees and a plain step, and of the drafter's search."""
    generator, results = np.random.default_rng(0), []
    with opened(backend, bundle) as gpu:
        assert gpu.max_tree_depth == EXACT_DEPTH
        results.append(gpu.forward(Batch.causal(random_ids(9), 0, logits_start=8), cache_of(gpu)).full(0))
        cache_of(gpu).commit(range(9))
        for size, gpu.replays in [(13, True), (1, True), (3, False)]:
            tree = random_tree(generator, size)
            output = gpu.forward(
                Batch(np.array(tree.tokens), len(cache_of(gpu).tokens) + np.array(tree.depths), tree.attention_mask()),
                cache_of(gpu),
            )
            results += [
                output.ids.copy(),
                output.values.copy(),
                output.logsumexp(size - 1),
                *map(output.full, range(size)),
            ]
            cache_of(gpu).commit(path_to(tree, size - 1))
        if drafter := bundle.manifest.block_drafter:
            block = gpu.draft(3, BeamSearchConfig(7, drafter.depth, 3), cache_of(gpu))
            lattice = block.beams
            results += [block.ids, block.values, block.full(1), lattice.ids, lattice.chosen, lattice.scores]
        assert all(np.isfinite(result).all() for result in results)
        return [np.asarray(result).tobytes() for result in results]


@pytest.mark.parametrize(
    ("family", "precision", "changes"),
    [
        ("gemma3_text", "int8", {"hidden_size": 64, "intermediate_size": 100, "tie_word_embeddings": False}),
        ("qwen3_moe", "int4", EXPERTS),
    ],
    ids=["dense", "mixture"],
)
def test_it_gives_the_very_bits_of_cuda_native(gpu, tmp_path, family, precision, changes):
    make = make_checkpoint if family == "qwen3_moe" else wide_checkpoint
    bundle = quick_export(make(tmp_path / "model", family, **changes), precision, backends=[NATIVE])
    assert bits_of(TENSORRT, bundle) == bits_of(NATIVE, bundle)


def test_a_block_drafter_and_its_search_give_the_very_bits_of_cuda_native(gpu, drafted):
    assert bits_of(TENSORRT, drafted) == bits_of(NATIVE, drafted)


def test_a_diffusion_model_runs_passes_of_more_tokens_than_a_prefill(gpu, data, tmp_path):
    bundle = quick_export(shutil.copytree(data / "sorters/small", tmp_path / "model"), "int8", backends=[NATIVE])
    assert EngineKey.of(TENSORRT, bundle, 300, find_gpu()).profiles == [[1, 32, 640]]
    tokens = np.array(random_ids(300)) % bundle.manifest.text.token_count
    rows, results = Batch(tokens, np.arange(300), np.ones((300, 300), np.bool_)), []
    for backend in (TENSORRT, NATIVE):
        with opened(backend, bundle, 300) as gpu:
            results.append(gpu.forward(rows, cache_of(gpu)).values.tobytes())
    assert results[0] == results[1]


def test_the_graph_is_the_program_with_its_weights_as_inputs(drafted):
    for part in drafted.manifest.parts:
        program, model = read_program(drafted, part), onnx.load(drafted.folder / f"{part}tensorrt.onnx")
        onnx.checker.check_model(model)
        types = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
        assert not model.graph.initializer
        assert list(types) == [*program.inputs, *program.weights]
        assert {types[name] for name in program.weights} == {onnx.TensorProto.INT32}
        assert [value.name for value in model.graph.output] == program.outputs
        for written, node in zip(model.graph.node, program.nodes, strict=True):
            assert written.op_type == f"Treespec{type(node.operation).__name__}"
            assert (written.input, written.output) == (list(node.inputs.values()), list(node.outputs.values()))
            described = PluginNode.from_json(onnx.helper.get_node_attr_value(written, "node"))
            assert described == PluginNode.of(node, program.tensors)
            assert (list(described.inputs), list(described.outputs)) == (list(node.inputs), list(node.outputs))


def test_the_engine_holds_no_weights_and_serves_every_model_of_its_shape(simulate, tmp_path):
    simulate()
    folder = wide_checkpoint(tmp_path / "model", intermediate_size=4096, num_hidden_layers=1)
    bundle = quick_export(folder, "int4", backends=[TENSORRT])
    manifest = bundle.manifest
    assert (bundle.folder / "tensorrt.engine").stat().st_size < manifest.files[WEIGHTS].size / 30
    edit_tensors(folder, lambda tensors: tensors["model.norm.weight"].mul_(2))
    tuned = quick_export(folder, "int4", "tuned", backends=[NATIVE])
    assert tuned.manifest.files[WEIGHTS] != manifest.files[WEIGHTS]
    assert EngineKey.of(TENSORRT, tuned, 8, find_gpu()) == EngineKey.of(TENSORRT, bundle, 8, find_gpu())
    assert SPECS[TENSORRT].build_memory(manifest, TARGET) == 0
    assert estimate_video_memory(TENSORRT, manifest, 512) == estimate_video_memory(NATIVE, manifest, 512)
    assert tolerance_for(TENSORRT, bundle) == tolerance_for(NATIVE, bundle)


def test_the_parts_share_their_weights_and_a_replay_calls_no_plugin(simulate, drafted, empty_home):
    device = simulate()
    with opened(TENSORRT, drafted, 4) as gpu:
        assert len({executor._weights["weights.head"].address for executor in gpu._executors.values()}) == 1
        device.calls.clear()
        gpu.forward(Batch.causal([1, 2], 0), cache_of(gpu))
        assert device.calls == dict.fromkeys(["cuCtxSetCurrent", "cuGraphLaunch", "cuStreamSynchronize"], 1)
        gpu.replays = False
        cache_of(gpu).truncate(0)
        gpu.forward(Batch.causal([1, 2], 0), cache_of(gpu))
        assert device.calls["plugin enqueues"] == len(read_program(drafted, TARGET).nodes)
    assert device.holds_nothing
    assert list(empty_home.glob("kernels/tiles-*.json"))


@pytest.mark.parametrize("fault", [None, "wrong mask", "wrong position", "wrong block", "empty graph"])
def test_the_check_passes_rounding_and_fails_a_planted_fault(simulate, drafted, fault):
    simulate(faults={TENSORRT: fault})
    with opened(TENSORRT, drafted, 256) as gpu:
        ratio = backend_error(gpu, drafted) / tolerance_for(TENSORRT, drafted)
    assert ratio > 1.5 if fault else 0 < ratio < 1, ratio


def test_the_check_measures_the_search(simulate, drafted):
    errors = []
    for fault in (None, "wrong search"):
        simulate(faults={TENSORRT: fault})
        with opened(TENSORRT, drafted, 4) as gpu:
            gpu.forward(Batch.causal([1, 2], 0), cache_of(gpu))
            cache_of(gpu).commit(range(2))
            errors.append(beam_search_error(gpu, cache_of(gpu), drafted))
    assert errors[1] > 10 * errors[0]


def test_a_mixture_is_exported_checked_and_run_by_name(gpu, tmp_path):
    folder = make_checkpoint(tmp_path / "model", "qwen3_moe", num_hidden_layers=1, **EXPERTS)
    bundle = quick_export(folder, "int4", backends=[TENSORRT], context=32)
    with treespec.load(bundle.folder, backend=TENSORRT) as model:
        plain, drafted = (model.generate("abc abc", raw=True, max_tokens=6, budget=budget) for budget in (0, 7))
    assert (plain.backend, plain.token_ids) == (TENSORRT, drafted.token_ids)


def test_a_copied_cache_is_one_clear_failure(simulate, drafted):
    device = simulate(faults={TENSORRT: "staged cache"})
    with pytest.raises(TreespecError, match=r"tensorrt backend failed: .* a copy of the cache"):
        opened(TENSORRT, drafted, 4)
    assert not device.device_memory


def test_a_plugin_that_cannot_size_its_workspace_fails_the_build(simulate, drafted, tmp_path, monkeypatch):
    """TensorRT would go on, and give it none."""

    def fail(*arguments):
        raise CudaError("NVRTC cannot compile")

    simulate()
    monkeypatch.chdir(drafted.folder)  # so that the builder's change of folder is undone
    monkeypatch.setattr(plugin, "workspace_size", fail)
    graph, engine = drafted.folder / "tensorrt.onnx", tmp_path / "engine"
    with pytest.raises(CudaError, match="NVRTC cannot compile"):
        builder.build(TENSORRT, str(graph), str(engine), 384, [[1, 32, 256]], [89], True, False, no_progress)
    assert not engine.exists()


def test_the_double_notices_a_workspace_that_is_too_small(simulate, drafted, tmp_path, monkeypatch):
    simulate()
    engines = {part: tmp_path / f"{part}engine" for part in drafted.manifest.parts}
    with monkeypatch.context() as patch:
        patch.chdir(drafted.folder)
        patch.setattr(plugin, "workspace_size", lambda *arguments: 0)
        for part, engine in engines.items():
            graph = drafted.folder / f"{part}tensorrt.onnx"
            builder.build(TENSORRT, str(graph), str(engine), 384, [[1, 32, 256]], [89], True, False, no_progress)
    with pytest.raises(AssertionError, match="wrote past a tensor or its workspace"):
        PreparedBackend(TENSORRT, drafted, 4, engines).open()


def test_a_plugin_refuses_shapes_that_its_kernels_would_overrun():
    node = PluginNode.from_attention_settings(b'{"heads": 2, "kv_heads": 1, "head_dim": 32}')
    shapes = [(1, 5, 128), (1, 1, 4, 32), (1, 1, 4, 32), (258,), (5, 8)]
    assert node.rows_and_slots(shapes) == (5, 4)
    for wrong in (shapes[:4], [*shapes[:4], (4, 8)], [(5, 128), *shapes[1:]]):
        with pytest.raises(CudaError, match="Attention takes the shapes"):
            node.rows_and_slots(wrong)
    with pytest.raises(CudaError, match="5 rows does not fit a cache of 4"):
        node.launches(None, shapes, [0] * 8, 0)


def test_other_bundles_keep_the_graph_with_tree_attention(data, gpu_story_bundle, tmp_path):
    target = wide_checkpoint(tmp_path / "model", hidden_size=96, head_dim=32)  # too odd a width for a block drafter
    refused = quick_export(
        target, "int4", drafter=make_drafter(tmp_path / "drafter", target, "dflash"), backends=["cuda"]
    )
    for bundle in (refused, gpu_story_bundle, Bundle.open(data / "format-1" / "gpu-bundle")):
        graph = onnx.load(bundle.folder / "tensorrt.onnx", load_external_data=False).graph
        assert {node.op_type for node in graph.node if node.domain} == {"TreeAttention"}
        assert not SPECS[TENSORRT].uses_own_kernels(bundle.manifest)


def test_a_refusal_names_only_backends_that_have_a_graph(tmp_path):
    dense = scaled_checkpoint(tmp_path / "dense" / "model", self_attn__v_proj=3e4, self_attn__o_proj=1e-4)
    sparse = make_checkpoint(tmp_path / "sparse" / "model", "qwen3_moe", **EXPERTS)
    edit_tensors(sparse, lambda tensors: tensors["model.layers.0.self_attn.v_proj.weight"].mul_(3e4))
    for folder, backends in [(dense, "tensorrt-rtx or cuda"), (sparse, "cuda")]:
        with pytest.raises(TreespecError, match=rf"attention overflows fp16.* Use the {backends} backend\.$"):
            quick_export(folder, "int4", backends=[TENSORRT])


# It ends at the first plugin, since TensorRT-RTX aborts the process soon after it has made one.
PARSE = """
import json, os, sys, tensorrt_rtx as trt
from treespec_trt import plugin
def report(self, *arguments):
    init(self, *arguments)
    print(json.dumps([self.plugin_name, self.num_outputs, self._text.decode()]), flush=True)
    os._exit(0)
make_class = plugin._plugin_class
def reporting_class(trt):
    global init
    made = make_class(trt)
    init, made.__init__ = made.__init__, report
    return made
plugin._plugin_class = reporting_class
logger = trt.Logger()
with plugin.provide_plugins(trt, None):
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    parser.parse(sys.stdin.buffer.read())
"""


def test_the_real_parser_finds_the_plugin_and_hands_it_its_node(drafted):
    model = builder.sized_graph(drafted.folder / "tensorrt.onnx", 384)
    result = subprocess.run([sys.executable, "-c", PARSE], input=model.SerializeToString(), capture_output=True)
    first = model.graph.node[0]
    assert result.stdout, result.stderr
    assert json.loads(result.stdout) == [first.op_type, 1, onnx.helper.get_node_attr_value(first, "node").decode()]
