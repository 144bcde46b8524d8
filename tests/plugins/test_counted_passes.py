"""Counts whole forward passes of small models on the simulated GPU, to check formulas for their traffic."""

from contextlib import closing
from importlib import import_module
from pathlib import Path

import pytest

pytest.importorskip("cuda.bindings")
pytest.importorskip("treespec_export")

from kernel_work import kernel_work
from simulated.counted_pass import count_node, count_replay, planned_model
from simulated.traffic import Totals
from treespec_trt.attention import Attention
from treespec_trt.deltanet import DeltaNet
from treespec_trt.driver import Device
from treespec_trt.operation import Call

SIZES = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2, "vocab_size": 1024}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 1}
MIXTURE = {"moe_intermediate_size": 256, "num_experts": 16, "num_experts_per_tok": 3, "n_group": 2, "topk_group": 1}
MIXTURE |= {"mask_token_id": 1, "eos_token_id": 2}


@pytest.fixture
def checkpoints(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return import_module("random_checkpoints")


@pytest.fixture
def count(simulate):
    """Return a function that counts a forward pass. It returns the Totals of attention, and those of the rest."""
    driver = simulate(kernels_only=True, counts=True, multiprocessors=4)  # so the one KV head gets eight splits

    def count_pass(program, rows, context):
        totals = {True: Totals(), False: Totals()}
        for node in program.nodes:
            totals[isinstance(node.operation, Attention)] += count_node(driver, device, program, node, rows, context)
        return totals[True], totals[False]

    with closing(Device()) as device:
        yield count_pass


def size_of(totals):
    return totals.memory_read + totals.memory_written


@pytest.mark.parametrize("precision", ["int4", "int8"])
def test_the_estimates_bytes_launches_and_operations_are_the_counted_ones(checkpoints, count, tmp_path, precision):
    folder = checkpoints.write_qwen3(tmp_path, checkpoints.QWEN3_4B | SIZES, SIZES["vocab_size"])
    manifest, program = planned_model(folder, precision)
    for rows, context in [(1, 1024), (8, 256), (64, 0), (32, 1024)]:
        (attention, rest), work = count(program, rows, context), kernel_work(manifest.shape, precision, rows, context)
        assert work.launches == attention.launches + rest.launches == 10 * 2 + 5
        assert work.int8_operations == rest.int8_instructions * 2 * 16 * 8 * 32
        assert work.product_bytes == pytest.approx(size_of(rest), rel=0.02), (rows, context)
        assert work.attention_bytes == pytest.approx(size_of(attention), rel=0.03), (rows, context)


def test_the_estimates_also_hold_for_one_token_of_a_mixture_of_experts(checkpoints, count, tmp_path):
    folder = checkpoints.write_llada2(tmp_path, checkpoints.LLADA2_MINI | SIZES | MIXTURE)
    manifest, program = planned_model(folder, "int4")
    (attention, rest), work = count(program, 1, 0), kernel_work(manifest.shape, "int4", 1, 0)
    # The embeddings are not tied to the head, so the host looks them up and `Embed` is not launched.
    assert work.launches == attention.launches + rest.launches + 1
    assert work.int8_operations == rest.int8_instructions * 2 * 16 * 8 * 32
    assert work.product_bytes == pytest.approx(size_of(rest), rel=0.02)


def test_a_recurrent_layer_reads_its_state_once_and_writes_it_only_in_the_replay(checkpoints, simulate, tmp_path):
    config = checkpoints.cut(checkpoints.QWEN3_5_27B | SIZES, 4, mtp=False)
    config |= {"linear_num_key_heads": 2, "linear_num_value_heads": 8}
    _, program = planned_model(checkpoints.write_qwen3(tmp_path, config, SIZES["vocab_size"]), "int4")
    node = next(node for node in program.nodes if isinstance(node.operation, DeltaNet))
    layer, driver = node.operation, simulate(kernels_only=True, counts=True)
    state, window = 4 * layer.value_width * layer.key_dim, 4 * 3 * layer.conv_width
    weights = sum(program.tensors[name].size(0) for name in node.inputs.values() if name in program.weights)
    with closing(Device()) as device:
        for rows in (1, 16):
            totals, channels, values = (
                count_node(driver, device, program, node, rows, 0),
                layer.conv_width,
                layer.value_width,
            )
            # In floats, a row's inputs, and what the three launches hand on. Its result is quantized.
            read, written = (
                layer.hidden + 2 * channels + 2 * values,
                layer.log_width + channels + values * (1 + 17 / 64),
            )
            assert totals.launches == 3
            assert totals.memory_read == pytest.approx(state + window + weights + 4 * rows * read, rel=0.02)
            assert totals.memory_written == pytest.approx(4 * rows * written, rel=0.03)
        replay = count_replay(driver, device, layer, 5)
        assert replay.memory_written == state + window
        assert replay.memory_read == pytest.approx(state + window + 4 * 5 * (layer.log_width - channels), rel=0.01)
        # One launch plans the walk, and full attention takes two more for its gate. The host looks the tokens up.
        launches = sum(len([*each.operation.launches(Call(device, {}, 1))]) for each in program.nodes)
        assert launches == 10 * 4 + 4 + 1 + 2
