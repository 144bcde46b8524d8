"""Starting ONNX Runtime on one provider."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treespec.errors import TreespecError


def import_onnxruntime() -> Any:
    # ONNX Runtime uploads usage data unless this is set before it starts.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def open_session(graph: Path, options: Any, provider: str, settings: Mapping[str, str], remedy: str) -> Any:
    onnxruntime = import_onnxruntime()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(str(graph), options, [(provider, dict(settings))], enable_fallback=False)
    except Exception as error:  # its error classes share no base of their own
        raise TreespecError(f"ONNX Runtime {onnxruntime.__version__} cannot load {graph}: {error}. {remedy}") from None
    if provider not in session.get_providers():  # it drops a provider whose libraries are missing, and uses the CPU
        raise TreespecError(f"ONNX Runtime {onnxruntime.__version__} cannot start its {provider}. {remedy}")
    return session


def open_cpu_session(graph: Path, threads: int, library: Path | None = None) -> Any:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    # The higher levels are for convolutions, and only slow the start.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.intra_op_num_threads = threads
    options.enable_mem_pattern = False  # it would store a plan for every context length
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads sleep between passes
    options.add_session_config_entry("session.prepack.enable_parallel", "1")
    if library:
        options.register_custom_ops_library(str(library))
    remedy = "Check that there is enough memory, or export the model again."
    return open_session(graph, options, "CPUExecutionProvider", {}, remedy)
