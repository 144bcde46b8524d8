"""Programs: forward passes that launch the kernels directly. The structures mirror those of program.h and head.h."""

from collections.abc import Sequence
from ctypes import POINTER, Structure, addressof, c_char_p, c_float, c_int, c_int64, c_void_p
from enum import IntEnum
from typing import Any


def _fields(kind: type, names: str) -> tuple[tuple[str, Any], ...]:
    return tuple((name, kind) for name in names.split())


class Failure(IntEnum):
    OUT_OF_MEMORY = 1
    FP16_OVERFLOW = 2


class PackedMatrix(Structure):
    _fields_ = _fields(c_void_p, "packed") + _fields(c_int, "outputs format")  # an index into FORMATS


class MatMul(Structure):
    _fields_ = (
        *_fields(c_void_p, "activations norm addend results"),
        *_fields(PackedMatrix, "matrix further"),
        *_fields(c_void_p, "gate"),
        *_fields(c_int, "inputs gelu"),
        *_fields(c_float, "epsilon"),
    )


class Rotation(Structure):
    _fields_ = _fields(c_void_p, "frequencies results") + _fields(c_int, "pairs") + _fields(c_float, "amplitude")


class TreeAttention(Structure):
    _fields_ = (
        *_fields(c_void_p, "packed rotation sinks results"),
        *_fields(c_int, "cache heads kv_heads head_dim window pairs"),
        *_fields(c_int, "causal skips_first shares_kv committed_only window_from_root"),
        *_fields(c_float, "scale softcap"),
    )


class Routing(Structure):
    _fields_ = _fields(c_int64, "experts chosen groups kept_groups sigmoid normalizes") + _fields(c_float, "scale")


class Experts(Structure):
    _fields_ = (
        *_fields(c_void_p, "activations router bias results"),
        *_fields(PackedMatrix, "gate_up down"),
        *_fields(c_int, "hidden width"),
        *_fields(Routing, "routing"),
        *_fields(c_int, "activation"),
        *_fields(c_float, "limit"),
        *_fields(c_void_p, "router_activations scales router_bias gate_up_bias down_bias"),
    )


class GatedDeltaNet(Structure):
    _fields_ = (
        *_fields(c_void_p, "activations packed results conv decay_and_beta a_log dt_bias state_norm"),
        *_fields(c_int, "layer hidden"),
        *_fields(c_float, "epsilon"),
    )


class HiddenLog(Structure):
    _fields_ = _fields(c_void_p, "values") + _fields(c_int, "width reads")


class SigmoidGate(Structure):
    _fields_ = _fields(c_void_p, "values gates weights") + _fields(c_int, "width")


class PerLayerGate(Structure):
    _fields_ = (
        *_fields(c_void_p, "gates projected embeddings weights"),
        *_fields(c_int, "width stride"),
        *_fields(c_float, "epsilon"),
    )


class BlockConv(Structure):
    _fields_ = _fields(c_void_p, "values base kernels results") + _fields(c_int, "width taps group_size")


class Norm(Structure):
    _fields_ = (
        *_fields(c_void_p, "activations weights results"),
        *_fields(c_int, "stride groups size"),
        *_fields(c_float, "epsilon"),
    )


class Add(Structure):
    _fields_ = (
        *_fields(c_void_p, "left right results"),
        *_fields(c_int, "width right_stride results_stride"),
        *_fields(c_float, "factor"),
    )


class Clusters(Structure):
    _fields_ = _fields(c_void_p, "centroids") + _fields(c_int, "count top")


class Head(Structure):
    _fields_ = (
        *_fields(MatMul, "matmul"),
        *_fields(Clusters, "clusters"),
        *_fields(c_void_p, "ids values logsumexps"),
        *_fields(c_int, "rows top"),
        *_fields(c_float, "softcap"),
    )


class RecurrentState(Structure):
    _fields_ = (
        *_fields(c_void_p, "state conv_state log last_hidden hidden_log"),
        *_fields(c_char_p, "accepted"),
        *_fields(c_int, "key_heads value_heads key_dim value_dim conv_kernel log_rows accepted_count replayed_layers"),
    )


class Batch(Structure):
    _fields_ = (
        *_fields(c_int, "rows committed pending mask_words"),
        *_fields(c_char_p, "positions mask"),
        *_fields(c_void_p, "caches"),  # int64 [caches, 2]: the address of each, and its number of tiles
        *_fields(c_char_p, "parents"),
        *_fields(POINTER(RecurrentState), "recurrent"),
    )


class Pass(Structure):
    _fields_ = _fields(POINTER(Batch), "batches") + _fields(c_int, "count rows")


class _Operation(Structure):
    _fields_ = _fields(c_int, "kind") + _fields(c_void_p, "arguments")


# In the order of `Operation::kind`.
_KINDS = (
    *(MatMul, Rotation, TreeAttention, Experts, Norm, Add),
    *(GatedDeltaNet, HiddenLog, SigmoidGate, BlockConv, PerLayerGate),
)


class Program:
    """Operations in launch order. The caller keeps alive all the memory that they point to."""

    def __init__(self, operations: Sequence[Structure]) -> None:
        self.arguments = list(operations)
        listed = (_Operation(_KINDS.index(type(each)), addressof(each)) for each in operations)
        self.operations = (_Operation * len(operations))(*listed)
