"""Which of a repository's files an export needs, and whether a snapshot in the Hugging Face cache has them all.

Any program may have filled a snapshot, with any part of its commit. So treespec keeps the hub's listing of each commit
that it downloads, in the repository's folder in that cache.
"""

import logging
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import huggingface_hub

from treespec.bundle.checkpoint_files import ADAPTER_CONFIG, CONFIG
from treespec.bundle.hub_cache import cached_snapshot, repository_folder
from treespec.bundle.hub_listing import Listing, present_files
from treespec.bundle.hub_names import HubModel
from treespec.bundle.hub_snapshots import revision_snapshots
from treespec.bundle.manifest import TOKENIZER
from treespec.errors import TreespecError
from treespec.utils.files import write_atomically
from treespec_export.checkpoint.config import QUANTIZATION_CONFIGS, Config, drafter_kind
from treespec_export.checkpoint.tokenizer import SLOW_TOKENIZER_FILES, TEXT_FILES
from treespec_export.checkpoint.weights_files import (
    find_weights,
    require_adapter_weights,
    require_weights,
    shard_names,
)

logger = logging.getLogger("treespec.export")


def is_adapter_only(files: Collection[str]) -> bool:
    """Tell whether a repository has an adapter and no whole model."""
    return ADAPTER_CONFIG in files and not (CONFIG in files and find_weights(files, Config({}, "")))


def config_files(model: HubModel, files: Collection[str]) -> list[str]:
    """Return the files that say whether the model can be exported. Raise if the repository has no model."""
    if is_adapter_only(files):
        return [ADAPTER_CONFIG]
    if CONFIG in files:
        return [name for name in (CONFIG, *QUANTIZATION_CONFIGS) if name in files]
    if inner := sorted(
        name.rpartition("/")[0] for name in files if name.endswith((f"/{CONFIG}", f"/{ADAPTER_CONFIG}"))
    ):
        raise TreespecError(
            f"{model} has models only in folders, such as {inner[-1]}. "
            "Download one with `hf download`, and pass its path."
        )
    raise TreespecError(f"{model} has no {CONFIG}. Choose a repository with the model in transformers' format.")


def text_files(files: Collection[str]) -> list[str]:
    """Return the files of the tokenizer, the templates and the sampling defaults."""
    wanted = TEXT_FILES if TOKENIZER in files else (*TEXT_FILES, *SLOW_TOKENIZER_FILES)
    return sorted(name for name in wanted if name in files)


def weights_file(model: HubModel, files: Collection[str], snapshot: Path) -> str:
    """Return the name of the weights or of their index. The snapshot must have its `config_files`."""
    if is_adapter_only(files):
        return require_adapter_weights(files, model)
    return require_weights(files, Config.read(snapshot / CONFIG), model)


def record_listing(
    model: HubModel, snapshot: Path, files: Collection[str], fetched: Collection[str], etags: Collection[str] = ()
) -> None:
    """Keep the listing of a commit that is being downloaded, and add to what it says treespec has fetched."""
    earlier = Listing.read(snapshot, model.tag) or Listing([], [], [])
    own = earlier.own_files(snapshot) if earlier.fetched is None else earlier.fetched
    revisions = sorted({model.revision, *earlier.revisions})
    listing = Listing(sorted(files), revisions, sorted({*own, *fetched}), sorted({*earlier.etags, *etags}))
    if listing != earlier:
        listing.save(snapshot, model.tag)


def record_download(model: HubModel, snapshot: Path) -> None:
    """Point the cache's record of the revision at a snapshot that is now whole, unless the cache is read-only."""
    if cached_snapshot(model).name != snapshot.name:
        with suppress(TreespecError):
            write_atomically(repository_folder(model) / "refs" / model.revision, snapshot.name)


def find_whole_snapshot(model: HubModel) -> Path | None:
    """Return the revision's snapshot if it is whole, or else the newest earlier one that is."""
    current = cached_snapshot(model)
    for snapshot in revision_snapshots(model):
        if snapshot.is_dir() and not missing_files(model, snapshot):
            if snapshot != current:
                logger.warning("The latest download of %s is incomplete, so commit %.8s is used.", model, snapshot.name)
            if not _known_files(model, snapshot):
                logger.warning(
                    "The cached copy of %s came without a list of its files, so it may lack a chat template for tools.",
                    model,
                )
            return snapshot
    return None


def missing_files(model: HubModel, snapshot: Path) -> list[str]:
    """Return the files that an export needs, and that the snapshot lacks or may lack."""
    files = _known_files(model, snapshot) or _likely_files(snapshot)
    try:
        needed = config_files(model, files) + text_files(files)
        if all((snapshot / name).is_file() for name in needed):
            needed.append(weights := weights_file(model, files, snapshot))
            needed += shard_names(snapshot, weights, files) if (snapshot / weights).is_file() else []
    except TreespecError:
        return ["its config or its weights"]
    return [name for name in dict.fromkeys(needed) if not (snapshot / name).is_file()]


def _known_files(model: HubModel, snapshot: Path) -> Collection[str]:
    """Return the commit's files as treespec or `hf download` listed them, or nothing if neither did."""
    if listing := Listing.read(snapshot):
        return listing.files
    with suppress(Exception):  # older releases of the library lack the function, and so its error too
        return [file.path for file in huggingface_hub.get_cached_repo_tree(model.repository, revision=snapshot.name)]
    return ()


def _likely_files(snapshot: Path) -> set[str]:
    """Return the files that a commit with no listing has, or must be taken to have until the hub says otherwise.

    Those are the text files that nearly every model has, and any that another commit of this one has. transformers
    never asks for some of the rest, so to demand proof of their absence would refuse every copy that it downloaded.
    """
    present = {name for name, path in present_files(snapshot).items() if path.is_file()}
    likely = {name for name in TEXT_FILES if any((other / name).is_file() for other in snapshot.parent.iterdir())}
    if is_adapter_only(present):
        likely |= {"tokenizer_config.json"}
    elif TOKENIZER in present or not _is_drafter(snapshot):
        likely |= {TOKENIZER, "tokenizer_config.json", "generation_config.json"}
    if "tokenizer_config.json" in present and "chat_template.json" not in present:
        with suppress(TreespecError):
            if not Config.read(snapshot / "tokenizer_config.json").get("chat_template"):
                likely.add("chat_template.jinja")
    absent = snapshot.parent.with_name(".no_exist") / snapshot.name  # where the library notes each 404
    return present | {name for name in likely if not (absent / name).is_file()}


def _is_drafter(snapshot: Path) -> bool:
    with suppress(TreespecError):
        return drafter_kind(Config.read(snapshot / CONFIG)) is not None
    return False
