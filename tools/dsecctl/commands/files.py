"""The `cp` subcommand."""

import os
import posixpath
import re
from collections.abc import Callable

import click

from dsec.tools.dsecctl import output
from dsec.tools.dsecctl.connect import connect
from dsec.tools.dsecctl.options import size_option
from libdsec.sync import Sandbox


def _split(word: str) -> tuple[str | None, str]:
    """A local name that looks like ID:PATH can be written as ./ID:PATH."""
    found = re.fullmatch(r"([^/:.][^/:]*):(.*)", word, re.DOTALL)
    return (found[1], found[2] or ".") if found else (None, word)


def _place(source: str, destination: str, is_folder: Callable[[str], bool]) -> str:
    """As with cp, a source goes into a folder that exists; with "/." only what it holds does."""
    if not destination.endswith("/") and not is_folder(destination):
        return destination
    name = posixpath.basename(source.rstrip("/"))
    return posixpath.join(destination, "." if name in ("", "..") else name)


def _is_real_folder(path: str) -> bool:
    """A link may be one that an earlier copy brought out of a sandbox."""
    return os.path.isdir(path) and not os.path.islink(path)


def _is_folder_in(sandbox: Sandbox, path: str, user: str | None) -> bool:
    try:
        return sandbox.stat(path, user=user).is_dir
    except FileNotFoundError:
        return False


@click.command("cp")
@click.option("-u", "--user", metavar="USER[:GROUP]", help="Who acts in the sandbox.")
@click.option("-L", "--follow-link", is_flag=True, help="If SOURCE is a link, copy its target.")
@size_option("--max-size", "max_mb", help="The most to copy out. Default: 16g.")
@output.json_option
@click.argument("source", type=click.Path())
@click.argument("destination", type=click.Path())
def copy(
    source: str,
    destination: str,
    user: str | None,
    follow_link: bool,
    max_mb: int | None,
    as_json: bool,
) -> None:
    """Copy a file or a tree into or out of a sandbox. One side is ID:PATH.

    \b
    Examples:
      dsecctl cp ./project 3fa9:/task
      dsecctl cp ./project/. 3fa9:/task
      dsecctl cp 3fa9:/task/report.xml .
    """
    (source_id, source), (target_id, destination) = _split(source), _split(destination)
    if (source_id is None) == (target_id is None):
        raise click.UsageError("exactly one of SOURCE and DESTINATION must be ID:PATH")
    if "-" in (source, destination):
        raise click.UsageError("cp takes no streams; use `exec -i` with tar, or write ./-")
    with connect() as client:
        sandbox = client.attach(source_id or target_id or "")
        if source_id:
            local = _place(source, destination, _is_real_folder)
            done = sandbox.download(
                source,
                local,
                user=user,
                follow_symlinks=follow_link,
                max_bytes=max_mb and max_mb << 20,
            )
        else:
            remote = _place(source, destination, lambda path: _is_folder_in(sandbox, path, user))
            done = sandbox.upload(source, remote, user=user, follow_symlinks=follow_link)
    if as_json:
        output.print_json(done)
    for path in done.skipped:
        output.complain(f"skipped {path!r}: it is a FIFO, a socket or a device")
