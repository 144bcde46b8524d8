"""`treespec profile`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from treespec.cli.options import loading_options
from treespec.cli.plot import plot
from treespec.cli.terminal import format_columns, progress_bars, say, write
from treespec.errors import TreespecError
from treespec.utils.files import write_atomically

if TYPE_CHECKING:
    from treespec.profiling.profile import Profile


@click.command()
@loading_options
@click.option("--quick", is_flag=True, help="Measure only a few sizes, in a few seconds.")
@click.option(
    "--json", "as_json", is_flag=True, help="Print the fastest backend's profile as JSON instead of plotting it."
)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="Also write the fastest backend's profile to this file, or every profile into this folder, to share.",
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
    """Measure, save and plot what a forward pass costs on this device, by batch size and context.

    treespec sizes its trees by these times.

    With --backend auto it times each GPU backend that can run MODEL, and from then on auto takes the fastest.
    """
    from treespec.engine.profiler import measure_backends
    from treespec.profiling.ranking import Ranking
    from treespec.utils.paths import home

    profiles: dict[str, Profile] = {}
    not_saved: TreespecError | None = None
    for measured in measure_backends(model, backend, context, threads, progress_bars(), drafter, quick):
        if not as_json:
            write("\n" * bool(profiles) + f"{_format_table(measured)}\n\n{_plot(measured)}\n")
        try:
            say(f"Saved to {measured.save(home() / 'profiles')}")
        except TreespecError as error:  # the measurement is still printed, and written to `output`
            not_saved = error
        profiles[measured.setup.backend] = measured
        if output and output.is_dir():
            write_atomically(output / measured.setup.file_name(), measured.to_json())
    ranking = Ranking.of(profiles.values())
    if len(profiles) > 1:
        choice = "" if not_saved else ", and --backend auto will take it"
        verdict = f"{ranking.fastest} is the fastest{choice}: {ranking}."
        say(verdict) if as_json else write(f"\n{verdict}\n")
    if as_json:
        write(profiles[ranking.fastest].to_json())
    if output and not output.is_dir():
        write_atomically(output, profiles[ranking.fastest].to_json())
    if not_saved:
        message = f"Later runs will not use this profile. {not_saved} TREESPEC_HOME moves treespec's cache."
        if not output:
            raise type(not_saved)(message)
        say(f"Saved to {output}. {message}")


def _format_table(profile: "Profile") -> str:
    key = profile.setup
    detail = f"threads: {key.threads}" if key.threads else key.operators
    cells = [["batch size", *map(str, profile.contexts)]]
    for size, *times in zip(profile.rows, *profile.milliseconds, strict=True):
        cells.append([str(size), *(f"{time:.2f}" for time in times)])
    return (
        f"{profile.model}, {key.precision}, on {key.device}, {detail}\n"
        "Milliseconds for one forward pass, by tokens in the batch (down) and cached tokens (across)\n\n"
        + format_columns(cells, left_columns=0)
    )


def _plot(profile: "Profile") -> str:
    series = dict(zip(map(str, profile.contexts), profile.milliseconds, strict=True))
    return plot(series, profile.rows, "ms", "batch", "Cached tokens")
