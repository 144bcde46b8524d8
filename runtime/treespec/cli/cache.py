"""`treespec list` and `treespec rm`."""

import json
from datetime import datetime
from typing import Any

import click

from treespec.cli.options import complete_model
from treespec.cli.terminal import format_columns, say, write
from treespec.errors import TreespecError


@click.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, with each bundle's folder.")
def list_bundles(as_json: bool) -> None:
    """List the cached bundles."""
    from treespec.bundle.bundle_cache import cached_bundles
    from treespec.utils.paths import home, wrap_os_errors

    with wrap_os_errors(home()):
        entries: list[dict[str, Any]] = [
            {"model": each.model, "drafter": each.drafter, "precision": each.precision, "bytes": each.size}
            | {
                "exported": f"{datetime.fromtimestamp(each.folder.stat().st_mtime):%Y-%m-%d}",
                "folder": str(each.folder),
                "auto_drafter": each.auto_drafter,
            }
            for each in cached_bundles()
        ]
    if as_json:
        write(json.dumps(entries) + "\n")
    elif not entries:
        say(f"No model is cached in {home()}. `treespec chat MODEL` exports one.")
    else:
        rows = [["MODEL", "DRAFTER", "PRECISION", "SIZE", "EXPORTED"]]
        for model, drafter, precision, size, day, _, automatic in map(dict.values, entries):
            drafter = f"{automatic} (auto)" if automatic else drafter
            rows.append([model, drafter or "-", precision or "damaged", _format_megabytes(size), day])
        write(format_columns(rows, left_columns=3) + "\n")


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True, shell_complete=complete_model)
@click.option("--drafter", metavar="MODEL", help="Only the bundle with this drafter, or none.  [default: all]")
def rm(models: tuple[str, ...], drafter: str | None) -> None:
    """Remove a model's cached bundles and their engines. Checkpoints and your own bundles stay."""
    from treespec.bundle.bundle_cache import cached_bundles, find_cached, remove_cached

    found = {model: find_cached(model, drafter) for model in models}
    for missing in (model for model in models if not found[model]):
        pair = f"{missing} with {drafter}" if drafter else missing
        raise TreespecError(f"The cache holds no bundle of {pair}, so nothing was removed. See `treespec list`.")
    removed = {each: each.auto_drafter for bundles in found.values() for each in bundles}
    for bundle in removed:
        pair = f"{bundle.model} with {bundle.drafter}" if bundle.drafter else bundle.model
        say(f"Removed {pair} ({_format_megabytes(remove_cached(bundle))}).")
    remaining = cached_bundles()
    for unused in sorted({each.model for each in remaining} & set(filter(None, removed.values()))):
        if all(each.auto_drafter != unused for each in remaining):
            say(f"No cached model has {unused} as its drafter now. `treespec rm {unused}` removes it too.")


def _format_megabytes(size: int) -> str:
    return f"{size / 1e6:,.{int(size < 1e7)}f} MB"
