"""`TreeAttention` as a TensorRT plugin. docs/plugin.md describes its node.

It declares no alias between its cache inputs and outputs, since that costs a copy in every layer. The runtime binds
both to one address, and the kernels use the outputs'. A pass fails if the plugin gets two addresses after all.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from treespec_trt import CudaError
from treespec_trt.attention import Addresses, AttentionSettings, TreeAttention
from treespec_trt.driver import Device
from treespec_trt.layout import LAYOUT_WORDS, MASK_WORDS

NAME, NAMESPACE, VERSION = "TreeAttention", "treespec", "1"
FIELD = "settings"  # an `AttentionSettings` as JSON

_PACKED, _PAST_KEYS, _PAST_VALUES, _LAYOUT, _VISIBLE = range(5)

_creating = threading.Lock()


@contextmanager
def provided(trt: Any, device: Device, faults: list[str] | None = None) -> Iterator[None]:
    """Within the block, TensorRT can parse and load graphs with the plugin, whose kernels then belong to `device`.

    TensorRT turns a plugin's exception into a bare failure, so a plugin that cannot run adds the reason to `faults`.
    """
    with _creating:
        creator = _registered_creator(trt)
        creator.device, creator.faults = device, [] if faults is None else faults
        try:
            yield
        finally:
            creator.device = None


@cache  # TensorRT's registry lasts as long as the process, and does not keep its creators alive
def _registered_creator(trt: Any) -> Any:
    plugin_class = _plugin_class(trt)

    class Creator(trt.IPluginCreatorV3One):
        def __init__(self) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_namespace, self.plugin_version = NAME, NAMESPACE, VERSION
            self.field_names = self._fields = _fields_of(trt, b"{}")
            self.device: Device | None = None
            self.faults: list[str] = []

        def create_plugin(self, name: str, fields: Any, phase: object) -> Any:
            if self.device is None:
                raise CudaError("the TreeAttention plugin was asked for outside treespec_trt.plugin.provided")
            (text,) = (field.data.tobytes().rstrip(b"\0") for field in fields if field.name == FIELD)
            attention = TreeAttention(AttentionSettings.from_json(text), self.device)
            return plugin_class(attention, phase == trt.TensorRTPhase.RUNTIME, self.faults)

    creator = Creator()
    if not trt.get_plugin_registry().register_creator(creator, NAMESPACE):
        raise CudaError("TensorRT refuses to register the TreeAttention plugin")
    return creator


def _fields_of(trt: Any, text: bytes) -> Any:
    return trt.PluginFieldCollection([trt.PluginField(FIELD, text, trt.PluginFieldType.CHAR)])


def _plugin_class(trt: Any) -> Any:
    bases = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)

    class Plugin(_Methods, *bases):  # type: ignore[misc]
        def __init__(self, attention: TreeAttention, is_serving: bool, faults: list[str]) -> None:
            for base in bases:
                base.__init__(self)
            self.plugin_name, self.plugin_namespace, self.plugin_version = NAME, NAMESPACE, VERSION
            self.num_outputs = 3 if attention.settings.heads else 2
            self.timing_cache_id = attention.settings.to_json()  # so that layers alike are timed once
            self._trt, self._attention, self._is_serving, self._faults = trt, attention, is_serving, faults
            # TensorRT reads the fields after they are returned, through a pointer to these bytes.
            self._text = attention.settings.to_json().encode()
            self._fields = _fields_of(trt, self._text)

        def clone(self) -> Any:
            return Plugin(self._attention, self._is_serving, self._faults)

        def attach_to_context(self, context: object) -> Any:
            return self.clone()

    return Plugin


class _Methods:
    """Inputs: packed, past keys, past values, layout, visible. Outputs: keys, values, and with heads, attended."""

    num_outputs: int
    _trt: Any
    _attention: TreeAttention
    _is_serving: bool  # False in a build, where TensorRT times the plugin on buffers of its own
    _faults: list[str]
    _fields: Any

    def get_capability_interface(self, kind: object) -> object:
        return self

    def get_fields_to_serialize(self) -> Any:
        return self._fields

    def get_output_data_types(self, input_types: object) -> list[Any]:
        return [self._trt.DataType.HALF] * self.num_outputs

    def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: object, expressions: Any) -> list[Any]:
        settings, packed = self._attention.settings, inputs[_PACKED]
        caches = [[cached[axis] for axis in range(4)] for cached in (inputs[_PAST_KEYS], inputs[_PAST_VALUES])]
        attended = [packed[0], packed[1], expressions.constant(settings.heads * settings.head_dim)]
        return [self._trt.DimsExprs(shape) for shape in [*caches, attended][: self.num_outputs]]

    def supports_format_combination(self, position: int, tensors: Sequence[Any], input_count: int) -> bool:
        trt, tensor = self._trt, tensors[position].desc
        wanted = trt.DataType.INT32 if position in (_LAYOUT, _VISIBLE) else trt.DataType.HALF
        return bool(tensor.type == wanted and tensor.format == trt.TensorFormat.LINEAR)

    def configure_plugin(self, inputs: Sequence[Any], outputs: object) -> None:
        self._check_shapes([tuple(tensor.max) for tensor in inputs])

    def on_shape_change(self, inputs: Sequence[Any], outputs: object) -> None:
        self._check_shapes([tuple(tensor.dims) for tensor in inputs])

    def _check_shapes(self, shapes: list[tuple[int, ...]]) -> None:
        settings, rows = self._attention.settings, shapes[_PACKED][1]
        cached = (1, settings.kv_heads, shapes[_PAST_KEYS][2], settings.head_dim)
        packed = (1, rows, (settings.heads + 2 * settings.kv_heads) * settings.head_dim)
        if shapes != (wanted := [packed, cached, cached, (LAYOUT_WORDS,), (rows, MASK_WORDS)]):
            raise ValueError(f"TreeAttention takes the shapes {wanted}, not {shapes}")

    def get_workspace_size(self, inputs: Sequence[Any], outputs: object) -> int:
        return self._attention.workspace_size(inputs[_PACKED].max[1])

    def set_tactic(self, tactic: int) -> None:
        """There is only one."""

    def enqueue(
        self,
        input_shapes: Sequence[Any],
        output_shapes: object,
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        keys, values, attended, *_ = *outputs, 0
        addresses = Addresses(inputs[_PACKED], inputs[_LAYOUT], inputs[_VISIBLE], keys, values, attended, workspace)
        try:
            if self._is_serving and (inputs[_PAST_KEYS], inputs[_PAST_VALUES]) != (keys, values):
                raise CudaError(
                    "TensorRT gave the TreeAttention plugin a copy of the cache, which it must update in place"
                )
            self._attention.enqueue(addresses, input_shapes[_PACKED].dims[1], input_shapes[_PAST_KEYS].dims[2], stream)
        except CudaError as error:
            self._faults.append(str(error))
            raise
