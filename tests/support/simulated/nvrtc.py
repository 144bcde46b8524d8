"""A test double for NVRTC. It compiles the kernels for the host against shim.h, so its "cubin" is a shared library."""

import hashlib
import platform
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

from cuda.bindings.nvrtc import nvrtcResult

SHIM, FIBRES, COUNTER = (Path(__file__).with_name(name) for name in ("shim.h", "fibres.h", "counter.h"))
OK = nvrtcResult.NVRTC_SUCCESS

# A misaligned vector access or an index outside a shared array stops the process, as it would stop a GPU.
_FLAGS = ["-std=c++20", "-O2", "-shared", "-fPIC", "-w", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing", "-fno-gnu-unique"]
_FLAGS += ["-Wl,-Bsymbolic", "-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error", "-ffp-contract=off"]
if platform.machine() == "x86_64":  # the fibres' context switch does not declare AVX-512's registers as clobbered
    _FLAGS += ["-march=native", "-mno-avx512f", "-fcf-protection=none"]

# These make g++ call counter.h before each access. Accesses within memcpy would be missed, so no loop may become one.
_COUNTING_FLAGS = ["-include", "counter.h", "-fsanitize=kernel-address", "-fno-tree-loop-distribute-patterns"]
_COUNTING_FLAGS += [f"--param=asan-{name}=0" for name in ("instrumentation-with-call-threshold", "stack", "globals")]


class SimulatedNvrtc:
    def __init__(self, folder, counts=False):
        self._folder, self._counts = folder, counts
        self._flags = _FLAGS + _COUNTING_FLAGS * counts

    def nvrtcVersion(self):
        # This is no real version, so the kernel cache never confuses real cubins, plain builds and counting builds.
        return OK, 0, int(self._counts)

    def nvrtcGetSupportedArchs(self):
        return OK, [75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121]

    def nvrtcCreateProgram(self, src, name, numHeaders, headers, includeNames):
        assert numHeaders == len(headers) == len(includeNames)
        files = dict(zip(includeNames, headers, strict=True)) | {b"main.cpp": src}
        files |= {b"ptx.cuh": SHIM.read_bytes(), b"fibres.h": FIBRES.read_bytes(), b"counter.h": COUNTER.read_bytes()}
        return OK, SimpleNamespace(files=files, log=b"\0", cubin=b"")

    def nvrtcCompileProgram(self, prog, numOptions, options):
        assert numOptions == len(options)
        is_turing = b"--gpu-architecture=sm_75" in options  # the only architecture that the kernels treat differently
        prog.files[b"main.cpp"] = b"#define __CUDA_ARCH__ %d\n" % (750 if is_turing else 800) + prog.files[b"main.cpp"]
        library = self._folder / f"{hashlib.sha256(repr((prog.files, self._flags)).encode()).hexdigest()[:16]}.so"
        if not library.exists():
            with tempfile.TemporaryDirectory(dir=self._folder) as work:
                for name, text in prog.files.items():
                    Path(work, name.decode()).write_bytes(text)
                source = subprocess.run(["g++", "-E", "-P", "-D__global__=", "main.cpp"], cwd=work, capture_output=True)
                kernels = re.findall(r'extern "C"\s+void\s+(\w+)\(', source.stdout.decode())
                with Path(work, "main.cpp").open("a") as main:
                    main.writelines(f"SHIM_EXPORT({kernel})\n" for kernel in kernels)
                command = ["g++", *self._flags, "main.cpp", "-o", "main.so"]
                result = subprocess.run(command, cwd=work, capture_output=True)
                if result.returncode:
                    prog.log = result.stderr + b"\0"
                    return (nvrtcResult.NVRTC_ERROR_COMPILATION,)
                Path(work, "main.so").replace(library)
        prog.cubin = library.read_bytes()
        return (OK,)

    def nvrtcGetProgramLogSize(self, prog):
        return OK, len(prog.log)

    def nvrtcGetProgramLog(self, prog, log):
        memoryview(log)[:] = prog.log
        return (OK,)

    def nvrtcGetCUBINSize(self, prog):
        return OK, len(prog.cubin)

    def nvrtcGetCUBIN(self, prog, cubin):
        memoryview(cubin)[:] = prog.cubin
        return (OK,)

    def nvrtcGetPTXSize(self, prog):
        return self.nvrtcGetCUBINSize(prog)

    def nvrtcGetPTX(self, prog, ptx):
        return self.nvrtcGetCUBIN(prog, ptx)

    def nvrtcDestroyProgram(self, prog):
        del prog.files
        return (OK,)
