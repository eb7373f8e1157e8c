"""The `image` subcommands, which build, import, inspect and remove images.

If no daemon is running, they start a private one, which works on the host's store.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import click

from dsec.tools.dsecctl import output, signals
from dsec.tools.dsecctl.completion import image_names
from dsec.tools.dsecctl.connect import connect
from dsec.tools.dsecctl.options import layer_option, network_options, take_rules
from dsec.tools.dsecctl.output import json_option
from dsec.tools.images.bootstrap import bootstrap_image
from libdsec import ImageInfo, InvalidArgument, LayerInfo, NotFound
from libdsec.projects import ROOT, checked_name

_PAGE = 100

F = TypeVar("F", bound=Callable[..., None])


def _short(digest: str) -> str:
    return digest.removeprefix("sha256:")[:12]


def listing_options(command: F) -> F:
    """Add the pattern and the options by which a listing is filtered and paged."""
    limit_help = f"List no more than this many.  [default: {_PAGE} on a terminal, and else all]"
    for option in (
        json_option,
        click.option("-q", "--quiet", is_flag=True, help="Print only names."),
        click.option("--after", metavar="NAME", help="Begin after this name."),
        click.option("-n", "--limit", type=click.IntRange(1), help=limit_help),
        click.argument("pattern", required=False),
    ):
        command = option(command)
    return command


def print_listing(
    list_stored: Callable[..., list[ImageInfo]],
    pattern: str | None,
    limit: int | None,
    after: str | None,
    quiet: bool,
    as_json: bool,
) -> None:
    """Print a page of images or layers as a table, as names alone, or as JSON."""
    if limit is None and sys.stdout.isatty():
        limit = _PAGE
    found = list_stored(pattern, after=after, limit=limit + 1 if limit else None)
    images = found[:limit]

    def row(each: ImageInfo) -> list[str]:
        age = output.age(each.created_at)
        return [each.name, _short(each.digest), age, output.size(each.size_bytes)]

    if as_json:
        output.print_json(images)
    elif quiet:
        for each in images:
            click.echo(each.name)
    else:
        output.print_table(["NAME", "DIGEST", "STORED", "SIZE"], map(row, images))
    if len(found) > len(images):
        click.echo(f"There are more. For the next page, add --after {images[-1].name}", err=True)


def print_stored(stored: ImageInfo, as_json: bool) -> None:
    """Print the name, digest and size of one image or layer."""
    if as_json:
        output.print_json(stored)
    else:
        click.echo(f"{stored.name}  {stored.digest}  {output.size(stored.size_bytes)}")


@click.group()
def image() -> None:
    """Build, import, inspect and remove images.

    \b
    Examples:
      dsecctl image bootstrap
      dsecctl image ls
    """


@image.command("import")
@json_option
@click.argument("source")
@click.argument("name")
def import_(source: str, name: str, as_json: bool) -> None:
    """Store the image at SOURCE under NAME.

    \b
    Examples:
      dsecctl image import rootfs.tar.gz mine
      dsecctl image import docker://python:3.12-slim python
      dsecctl image import docker-archive:saved.tar mine:v2
      dsecctl image import docker-daemon:mine:latest mine
      dsecctl image import oci:layout:v1 mine
    """
    with connect(or_embedded=True) as client, output.show_progress(name) as on_progress:
        stored = client.import_image(source, name, on_progress=on_progress)
    print_stored(stored, as_json)


@image.command()
@click.argument("name", shell_complete=image_names)
@click.argument("destination")
def export(name: str, destination: str) -> None:
    """Write an image for Docker or a registry.

    \b
    Examples:
      dsecctl image export mine docker-archive:mine.tar:mine:v1
      dsecctl image export mine docker://registry.internal/mine:v1
    """
    with connect(or_embedded=True) as client, output.show_progress(name) as on_progress:
        client.export_image(name, destination, on_progress=on_progress)


def _secret(text: str) -> tuple[str, str]:
    """Return the id and the value of a `--secret`, which is in a file or in a variable."""
    options = {key: value for key, _, value in (x.partition("=") for x in text.split(","))}
    if "id" not in options or not options.keys() <= {"id", "src", "env"}:
        raise InvalidArgument("write --secret id=ID,src=FILE or --secret id=ID,env=NAME")
    if "src" in options:
        try:
            return options["id"], Path(options["src"]).expanduser().read_bytes().decode()
        except (OSError, UnicodeDecodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
            raise InvalidArgument(f"cannot read {options['src']}: {cause}") from None
    variable = options.get("env", options["id"])
    if variable not in os.environ:
        raise InvalidArgument(f"the variable {variable} is not set")
    return options["id"], os.environ[variable]


@image.command()
@click.option("-f", "--file", metavar="DOCKERFILE", help="Default: the one in DIRECTORY.")
@click.option("-t", "--tag", "name", metavar="NAME", help="Default: one made of its content.")
@click.option("--build-arg", "build_args", multiple=True, metavar="NAME[=VALUE]")
@click.option("--target", metavar="STAGE", help="The stage to build. Default: the last.")
@click.option("--network", metavar="MODE", help="`none` takes the network from the steps.")
@network_options
@click.option("--secret", "secrets", multiple=True, metavar="id=ID[,src=FILE|,env=NAME]")
@click.option("--no-cache", is_flag=True, help="Pull its base and run every step again.")
@click.option("-q", "--quiet", is_flag=True, help="Print only the name.")
@json_option
@click.argument("directory")
def build(
    directory: str,
    file: str | None,
    name: str | None,
    build_args: tuple[str, ...],
    target: str | None,
    network: str | None,
    secrets: tuple[str, ...],
    no_cache: bool,
    quiet: bool,
    as_json: bool,
    **rules: tuple[str, ...],
) -> None:
    """Build a Dockerfile in sandboxes. Steps that the store has cached are skipped.

    \b
    Examples:
      dsecctl image build -t mine .
      dsecctl image build -f task/Dockerfile --build-arg VERSION=2 task
    """
    # A bare NAME takes its value from our own environment.
    variables = {each: os.environ[each] for each in build_args if each in os.environ}
    variables |= dict(each.split("=", 1) for each in build_args if "=" in each)

    def show(piece: bytes) -> None:
        for line in piece.decode(errors="replace").splitlines():
            click.echo(output.printable(line), err=True)

    with (
        connect(or_embedded=True) as client,
        output.show_progress(name or directory) as on_progress,
    ):
        stored = client.build_image(
            directory,
            name,
            dockerfile=file,
            build_args=variables,
            target=target,
            network=network,
            network_rules=take_rules(rules) or None,
            secrets=dict(map(_secret, secrets)),
            force=no_cache,
            on_output=None if quiet else show,
            on_progress=None if quiet else on_progress,
        )
    if quiet and not as_json:
        click.echo(stored.name)
    else:
        print_stored(stored, as_json)


@image.command()
@click.option("--name", default="debian", show_default=True)
@click.option("--include", multiple=True, metavar="PACKAGES", help="More packages, with commas.")
@click.option("--suite", help="The Debian release. Default: the host's, or else bookworm.")
@click.option("--mirror", metavar="URL", help="Default: the one that the host's apt uses.")
@json_option
def bootstrap(
    name: str, include: tuple[str, ...], suite: str | None, mirror: str | None, as_json: bool
) -> None:
    """Build the starter image: Debian with bash, python3, git, procps and adduser.

    \b
    Examples:
      dsecctl image bootstrap
      dsecctl image bootstrap --name debian-c --include gcc,make
    """
    with connect(or_embedded=True) as client, output.show_progress(name) as on_progress:
        stored = bootstrap_image(
            client, name, on_progress, suite=suite, mirror=mirror, include=include
        )
    print_stored(stored, as_json)


@image.command()
@listing_options
def ls(
    pattern: str | None, limit: int | None, after: str | None, quiet: bool, as_json: bool
) -> None:
    """List images by name. PATTERN selects names, as a shell's pattern selects files.

    \b
    Examples:
      dsecctl image ls --json
      dsecctl image ls 'tasks/*' --limit 20
    """

    with connect(or_embedded=True) as client:
        print_listing(client.list_images, pattern, limit, after, quiet, as_json)


@image.command()
@click.argument("names", nargs=-1, required=True, shell_complete=image_names)
def rm(names: tuple[str, ...]) -> None:
    """Remove names. Sandboxes that use them go on. `image gc` frees the space.

    \b
    Example:
      dsecctl image rm mine:v2
    """
    code = 0
    with connect(or_embedded=True) as client:
        for name in names:
            try:
                client.remove_image(name)
                click.echo(name)
            except (NotFound, InvalidArgument) as error:
                output.complain(str(error))
                code = output.FAILURE
    sys.exit(code)


@image.command()
@layer_option
@json_option
@click.argument("name", shell_complete=image_names)
def inspect(name: str, layers: tuple[str, ...], as_json: bool) -> None:
    """Show what an image or a layer is made of, and how much of it the node has cached.

    \b
    Example:
      dsecctl image inspect --layer workspace:v1 debian
    """

    def row(each: LayerInfo) -> list[str]:
        sizes = map(output.size, (each.size_bytes, each.stored_bytes, each.cached_bytes))
        share = f"{100 * each.cached_bytes // each.size_bytes}%"
        listed = "-" if each.prefetch_chunks is None else f"{each.prefetch_chunks} chunks"
        return [_short(each.digest), *sizes, share, each.mounted or "-", listed]

    with connect(or_embedded=True) as client:
        details = client.inspect_image(name, layers=layers)
    if as_json:
        output.print_json(details)
    else:
        print_stored(details.image, as_json)
        headings = ["LAYER", "SIZE", "COMPRESSED", "CACHED", "SHARE", "MOUNTED", "PREFETCH"]
        output.print_table(headings, map(row, details.layers))


@image.command()
@layer_option
@click.argument("name", shell_complete=image_names)
def fetch(name: str, layers: tuple[str, ...]) -> None:
    """Bring all of an image or a layer into the node's cache.

    \b
    Example:
      dsecctl image fetch debian
    """
    with connect(or_embedded=True) as client, output.show_progress(name) as on_progress:
        client.fetch_image(name, layers=layers, on_progress=on_progress)


@image.command()
@layer_option
@click.argument("name", shell_complete=image_names)
def forget_prefetch(name: str, layers: tuple[str, ...]) -> None:
    """Drop a prefetch list, so that the next cold run records a new one.

    \b
    Example:
      dsecctl image forget-prefetch --layer workspace:v1 debian
    """
    with connect(or_embedded=True) as client:
        client.forget_prefetch(name, layers=layers)


@image.command()
@click.option("-n", "--dry-run", is_flag=True, help="Only say what would go.")
@json_option
def gc(dry_run: bool, as_json: bool) -> None:
    """Remove from the store what no name, no sandbox on any node, and no import needs.

    \b
    Example:
      dsecctl image gc --dry-run
    """
    with connect(or_embedded=True) as client:
        gone = client.gc_images(dry_run=dry_run)
    if as_json:
        output.print_json(gone)
    else:
        counts = f"layers: {gone.layers}, packs: {gone.packs}"
        click.echo(f"{'Would free' if dry_run else 'Freed'} {output.size(gone.bytes)} ({counts})")


@image.command()
@click.option("--from", "source", metavar="URL", help="Default: this host's store.")
@click.option("--to", "target", metavar="URL", required=True, help="Such as an overflow pool's.")
@click.option("--project", default=ROOT, show_default=True, help="Whose names these are.")
@click.argument("names", nargs=-1, required=True)
def sync(names: list[str], source: str | None, target: str, project: str) -> None:
    """Copy images and layers to another store. It runs here, with your access to both.

    \b
    Example:
      dsecctl image sync --from 3fs:///3fs/dsec --to s3://cloud-pool/dsec debian tools:v2
    """
    import trio  # these are imported late, since only Linux has them

    from dsec.dsecd.config import node_config
    from dsec.lazyfs.names import canonical_name
    from dsec.lazyfs.store.access import Store
    from dsec.lazyfs.store.sync import sync

    host = node_config.load(None)
    project = checked_name(project)
    source_url = node_config.with_storage(host, source).store or ""
    target_url = node_config.with_storage(host, target).store or ""

    async def copy() -> int:
        origin = Store(source_url, host.store_patience_s, f"there is no store at {source_url}")
        destination = Store(target_url, host.store_patience_s)
        canonical_names = [canonical_name(each) for each in names]
        return await sync(origin, destination, canonical_names, project, on_progress)

    async def copy_until_signalled() -> int:
        token = trio.lowlevel.current_trio_token()
        scope = trio.CancelScope()
        with signals.cancelling(lambda: token.run_sync_soon(scope.cancel)), scope:
            return await copy()
        raise AssertionError("only a signal cancels the copy, and that exits")

    with output.show_progress(target_url) as on_progress:
        sent = trio.run(copy_until_signalled)
    click.echo(f"Sent {output.size(sent)}.")
