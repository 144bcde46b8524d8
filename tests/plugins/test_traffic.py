"""Which bytes of global memory the kernels touch, and how often, counted on the simulated GPU."""

from contextlib import closing

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

from simulated.traffic import SECTOR_BYTES, WHOLE_SECTOR, Totals, counting
from treespec_trt.arrays import run_operation, to_device
from treespec_trt.attention import Attention
from treespec_trt.clusters import ClusteredHead
from treespec_trt.driver import Device, blocks_for
from treespec_trt.experts import Experts
from treespec_trt.matmul import GENERAL_TILES, TILES, Product
from treespec_trt.packing import PANEL, Format, packed_size, quantized_rows
from treespec_trt.selfcheck import BatchCase, upload_layout_and_mask
from treespec_trt.top_logits import TopLogits


class CountingGpu:
    def __init__(self, driver, device):
        self.driver, self.device = driver, device

    def run(self, operation, rows, tensors, slots=0):
        """Run an operation, and return the Traffic of each of its launches."""
        with counting(self.driver) as launches:
            run_operation(self.device, operation, rows, tensors, slots)
        return launches

    def multiply(self, matmul, tile, rows, **tensors):
        self.device.tiles[matmul.tuning_key(rows)] = tile
        quantized = self.device.allocate(quantized_rows(matmul.inputs).size(rows))
        (launch,) = self.run(matmul, rows, {"quantized": quantized, **tensors})
        return launch


@pytest.fixture
def counted(simulate, request):
    driver = simulate(kernels_only=True, counts=True, multiprocessors=4, capability=getattr(request, "param", 89))
    with closing(Device()) as device:
        yield CountingGpu(driver, device)


def test_the_counter_sees_plain_accesses_of_every_size_and_those_of_the_ptx_wrappers(counted, tmp_path):
    (source := tmp_path / "known.cu").write_text("""
        #include "common.cuh"
        struct Three { int words[3]; };
        extern "C" __global__ void known(const char* from, char* to) {
            __shared__ uint4 rows[2];
            int sums[4] = {};
            multiply_add(sums, {1, 2, 3, 4}, 5, 6);
            if (threadIdx.x > 1) return;
            to[0] = from[threadIdx.x];
            *(short*)(to + 32) = *(short*)(from + 32);
            *(int*)(to + 64) = *(int*)(from + 68);
            *(uint2*)(to + 96) = *(uint2*)(from + 96);
            *(Three*)(to + 156) = *(Three*)(from + 152);
            *(uint4*)(to + 192) = load_streaming((uint4*)(from + 192) + threadIdx.x);
            start_copy(rows, (uint4*)(from + 224), blockIdx.x == 0);
            start_copy(rows + 1, (uint4*)(from + 256), false);
            finish_copies();
        }""")
    device = counted.device
    start, end = device.allocate(288), device.allocate(288)
    with counting(counted.driver) as launches:
        device.kernel(str(source), {}, "known", 32)((3, 1, 1), [start, end], [], device.stream)
        device.synchronize()
    loads, stores = launches[0].loads(start, 288), launches[0].stores(end, 288)
    # Each access is made by two threads in each of three thread blocks.
    assert loads["bytes"].tolist() == [6 * size for size in (1, 2, 4, 8, 8, 4, 16)] + [32, 0]
    assert loads["mask"].tolist() == [0x3, 0x3, 0xF0, 0xFF, 0xFF000000, 0xF, WHOLE_SECTOR, 0xFFFF, 0]
    assert stores["bytes"].tolist() == [6 * size for size in (1, 2, 4, 8, 4, 8, 16, 0, 0)]
    assert launches[0].totals() == Totals(1, 8 * 32, 7 * 32, 22 * 32, 21 * 32, 0, 3)


def split_by_panel(uses, bits, inputs):
    """Split the sector records of a packed matrix into three arrays of [panels, sectors]: weights, scales, padding."""
    encoding = Format(bits)
    integers, scales = PANEL * inputs * encoding.bits // 8 // SECTOR_BYTES, encoding.coefficients(inputs)
    scales //= 2 if encoding is Format.MXFP4 else 1
    panels = uses.reshape(-1, packed_size(64, inputs, encoding) // 4 // SECTOR_BYTES)
    return np.split(panels, [integers, integers + scales], axis=1)


def assert_read(uses, bits, inputs, times):
    """Check that each panel's weights are loaded `times` times, and its scales by that many thread blocks."""
    integers, scales, padding = split_by_panel(uses, bits, inputs)
    times = np.reshape(times, (-1, 1))
    assert (integers["bytes"] == SECTOR_BYTES * times).all()
    for part in (integers, scales):
        assert (part["blocks"] == times).all() and (part["mask"] == WHOLE_SECTOR * (times > 0)).all()
    assert not padding["bytes"].any()


@pytest.mark.parametrize("tile", TILES)
def test_each_weight_is_read_once_for_each_tile_of_rows_in_whole_sectors(counted, tile):
    """The cases have fewer blocks than warps, blocks that divide unevenly, and more than a warp loads at a time."""
    tile_rows = TILES[tile].rows
    for inputs, rows in [(192, 2 * tile_rows + 3), (704, tile_rows), (2880, 1 if tile_rows == 8 else tile_rows + 1)]:
        sizes = {4: packed_size(128, inputs, Format.INT4), 8: packed_size(64, inputs, Format.INT8)}
        at = {bits: counted.device.allocate(size) for bits, size in sizes.items()}
        launch = counted.multiply(Product(inputs, (128, 64), (4, 8)), tile, rows, first=at[4], second=at[8])
        row_tiles = blocks_for(rows, tile_rows)
        for bits, size in sizes.items():
            assert_read(launch.loads(at[bits], size), bits, inputs, row_tiles)
        assert launch.int8_instructions == row_tiles * (tile_rows // 8) * (192 // 16) * (inputs // 32)
        totals = launch.totals()
        assert totals.memory_written == totals.l2_written == 4 * 192 * rows  # so no partial sums go through memory


@pytest.mark.parametrize("tile", [pytest.param(tile, marks=pytest.mark.large) for tile in GENERAL_TILES])
@pytest.mark.parametrize("encoding", [Format.INT4_BLOCK_32, Format.INT4_MINIMA, Format.INT4_BLOCK_32_MINIMA])
def test_so_are_blocks_of_32_and_minima_whose_sums_take_one_more_panel_of_instructions(counted, tile, encoding):
    inputs, rows, panels = 2880, 2 * TILES[tile].rows, 128 // PANEL
    matrix = counted.device.allocate(size := packed_size(128, inputs, encoding))
    launch = counted.multiply(Product(inputs, (128,), (encoding,)), tile, rows, first=matrix)
    assert_read(launch.loads(matrix, size), encoding, inputs, 2)
    of_ones = encoding.has_minima * 128 // TILES[tile].outputs
    assert launch.int8_instructions == (rows // 8) * (panels + of_ones) * (inputs // 32)


@pytest.mark.parametrize("tile", TILES)
def test_the_head_reads_its_weights_only_for_tiles_with_a_row_that_needs_logits(counted, tile):
    size, tile_rows = packed_size(64, 512, Format.INT8), TILES[tile].rows
    head = counted.device.allocate(size)
    for first_scored in (0, 63, 64, 95):
        launch = counted.multiply(
            Product(512, (64,), (8,)), tile, 96, first=head, first_scored=np.int32([first_scored])
        )
        assert_read(launch.loads(head, size), 8, 512, 96 // tile_rows - first_scored // tile_rows)


@pytest.mark.parametrize("tile", TILES)
def test_the_head_reads_no_weights_of_skipped_panels(counted, tile):
    size = packed_size(192, 512, Format.INT8)
    head = counted.device.allocate(size)
    launch = counted.multiply(Product(512, (192,), (8,)), tile, TILES[tile].rows, first=head, skipped=np.int32([0xF0]))
    assert_read(launch.loads(head, size), 8, 512, np.repeat([1, 0, 1], 4))


@pytest.mark.large
def test_a_clustered_head_reads_only_the_clusters_that_a_row_chose(counted):
    size = packed_size(12 * 128, 64, Format.INT8)
    tensors = {"head": counted.device.allocate(size), "quantized": counted.device.allocate(quantized_rows(64).size(3))}
    tensors |= {"input": np.eye(64, dtype=np.float32)[[3, 4, 11]], "centroids": np.eye(12, 64, dtype=np.float32)}
    launches = counted.run(ClusteredHead(64, 8, 12, 128, 1), 3, tensors)
    (uses,) = (uses for launch in launches if (uses := launch.loads(tensors["head"], size))["bytes"].any())
    assert_read(uses, 8, 64, np.isin(np.arange(12), [3, 4, 11]).repeat(128 // PANEL))


def test_only_the_logits_that_are_needed_are_ranked(counted):
    logits = counted.device.allocate(4 * 5 * 8192)
    launches = counted.run(TopLogits(8192, 64), 5, {"logits": logits, "first_scored": np.int32([3])})
    readers = sum(launch.loads(logits, 4 * 5 * 8192)["blocks"] for launch in launches).reshape(5, -1)
    assert not readers[:3].any() and (readers[3:] == 1).all()


def cache_traffic(counted, attention, case):
    """Return the bytes loaded and the bytes stored, each as [keys or values, KV heads, slots, sectors of a slot]."""
    slots, device = case.end + 150, counted.device
    size = 2 * attention.kv_heads * slots * attention.head_dim
    cache = device.allocate(2 * size)
    tensors = dict(zip(("layout", "visible"), upload_layout_and_mask(device, case), strict=True))
    tensors["packed"] = np.zeros((case.rows, attention.heads + 2 * attention.kv_heads, attention.head_dim), np.float32)
    launches = counted.run(
        attention, case.rows, tensors | {"present_keys": cache, "present_values": cache + size}, slots
    )
    loads = sum(launch.loads(cache, 2 * size)["bytes"] for launch in launches)
    stores = sum(launch.stores(cache, 2 * size)["bytes"] for launch in launches)
    return (each.reshape(2, attention.kv_heads, slots, -1) for each in (loads, stores))


ATTENTIONS = pytest.mark.parametrize(
    ("counted", "causal"),
    [(89, True), (89, False), (75, True)],
    indirect=["counted"],
    ids=["causal", "any mask", "Turing"],
)


@ATTENTIONS
def test_one_row_reads_each_used_key_and_value_once(counted, causal):
    for committed in (0, 5, 31, 32, 63, 64, 95, 96, 700):
        loads, _ = cache_traffic(counted, Attention(8, 2, 32, causal=causal), BatchCase(committed, 1))
        assert (loads[:, :, : committed + 1] == SECTOR_BYTES).all() and not loads[:, :, committed + 1 :].any(), (
            committed
        )


@ATTENTIONS
def test_attention_reads_no_slot_past_the_used_cache_and_writes_only_the_new_rows(counted, causal):
    for case in (
        BatchCase(0, 7),
        BatchCase(60, 33, 9, seed=1),
        BatchCase(301, 4, 100, seed=2),
        BatchCase(127, 130, kind="prefill"),
    ):
        loads, stores = cache_traffic(counted, Attention(8, 2, 32, causal=causal), case)
        assert loads[:, :, : case.committed].all() and not loads[:, :, case.end :].any(), case
        is_new = np.isin(np.arange(stores.shape[2]), range(case.end - case.rows, case.end))
        assert (stores == SECTOR_BYTES * is_new[:, None]).all(), case


@pytest.mark.large
def test_the_warps_that_share_a_head_of_512_read_it_once_between_them(counted):
    loads, _ = cache_traffic(counted, Attention(8, 1, 512, causal=True), BatchCase(100, 1))
    assert (loads[:, :, :101] == SECTOR_BYTES).all() and not loads[:, :, 101:].any()


def test_a_sliding_layer_reads_no_slot_before_its_window(counted):
    attention = Attention(8, 2, 32, window=100, causal=True)
    loads, _ = cache_traffic(counted, attention, BatchCase(700, 1))
    assert (loads[:, :, 601:701] == SECTOR_BYTES).all() and not loads[:, :, :601].any()


@pytest.mark.parametrize("bits", [4, 8, Format.MXFP4])
@pytest.mark.parametrize("rows", [1, 19])
def test_a_mixture_reads_only_the_chosen_experts_once_for_every_eight_of_their_rows(counted, rows, bits):
    experts, device = Experts(128, 64, bits, count=12, chosen=2), counted.device
    choices = np.stack([np.full(rows, 7), np.arange(rows) % 3], axis=1)  # all rows take expert 7
    inputs = np.zeros((rows, 128), np.float32)
    np.put_along_axis(inputs, choices, 1, axis=1)
    widths = {"gate_up": 128, "down": 64}  # the number of inputs; both matrices have 128 outputs
    sizes = {name: packed_size(12 * 128, width, Format(bits)) for name, width in widths.items()}
    stacks = {name: device.allocate(size) for name, size in sizes.items()}
    tensors = {"input": inputs, "router": to_device(device, np.eye(12, 128, dtype=np.float32))}
    launches = counted.run(
        experts, rows, tensors | stacks | {"quantized": device.allocate(quantized_rows(128).size(rows))}
    )
    groups = blocks_for(np.bincount(choices.ravel(), minlength=12), 8)
    for name, width in widths.items():
        (uses,) = (uses for launch in launches if (uses := launch.loads(stacks[name], sizes[name]))["bytes"].any())
        assert_read(uses, bits, width, np.repeat(groups, 128 // PANEL))
