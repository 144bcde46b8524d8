"""`treespec list` and `treespec rm`."""

import json
from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from treespec.cli.options import complete_model
from treespec.cli.terminal import format_columns, format_megabytes, say, write
from treespec.errors import TreespecError

if TYPE_CHECKING:
    from treespec.bundle.bundle_cache import CachedBundle

Entries = list[dict[str, Any]]


@click.command("list")
@click.option("--downloads", "of_downloads", is_flag=True, help="List only the downloaded checkpoints.")
@click.option("--stores", "of_stores", is_flag=True, help="List only the models that Ollama and LM Studio have stored.")
@click.option("--short-names", "of_names", is_flag=True, help="List the short names, such as qwen3:4b, instead.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list: of the bundles, unless another is asked for.")
def list_bundles(of_downloads: bool, of_stores: bool, of_names: bool, as_json: bool) -> None:
    """List the cached bundles, treespec's downloads, and the models of Ollama and LM Studio."""
    from treespec.bundle.downloads import downloads
    from treespec.utils.paths import home, wrap_os_errors

    if of_downloads + of_stores + of_names > 1:
        raise click.UsageError("--downloads, --stores and --short-names are different lists. Ask for one.")
    if of_stores:
        _list_stores(as_json)
        return
    with wrap_os_errors(home()):
        if of_names:
            entries = _describe_short_names()
            rows = [["NAME", "MODEL", "CACHED"], *([e["name"], e["model"], "yes" * e["cached"]] for e in entries)]
        elif of_downloads:
            entries = [{"model": each.name, "folder": str(each.folder), "bytes": each.size} for each in downloads()]
            rows = [["MODEL", "FOLDER", "SIZE"]]
            rows += [[each["model"], each["folder"], format_megabytes(each["bytes"])] for each in entries]
        else:
            sizes = {each.name: each.size for each in downloads()}
            entries = _describe_bundles(sizes)
            rows = _format_bundles(entries, sizes)
    if as_json:
        write(json.dumps(entries) + "\n")
    elif len(rows) > 1:
        write(format_columns(rows, left_columns=2 if of_downloads else 3) + "\n")
    elif of_downloads:
        say("The Hugging Face cache holds nothing that treespec downloaded.")
    else:
        say(f"No model is cached in {home()}. `treespec pull MODEL` gets one, and --short-names lists some.")
    if not (as_json or of_downloads or of_names) and (stored := _describe_stores()):
        write("\n" * (len(rows) > 1) + _format_stores(stored))


def _list_stores(as_json: bool) -> None:
    if (entries := _describe_stores()) or as_json:
        write(json.dumps(entries) + "\n" if as_json else _format_stores(entries))
    else:
        say("No model of Ollama's or LM Studio's was found. OLLAMA_MODELS and LMSTUDIO_HOME say where to look.")


def _describe_stores() -> Entries:
    from treespec.bundle.stored_models import stored_models

    return list(map(asdict, stored_models()))


def _format_stores(entries: Entries) -> str:
    rows = [["MODEL", "STORE", "SIZE", "IMPORTED"]]
    for each in entries:
        status = "yes" if each["imported"] else "unusable" if each["problem"] else "no"
        rows.append([each["model"], each["store"], format_megabytes(each["bytes"]) if each["bytes"] else "-", status])
    return format_columns(rows, left_columns=2) + "\n"


def _describe_short_names() -> Entries:
    from treespec.bundle.bundle_cache import cached_bundles
    from treespec.bundle.short_names import short_names

    cached = {each.model for each in cached_bundles()}
    return [{"name": name, "model": model, "cached": model in cached} for name, model in short_names().items()]


def _describe_bundles(download_sizes: dict[str, int]) -> Entries:
    from treespec.bundle.bundle_cache import cached_bundles
    from treespec.bundle.manifest import MTP_DRAFTER

    return [
        {
            "model": each.model,
            "drafter": each.drafter or (MTP_DRAFTER if each.has_mtp else None),
            "precision": each.precision,
            "bytes": each.size,
            "exported": f"{datetime.fromtimestamp(each.folder.stat().st_mtime):%Y-%m-%d}",
            "folder": str(each.folder),
            "auto_drafter": each.auto_drafter,
            "download_bytes": download_sizes.get(each.model, 0),
        }
        for each in cached_bundles()
    ]


def _format_bundles(entries: Entries, download_sizes: dict[str, int]) -> list[list[str]]:
    """Return a row for each bundle, and for each download without one. A download is counted in one row only."""
    rows = [["MODEL", "DRAFTER", "PRECISION", "SIZE", "EXPORTED", "DOWNLOAD"]]
    uncounted = {name: format_megabytes(size) for name, size in download_sizes.items()}
    for each in entries:
        drafter = f"{each['auto_drafter']} (auto)" if each["auto_drafter"] else each["drafter"]
        bundle = [each["precision"] or "damaged", format_megabytes(each["bytes"]), each["exported"]]
        rows.append([each["model"], drafter or "-", *bundle, uncounted.pop(each["model"], "-")])
    return rows + [[name, "-", "-", "-", "no", size] for name, size in uncounted.items()]


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True, shell_complete=complete_model)
@click.option("--drafter", metavar="MODEL", help="Only the bundle with this drafter, or none.  [default: all]")
@click.option("--downloads", "frees", is_flag=True, help="Also free the files that treespec downloaded for MODEL.")
@click.option("--only-downloads", "keeps_bundles", is_flag=True, help="Free those files, and keep the bundles.")
def rm(models: tuple[str, ...], drafter: str | None, frees: bool, keeps_bundles: bool) -> None:
    """Remove a model's cached bundles and their engines. Your own files, Ollama's and LM Studio's always stay."""
    from treespec.bundle.bundle_cache import find_cached
    from treespec.bundle.downloads import downloads_only_for, find_download, free_download, unrecorded_copies

    frees = frees or keeps_bundles
    found = {model: (find_cached(model, drafter), find_download(model)) for model in models}
    for model, (bundles, download) in found.items():
        if not bundles and not (download and frees and not drafter):
            pair = f"{model} with {drafter}" if drafter else model
            remedy = "--downloads frees its download" if download and not drafter else "See `treespec list`"
            raise TreespecError(f"The cache holds no bundle of {pair}, so nothing was removed. {remedy}.")
    bundles = list(dict.fromkeys(each for named, _ in found.values() for each in named))
    own = [download for _, download in found.values() if download]
    downloads = {each.name: each for each in (*own, *downloads_only_for(bundles))}
    unrecorded = unrecorded_copies(bundles) if frees else []
    if not keeps_bundles:
        _remove_bundles(bundles)
    if frees and not downloads:
        say("There is no download of treespec's own to free.")
    for repository in unrecorded:
        reason = "since treespec has no record of fetching them"
        say(f"The files of {repository} stay, {reason}. `hf cache rm model/{repository}` deletes them.")
    for name, download in downloads.items():
        if frees:
            say(f"Freed the download of {name} ({format_megabytes(free_download(download))}).")
        elif not find_cached(name, None):
            size = format_megabytes(download.size)
            say(f"The download of {name} stays ({size}). `treespec rm {name} --downloads` frees it.")


def _remove_bundles(bundles: list["CachedBundle"]) -> None:
    """Remove these bundles, and name any shared draft model that is left without a use."""
    from treespec.bundle.bundle_cache import cached_bundles, remove_cached

    drafters = {each.auto_drafter for each in bundles}
    for bundle in bundles:
        pair = f"{bundle.model} with {bundle.drafter}" if bundle.drafter else bundle.model
        say(f"Removed {pair} ({format_megabytes(remove_cached(bundle))}).")
    remaining = cached_bundles()
    for unused in sorted({each.model for each in remaining if each.model in drafters}):
        if all(each.auto_drafter != unused for each in remaining):
            say(f"No cached model has {unused} as its drafter now. `treespec rm {unused}` removes it too.")
