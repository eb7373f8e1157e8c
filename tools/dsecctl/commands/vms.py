"""The `vm` subcommands, which prepare kernels and disks, and save or look at running VMs."""

import sys
from pathlib import Path
from typing import BinaryIO

import click

from dsec.tools.dsecctl import output
from dsec.tools.dsecctl.commands import images
from dsec.tools.dsecctl.completion import sandbox_ids
from dsec.tools.dsecctl.connect import connect
from dsec.tools.dsecctl.output import json_option

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
_sandbox = click.argument("id", shell_complete=sandbox_ids)


@click.group()
def vm() -> None:
    """Prepare kernels and disks for VMs, and save or look at those that run.

    \b
    Examples:
      sudo dsecctl vm prepare
      sudo dsecctl run --backend microvm debian -- uname -r
    """


@vm.command()
@click.option("--package", metavar="NAME", help="Or a .deb. Default: apt's newest cloud kernel.")
@click.option("--kernel", type=_FILE, help="A bzImage of your own, in place of a package.")
@click.option("--modules", type=_DIRECTORY, help="Its lib/modules/RELEASE, if it has modules.")
@click.option("--name", default="dsec-kernel", show_default=True, help="As in `vm_kernel`.")
@json_option
def prepare(
    package: str | None, kernel: Path | None, modules: Path | None, name: str, as_json: bool
) -> None:
    """Store the kernel that microVMs boot. Its package is unpacked, and not installed.

    \b
    Example:
      sudo dsecctl vm prepare --kernel arch/x86/boot/bzImage
    """
    from dsec.tools.images import guests  # imported late, since only Linux has it

    if (package and kernel) or (modules and not kernel):
        raise click.UsageError("give either --package, or --kernel with any --modules")
    with (
        connect(or_embedded=True) as client,
        guests.kernel_directory(package, kernel, modules) as directory,
        output.show_progress(name) as on_progress,
    ):
        stored = guests.store_kernel(client, directory, name, on_progress)
    images.print_stored(stored, as_json)


@vm.command("import")
@json_option
@click.argument("disk", type=_FILE)
@click.argument("name")
def import_disk(disk: Path, name: str, as_json: bool) -> None:
    """Store a bootable qcow2 or raw DISK, for full VMs.

    \b
    Example:
      dsecctl vm import desktop.qcow2 desktop:v1
    """
    from dsec.tools.images import guests

    with connect(or_embedded=True) as client, output.show_progress(name) as on_progress:
        stored = guests.import_disk(client, disk, name, on_progress)
    images.print_stored(stored, as_json)


@vm.command("install-agent")
@click.argument("root", type=_DIRECTORY)
def install_agent(root: Path) -> None:
    """Put aether, as a systemd service, in the ROOT directory of a system that is to be a full VM.

    \b
    Example:
      sudo dsecctl vm install-agent /mnt/guest
    """
    from dsec.tools.images import guests

    guests.install_agent(root)


@vm.command()
@json_option
@_sandbox
@click.argument("name")
def save(id: str, name: str, as_json: bool) -> None:
    """Store a VM's memory and disks as NAME.

    \b
    Example:
      dsecctl vm save 3f2a halfway
    """
    with connect() as client, output.show_progress(name) as on_progress:
        saved = client.attach(id).save(name, on_progress=on_progress)
    if as_json:
        output.print_json(saved)
    else:
        click.echo(saved.digest)


@vm.command()
@click.argument("name")
def restore(name: str) -> None:
    """Start a sandbox that goes on from a saved VM, and print its id.

    \b
    Example:
      id=$(dsecctl vm restore halfway)
    """
    with connect() as client:
        click.echo(client.restore(name).id)


@vm.command()
@_sandbox
@click.argument("file", type=click.File("wb", lazy=True))
def screenshot(id: str, file: BinaryIO) -> None:
    """Write a full VM's screen to FILE, as PNG.

    \b
    Example:
      dsecctl vm screenshot 3f2a screen.png
    """
    with connect() as client:
        picture = client.attach(id).screenshot()
    file.write(picture)


@vm.command()
@_sandbox
def console(id: str) -> None:
    """Print what a VM's serial console has shown.

    \b
    Example:
      dsecctl vm console 3f2a | tail
    """
    with connect() as client:
        text = client.attach(id).read_console()
    if sys.stdout.isatty():  # keep a guest's control characters from the terminal
        text = bytes(each if each >= 32 or each in b"\n\t" else 32 for each in text)
        text = text.decode("ascii", "replace").encode()
    sys.stdout.buffer.write(text)
