import os

import click

from workbench.runs.startup import skip_bokeh_signatures


@click.command(
    epilog="The printed URL logs in with a token. Set WORKBENCH_PASSWORD to use a password instead, "
    "which any address but a loopback one needs."
)
@click.option(
    "--port", type=click.IntRange(0, 65535), help="The port; 0 takes any free one.  [default: 5006]"
)
@click.option("--browser/--no-browser", default=True, help="Open the home page.")
@click.option("--address", default="127.0.0.1", show_default=True, help="The IPv4 address to listen on.")
@click.option(
    "--origin", multiple=True, metavar="HOST:PORT", help="Another name that browsers reach the app by."
)
@click.option("--warm-up/--no-warm-up", default=True, help="Prepare every page now, and keep a kernel ready.")
def command(port: int | None, browser: bool, address: str, origin: tuple[str, ...], warm_up: bool) -> None:
    skip_bokeh_signatures()
    from workbench.app.server import serve

    serve(address, port, origin, os.environ.get("WORKBENCH_PASSWORD"), open_browser=browser, warm_up=warm_up)
