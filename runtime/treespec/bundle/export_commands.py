"""The `treespec-export` commands that messages advise."""

import logging
import re

from treespec.bundle.manifest import Bundle
from treespec.bundle.places import Name, is_bundle

logger = logging.getLogger(__name__)


def advise_new_export(bundle: Bundle, model: Name, drafter: Name | None) -> None:
    """Say what a quantized bundle of the first release would gain on a GPU, and give the command that replaces it.

    `model` and `drafter` are as for `open_bundle`.
    """
    manifest = bundle.manifest
    if manifest.layers is not None or manifest.precision not in ("int4", "int8"):
        return
    logger.warning(
        "The bundle of %s is from treespec's first release. A new export would also run on the cuda-native backend, "
        "which builds no engine. To replace it, run: %s",
        manifest.source,
        export_command(bundle, model, drafter, "--backend", "cuda-native", "--precision", manifest.precision),
    )


def export_command(bundle: Bundle, model: Name, drafter: Name | None, *flags: str) -> str:
    """Return the command that replaces a bundle by a new export with these flags, and the same context and drafter."""
    manifest = bundle.manifest
    exported_with = manifest.paired_drafter or manifest.draft_model
    if is_bundle(model):
        model, drafter = manifest.source, exported_with
    words = ["treespec-export", model, "-o", bundle.folder, *flags, "--context", manifest.default_context]
    return join_command(*words, *(["--drafter", drafter] if exported_with else []))


def join_command(*words: object) -> str:
    """Join the words of a command for a message, quoted in the way that the shells of all systems share."""
    return " ".join(word if re.fullmatch(r"[\w./:~-]+", word) else f'"{word}"' for word in map(str, words))
