"""The decoder's operations as a program for treespec's CPU kernels."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treespec.backends.cpu.lowered_part import LoweredPart, Value
from treespec.backends.cpu.native import format_of
from treespec.backends.forward_pass import build_part
from treespec.bundle.schema import DRAFTER, TARGET, BlockDrafter, Manifest
from treespec.core.layers import Activation, RopeSpec
from treespec.utils.arrays import Floats
from treespec_cpu import (
    ACTIVATIONS,
    FORMATS,
    MAX_CONV_KERNEL,
    MAX_EXPERTS,
    MAX_HEAD_DIM,
    MAX_LANES,
    MAX_PER_LAYER_WIDTH,
    STATE_DIM_STEP,
)
from treespec_cpu.program import (
    Add,
    BlockConv,
    Clusters,
    Experts,
    GatedDeltaNet,
    HiddenLog,
    MatMul,
    Norm,
    PackedMatrix,
    PerLayerGate,
    Rotation,
    Routing,
    SigmoidGate,
    TreeAttention,
)


class UnsupportedModelError(Exception):
    """The model needs an operation that programs lack, such as a product with a matrix that is not quantized."""


def lower_part(manifest: Manifest, part: str, weights: Mapping[str, NDArray[Any]], rows: int) -> LoweredPart:
    """Return one part's program, for batches of up to `rows` tokens."""
    build_part(manifest, part, partial(_Lowering, lowered := LoweredPart(manifest, part, weights, rows)))
    lowered.finish()
    return lowered


class _Lowering:
    """A `Lowering` that appends one part's operations to a program. The kernels trust it to check every size."""

    def __init__(self, lowered: LoweredPart, part: str) -> None:
        self._lowered, self._manifest, self._spec = lowered, lowered.manifest, lowered.manifest.decoder(part)
        self._new_value, self._emit = lowered.new_value, lowered.operations.append
        self._rotations: dict[RopeSpec, Value] = {}

    def embed(self) -> Value:
        value = self._new_value(self._manifest.tensors[self._spec.embedding].shape[1])
        self._lowered.embeddings = value.array
        return value

    def look_up(self, table: str) -> Value:
        # The caller writes it before the program starts, so it cannot take memory that an earlier operation uses.
        array = np.empty((self._lowered.rows, self._manifest.tensors[table].shape[1]), np.float32)
        self._lowered.lookups[table] = array
        return Value(array)

    def add(self, left: Value, right: Value) -> Value:
        return self._add(self._computed(left), self._computed(right))

    def concat(self, values: Sequence[Value]) -> Value:
        width = values[0].width
        joined = self._new_value(len(values) * width)
        for index, value in enumerate(map(self._computed, values)):
            self._require(value.width == width)
            self._emit(Add(value.address, None, joined.address + 4 * index * width, width, 0, joined.width, 1))
        return joined

    def norm(self, inputs: Value, name: str) -> Value:
        source = self._computed(inputs)
        return Value(source.array, self._vector(name, source.width), source)

    def add_and_norm(
        self, residual: Value, update: Value, name: str, update_norm: str | None, scalar: str | None = None
    ) -> tuple[Value, Value]:
        update = self._computed(self.norm(update, update_norm)) if update_norm else update
        total = self._add(update, self._computed(residual), self._array(scalar, 1).item() if scalar else 1)
        return total, self.norm(total, name)

    def linear(self, inputs: Value, *names: str) -> Value:
        matmul = self._matmul(inputs, *names)
        result = self._launch(matmul)
        if any(f"{name}.bias" in self._manifest.tensors for name in names):
            for name, matrix in zip(names, (matmul.matrix, matmul.further), strict=False):
                self._vector(f"{name}.bias", matrix.outputs)
            bias = self._keep(np.concatenate([self._lowered.weights[f"{name}.bias"] for name in names]))
            self._emit(Add(result.address, bias, result.address, result.width, 0, result.width, 1))
        return result

    def gated_linear(self, inputs: Value, gate: str, up: str, activation: Activation) -> Value:
        matmul, gates = self._matmul(inputs, up), self._matrix(gate, inputs.width)
        self._require((gates.outputs, gates.format) == (matmul.matrix.outputs, matmul.matrix.format))
        self._require(not {f"{gate}.bias", f"{up}.bias"} & self._manifest.tensors.keys())
        matmul.gate, matmul.gelu = gates.packed, activation == "gelu"
        return self._launch(matmul)

    def attention(self, layer: int, packed: Value) -> Value:
        return self._attend(layer, packed, self._spec.attention(layer).heads)

    def store_kv(self, layer: int, packed: Value) -> None:
        self._attend(layer, packed, heads=0)

    def sigmoid_gate(self, values: Value, gates: Value) -> Value:
        self._require(values.width == gates.width)
        self._emit(SigmoidGate(values.address, gates.address, None, values.width))
        return values

    def linear_attention(self, layer: int, inputs: Value, packed: Value) -> Value:
        spec, inputs = self._spec.linear_attention(layer), self._computed(inputs)
        self._require(packed.width == spec.conv_width + spec.value_width and spec.conv_kernel <= MAX_CONV_KERNEL)
        self._require(spec.key_dim % STATE_DIM_STEP == spec.value_dim % STATE_DIM_STEP == 0)
        sizes = {
            "conv": spec.conv_kernel * spec.conv_width,
            "decay_and_beta": 2 * spec.value_heads * inputs.width,
            "a_log": spec.value_heads,
            "dt_bias": spec.value_heads,
            "state_norm": spec.value_dim,
        }
        weights = (self._vector(self._spec.tensor(layer, name), size) for name, size in sizes.items())
        result, settings = self._new_value(spec.value_width), (inputs.width, self._spec.norm_epsilon)
        addresses = inputs.address, packed.address, result.address
        self._emit(GatedDeltaNet(*addresses, *weights, self._spec.cache_index(layer), *settings))
        return result

    def block_conv(self, layer: int, values: Value, kernels: Value, base: str, side: int) -> Value:
        spec, values, width = self._spec.layers[layer].block_conv, self._computed(values), values.width
        assert spec
        self._require(width % spec.group_size == 0 and kernels.width == 2 * spec.kernel * width // spec.group_size)
        own_base = self._vector(base, 2 * spec.kernel * width) + 4 * side * spec.kernel * width
        own_kernels, result = kernels.address + 4 * side * kernels.width // 2, self._new_value(width)
        self._emit(
            BlockConv(values.address, own_base, own_kernels, result.address, width, spec.kernel, spec.group_size)
        )
        return result

    def per_layer_gate(self, layer: int, gates: Value, projected: Value, embeddings: Value) -> Value:
        width, stride = gates.width, projected.width
        self._require(width <= MAX_PER_LAYER_WIDTH and width % MAX_LANES == 0)
        self._require(stride == embeddings.width == len(self._spec.layers) * width)
        own = (value.address + 4 * layer * width for value in (projected, embeddings))
        epsilon = self._spec.norm_epsilon * self._spec.hidden  # as if `projected` had been divided by sqrt(hidden)
        self._emit(PerLayerGate(gates.address, *own, self._vector("per_layer_norm", width), width, stride, epsilon))
        return gates

    def experts(self, inputs: Value, layer: int, shared: Value | None, router_inputs: Value | None = None) -> Value:
        spec, inputs, tensor = (
            self._spec.layers[layer].experts,
            self._computed(inputs),
            partial(self._spec.tensor, layer),
        )
        assert spec
        gate_up, down = (
            self._matrix(tensor("experts.gate_up"), inputs.width),
            self._matrix(tensor("experts.down"), spec.width),
        )
        self._require((gate_up.outputs, down.outputs) == (spec.count * 2 * spec.width, spec.count * inputs.width))
        self._require(spec.count <= MAX_EXPERTS and (spec.groups == 1 or spec.count > spec.groups))
        router, is_sigmoid = self._vector(tensor("router"), spec.count * inputs.width), spec.scoring == "sigmoid"
        bias = self._vector(tensor("expert_bias"), spec.count) if is_sigmoid else None
        router_inputs, result = self._computed(router_inputs or inputs), self._new_value(inputs.width)
        routing = Routing(
            spec.count, spec.chosen, spec.groups, spec.kept_groups, is_sigmoid, spec.normalize, spec.scale
        )
        job = Experts(inputs.address, router, bias, result.address, gate_up, down, inputs.width, spec.width, routing)
        job.activation, job.limit = ACTIVATIONS.index(spec.activation), spec.swiglu_limit
        job.router_activations = router_inputs.address
        if spec.own_norms:
            job.scales = self._vector(tensor("expert_scales"), spec.count)
        if spec.has_biases:
            job.router_bias = self._vector(tensor("router.bias"), spec.count)
            job.gate_up_bias = self._vector(tensor("experts.gate_up.bias"), gate_up.outputs)
            job.down_bias = self._vector(tensor("experts.down.bias"), down.outputs)
        self._emit(job)
        if shared and spec.shared_gate:
            gate = self._vector(tensor("shared_gate"), shared.width)
            self._emit(SigmoidGate(shared.address, inputs.address, gate, shared.width))
        return result if shared is None else self._add(result, shared)

    def log_hidden(self, hidden: Value) -> None:
        hidden = self._computed(hidden)
        self._require(hidden.width == self._manifest.mtp_hidden)
        self._emit(HiddenLog(hidden.address, hidden.width, reads=False))

    def parent_hidden(self) -> Value:
        result = self._new_value(self._manifest.mtp_hidden)
        self._emit(HiddenLog(result.address, result.width, reads=True))
        return result

    def fuse_target_states(self, states: Sequence[Value]) -> Value:
        return self.linear(self.concat(states), f"{DRAFTER}fuse")

    def compute_logits(self, normed: Value) -> None:
        manifest, head = self._manifest, self._spec.head
        if head == "head":
            return self._output(normed, manifest.logit_softcap, manifest.text.token_count)
        self._output(self._computed(normed), 0)
        if manifest.mtp and (top := manifest.mtp.top_clusters):
            count = manifest.tensors[f"{DRAFTER}centroids"].shape[0]
            self._require(0 < top <= count and self._lowered.head.matrix.outputs % count == 0)
            self._lowered.clusters = Clusters(self._vector(f"{DRAFTER}centroids", count * normed.width), count, top)

    def compute_draft_logits(self, normed: Value, drafter: BlockDrafter) -> None:
        self._output(self._computed(normed), drafter.logit_softcap)  # a correction head reads them too

    def _output(self, hidden: Value, softcap: float, tokens: int | None = None) -> None:
        """Describe the part's output head, or its first rows for so many `tokens`."""
        matmul = self._matmul(hidden, head := self._spec.head)
        tokens = tokens or matmul.matrix.outputs
        self._require(tokens <= matmul.matrix.outputs and f"{head}.bias" not in self._manifest.tensors)
        matmul.matrix.outputs = tokens
        self._lowered.hidden, self._lowered.head, self._lowered.softcap = hidden.array, matmul, softcap

    def _attend(self, layer: int, packed: Value, heads: int) -> Value:
        spec, tensor = self._spec.attention(layer), partial(self._spec.tensor, layer)
        size, pairs = spec.head_dim, len(spec.rope.frequencies)
        new_heads = spec.kv_heads if spec.kv_source is None else 0  # of keys, and of values
        part, cache = self._manifest.cache_of(self._spec.part, layer)
        self._require(self._manifest.kv_shapes(part)[cache][:2] == (spec.kv_heads, size))
        self._require(packed.width == (heads + 2 * new_heads) * size and size <= MAX_HEAD_DIM)
        self._require(heads % spec.kv_heads == 0 and not (spec.committed_only and new_heads))
        self._lowered.note_attention(writes_cache=new_heads > 0)

        def norm_heads(first: int, count: int, weights: int) -> None:
            start = packed.address + 4 * first * size
            self._emit(Norm(start, weights, start, packed.width, count, size, self._spec.norm_epsilon))

        for name, first, count in (("q_norm", 0, heads), ("k_norm", heads, new_heads)):
            if spec.qk_norm and count:
                norm_heads(first, count, self._vector(tensor(name), size))
        if spec.value_norm and new_heads:
            norm_heads(heads + new_heads, new_heads, self._keep(np.ones(size, np.float32)))
        if spec.rope not in self._rotations:
            self._rotations[spec.rope] = tables = self._new_value(2 * pairs)
            frequencies = self._keep(np.array(spec.rope.frequencies, np.float32))
            self._emit(Rotation(frequencies, tables.address, pairs, spec.rope.attention_factor))
        result = self._new_value(heads * size)
        sinks = self._vector(tensor("sinks"), heads) if spec.sinks and heads else None
        addresses = packed.address, self._rotations[spec.rope].address, sinks, result.address
        cache += len(self._manifest.kv_shapes(TARGET)) if part == DRAFTER else 0
        sizes = cache, heads, spec.kv_heads, size, spec.window, pairs
        flags = spec.causal, spec.skips_first, not new_heads, spec.committed_only, spec.window_from_root
        self._emit(TreeAttention(*addresses, *sizes, *flags, spec.scale, spec.softcap))
        return result

    def _matmul(self, inputs: Value, *names: str) -> MatMul:
        matrices = (self._matrix(name, inputs.width) for name in names)
        matmul = MatMul(inputs.address, inputs.norm, None, None, *matrices)
        matmul.inputs, matmul.epsilon = inputs.width, self._spec.norm_epsilon
        return matmul

    def _launch(self, matmul: MatMul) -> Value:
        result = self._new_value(matmul.matrix.outputs + matmul.further.outputs)
        matmul.results = result.address
        self._emit(matmul)
        return result

    def _add(self, update: Value, other: Value, factor: float = 1) -> Value:
        """Compute (update + other) * factor in place. If a matmul has just made `update`, that matmul may do it."""
        self._require(update.width == other.width)
        last = self._lowered.operations[-1]
        if isinstance(last, MatMul) and last.results == update.address and not last.addend and factor == 1:
            last.addend = other.address
        else:
            self._emit(Add(update.address, other.address, update.address, *[update.width] * 3, factor))
        return update

    def _computed(self, value: Value) -> Value:
        if value.norm is None:
            return value
        result, width = self._new_value(value.width), value.width
        self._emit(Norm(value.address, value.norm, result.address, width, 1, width, self._spec.norm_epsilon))
        return result

    def _matrix(self, name: str, inputs: int) -> PackedMatrix:
        stored, packed = self._manifest.tensors.get(name), self._lowered.weights.get(name)
        if stored is None or packed is None or stored.block is None or stored.shape[1] != inputs:
            raise UnsupportedModelError
        assert packed.shape == format_of(stored).packed_shape(*stored.shape)
        return PackedMatrix(packed.ctypes.data, stored.shape[0], FORMATS.index(format_of(stored)))

    def _vector(self, name: str, size: int) -> int:
        return int(self._array(name, size).ctypes.data)

    def _array(self, name: str, size: int) -> Floats:
        array = self._lowered.weights.get(name)
        if array is None or array.dtype != np.float32 or array.size != size:
            raise UnsupportedModelError
        return array

    def _keep(self, array: Floats) -> int:
        self._lowered.arrays.append(array)
        return int(array.ctypes.data)

    def _require(self, condition: bool) -> None:
        if not condition:
            raise UnsupportedModelError
