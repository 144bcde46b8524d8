"""The cuda-native backend's executor: it launches the kernels of a bundle's program, one after another."""

from collections import defaultdict
from collections.abc import Mapping

from treespec.backends.nvidia.buffers import Tensor
from treespec.backends.nvidia.executors.kernel_model import KernelModel
from treespec.errors import BackendError
from treespec_trt.attention import EXACT_DEPTH
from treespec_trt.driver import Device, Launch, aligned, enqueue_all
from treespec_trt.operation import Call, workspace_size
from treespec_trt.program import Program


class KernelExecutor:
    """Runs one part's program, by launching treespec's kernels directly."""

    needs_warm_up = False
    max_tree_depth: int | None = EXACT_DEPTH

    def __init__(self, model: KernelModel, part: str, max_rows: int, device: Device) -> None:
        self._model, self._part, self._device = model, part, device
        self._program = program = model.programs[part]
        self.names = [*program.inputs, *program.outputs, "spans"]
        offsets, size = plan_scratch(program, max_rows)
        scratch = device.allocate(size)
        self._addresses = model.addresses | {name: scratch + offset for name, offset in offsets.items()}
        uses = {(node.operation, node.rows or max_rows) for node in program.nodes}
        self._workspace = device.allocate(max(workspace_size(operation, device, rows) for operation, rows in uses))
        self.launches: dict[int, list[Launch]] = {}  # a forward pass's launches, by batch size

    def bind(self, rows: int, tensors: Mapping[str, Tensor]) -> None:
        slots = _slots_of(tensors)
        for name in (*self._program.inputs, *self._program.outputs):  # a mismatch would be a write out of bounds
            tensor, expected = tensors[name], self._program.tensors[name]
            if (tensor.dtype.name, tensor.shape) != (expected.dtype, expected.dimensions(rows, slots)):
                raise BackendError(f"The bundle's manifest does not fit its program's {name}. Export it again.")
        self._model.choose_tiles(self._part, rows)
        self.launches[rows] = self._list_launches(rows, tensors, is_shared=False)

    def shared_launches(self, rows: int, tensors: Mapping[str, Tensor]) -> list[Launch]:
        return self._list_launches(rows, tensors, is_shared=True)

    def _list_launches(self, rows: int, tensors: Mapping[str, Tensor], is_shared: bool) -> list[Launch]:
        addresses = self._addresses | {name: tensors[name].address for name in self.names}
        slots, launches = _slots_of(tensors), list[Launch]()
        for node in self._program.nodes:
            ports = {port: addresses[name] for port, name in (node.inputs | node.outputs | {"spans": "spans"}).items()}
            call = Call(self._device, ports, node.rows or rows, slots, self._workspace, is_shared)
            launches += node.operation.launches(call)
        return launches

    def enqueue(self, rows: int, may_replay: bool) -> None:
        enqueue_all(self.launches[rows], self._device.stream)

    def can_capture(self, rows: int) -> bool:
        return True

    def save_caches(self) -> None:
        self._model.save_tiles()

    def close(self) -> None:
        """Do nothing, since the device owns all the memory."""


def _slots_of(tensors: Mapping[str, Tensor]) -> int:
    return max(tensor.shape[2] for name, tensor in tensors.items() if name.startswith("past_keys."))


def plan_scratch(program: Program, rows: int) -> tuple[dict[str, int], int]:
    """Lay out the intermediate tensors in one buffer. Return their offsets, and the buffer's size in bytes.

    A tensor reuses the place of one of the same size that no later node reads, so all layers share a few places.
    """
    last_reader = {name: index for index, node in enumerate(program.nodes) for name in node.inputs.values()}
    offsets, vacant, end = dict[str, int](), defaultdict[int, list[int]](list), 0
    for index, node in enumerate(program.nodes):
        for name in node.outputs.values():
            if name not in program.outputs:
                if not vacant[size := aligned(program.tensors[name].size(rows))]:
                    vacant[size].append(end)
                    end += size
                offsets[name] = vacant[size].pop()
        for name in dict.fromkeys(node.inputs.values()):  # freed last, so that no node overwrites its inputs
            if name in offsets and last_reader[name] == index:
                vacant[aligned(program.tensors[name].size(rows))].append(offsets[name])
    return offsets, end
