"""Starting ONNX Runtime on one provider."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from treespec.errors import BackendError


def import_onnxruntime() -> Any:
    # ONNX Runtime uploads usage data unless this is set before it starts.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def open_session(
    graph: Path, options: Any, provider: str, settings: Mapping[str, str], remedy: str, serialized: bytes | None = None
) -> Any:
    """Load a graph on one provider. If `serialized` is given, it is loaded in place of the file at `graph`."""
    onnxruntime = import_onnxruntime()
    options.log_severity_level = 4
    if serialized:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(graph.parent))
    try:
        providers = [(provider, dict(settings))]
        session = onnxruntime.InferenceSession(serialized or str(graph), options, providers, enable_fallback=False)
    except Exception as error:  # its error classes share no base of their own
        raise BackendError(f"ONNX Runtime {onnxruntime.__version__} cannot load {graph}: {error}. {remedy}") from None
    if provider not in session.get_providers():  # it silently uses the CPU if the provider's libraries are missing
        raise BackendError(f"ONNX Runtime {onnxruntime.__version__} cannot start its {provider}. {remedy}")
    return session


def open_cpu_session(
    graph: Path,
    threads: int,
    library: Path | None = None,
    serialized: bytes | None = None,
    initializers: Mapping[str, NDArray[Any]] | None = None,
) -> Any:
    """Load a graph on the CPU, with the custom operators in `library` if it is given.

    The session uses `initializers` in place of the graph's own of the same names, without copying them.
    """
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    # The higher levels optimise convolutions, so here they would only slow the start.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.intra_op_num_threads = threads
    options.enable_mem_pattern = False  # it would store a plan for every context length
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads sleep between passes
    options.add_session_config_entry("session.prepack.enable_parallel", "1")
    if library:
        options.register_custom_ops_library(str(library))
    remedy = "Check that there is enough memory, or export the model again."
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in (initializers or {}).items()}
    for name, value in values.items():
        options.add_initializer(name, value)
    session = open_session(graph, options, "CPUExecutionProvider", {}, remedy, serialized)
    session.treespec_initializers = initializers, values  # ONNX Runtime has only their addresses
    return session
