"""Running a graph on ONNX Runtime's CUDA provider, which records its own CUDA graph for each batch size."""

import contextlib
import io
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from treespec.backends.nvidia.buffers import Tensor
from treespec.backends.ort import import_onnxruntime, open_session
from treespec.utils.extras import install_advice
from treespec_trt import CudaError
from treespec_trt.driver import Device

_NO_GRAPH = -1


class CudaExecutor:
    """Runs one part's graph.

    With a mask, the provider takes its memory-efficient attention kernel, which may leave most of a large GPU idle.
    That is accepted, since this backend is the last resort.
    """

    needs_warm_up = True
    max_tree_depth: int | None = None

    def __init__(self, graph: Path, device: Device) -> None:
        self._onnxruntime = import_onnxruntime()
        with contextlib.redirect_stdout(io.StringIO()):  # the call prints a line for each library that is missing
            self._onnxruntime.preload_dlls()
        settings = {
            "user_compute_stream": str(device.stream),
            "enable_cuda_graph": "1",
            "use_tf32": "0",
            "arena_extend_strategy": "kSameAsRequested",
        }
        remedy = f"It needs its CUDA libraries. {install_advice('cuda')}"
        options = self._onnxruntime.SessionOptions()
        self._session = open_session(graph, options, "CUDAExecutionProvider", settings, remedy)
        self._inputs = [graph_input.name for graph_input in self._session.get_inputs()]
        self.names = self._inputs + [output.name for output in self._session.get_outputs()]
        self._bindings: dict[int, Any] = {}
        # The provider keeps its CUDA graphs for each thread, and `enqueue` may be called from any.
        self._thread = ThreadPoolExecutor(1)

    def bind(self, rows: int, tensors: Mapping[str, Tensor]) -> None:
        binding = self._bindings[rows] = self._session.io_binding()
        for name, tensor in tensors.items():
            bind = binding.bind_input if name in self._inputs else binding.bind_output
            bind(name, "cuda", 0, tensor.dtype.type, tensor.shape, tensor.address)

    def enqueue(self, rows: int, may_replay: bool) -> None:
        options = self._onnxruntime.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(rows if may_replay else _NO_GRAPH))
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        running = self._thread.submit(self._session.run_with_iobinding, self._bindings[rows], options)
        try:
            running.result()
        except Exception as error:  # ONNX Runtime's error classes have no common base
            raise CudaError(f"ONNX Runtime cannot run the graph ({error})") from None
        finally:
            wait([running])  # after Ctrl-C, nothing else may go on the stream until this run is done

    def can_capture(self, rows: int) -> bool:
        return False

    def save_caches(self) -> None:
        """Do nothing, since the provider compiles nothing."""

    def close(self) -> None:
        self._thread.shutdown()
        self._bindings.clear()
        del self._session
