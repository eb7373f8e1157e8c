"""The `ui` subcommand, which serves the web view."""

import click

from dsec.tools.dsecctl.connect import connect
from dsec.tools.dsecctl.ui.server import WebView


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Default: any free one.")
def ui(port: int) -> None:
    """Serve a read-only web view of the node or cluster, on loopback, until Ctrl-C.

    It prints an address, which admits the first browser that opens it.

    \b
    Example:
      dsecctl ui
    """
    with connect() as client, WebView(client, port) as view:
        click.echo(view.invitation)
        view.serve_forever()
