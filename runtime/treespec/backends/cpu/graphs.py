"""Running a forward pass as an ONNX graph, on ONNX Runtime's CPU provider."""

import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from treespec.backends.cpu.executor import PassInputs
from treespec.backends.cpu.kv_cache import CpuKVCache
from treespec.backends.cpu.recurrent_state import RecurrentState
from treespec.backends.masks import mask_specs
from treespec.backends.ort import open_cpu_session
from treespec.bundle.manifest import Bundle, graph_file
from treespec.bundle.schema import TARGET
from treespec.errors import TreespecError
from treespec.utils.arrays import Bools

# The most tokens that a graph's linear attention takes at once. This is part of the bundle's format.
MAX_RECURRENT_TOKENS = 128

# With the attention masks and the lookups, these are the graph inputs that change with every forward pass. All others
# are weights, the KV cache or the recurrent state.
_BATCH_INPUTS = ("embeddings", "first_scored", "positions", "slots", "layout", "visible", "ancestors", "log_indices")


class Operators(Protocol):
    """What differs between treespec's operators and ONNX Runtime's own."""

    variant: str  # names the bundle's graph files for these operators
    library: Path | None  # the shared library that ONNX Runtime must load for them
    constant_inputs: dict[str, NDArray[Any]]  # graph inputs that never change, such as packed weights

    def new_cache(self, capacity: int, slots: int) -> CpuKVCache:
        """Make an empty cache. It can grow to `slots`, which exceeds `capacity` if a block drafter needs room."""

    def attention_inputs(self, part: str, committed: int, batch: PassInputs) -> dict[str, NDArray[Any]]:
        """Convert a batch's positions and mask to graph inputs."""


class GraphExecutor:
    def __init__(
        self,
        bundle: Bundle,
        operators: Operators,
        initializers: Mapping[str, NDArray[Any]],
        cache: CpuKVCache,
        threads: int,
        graphs: Mapping[str, bytes],
    ) -> None:
        """Load each part's graph: the serialised one in `graphs`, or else the bundle's. It must fit `cache`."""
        self._operators = operators
        self._has_linear_attention = bundle.manifest.shape.linear is not None
        self._sessions = {
            part: _Session(bundle, part, operators, initializers, cache, threads, graphs.get(part))
            for part in bundle.manifest.parts
        }

    def run(self, part: str, inputs: PassInputs, cache: CpuKVCache) -> Mapping[str, NDArray[Any]]:
        cache.replay()
        count, step = len(inputs.tokens), MAX_RECURRENT_TOKENS
        if count <= step or part != TARGET or not self._has_linear_attention:
            return self._run_once(part, inputs, cache)
        # A token depends only on earlier ones, so each piece of the batch can take those before it as pending.
        pieces = (_piece(inputs, start, min(start + step, count)) for start in range(0, count, step))
        outputs = [self._run_once(part, piece, cache) for piece in pieces]
        joined = {name: np.concatenate([each[name] for each in outputs]) for name in outputs[0]}
        unwanted = inputs.logits_start // step  # each piece before `logits_start` has given one row of logits
        return joined | {name: joined[name][unwanted:] for name in ("logits", "top_ids", "top_logits")}

    def _run_once(self, part: str, inputs: PassInputs, cache: CpuKVCache) -> dict[str, NDArray[Any]]:
        named = self._operators.attention_inputs(part, len(cache.tokens), inputs)
        if inputs.parents:
            uncommitted = len(inputs.positions)
            named["ancestors"] = unpack_mask(inputs).astype(np.float32)
            named["log_indices"] = np.arange(uncommitted - len(inputs.tokens), uncommitted, dtype=np.int32)
        named |= {"embeddings": inputs.embeddings[None], "first_scored": np.array([inputs.logits_start], np.int64)}
        named |= {f"lookup.{table}": rows[None] for table, rows in inputs.lookups.items()}
        return self._sessions[part].run(named, cache)


class _Session:
    """An ONNX Runtime session whose weights and KV cache stay bound from one forward pass to the next."""

    def __init__(
        self,
        bundle: Bundle,
        part: str,
        operators: Operators,
        initializers: Mapping[str, NDArray[Any]],
        cache: CpuKVCache,
        threads: int,
        graph: bytes | None,
    ) -> None:
        path = bundle.folder / graph_file(operators.variant, part)
        self._session = open_cpu_session(path, threads, operators.library, graph, initializers)
        self._inputs = {graph_input.name: graph_input.shape for graph_input in self._session.get_inputs()}
        outputs = [output.name for output in self._session.get_outputs()]
        self._outputs = [name for name in outputs if "present_" not in name]
        self._updated = {name.replace("present_", "past_") for name in outputs if "present_" in name}
        arrays = operators.constant_inputs | cache.graph_inputs | _state_inputs(cache.state)
        batch_inputs = {*_BATCH_INPUTS, *mask_specs(bundle.manifest, part)}
        batch_inputs |= {f"lookup.{table}" for table in bundle.manifest.lookups(part)}
        for name, sizes in self._inputs.items():
            if name not in batch_inputs and not (name in arrays and _fits(arrays[name], sizes)):
                raise TreespecError(
                    f"The manifest of {bundle.folder} is damaged: its shape is not the graph's. Export again."
                )
        self._binding = self._session.io_binding()
        self._bind(arrays)
        # The reference is weak, so that a cache that is dropped frees its memory. A cache that grows also moves.
        self._bound_cache, self._bound_slots = weakref.ref(cache), cache.slots

    def _bind(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        for name, array in arrays.items():
            if name in self._inputs:
                memory = ("cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
                self._binding.bind_input(name, *memory)
                if name in self._updated:  # one address for input and output makes attention write in place
                    self._binding.bind_output(name.replace("past_", "present_"), *memory)

    def run(self, inputs: Mapping[str, NDArray[Any]], cache: CpuKVCache) -> dict[str, NDArray[Any]]:
        """Run the graph, ignoring any inputs that it lacks. Return its outputs without their batch axis."""
        if cache is not self._bound_cache() or cache.slots != self._bound_slots:
            self._bind(cache.graph_inputs)
            self._bound_cache, self._bound_slots = weakref.ref(cache), cache.slots
        self._bind(_state_inputs(cache.state))  # its logs move whenever they grow or are freed
        for name, array in inputs.items():
            if name in self._inputs:
                self._binding.bind_cpu_input(name, array)
        for name in self._outputs:
            self._binding.bind_output(name)  # anew for each pass, since the shapes change
        self._session.run_with_iobinding(self._binding)
        outputs = self._binding.get_outputs_as_ortvaluevector()
        first = len(outputs) - len(self._outputs)  # the cache's outputs, if any, were bound before these
        return {name: outputs[index].numpy()[0] for index, name in enumerate(self._outputs, first)}


def unpack_mask(batch: PassInputs) -> Bools:
    """Return a batch's attention mask as an array [tokens, uncommitted tokens]."""
    bits = np.frombuffer(batch.packed_mask()[0], np.uint8).reshape(len(batch.mask), -1)
    return np.unpackbits(bits, 1, len(batch.positions), "little").view(np.bool_)


def _piece(batch: PassInputs, start: int, stop: int) -> PassInputs:
    """Return these tokens of a batch. At least the last of them gets logits."""
    uncommitted = len(batch.positions) - len(batch.tokens) + stop
    return batch._replace(
        tokens=batch.tokens[start:stop],
        embeddings=batch.embeddings[start:stop],
        lookups={table: rows[start:stop] for table, rows in batch.lookups.items()},
        positions=batch.positions[:uncommitted],
        mask=batch.mask[start:stop],
        logits_start=min(max(batch.logits_start, start), stop - 1) - start,
        parents=batch.parents[:uncommitted],
    )


def _state_inputs(state: RecurrentState | None) -> dict[str, NDArray[Any]]:
    """Return views of a recurrent state and its logs, by the names under which the graphs take them."""
    if state is None:
        return {}
    inputs = {"past_hidden_log": state.hidden_log[None, None]}
    if "last_hidden" in state.arrays:
        inputs["last_hidden"] = state.arrays["last_hidden"]
    for index, log in enumerate(state.log):
        inputs |= {f"{name}.{index}": state.arrays[name][index] for name in ("state", "conv_state")}
        inputs[f"past_log.{index}"] = log[None, None]
    return inputs


def _fits(array: NDArray[Any], sizes: Sequence[int | str | None]) -> bool:
    """Tell whether the array has every size that the graph fixes."""
    return all(wanted == size for wanted, size in zip(sizes, array.shape, strict=False) if type(wanted) is int)
