"""Gated DeltaNet over a tree, which launches kernels/walk_plan.cu and kernels/deltanet.cu. A row is a token."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from treespec_trt.driver import Launch, blocks_for
from treespec_trt.layout import MAX_BATCH_TOKENS
from treespec_trt.operation import Call, Tensor
from treespec_trt.packing import floats_and_quantized

KEY_DIMS = (16, 32, 64, 128, 256)
_VALUE_STEP, _MAX_VALUE_DIM, _MAX_TAPS = 16, 256, 8

_THREADS = 256
_GATE_ROWS, _GATE_OUTPUTS = 8, 4  # the decays and betas that one thread block computes


@dataclass(frozen=True)
class DeltaNetSizes:
    """The sizes that are compiled into the kernels. Value head h reads key head h // (value_heads // key_heads)."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel: int  # the convolution's taps

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def conv_width(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_width

    @property
    def log_width(self) -> int:
        return self.conv_width + self.key_heads * self.key_dim + self.value_width + self.value_heads

    @property
    def tiles(self) -> int:
        """The number of thread blocks that hold one layer's state. kernels/state_tile.cuh describes a tile."""
        return self.value_width // self._tile_columns

    @property
    def tile_threads(self) -> int:
        return self._tile_columns // 2 * self._lanes

    @property
    def _tile_columns(self) -> int:
        return 16 if self.value_dim % 32 else 32

    @property
    def _lanes(self) -> int:
        return max(self.key_dim // 16, 4)  # so that a thread holds at most 16 rows

    def defines(self) -> dict[str, object]:
        """Return the kernels' macros. All are formatted as numbers, so that a bundle cannot inject code."""
        if refusal := size_refusal(self):
            raise ValueError(refusal)
        sizes = {"KEY_HEADS": self.key_heads, "VALUE_HEADS": self.value_heads, "TAPS": self.conv_kernel}
        sizes |= {"KEY_DIM": self.key_dim, "VALUE_DIM": self.value_dim}
        sizes |= {"TILE_COLUMNS": self._tile_columns, "COLUMN_LANES": self._lanes}
        sizes |= {"THREADS": _THREADS, "GATE_ROWS": _GATE_ROWS, "GATE_OUTPUTS": _GATE_OUTPUTS}
        return {name: int(size) for name, size in sizes.items()}


def size_refusal(sizes: DeltaNetSizes) -> str | None:
    """Return why the kernels cannot run linear attention of these sizes, or None."""
    if sizes.key_dim not in KEY_DIMS:
        return f"linear attention's key size is {sizes.key_dim}, not one of {', '.join(map(str, KEY_DIMS))}"
    if sizes.value_dim % _VALUE_STEP or not 0 < sizes.value_dim <= _MAX_VALUE_DIM:
        allowed = f"a multiple of {_VALUE_STEP} up to {_MAX_VALUE_DIM}"
        return f"linear attention's value size is {sizes.value_dim}, not {allowed}"
    if not 2 <= sizes.conv_kernel <= _MAX_TAPS:
        return f"linear attention's convolution has {sizes.conv_kernel} taps, not 2 to {_MAX_TAPS}"
    if not 0 < sizes.key_heads <= sizes.value_heads or sizes.value_heads % sizes.key_heads:
        return f"{sizes.value_heads} value heads cannot be divided among {sizes.key_heads} key heads"
    return None


@dataclass(frozen=True)
class WalkPlan:
    """Order the tokens of `layout` and `visible` for `DeltaNet`. All layers share the `plan`.

    The attention mask must describe a forest. A row that does not attend to itself is padding.
    """

    def outputs(self) -> dict[str, Tensor]:
        return {"plan": Tensor.rows_of(4, "int32")}  # the Steps of kernels/walk_plan.cuh

    def launches(self, call: Call) -> Iterator[Launch]:
        yield call.device.kernel("walk_plan.cu", {}, "plan_walk", MAX_BATCH_TOKENS).launch(
            (min(call.sequences, call.rows), 1, 1),
            call.at("layout", "visible", "spans", "plan"),
            [call.rows, call.sequences],
        )


@dataclass(frozen=True)
class DeltaNet(DeltaNetSizes):
    """Run Gated DeltaNet from its convolution to its gated norm, with each token continuing from its parent.

    `packed` is the convolution's input and then the norm's gate, and `input` is what they were projected from. The fp32
    weights are `conv`, `decay_and_beta`, `a_log`, `dt_bias` and `state_norm`. `plan` is `WalkPlan`'s, for the same
    `layout` and `visible`. The committed `state` and `conv_state` are only read. Each token writes its row of the log
    in place, so `present_log` must have the address of `past_log`. Padding writes no row, and its results are zeros.

    A call may add `spans`, whose offsets lead to each sequence's state and log as they do to its KV cache.
    """

    hidden: int
    norm_epsilon: float

    def outputs(self) -> dict[str, Tensor]:
        return {"present_log": Tensor.log_of(self.log_width), **floats_and_quantized(self.value_width)}

    def launches(self, call: Call) -> Iterator[Launch]:
        kernel, rows = partial(call.device.kernel, "deltanet.cu", self.defines()), call.rows
        prepared = call.scratch(4 * rows * (self.conv_width + 4 * self.value_heads))
        outputs = call.scratch(4 * rows * self.value_width)
        batch, sizes = call.at("layout", "visible", "spans"), [rows, call.sequences]

        gate_blocks = blocks_for(rows, _GATE_ROWS) * blocks_for(2 * self.value_heads, _GATE_OUTPUTS)
        conv_blocks = blocks_for(rows * blocks_for(self.conv_width, self.key_dim), _THREADS // 32)
        tensors = call.at("input", "packed", "conv", "decay_and_beta", "a_log", "dt_bias", "conv_state", "present_log")
        yield kernel("prepare", _THREADS).launch(
            (gate_blocks + conv_blocks, 1, 1), [*tensors, prepared, *batch], [*sizes, self.hidden]
        )
        yield kernel("walk", self.tile_threads).launch(
            (self.tiles, min(call.sequences, rows), 1),
            [prepared, *call.at("plan", "state", "present_log"), outputs, *batch],
            sizes,
        )
        yield kernel("gated_norm", _THREADS).launch(
            (rows, blocks_for(self.value_width // 4, _THREADS), 1),
            [outputs, *call.at("packed", "state_norm", "results", "quantized"), *batch],
            [*sizes, float(self.norm_epsilon)],
        )
