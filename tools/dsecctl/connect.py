"""Connects a subcommand to the node or cluster that the user has chosen."""

import contextlib
from collections.abc import Iterator

import click

from libdsec import Unavailable
from libdsec.sync import DSecClient


@contextlib.contextmanager
def connect(*, or_embedded: bool = False) -> Iterator[DSecClient]:
    """Yield an open client for `--address`, `$DSEC_ADDRESS` or the default socket.

    With `or_embedded`, start a private daemon if no address is set and no daemon is running.
    """
    address = click.get_current_context().find_root().obj
    try:
        client = DSecClient(address).open()
    except Unavailable:
        if address or not or_embedded:
            raise
        client = DSecClient.embedded().open()
    with client:
        yield client
