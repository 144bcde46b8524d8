"""The layout of `--help` for the commands that generate text."""

import click

from treespec.core.options import DIFFUSION_OPTIONS


class GenerationCommand(click.Command):
    """A command whose help lists the options for diffusion models apart, since most models take none of them."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records = [
            (each.name, each.get_help_record(ctx)) for each in self.get_params(ctx) if isinstance(each, click.Option)
        ]
        for title, is_diffusion in (("Options", False), ("Options for diffusion models", True)):
            with formatter.section(title):
                formatter.write_dl(
                    [row for name, row in records if row and (name in DIFFUSION_OPTIONS) == is_diffusion]
                )
