"""Shell completion, which asks the node for its sandboxes' ids and its images' names."""

import glob
from collections.abc import Callable, Iterable

import click
from click.shell_completion import get_completion_class

from libdsec import DSecError, ImageInfo
from libdsec.sync import DSecClient

Completer = Callable[[click.Context, click.Parameter, str], list[str]]
_MAX_OFFERED = 1000


def _from_node(names: Callable[[DSecClient, str], Iterable[str]]) -> Completer:
    """Make a completer that offers the node's `names`, or nothing if the node cannot be asked."""

    def complete(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
        try:
            with DSecClient(context.find_root().params.get("address")) as client:
                return [name for name in names(client, start) if name.startswith(start)]
        except DSecError:
            return []

    return complete


def _stored_names(list_stored: Callable[..., list[ImageInfo]], start: str) -> list[str]:
    return [info.name for info in list_stored(f"{glob.escape(start)}*", limit=_MAX_OFFERED)]


sandbox_ids = _from_node(lambda client, start: (info.id[:12] for info in client.list()))
image_names = _from_node(lambda client, start: _stored_names(client.list_images, start))
layer_names = _from_node(lambda client, start: _stored_names(client.list_layers, start))


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that has a shell complete subcommands, options, ids and images.

    \b
    Examples:
      eval "$(dsecctl completion bash)"
      dsecctl completion fish > ~/.config/fish/completions/dsecctl.fish
    """
    script = get_completion_class(shell)
    assert script is not None
    click.echo(script(context.find_root().command, {}, "dsecctl", "_DSECCTL_COMPLETE").source())
