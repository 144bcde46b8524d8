"""The simulated device has the real libraries' names and parameters, and is as strict as it claims."""

import inspect
import re
from contextlib import closing
from importlib import import_module

import numpy as np
import pytest

trt = pytest.importorskip("tensorrt_rtx")

import onnxruntime
import pynvml
from cuda.bindings import driver, nvrtc

import simulated.driver
import simulated.nvrtc
import simulated.onnxruntime_cuda
import simulated.tensorrt
from caches import cache_of
from simulated.driver import Misuse
from treespec.backends.base import Batch
from treespec.backends.nvidia.startup.gpu_info import find_gpu, has_driver
from treespec.backends.nvidia.startup.prepared import PreparedBackend
from treespec.utils.progress import no_progress
from treespec_trt import plugin
from treespec_trt.driver import Device


def parameters(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


@pytest.mark.parametrize(
    ("double", "real", "prefix"),
    [
        (simulated.driver.SimulatedDriver, driver, "cu"),
        (simulated.nvrtc.SimulatedNvrtc, nvrtc, "nvrtc"),
        (simulated.driver.SimulatedNvml, pynvml, "nvml"),
        (simulated.onnxruntime_cuda.IOBinding, onnxruntime.IOBinding, "bind"),
        (simulated.onnxruntime_cuda.InferenceSession, onnxruntime.InferenceSession, ("get", "io", "run")),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_each_faked_function_has_the_real_ones_parameters(double, real, prefix):
    names = [name for name in vars(double) if name.startswith(prefix)]
    assert names
    for name in names:
        faked, wanted = parameters(getattr(double, name)), inspect.signature(getattr(real, name)).parameters
        required = [name for name in parameters(getattr(real, name)) if wanted[name].default is inspect.Parameter.empty]
        assert len(required) <= len(faked)
        assert faked == parameters(getattr(real, name))[: len(faked)], name


def test_each_faked_name_of_tensorrt_is_real(simulate, gpu_story_bundle):
    simulate()
    module = import_module("tensorrt")
    with closing(PreparedBackend.prepare("tensorrt", gpu_story_bundle, 1, find_gpu(), no_progress).open()) as gpu:
        (executor,) = gpu._executors.values()
        instances = [executor._engine, *executor._contexts.values(), module.OnnxParser(None, None), module]
        attributes = {type(each): set(vars(each)) for each in instances}
        del instances
    classes = [
        each for each in vars(simulated.tensorrt).values() if getattr(each, "__module__", "") == "simulated.tensorrt"
    ]
    classes = [each for each in classes if inspect.isclass(each)]
    assert len(classes) == 14
    for double in classes:
        real = trt if double is simulated.tensorrt.SimulatedTensorRt else getattr(trt, double.__name__)
        for name in (name for name in {*vars(double), *attributes.get(double, ())} if not name.startswith("_")):
            assert hasattr(real, name), f"{double.__name__}.{name}"
            if inspect.isfunction(faked := getattr(double, name, None)) and real is not trt:
                # The bindings give their signatures, one for each overload, only in their docstrings.
                signatures = re.findall(rf"{name}\(self: (.*)\) ->", getattr(real, name).__doc__)
                spans = [(each.count(": ") - each.count(" = "), each.count(": ")) for each in signatures]
                assert any(least <= len(parameters(faked)) <= most for least, most in spans), name


def test_the_plugins_methods_are_those_of_the_real_base_classes():
    documented = "".join(getattr(trt, name).__doc__ or "" for name in dir(trt) if name.startswith("IPluginV3"))
    plugin_class = plugin._plugin_class(trt)
    methods = [
        name for each in (plugin_class, plugin._PluginMethods) for name in vars(each) if not name.startswith("_")
    ]
    real = {name for base in plugin_class.__bases__[1:] for name in dir(base)}
    assert len(methods) == 12
    assert [name for name in methods if name not in real and name not in documented] == []


@pytest.mark.skipif(has_driver(), reason="a driver would act on the made-up handles")
def test_the_real_bindings_accept_the_arguments_of_every_driver_call(simulate, gpu_story_bundle):
    """They convert their arguments first, and only then miss the driver."""
    device = simulate()
    with closing(PreparedBackend.prepare("tensorrt", gpu_story_bundle, 1, find_gpu(), no_progress).open()) as gpu:
        gpu.forward(Batch.causal([1], 0), cache_of(gpu))
        cache_of(gpu).commit([0])
        cache_of(gpu).read_slots(0, 1)
        gpu._device.copy(*[gpu._device.allocate(4)] * 2, 4)
    assert set(device.samples) == {name for name in vars(type(device)) if name.startswith("cu")}
    for name, arguments in device.samples.items():
        with pytest.raises(RuntimeError):
            getattr(driver, name)(*arguments)
    with pytest.raises(TypeError):
        driver.cuMemcpyHtoDAsync(1, 2, 3, [])


@pytest.fixture
def device(simulate):
    simulate(kernels_only=True)
    return Device()


def test_a_read_before_the_wait_finds_poison(device):
    pinned = device.allocate_pinned([4], np.float32)
    device.download(pinned, device.allocate(16))
    assert np.isnan(pinned).all()
    device.synchronize()
    assert (pinned == 0).all()


def changed_in_flight(device):
    device.upload(device.allocate(4), pinned := device.allocate_pinned([1], np.int32))
    pinned[0] = 1


def replayed_after_a_free(device):
    address = device.call("cuMemAlloc", 8)
    replay = device.capture(lambda: device.zero(address, 8))
    device.call("cuMemFree", address)
    replay()


def kernel_past_the_end(device):
    moves = device.allocate(2000)
    device.synchronize()
    device.api.array(moves, np.int32, [3])[:] = 1, 1, 0
    device.kernel("cache.cu", {}, "compact", 32)(
        (1, 1, 1), [device.allocate(16), moves, 0], [1, 1, 1, 0], device.stream
    )


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (changed_in_flight, "still to be copied"),
        (replayed_after_a_free, "not within live device memory"),
        (kernel_past_the_end, "outside its allocation"),
        (lambda device: device.upload(device.allocate(4), np.zeros(1, np.int32)), "pinned"),
        (lambda device: device.zero(device.allocate(4), 5), "not within"),
        (lambda device: device.capture(device.synchronize), "during a capture"),
        (lambda device: device.call("cuMemFree", device.allocate(4)), "in flight"),
        (lambda device: device.kernel("cache.cu", {}, "compact", 32)((1, 1, 1), [0], [], device.stream), "arguments"),
    ],
)
def test_misuse_is_caught(device, misuse, words):
    with pytest.raises(Misuse, match=words):
        misuse(device)
        device.synchronize()
