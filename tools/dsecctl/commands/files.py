"""The `cp` subcommand, which copies files into and out of a sandbox."""

import contextlib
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
    """Split ID:PATH into its two parts. For a local path, the id is None.

    A local name that looks like ID:PATH can be written as ./ID:PATH.
    """
    found = re.fullmatch(r"([^/:.][^/:]*):(.*)", word, re.DOTALL)
    if not found:
        return None, word
    return found[1], found[2] or "."


def _target_path(source: str, destination: str, is_directory: Callable[[str], bool]) -> str:
    """Return the path that the copy will have.

    As with cp, a source goes into a destination directory that exists. If the source ends in "/.",
    only its contents do.
    """
    if not destination.endswith("/") and not is_directory(destination):
        return destination
    name = posixpath.basename(source.rstrip("/"))
    return posixpath.join(destination, "." if name in ("", "..") else name)


def _is_real_directory(path: str) -> bool:
    """Return whether a local path is a directory, and not a link to one.

    A link is not trusted, since an earlier copy may have brought it out of a sandbox.
    """
    return os.path.isdir(path) and not os.path.islink(path)


def _is_directory_in(sandbox: Sandbox, path: str, user: str | None) -> bool:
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
    source_id, source = _split(source)
    target_id, destination = _split(destination)
    if (source_id is None) == (target_id is None):
        raise click.UsageError("exactly one of SOURCE and DESTINATION must be ID:PATH")
    if "-" in (source, destination):
        raise click.UsageError("cp takes no streams; use `exec -i` with tar, or write ./-")
    with connect() as client, contextlib.ExitStack() as stack:
        sandbox = client.attach(source_id or target_id or "")
        if source_id:
            info = sandbox.info()
            if info.state == "ended" and info.keep_disk != "never":
                sandbox = stack.enter_context(sandbox.fork(1)[0])  # It starts from the kept disk.
            local = _target_path(source, destination, _is_real_directory)
            done = sandbox.download(
                source,
                local,
                user=user,
                follow_symlinks=follow_link,
                max_bytes=None if max_mb is None else max_mb << 20,
            )
        else:
            remote = _target_path(
                source, destination, lambda path: _is_directory_in(sandbox, path, user)
            )
            done = sandbox.upload(source, remote, user=user, follow_symlinks=follow_link)
    if as_json:
        output.print_json(done)
    for path in done.skipped:
        output.complain(f"skipped {path!r}: it is a FIFO, a socket or a device")
