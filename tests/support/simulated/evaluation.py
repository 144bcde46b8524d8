"""Runs an engine's ONNX graph with ONNX's reference operators, which round to fp16 after every node."""

import numpy as np
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops.op_attention import Attention as ReferenceAttention
from onnx.reference.ops.op_dequantize_linear import DequantizeLinear_23 as ReferenceDequantizeLinear


def _to_float32(array):
    return array.astype(np.float32) if isinstance(array, np.ndarray) and array.dtype == np.float16 else array


class MatMul(OpRun):
    """With fp16 weights, this rounds the running sum to fp16 after every 16 inputs, as TensorRT is free to do."""

    def _run(self, a, b):
        assert a.dtype == b.dtype
        if b.dtype == np.float16 and b.ndim == 2:
            total = np.float16(0)
            for start in range(0, len(b), 16):
                total = (total + _to_float32(a[..., start : start + 16]) @ _to_float32(b[start : start + 16])).astype(
                    a.dtype
                )
            return (total,)
        return ((_to_float32(a) @ _to_float32(b)).astype(a.dtype),)


class Attention(ReferenceAttention):
    op_domain = ""

    def _run(self, queries, keys, values, mask, *optional, **attributes):
        used = optional[-1][0] if optional else None  # the number of used slots, past which nothing is read
        inputs = queries, keys[:, :, :used], values[:, :, :used], mask[..., :used]
        assert len({each.dtype for each in inputs}) == 1
        return (super()._run(*map(_to_float32, inputs), **attributes)[0].astype(inputs[0].dtype),)


class DequantizeLinear(ReferenceDequantizeLinear):
    """Caches its result, since its inputs are constant weights."""

    op_domain, _result = "", None

    def _run(self, *inputs, **attributes):
        self._result = self._result or super()._run(*inputs, **attributes)
        return self._result


class TopK(OpRun):
    """Gives ties to the higher id, to catch code that relies on an order which TensorRT does not promise."""

    def _run(self, values, count, **attributes):
        ids = np.argsort(values, kind="stable")[..., ::-1][..., : count[0]]
        return np.take_along_axis(values, ids, -1), ids


def evaluator_of(model, run_plugin):
    """Return a function that evaluates the model. `run_plugin(node, inputs)` computes treespec's own nodes."""

    def run(self, *inputs, **attributes):
        return tuple(run_plugin(self.onnx_node, inputs))

    names = {node.op_type for node in model.graph.node if node.domain}
    plugins = [type(name, (OpRun,), {"op_domain": "treespec", "_run": run}) for name in names]
    evaluator = ReferenceEvaluator(model, new_ops=[MatMul, Attention, DequantizeLinear, TopK, *plugins])

    def evaluate(inputs):
        with np.errstate(all="ignore"):
            return dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))

    return evaluate
