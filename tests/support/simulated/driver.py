"""A test double for the CUDA driver. GPU memory is host memory, and a stream runs its work only when synchronized.

Mistakes that would fail only sometimes on a real GPU, such as races, raise `Misuse` here every time.
"""

import ctypes
import functools
import hashlib
import itertools
import os
import threading
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as real

from treespec_trt.replay import PATH_WORDS

OK = real.CUresult.CUDA_SUCCESS
POISON = 0xFF  # NaN in every float type
_MARGIN = 4096


class Misuse(AssertionError):
    """The code under test broke a rule of the real library."""


def require(condition, message):
    if not condition:
        raise Misuse(message)


class Allocation:
    """Memory full of POISON, between two margins that reveal overruns. It is aligned to 256 bytes and no more."""

    def __init__(self, size):
        self._all = np.full(size + 2 * _MARGIN + 512, POISON, np.uint8)
        self._start = _MARGIN + (256 - self._all.ctypes.data - _MARGIN) % 512
        self.data = self._all[self._start : self._start + size]
        self.address = self.data.ctypes.data

    def check_margins(self):
        margins = self._all[: self._start], self._all[self._start + len(self.data) :]
        require(all((margin == POISON).all() for margin in margins), "a write went outside its allocation")


def _call(needs_context=True, capturable=False):
    """Make a method behave like a cuda-bindings function: counted, checked, and returning a status first."""

    def decorate(function):
        @functools.wraps(function)
        def checked(self, *arguments):
            name = function.__name__
            self.calls[name] += 1
            self.samples[name] = arguments
            require(not needs_context or self.has_context, f"{name} without a current context")
            require(capturable or self._recording is None, f"{name} during a capture")
            if self.fails(name):
                return real.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
            result = function(self, *arguments)
            return (OK,) if result is None else (OK, *result) if type(result) is tuple else (OK, result)

        return checked

    return decorate


class SimulatedDriver:
    """Stands in for the module cuda.bindings.driver."""

    def __getattr__(self, name):
        """Return the real module's types and enums, which other parts of cuda-bindings need when torch imports them."""
        if not (isinstance(found := getattr(real, name), type) or name.startswith("__")):
            raise AttributeError(f"the simulated driver has no {name}")
        return found

    def __init__(self, machine):
        self.machine = machine
        self.calls, self.samples = Counter(), {}
        self.fails = lambda name: False  # a test can replace this to make any call return an error code
        # traffic.py replaces this to count accesses.
        self.around_launch = lambda library, kernel, allocations: nullcontext()
        self.device_memory, self.host_memory, self.handles = {}, {}, {}
        self.retained = 0
        self._numbers, self._thread = itertools.count(1), threading.local()
        self._recording = None

    @property
    def has_context(self):
        return self.retained > 0 and getattr(self._thread, "is_current", False)

    @property
    def is_idle(self):
        return not any(value for kind, value in self.handles.values() if kind is real.CUstream)

    @property
    def holds_nothing(self):
        return not (self.device_memory or self.host_memory or self.handles or self.retained)

    @property
    def free_memory(self):
        return self.machine.memory - sum(len(each.data) for each in self.device_memory.values())

    def view(self, address, size, pool=None):
        return self._find_allocation(address, size, self.device_memory if pool is None else pool)[1]

    def array(self, address, dtype, shape):
        return self.view(address, int(np.prod(shape)) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)

    def _find_allocation(self, address, size, pool):
        for allocation in pool.values():
            if 0 <= (offset := int(address) - allocation.address) <= len(allocation.data) - size:
                return allocation, allocation.data[offset : offset + size]
        kind = "device" if pool is self.device_memory else "pinned"
        raise Misuse(f"{size} bytes at {int(address):#x} are not within live {kind} memory")

    def submit(self, stream, operation):
        """Queue an operation on the stream, or record it during a capture.

        `operation` is called when it is issued, which is now or at each replay, and returns the work to do when the
        stream is synchronized.
        """
        queue = self._get(real.CUstream, stream)
        if self._recording is None:
            queue.append(operation())
        else:
            require(self._recording.stream == int(stream), "work on another stream during a capture")
            self._recording.operations.append(operation)

    @contextmanager
    def recording(self, stream):
        outer, self._recording = self._recording, SimpleNamespace(stream=int(stream), operations=[])
        try:
            yield self._recording.operations
        finally:
            self._recording = outer

    @property
    def is_capturing(self):
        return self._recording is not None

    def _new(self, kind, value):
        self.handles[number := next(self._numbers)] = kind, value
        return kind(number)

    def _get(self, kind, handle):
        require(self.handles.get(int(handle), [None])[0] is kind, f"{int(handle)} is no live {kind.__name__}")
        return self.handles[int(handle)][1]

    def _destroy(self, kind, handle):
        self._get(kind, handle)
        del self.handles[int(handle)]

    def _free(self, pool, address):
        require(int(address) in pool, "freeing what is not allocated")
        require(self.is_idle or self.fails("cuStreamSynchronize"), "freeing memory while work is in flight")
        pool.pop(int(address)).check_margins()

    @_call(needs_context=False)
    def cuInit(self, Flags):
        require(Flags == 0, "flags")

    @_call(needs_context=False)
    def cuDriverGetVersion(self):
        return self.machine.cuda

    @_call(needs_context=False)
    def cuDeviceGet(self, ordinal):
        return real.CUdevice(ordinal)

    @_call(needs_context=False)
    def cuDeviceGetAttribute(self, attrib, dev):
        major, minor = divmod(self.machine.capability, 10)
        known = {"COMPUTE_CAPABILITY_MAJOR": major, "COMPUTE_CAPABILITY_MINOR": minor}
        known |= {"MULTIPROCESSOR_COUNT": self.machine.multiprocessors, "INTEGRATED": int(self.machine.name == "Orin")}
        known["MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"] = 1024 * (64 if self.machine.capability == 75 else 100)
        known["L2_CACHE_SIZE"] = 1 << 12  # tiny, so that tuning times only one matrix
        return known[attrib.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    @_call(needs_context=False)
    def cuDeviceGetName(self, length, dev):
        return (self.machine.name.encode() + b"\0").ljust(length)

    @_call(needs_context=False)
    def cuDeviceGetPCIBusId(self, length, dev):
        return b"0000:01:00.0\0".ljust(length)

    @_call(needs_context=False)
    def cuDeviceTotalMem(self, dev):
        return self.machine.memory

    @_call(needs_context=False)
    def cuDevicePrimaryCtxRetain(self, dev):
        self.retained += 1
        return real.CUcontext(1)

    @_call(needs_context=False)
    def cuDevicePrimaryCtxRelease(self, dev):
        require(self.retained, "releasing a context that is not retained")
        self.retained -= 1

    @_call(needs_context=False)
    def cuCtxSetCurrent(self, ctx):
        self._thread.is_current = True

    @_call()
    def cuStreamCreate(self, Flags):
        return self._new(real.CUstream, [])

    @_call()
    def cuStreamDestroy(self, hStream):
        self._destroy(real.CUstream, hStream)

    @_call()
    def cuStreamSynchronize(self, hStream):
        queue = self._get(real.CUstream, hStream)
        while queue:
            queue.pop(0)()

    @_call()
    def cuMemGetInfo(self):
        return self.free_memory, self.machine.memory

    @_call()
    def cuMemAlloc(self, bytesize):
        require(0 < bytesize <= self.free_memory, f"allocating {bytesize} bytes")
        allocation = Allocation(bytesize)
        self.device_memory[allocation.address] = allocation
        return real.CUdeviceptr(allocation.address)

    @_call()
    def cuMemFree(self, dptr):
        self._free(self.device_memory, dptr)

    @_call()
    def cuMemAllocHost(self, bytesize):
        require(bytesize > 0, "allocating nothing")
        allocation = Allocation(bytesize)
        self.host_memory[allocation.address] = allocation
        return allocation.address

    @_call()
    def cuMemFreeHost(self, p):
        self._free(self.host_memory, p)

    @_call(capturable=True)
    def cuMemsetD8Async(self, dstDevice, uc, N, hStream):
        self.submit(hStream, lambda: lambda: self.view(dstDevice, N).fill(uc))

    @_call(capturable=True)
    def cuMemcpyDtoDAsync(self, dstDevice, srcDevice, ByteCount, hStream):
        self.submit(
            hStream, lambda: lambda: np.copyto(self.view(dstDevice, ByteCount), self.view(srcDevice, ByteCount))
        )

    @_call(capturable=True)
    def cuMemcpyHtoDAsync(self, dstDevice, srcHost, ByteCount, hStream):
        def issue():
            source = self.view(srcHost, ByteCount, self.host_memory)
            as_issued = source.copy()

            def copy():
                require(np.array_equal(source, as_issued), "the host changed memory that was still to be copied")
                self.view(dstDevice, ByteCount)[:] = source

            return copy

        self.submit(hStream, issue)

    @_call(capturable=True)
    def cuMemcpyDtoHAsync(self, dstHost, srcDevice, ByteCount, hStream):
        def issue():
            destination = self.view(dstHost, ByteCount, self.host_memory)
            destination.fill(POISON)  # so that reading it before the copy has run shows
            return lambda: np.copyto(destination, self.view(srcDevice, ByteCount))

        self.submit(hStream, issue)

    @_call(capturable=True)
    def cuMemcpy2DAsync(self, pCopy, hStream):
        kinds, height, width = real.CUmemorytype, pCopy.Height, pCopy.WidthInBytes

        def rows_of(side):
            kind, pitch = getattr(pCopy, f"{side}MemoryType"), getattr(pCopy, f"{side}Pitch")
            require(0 < width <= pitch < 2**31 and height > 0, "the sizes of a 2D copy")
            require(getattr(pCopy, f"{side}XInBytes") == getattr(pCopy, f"{side}Y") == 0, "an offset in a 2D copy")
            field, pool = ("Host", self.host_memory) if kind == kinds.CU_MEMORYTYPE_HOST else ("Device", None)
            memory = self.view(getattr(pCopy, side + field), (height - 1) * pitch + width, pool)
            return np.lib.stride_tricks.as_strided(memory, (height, width), (pitch, 1))

        # Within the device, the real call may refuse a pitch that did not come from cuMemAllocPitch.
        sides = {pCopy.srcMemoryType, pCopy.dstMemoryType}
        require(sides == {kinds.CU_MEMORYTYPE_HOST, kinds.CU_MEMORYTYPE_DEVICE}, "a 2D copy within one kind of memory")
        source, destination, is_upload = rows_of("src"), rows_of("dst"), pCopy.srcMemoryType == kinds.CU_MEMORYTYPE_HOST

        def issue():
            as_issued = source.copy() if is_upload else source
            if not is_upload:
                destination.fill(POISON)

            def copy():
                require(np.array_equal(source, as_issued), "the host changed memory that was still to be copied")
                destination[...] = source

            return copy

        self.submit(hStream, issue)

    @_call()
    def cuModuleLoadData(self, image):
        path = Path(self.machine.libraries, f"loaded-{hashlib.sha256(image).hexdigest()[:16]}.so")
        if not path.exists():
            partial = path.with_suffix(f".{os.getpid()}")  # another process may be loading the same
            partial.write_bytes(image)
            partial.replace(path)
        library = ctypes.PyDLL(str(path))  # PyDLL holds the GIL, since the shim is not thread-safe
        library.shim_launch.restype = ctypes.c_char_p
        return self._new(real.CUmodule, SimpleNamespace(library=library, functions=[]))

    @_call()
    def cuModuleUnload(self, hmod):
        for function in self._get(real.CUmodule, hmod).functions:
            self._destroy(real.CUfunction, function)
        self._destroy(real.CUmodule, hmod)

    @_call()
    def cuModuleGetFunction(self, hmod, name):
        module = self._get(real.CUmodule, hmod)
        module.functions.append(self._new(real.CUfunction, (module.library, name.decode())))
        return module.functions[-1]

    @_call(capturable=True)
    def cuLaunchKernel(
        self,
        f,
        gridDimX,
        gridDimY,
        gridDimZ,
        blockDimX,
        blockDimY,
        blockDimZ,
        sharedMemBytes,
        hStream,
        kernelParams,
        extra,
    ):
        library, name = self._get(real.CUfunction, f)
        values = [kind(value) for value, kind in zip(*kernelParams, strict=True)]
        signature = getattr(library, f"signature_{name}")
        signature.restype = ctypes.c_char_p
        require(signature().decode() == "".join(value._type_ for value in values), f"the arguments of {name}")
        require(gridDimX >= 1 and 1 <= gridDimY < 65536 and 1 <= gridDimZ < 65536, f"the grid of {name}")
        require((blockDimY, blockDimZ, sharedMemBytes, extra) == (1, 1, 0, 0), "a launch that the shim cannot do")

        def run():
            self._get(real.CUfunction, f)
            addresses = [value.value for value in values if isinstance(value, ctypes.c_void_p) and value.value]
            touched = [self._find_allocation(address, 1, self.device_memory)[0] for address in addresses]
            self._inject_fault(name, kernelParams[0], gridDimY)
            grid = (ctypes.c_uint * 3)(gridDimX, gridDimY, gridDimZ)
            pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            with self.around_launch(library, name, touched):
                fault = library.shim_launch(getattr(library, f"call_{name}"), grid, blockDimX, pointers)
            require(not fault, f"{name}: {fault}")
            for allocation in touched:
                allocation.check_margins()

        self.submit(hStream, lambda: run)

    def _inject_fault(self, kernel, arguments, sequences):
        """Make treespec's own kernels treat a tree as a chain, in its positions or its mask, if a fault asks for it.

        Two faults spoil the replay of a commit: it leaves out the path's last token, or takes the log's first rows. One
        spoils the hidden state that an MTP head starts from. The others affect only shared passes, where they give all
        sequences one cache, or end the process.
        """
        fault = self.machine.faults.get("kernels")
        if kernel == "compact" and sequences > 1:
            if fault == "shared crash":
                os.abort()
            if fault == "shared cache":
                self.array(arguments[2], np.int64, [sequences, 2])[:, 0] = 0
        elif kernel == "replay" and fault in ("missed replay", "wrong path"):
            path = self.array(arguments[5], np.int32, [PATH_WORDS])
            if fault == "missed replay":
                path[0] = max(path[0] - 1, 0)
            else:
                path[1:] = np.arange(PATH_WORDS - 1)
        elif (fault, kernel) == ("wrong last state", "parent_hidden"):
            self.array(arguments[0], np.float32, [4 * arguments[8]])[:] = 1
        elif (fault, kernel) == ("wrong position", "rotate_and_store"):
            layout = self.array(arguments[3], np.int32, [2 + (rows := arguments[8])])
            layout[2:] = layout[0] + np.arange(rows)
        elif (fault, kernel) == ("wrong mask", "attend"):
            mask_bits = self.array(arguments[4], np.uint8, [rows := arguments[8], 32])
            mask_bits[:] = np.packbits(np.tri(rows, 256, dtype=bool), axis=1, bitorder="little")

    @_call()
    def cuStreamBeginCapture(self, hStream, mode):
        self._get(real.CUstream, hStream)
        self._recording = SimpleNamespace(stream=int(hStream), operations=[])

    def cuStreamEndCapture(self, hStream):
        require(self._recording and self._recording.stream == int(hStream), "ending a capture that has not begun")
        operations, self._recording = self._recording.operations, None
        self.samples["cuStreamEndCapture"] = (hStream,)
        return OK, self._new(real.CUgraph, operations)

    @_call()
    def cuGraphInstantiate(self, hGraph, flags):
        return self._new(real.CUgraphExec, self._get(real.CUgraph, hGraph))

    @_call()
    def cuGraphDestroy(self, hGraph):
        self._destroy(real.CUgraph, hGraph)

    @_call()
    def cuGraphExecDestroy(self, hGraphExec):
        self._destroy(real.CUgraphExec, hGraphExec)

    @_call()
    def cuGraphLaunch(self, hGraphExec, hStream):
        for operation in self._get(real.CUgraphExec, hGraphExec):
            self.submit(hStream, operation)


class SimulatedNvml:
    class NVMLError(Exception):
        pass

    def __init__(self, device):
        self._device = device

    def nvmlInit(self):
        if self._device.machine.name == "Orin":
            raise self.NVMLError

    def nvmlShutdown(self):
        pass

    def nvmlSystemGetDriverVersion(self):
        return "580.00"

    def nvmlDeviceGetHandleByPciBusId(self, pciBusId):
        require(pciBusId == "0000:01:00.0", f"no GPU at {pciBusId!r}")
        return self._device

    def nvmlDeviceGetMemoryInfo(self, handle):
        return SimpleNamespace(free=handle.free_memory)
