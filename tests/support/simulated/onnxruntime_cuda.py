"""A test double for ONNX Runtime's CUDA provider: the real CPU provider, on the simulated GPU's memory and stream."""

import os
import threading
from contextlib import contextmanager
from unittest import mock

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

from simulated.driver import require

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
RealSession = onnxruntime.InferenceSession


class IOBinding:
    def __init__(self, device, session):
        self._device, self._real, self._bound = device, session.io_binding(), {}

    def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        self._real.bind_input(*self._on_host(name, device_type, device_id, element_type, shape, buffer_ptr))

    def bind_output(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        self._real.bind_output(*self._on_host(name, device_type, device_id, element_type, shape, buffer_ptr))

    def _on_host(self, name, device_type, device_id, *tensor):
        require((device_type, device_id) == ("cuda", 0), f"{name} is not bound on the GPU")
        self._bound[name] = tensor
        return name, "cpu", 0, *tensor


class InferenceSession:
    def __init__(self, device, path, options, settings):
        self._device, self._stream, self._graphs = device, int(settings["user_compute_stream"]), {}
        self._real, self._threads = RealSession(path, options, [CPU]), set()

    def get_providers(self):
        return [CPU] if self._device.machine.faults.get("cuda") == "no libraries" else [CUDA, CPU]

    def get_inputs(self):
        return self._real.get_inputs()

    def get_outputs(self):
        return self._real.get_outputs()

    def io_binding(self):
        return IOBinding(self._device, self._real)

    def run_with_iobinding(self, iobinding, run_options):
        device, bound = self._device, dict(iobinding._bound)
        require(not device.is_capturing, "ONNX Runtime captures graphs itself")
        graph = run_options.get_run_config_entry("gpu_graph_id")
        recorded = bound if graph == "-1" else self._graphs.setdefault(graph, bound)
        self._threads.add(threading.get_ident())
        require(len(self._threads) == 1, "each thread would record every graph again")
        require(recorded == bound, "a graph is replayed with other shapes or addresses than it recorded")

        def run():
            for dtype, shape, address in bound.values():
                device.array(address, dtype, shape)
            self._real.run_with_iobinding(iobinding._real)

        device.submit(self._stream, lambda: run)
        if run_options.get_run_config_entry("disable_synchronize_execution_providers") != "1":
            device.cuStreamSynchronize(self._stream)


@contextmanager
def provider_on(device):
    """Give sessions that ask for the CUDA provider the double, within the block."""

    def session(path, options=None, providers=None, **settings):
        if providers and providers[0][0] == CUDA:
            return InferenceSession(device, path, options, providers[0][1])
        return RealSession(path, options, providers, **settings)

    with mock.patch.object(onnxruntime, "InferenceSession", session):
        yield
