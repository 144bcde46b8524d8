"""Giving a bundle its warm table: during an export, or afterwards."""

import json
import logging
import os
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from tokenizers import Tokenizer

from treespec.bundle import checksums
from treespec.bundle.compatibility import require_same_tokens
from treespec.bundle.export_commands import join_command
from treespec.bundle.hashing import describe_file
from treespec.bundle.manifest import MANIFEST, TOKENIZER, WARM_TABLE, Bundle, read_raw_manifest
from treespec.drafters.ngram.warm_table import WarmTable
from treespec.errors import TreespecError
from treespec.text.prompts import load_tokenizer
from treespec.utils.progress import Progress
from treespec_export.steps.memory import is_small
from treespec_export.steps.staging import staged
from treespec_export.steps.warmup import WARMING_BATCH, WARMING_TOKENS, derive_warm_table

logger = logging.getLogger("treespec.export")


@dataclass
class Warming:
    """Where an export's warm table comes from."""

    prompts: int | None  # as for `derive_warm_table`
    destination: Path
    keeps_old_table: bool  # that of the bundle that is being replaced, if it is still valid
    was_interrupted: bool = False

    def make_table(self, bundle: Bundle, tokenizer: Tokenizer, progress: Progress) -> WarmTable:
        """Return the table. After Ctrl-C it is empty, so that the finished conversion is kept.

        If the export would replace a bundle, Ctrl-C leaves that one in place, as it does at every other step.
        """
        if self.keeps_old_table:
            with suppress(TreespecError):
                require_same_tokens(tokenizer, load_tokenizer(self.destination / TOKENIZER), "")
                return WarmTable.load(self.destination / WARM_TABLE, bundle.manifest.shape.vocab)
        if self.prompts == 0:
            return WarmTable.empty()
        if self.prompts is None and not is_small(bundle, WARMING_BATCH, WARMING_TOKENS):
            logger.warning(
                "The bundle gets no warm table, since that would load this large model. To add one, run: %s",
                join_command("treespec-export", self.destination, "--warm-only"),
            )
            return WarmTable.empty()
        try:
            return derive_warm_table(bundle, tokenizer, self.prompts, progress)
        except KeyboardInterrupt:
            if (self.destination / MANIFEST).exists():
                raise
            self.was_interrupted = True
            return WarmTable.empty()


def add_warm_table(bundle: Bundle, prompts: int | None, progress: Progress) -> None:
    """Derive a warm table for a finished bundle, and swap in a bundle that differs only by that table."""
    if bundle.manifest.diffusion:
        raise TreespecError("A warm table is for trees, which a diffusion model has none of. It needs no --warm-only.")
    # The table and the manifest must change together, so they are written beside links to the other files.
    with staged(bundle.folder, 0) as staging:
        table = derive_warm_table(bundle, load_tokenizer(bundle.folder / TOKENIZER), prompts, progress)
        values = read_raw_manifest(bundle.folder)  # as it is, so that the release that wrote it can still read it
        shutil.copytree(bundle.folder, staging, symlinks=True, copy_function=_link_or_copy, dirs_exist_ok=True)
        if not bundle.manifest_is_unchanged():
            raise TreespecError(f"The bundle {bundle.folder} was replaced meanwhile. Run the command again.")
        for name in (WARM_TABLE, MANIFEST):
            (staging / name).unlink()
        table.save(staging / WARM_TABLE)
        values["files"][WARM_TABLE] = asdict(describe_file(staging / WARM_TABLE))
        if checksums.KEY in values:
            values[checksums.KEY] |= checksums.compute_checksums({"files": values["files"]})
        (staging / MANIFEST).write_bytes(json.dumps(values, indent=1).encode())


def _link_or_copy(source: str, copy: str) -> None:
    try:
        os.link(source, copy)
    except OSError:  # not every file system has hard links
        shutil.copy2(source, copy)
