"""Running an engine's ONNX graph with ONNX's reference operators, which round to fp16 after every node."""

import numpy as np
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops.op_attention import Attention as ReferenceAttention
from onnx.reference.ops.op_dequantize_linear import DequantizeLinear_23 as ReferenceDequantizeLinear


def _widened(array):
    return array.astype(np.float32) if isinstance(array, np.ndarray) and array.dtype == np.float16 else array


class MatMul(OpRun):
    """Of fp16 weights, the running sum is rounded to fp16 after every 16 inputs, as TensorRT is free to do."""

    def _run(self, a, b):
        assert a.dtype == b.dtype
        if b.dtype == np.float16 and b.ndim == 2:
            total = np.float16(0)
            for start in range(0, len(b), 16):
                total = (total + _widened(a[..., start : start + 16]) @ _widened(b[start : start + 16])).astype(a.dtype)
            return (total,)
        return ((_widened(a) @ _widened(b)).astype(a.dtype),)


class Attention(ReferenceAttention):
    op_domain = ""

    def _run(self, queries, keys, values, mask, *further, **attributes):
        used = further[-1][0] if further else None  # the valid length, past which nothing is read
        inputs = queries, keys[:, :, :used], values[:, :, :used], mask[..., :used]
        assert len({each.dtype for each in inputs}) == 1
        return (super()._run(*map(_widened, inputs), **attributes)[0].astype(inputs[0].dtype),)


class DequantizeLinear(ReferenceDequantizeLinear):
    """Its inputs are weights, so it is worked out once."""

    op_domain, _result = "", None

    def _run(self, *inputs, **attributes):
        self._result = self._result or super()._run(*inputs, **attributes)
        return self._result


class TopK(OpRun):
    """Ties go to the higher id, since TensorRT promises no order."""

    def _run(self, values, count, **attributes):
        ids = np.argsort(values, kind="stable")[..., ::-1][..., : count[0]]
        return np.take_along_axis(values, ids, -1), ids


def evaluator_of(model, run_plugin):
    """`run_plugin(node, inputs)` gives the outputs of a node in treespec's domain."""

    def run(self, *inputs, **attributes):
        return tuple(run_plugin(self.onnx_node, inputs))

    names = {node.op_type for node in model.graph.node if node.domain}
    plugins = [type(name, (OpRun,), {"op_domain": "treespec", "_run": run}) for name in names]
    evaluator = ReferenceEvaluator(model, new_ops=[MatMul, Attention, DequantizeLinear, TopK, *plugins])

    def evaluate(inputs):
        with np.errstate(all="ignore"):
            return dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))

    return evaluate
