"""The `treespec` command. Its modules import NumPy and the runtime only once a command runs."""

import click

from treespec._version import __version__
from treespec.cli.bench import bench
from treespec.cli.cache import list_bundles, rm
from treespec.cli.chat import chat
from treespec.cli.doctor import doctor
from treespec.cli.package import package
from treespec.cli.profile import profile
from treespec.cli.pull import pull
from treespec.cli.run import run
from treespec.cli.serve import serve
from treespec.cli.show import show
from treespec.cli.terminal import HELP, run_program


@click.group(
    commands=[run, chat, serve, package, profile, bench, doctor, pull, show, list_bundles, rm], context_settings=HELP
)
@click.version_option(__version__, prog_name="treespec")
def treespec() -> None:
    """Run language models locally, through speculation trees sized for this device.

    MODEL is a bundle, a checkpoint folder, a GGUF file, a Hugging Face id, owner/name:Q4_K_M, ollama:NAME:TAG or a
    short name like smollm2:360m. All but the first are exported on first use and cached. TREESPEC_HOME moves the cache.
    """


def main() -> None:
    run_program(treespec)
