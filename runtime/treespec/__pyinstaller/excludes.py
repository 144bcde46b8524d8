"""Finding the installed modules that the standalone server does not need.

PyInstaller follows optional imports too, so it would take in torch, pandas or whatever else happens to be installed.
"""

import sys
from contextlib import suppress
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

# Dependencies of treespec that only the exporter and the chat use. A TensorRT build needs onnx too.
_NOT_FOR_SERVING = {"huggingface-hub", "prompt-toolkit", "safetensors", "tqdm"}
_ONLY_FOR_GPUS = {"ml-dtypes", "onnx"}
_UNUSED_PARTS = ["llguidance.hf", "onnxruntime.transformers", "readline", "tkinter"]


def find_unneeded_modules(for_gpu: bool) -> list[str]:
    """Return the top-level modules of all the distributions that the server does not depend on."""
    skipped = _NOT_FOR_SERVING if for_gpu else _NOT_FOR_SERVING | _ONLY_FOR_GPUS
    needed = _find_dependencies(Requirement(f"treespec-llm[serve{',gpu' * for_gpu}]"), skipped)
    return _UNUSED_PARTS + [
        module
        for module, owners in metadata.packages_distributions().items()
        if module.isidentifier()
        and module not in sys.stdlib_module_names
        and needed.isdisjoint(map(canonicalize_name, owners))
    ]


def _find_dependencies(root: Requirement, skipped: set[str]) -> set[str]:
    """Return the names of a distribution and of all that it requires, without following those in `skipped`."""
    seen, pending = set[tuple[str, str]](), [root]  # `seen` has pairs of a name and an extra
    while pending:
        name = canonicalize_name((requirement := pending.pop()).name)
        for extra in ("", *requirement.extras):
            if name not in skipped and (name, extra) not in seen:
                seen.add((name, extra))
                with suppress(metadata.PackageNotFoundError):
                    required = map(Requirement, metadata.requires(name) or ())
                    pending += [each for each in required if not each.marker or each.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}
