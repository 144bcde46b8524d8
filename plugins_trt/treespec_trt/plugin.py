"""The TensorRT plugins: one for each operation, and TreeAttention. docs/internals/plugin.md describes their nodes.

One class implements them all, by putting the launches of a `PluginNode` on TensorRT's stream.

The plugins declare no alias between the inputs and outputs of a cache or a log, since that would cost a copy in every
layer. Instead the runtime binds both to one address, and the kernels use the outputs. If TensorRT passes two different
addresses after all, the forward pass fails.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from treespec_trt import CudaError
from treespec_trt.driver import Device, enqueue_all
from treespec_trt.operation import workspace_size
from treespec_trt.plugin_node import (
    NAMESPACE,
    NODE_FIELD,
    SETTINGS_FIELD,
    TREE_ATTENTION,
    VERSION,
    PluginNode,
    plugin_name,
)
from treespec_trt.program import OPERATIONS


class _Kind(NamedTuple):
    """A kind of plugin: its name, the name of its one attribute, and the function that parses that attribute."""

    name: str
    field: str
    read: Callable[[bytes], PluginNode]


_KINDS = [
    _Kind(TREE_ATTENTION, SETTINGS_FIELD, PluginNode.from_attention_settings),
    *(_Kind(plugin_name(operation), NODE_FIELD, PluginNode.from_json) for operation in OPERATIONS.values()),
]
_TYPE_NAMES = {"float32": "FLOAT", "float16": "HALF", "int32": "INT32"}

_creators_lock = threading.Lock()


@dataclass(frozen=True)
class _Owner:
    """The builder or executor for which plugins are being created, with the list that collects their errors."""

    device: Device
    faults: list[str]

    @contextmanager
    def recording_faults(self) -> Iterator[None]:
        """Add the message of any exception in the block to `faults`, and raise it again."""
        try:
            yield
        except Exception as error:
            self.faults.append(str(error) if isinstance(error, CudaError) else f"a plugin raised {error!r}")
            raise


@contextmanager
def provide_plugins(trt: Any, device: Device, faults: list[str] | None = None) -> Iterator[None]:
    """Let TensorRT parse and load graphs with the plugins within the block. Their kernels are loaded on `device`.

    A plugin that fails appends the reason to `faults`, which the caller must check even if TensorRT reports success.
    TensorRT drops an exception's message, and treats an exception in `get_workspace_size` as a size of zero.
    """
    with _creators_lock:
        creators, owner = _registered_creators(trt), _Owner(device, [] if faults is None else faults)
        for creator in creators:
            creator.owner = owner
        try:
            yield
        finally:
            for creator in creators:
                creator.owner = None


@cache  # TensorRT's registry lasts as long as the process, but does not keep the creators alive
def _registered_creators(trt: Any) -> list[Any]:
    """Register a creator for each kind of plugin, and return the creators."""
    plugin_class = _plugin_class(trt)

    class Creator(trt.IPluginCreatorV3One):
        def __init__(self, kind: _Kind) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_namespace, self.plugin_version = kind.name, NAMESPACE, VERSION
            self.field_names = self._fields = _make_fields(trt, kind, b"{}")
            self.owner: _Owner | None = None
            self._kind = kind

        def create_plugin(self, name: str, fields: Any, phase: object) -> Any:
            if self.owner is None:
                raise CudaError(
                    f"the {self._kind.name} plugin can be created only within treespec_trt.plugin.provide_plugins"
                )
            with self.owner.recording_faults():
                (text,) = (field.data.tobytes().rstrip(b"\0") for field in fields if field.name == self._kind.field)
                return plugin_class(self._kind, text, self.owner, phase == trt.TensorRTPhase.RUNTIME)

    creators = [Creator(kind) for kind in _KINDS]
    for creator in creators:
        if not trt.get_plugin_registry().register_creator(creator, NAMESPACE):
            raise CudaError(f"TensorRT refuses to register the {creator.name} plugin")
    return creators


def _make_fields(trt: Any, kind: _Kind, text: bytes) -> Any:
    return trt.PluginFieldCollection([trt.PluginField(kind.field, text, trt.PluginFieldType.CHAR)])


def _plugin_class(trt: Any) -> Any:
    """Define the plugin class, whose base classes come from whichever TensorRT module is in use."""
    bases = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)

    class Plugin(_PluginMethods, *bases):  # type: ignore[misc]
        def __init__(self, kind: _Kind, text: bytes, owner: _Owner, is_serving: bool) -> None:
            for base in bases:
                base.__init__(self)
            self._trt, self._kind, self._node = trt, kind, kind.read(text)
            self._owner, self._is_serving = owner, is_serving
            self.plugin_name, self.plugin_namespace, self.plugin_version = kind.name, NAMESPACE, VERSION
            self.num_outputs = len(self._node.outputs)
            self.timing_cache_id = text.decode()  # so that TensorRT times identical layers only once
            # TensorRT reads the fields later, through a pointer to `text`, so both must stay alive.
            self._text, self._fields = text, _make_fields(trt, kind, text)

        def clone(self) -> Any:
            return Plugin(self._kind, self._text, self._owner, self._is_serving)

        def attach_to_context(self, context: object) -> Any:
            return self.clone()

    return Plugin


class _PluginMethods:
    """The plugin's methods that do not need TensorRT's base classes, and so can be defined at import."""

    _trt: Any
    _node: PluginNode
    _owner: _Owner
    _is_serving: bool  # False while an engine is being built
    _fields: Any

    def get_capability_interface(self, kind: object) -> object:
        return self

    def get_fields_to_serialize(self) -> Any:
        return self._fields

    def get_output_data_types(self, input_types: object) -> list[Any]:
        return self._types()[len(self._node.inputs) :]

    def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: object, expressions: Any) -> list[Any]:
        with self._owner.recording_faults():
            sizes = self._node.varying_sizes(inputs)
            return [
                self._trt.DimsExprs([sizes[at] if isinstance(at, str) else expressions.constant(at) for at in shape])
                for shape in (tensor.shape for tensor in self._node.outputs.values())
            ]

    def supports_format_combination(self, position: int, tensors: Sequence[Any], input_count: int) -> bool:
        tensor = tensors[position].desc
        return bool(tensor.type == self._types()[position] and tensor.format == self._trt.TensorFormat.LINEAR)

    def _types(self) -> list[Any]:
        """Return TensorRT's type for each input, and then for each output."""
        tensors = [*self._node.inputs.values(), *self._node.outputs.values()]
        return [getattr(self._trt.DataType, _TYPE_NAMES[tensor.dtype]) for tensor in tensors]

    def configure_plugin(self, inputs: Sequence[Any], outputs: object) -> None:
        with self._owner.recording_faults():
            self._node.rows_and_slots([tuple(tensor.max) for tensor in inputs])

    def get_workspace_size(self, inputs: Sequence[Any], outputs: object) -> int:
        return self._prepare([tuple(tensor.max) for tensor in inputs])

    def on_shape_change(self, inputs: Sequence[Any], outputs: object) -> None:
        """Load the kernels for these shapes, so that `enqueue` only launches. TensorRT calls this before it."""
        if self._is_serving:
            self._prepare([tuple(tensor.dims) for tensor in inputs])

    def _prepare(self, input_shapes: Sequence[tuple[int, ...]]) -> int:
        """Load the kernels for these shapes, and return the bytes of workspace that they need."""
        with self._owner.recording_faults():
            rows, _ = self._node.rows_and_slots(input_shapes)
            return workspace_size(self._node.operation, self._owner.device, rows)

    def set_tactic(self, tactic: int) -> None:
        """Do nothing, since each plugin has only one tactic."""

    def enqueue(
        self,
        input_shapes: Sequence[Any],
        output_shapes: object,
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        # The builder may time a plugin on arbitrary bytes, and with more tokens than the cache has slots. There is only
        # one tactic and one format to choose from, so nothing needs to be launched during a build.
        if self._is_serving:
            shapes = [tuple(tensor.dims) for tensor in input_shapes]
            with self._owner.recording_faults():
                enqueue_all(self._node.launches(self._owner.device, shapes, [*inputs, *outputs], workspace), stream)
