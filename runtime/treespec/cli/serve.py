"""`treespec serve`."""

import json
import os
from contextlib import ExitStack, closing
from importlib.util import find_spec
from typing import Any

import click
from click.core import ParameterSource

from treespec.cli.help import GenerationCommand
from treespec.cli.options import cache_dir_option, decoding_options, optional_loading_options
from treespec.cli.terminal import say, write
from treespec.core.options import AUTO_DRAFTER, NO_DRAFTER, SPECS
from treespec.errors import TreespecError
from treespec.utils.extras import install_advice

SERVER_MODULES = ("fastapi", "prometheus_client", "uvicorn")  # those of the serve extra

_NEVER = -1


@click.command(cls=GenerationCommand)
@optional_loading_options
@click.option("--parallel", type=int, help="Requests that run at a time.  [default: 8]")
@click.option(
    "--cache-ram",
    metavar="MIB",
    type=int,
    help="Memory for a model's KV caches.  [default: a quarter of the machine's, and at most 4096]",
)
@cache_dir_option
@click.option("--host", default="127.0.0.1", show_default=True, help="Any address but loopback needs --api-key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option("--api-key", envvar="TREESPEC_API_KEY", show_envvar=True, help="Clients send it as a Bearer token.")
@click.option("--allow-host", "hosts", metavar="NAME", multiple=True, help="A further name for the Host header.")
@click.option(
    "--allow-origin", "origins", metavar="URL", multiple=True, help="A web page's origin that may call, or *."
)
@click.option("--max-queue", type=click.IntRange(0), default=32, show_default=True, help="Requests that may wait.")
@click.option(
    "--max-body",
    metavar="BYTES",
    type=click.IntRange(1),
    default=4 << 20,
    show_default=True,
    help="The largest request body.",
)
@click.option(
    "--idle-timeout",
    metavar="SECONDS",
    type=click.IntRange(_NEVER, 10**9),
    default=300,
    show_default=True,
    help="Without MODEL: unload a model that has been idle for this long. -1 is never.",
)
@click.option(
    "--max-models",
    type=click.IntRange(1),
    default=2,
    show_default=True,
    help="Without MODEL: how many may be loaded at once.",
)
@click.option("--exit-with-parent", is_flag=True, help="Stop when the process that started the server ends.")
@decoding_options
def serve(
    host: str,
    port: int,
    api_key: str | None,
    hosts: tuple[str, ...],
    origins: tuple[str, ...],
    max_queue: int,
    max_body: int,
    idle_timeout: int,
    max_models: int,
    exit_with_parent: bool,
    **options: Any,
) -> None:
    """Serve MODEL over HTTP, or without it any cached model that a request names.

    The decoding options are the defaults of each request. Once the port is open, a line of JSON on standard output
    gives its address.
    """
    if not all(map(find_spec, SERVER_MODULES)):
        raise TreespecError(f"The server needs FastAPI, prometheus-client and uvicorn. {install_advice('serve')}")
    _refuse_misplaced_flags(options["model"], options["drafter"])
    if exit_with_parent:  # before the slow imports, during which the parent may end
        from treespec.server import parent

        parent.exit_with_parent()
    from treespec.cli.serve_loading import check_arguments, load_on_demand, load_one
    from treespec.server.app import create_app
    from treespec.server.guard import Access
    from treespec.server.main_thread import MainThread, unwinding_when_terminated
    from treespec.server.models import LoadingOne
    from treespec.server.request_log import logging_requests
    from treespec.server.running import listen, running_in_background, url_of

    defaults = {name: value for name, value in options.items() if name in SPECS}
    loading = {name: value for name, value in options.items() if name not in SPECS}
    check_arguments(loading, defaults)
    access, main_thread = Access.of(host, api_key, hosts, origins), MainThread()
    idle_s = None if idle_timeout == _NEVER else idle_timeout
    has_model = loading["model"] is not None
    models = LoadingOne() if has_model else load_on_demand(loading, defaults, main_thread, max_models, idle_s)
    app = create_app(models, defaults, access, max_queue, max_body)
    # Engines are closed after the server has stopped, and so after their last request.
    with unwinding_when_terminated(), logging_requests(), listen(host, port) as listener, ExitStack() as engines:
        url = url_of(listener)
        write(json.dumps({"url": url, "port": listener.getsockname()[1], "pid": os.getpid()}) + "\n")
        with running_in_background(app, listener) as server:
            if isinstance(models, LoadingOne):
                engine = engines.enter_context(closing(load_one(loading, defaults, models)))
                say(f"Serving {engine.name} at {url}/v1 on {engine.device}. Ctrl-C stops it.")
            else:
                engines.callback(models.close)
                say(f"Serving the cached models at {url}/v1. Each loads when a request names it. Ctrl-C stops it.")
            main_thread.work_while(server.is_alive)
    raise TreespecError("The server has failed, for the reason above. Start it again.")


def _refuse_misplaced_flags(model: str | None, drafter: str) -> None:
    """Refuse a flag that applies only with MODEL, or only without it."""
    if model is None and drafter not in (AUTO_DRAFTER, NO_DRAFTER):
        raise click.UsageError("A drafter belongs to one model. Pass MODEL too, or use --drafter auto or none.")
    for name in ("idle_timeout", "max_models"):
        if model is not None and click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"MODEL stays loaded, so --{name.replace('_', '-')} does nothing. Drop one of them.")
