"""Compiles the kernels with NVRTC, which needs neither a CUDA toolkit nor a driver, and caches the results."""

import ctypes
import hashlib
import json
import uuid
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from treespec_trt import CudaError
from treespec_trt.layout import MAX_BATCH_TOKENS

_KERNELS = Path(__file__).with_name("kernels")
_DIGEST_BYTES = 32


def source_digest() -> str:
    """Return a hash of all the kernels' sources, as a key for anything that is derived from them."""
    digest = hashlib.sha256()
    for path in sorted(_KERNELS.iterdir()):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def cached_cubin(name: str, defines: Mapping[str, object], capability: int, folder: Path | None) -> bytes:
    """Return a compiled kernel file from the cache in `folder`, compiling and storing it first if necessary.

    A cache that is damaged or cannot be written is no error: the file is just compiled again.
    """
    if folder is None:
        return compile_cubin(name, defines, capability)[0]
    key = json.dumps([source_digest(), name, defines, capability, _call(_nvrtc().nvrtcVersion)])
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.cubin"
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(cubin := stored[:-_DIGEST_BYTES]).digest() == stored[-_DIGEST_BYTES:]:
            return cubin
    cubin, _ = compile_cubin(name, defines, capability)
    partial = path.with_suffix(f".{uuid.uuid4().hex[:8]}.partial")
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(cubin + hashlib.sha256(cubin).digest())
            partial.replace(path)
        finally:
            # A killed process leaves its temporary file. One that is still writing has the same cubin to store.
            for leftover in folder.glob(f"{path.stem}.*.partial"):
                leftover.unlink(missing_ok=True)
    return cubin


def compile_cubin(name: str, defines: Mapping[str, object], capability: int) -> tuple[bytes, str]:
    """Compile a kernel file for a compute capability, such as 86. Return the code and the compiler's log.

    The log lists each kernel's registers and spills. A GPU that is newer than NVRTC gets PTX for the newest capability
    that NVRTC knows, which its driver then compiles.
    """
    nvrtc = _nvrtc()
    (known,) = _call(nvrtc.nvrtcGetSupportedArchs)
    nearest = max((each for each in known if each <= capability), default=capability)
    architecture, kind = (f"sm_{capability}", "CUBIN") if nearest == capability else (f"compute_{nearest}", "PTX")
    macros = {"MAX_BATCH_TOKENS": MAX_BATCH_TOKENS, **defines}
    preamble = "".join(f"#define {key} {value}\n" for key, value in macros.items())
    source = preamble.encode() + b"#line 1\n" + (_KERNELS / name).read_bytes()
    paths = sorted(_KERNELS.glob("*.cuh"))
    headers, names = [path.read_bytes() for path in paths], [path.name.encode() for path in paths]
    (program,) = _call(nvrtc.nvrtcCreateProgram, source, name.encode(), len(headers), headers, names)
    try:
        options = [
            f"--gpu-architecture={architecture}".encode(),
            b"--std=c++17",
            b"--fmad=false",
            b"--ptxas-options=-v",
        ]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if status:
            raise CudaError(f"NVRTC cannot compile {name} for {architecture} ({status.name}): {log.strip()}")
        return _read(program, getattr(nvrtc, f"nvrtcGet{kind}Size"), getattr(nvrtc, f"nvrtcGet{kind}")), log
    finally:
        _call(nvrtc.nvrtcDestroyProgram, program)


def _nvrtc() -> Any:
    _load_builtins()
    return import_module("cuda.bindings.nvrtc")


@cache
def _load_builtins() -> None:
    """Load nvrtc-builtins, which pip's NVRTC cannot find if a library such as ONNX Runtime loaded NVRTC first."""
    with suppress(ImportError, OSError, RuntimeError):  # the compilation will report what is missing
        path = import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nvrtc").abs_path
        for builtins in Path(path).parent.glob("*nvrtc-builtins[.6]*") if path else ():
            ctypes.CDLL(str(builtins))


def _read(program: object, size_of: Any, read: Any) -> bytes:
    buffer = bytearray(*_call(size_of, program))
    _call(read, program, buffer)
    return bytes(buffer)


def _call(function: Any, *arguments: object) -> list[Any]:
    """Call an NVRTC function and return its results, or raise a CudaError."""
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:  # the library is missing
        raise CudaError(f"NVRTC cannot be loaded: {error}") from None
    if status:
        raise CudaError(f"{function.__name__} failed with {status.name}")
    return list(results)
