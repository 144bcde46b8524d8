"""`treespec profile`."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import click

from treespec.cli.options import loading_options
from treespec.cli.plot import plot
from treespec.cli.terminal import progress_bars, say, write
from treespec.files import write_atomically

if TYPE_CHECKING:
    from treespec.latency import Profile


@click.command()
@loading_options
@click.option("--quick", is_flag=True, help="Measure a few cells, in a few seconds.")
@click.option("--json", "as_json", is_flag=True, help="Print the profile as JSON instead of plotting it.")
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), help="Also write it to this file, or into this folder, to share."
)
def profile(
    model: str,
    drafter: str | None,
    backend: str,
    context: int | None,
    threads: int | None,
    quick: bool,
    as_json: bool,
    output: Path | None,
) -> None:
    """Measure, save and plot what a pass costs on this device, by rows and context. Tree sizes follow from it."""
    from treespec.home import home
    from treespec.loading import Loaded
    from treespec.measure import measure_profile, measure_quick_profile

    loaded = Loaded.open(model, backend, context, threads, progress_bars(), drafter)
    with closing(loaded):
        measure = measure_quick_profile if quick else measure_profile
        measured = measure(loaded.backend, loaded.setup, loaded.bundle.manifest.source, loaded.progress)
    write(measured.to_json() if as_json else f"{_table(measured)}\n\n{_plot(measured)}\n")
    say(f"Saved to {measured.save(home() / 'profiles')}")
    if output:
        write_atomically(output / measured.setup.file_name() if output.is_dir() else output, measured.to_json())


def _table(profile: "Profile") -> str:
    setup = profile.setup
    lines = [
        f"{profile.model}, {setup.precision}, on {setup.device}, "
        + (f"threads: {setup.threads}" if setup.threads else setup.operators),
        "Milliseconds for one pass, by rows (down) and cached tokens (across)",
        "",
        " rows" + "".join(f"{context:>9}" for context in profile.contexts),
    ]
    for rows, *times in zip(profile.rows, *profile.milliseconds, strict=True):
        lines.append(f"{rows:>5}" + "".join(f"{time:>9.2f}" for time in times))
    return "\n".join(lines)


def _plot(profile: "Profile") -> str:
    series = dict(zip(map(str, profile.contexts), profile.milliseconds, strict=True))
    return plot(series, profile.rows, "ms", "rows", "Cached tokens")
