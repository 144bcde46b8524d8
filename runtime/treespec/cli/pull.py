"""`treespec pull`."""

from typing import Any

import click

from treespec.cli.options import load_model, loading_options
from treespec.cli.terminal import say
from treespec.core.options import AUTO_DRAFTER


@click.command()
@loading_options
def pull(**options: Any) -> None:
    """Get a model ready, so that its first run starts at once and needs no network.

    It downloads and exports MODEL and its drafter, builds any GPU engine, and measures a latency profile if there is
    none. Give it the options that you will run the model with.
    """
    from treespec.bundle.drafter_record import forget_failed_exports
    from treespec.bundle.places import is_bundle, listed_name

    if options["drafter"] == AUTO_DRAFTER and not is_bundle(options["model"]):
        forget_failed_exports(listed_name(options["model"]))
    with load_model(options) as model:
        if not model.is_diffusion:  # a missing profile is measured for the first request that drafts
            model.generate([0], raw=True, max_tokens=2)
        drafter = f", with the drafter {model.drafter}" if model.drafter else ""
        say(f"{model.name} is ready to run on {model.device}{drafter}.")
