# Freezes the chat window with a bundle:  pyinstaller examples/chat_window.spec -- BUNDLE [--gpu]
import argparse
from pathlib import Path

from PyInstaller.utils.hooks import collect_all

parser = argparse.ArgumentParser()
parser.add_argument("bundle", type=Path)
parser.add_argument("--gpu", action="store_true", help="add TensorRT-RTX, from the gpu extra")
options = parser.parse_args()

GPU_PACKAGES = ["cuda", "nvidia.cu13", "pynvml", "tensorrt_rtx", "tensorrt_rtx_bindings", "tensorrt_rtx_libs"]
datas, binaries, imports = [(options.bundle.resolve(), "model")], [], []
for package in GPU_PACKAGES * options.gpu:
    for found, more in zip((datas, binaries, imports), collect_all(package)):
        found += more

# Libraries that other libraries import only for features that treespec does not use.
unused = ["huggingface_hub", "scipy", "torch", "transformers", "onnxruntime.transformers", "llguidance.hf"]
analysis = Analysis(
    [Path(SPECPATH) / "chat_window.py"],
    datas=datas,
    binaries=binaries,
    hiddenimports=imports,
    excludes=unused + ([] if options.gpu else [*GPU_PACKAGES, "nvidia", "onnx", "tensorrt"]),
)
libraries = [entry for entry in analysis.binaries if not Path(entry[0]).stem.endswith(("_cuda", "_tensorrt"))]
program = EXE(PYZ(analysis.pure), analysis.scripts, name="chat_window", exclude_binaries=True, console=False)
COLLECT(program, libraries, analysis.datas, name="chat_window")
