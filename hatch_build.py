"""Compiles the C++ parts as the package is built, with the compiler that pip installs for the purpose."""

import runpy
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Each main source, and what is used in its place if it cannot be compiled.
SOURCES = {
    "runtime/treespec/drafters/ngram/native/auto.cpp": "simple prompt lookup, which accepts fewer tokens,",
    "plugins_cpu/treespec_cpu/source/operators.cpp": "ONNX Runtime's slower operators",
}
# Fused multiply-adds are off, since the compiler could fuse a row's arithmetic in one tile and not in another, and
# since the drafter must match its Python reference.
FLAGS = ["-x", "c++", "-std=c++17", "-O2", "-ffp-contract=off", "-mcpu=baseline", "-fno-exceptions", "-fno-rtti"]
FLAGS += ["-nostdlib++", "-shared", "-fPIC", "-fvisibility=hidden", "-s"]


class NativeBuild(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        library_path = runpy.run_path(str(Path(self.root, "plugins_cpu/treespec_cpu/library.py")))["library_path"]
        for name, fallback in SOURCES.items():
            library = library_path(main := Path(self.root, name))
            for outdated in set(main.parent.glob(f"{main.stem}-*")) - {library}:
                outdated.unlink()
            if library.exists() or _compile(main, library):
                platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
                build_data.update(pure_python=False, tag=f"py3-none-{platform}")
                build_data["artifacts"].append(f"/{library.relative_to(self.root).as_posix()}")
            else:
                self.app.display_warning(f"{name} could not be compiled, so {fallback} will be used.")


def _compile(main: Path, library: Path) -> bool:
    with tempfile.TemporaryDirectory(dir=main.parent) as work:
        built = Path(work, library.name)
        if subprocess.run([sys.executable, "-m", "ziglang", "cc", *FLAGS, str(main), "-o", str(built)]).returncode:
            return False
        built.replace(library)
    return True
