"""The `dsecd` command: it reads the settings, prepares the process, and runs the daemon."""

import contextlib
import dataclasses
import json
import os
import re
import resource
import socket as sockets
import sys
from pathlib import Path
from typing import Any

import click

from libdsec.errors import DSecError, Unsupported, error_to_wire
from libdsec.protocol.shards import MAX_SHARDS


def notify_systemd() -> None:
    """Tell systemd that the service is ready, if systemd has started it."""
    if address := os.environ.pop("NOTIFY_SOCKET", ""):
        with sockets.socket(sockets.AF_UNIX, sockets.SOCK_DGRAM) as notice:
            notice.sendto(b"READY=1", re.sub("^@", "\0", address))


def _run(
    config_file: Path | None,
    state_dir: Path | None,
    socket: Path | None,
    docker_socket: Path | None,
    store: str | None,
    parent_cgroup: Path | None,
    shards: int | None,
    stop_sandboxes: bool,
    embedded: bool,
) -> None:
    """Run the daemon with those options in place of the configuration file's.

    An embedded node is one that the SDK starts for itself. It has a state directory of its own,
    says its address on standard output, and stops when its parent process exits.
    """
    if sys.platform != "linux":
        raise Unsupported("dsecd runs only on Linux")
    # Imported late, since other systems have none of the node's dependencies.
    import trio

    from dsec.dsecd import _native, daemon
    from dsec.dsecd.config import node_config
    from dsec.dsecd.host.state import StateDirectory
    from dsec.isolation.cgroup_host import move_to_own_scope
    from dsec.isolation.plan_parts import OOM_SCORE
    from libdsec import logs

    owner = os.pidfd_open(os.getppid()) if embedded else None
    settings = node_config.load(config_file)
    if os.geteuid() != 0:
        raise Unsupported("dsecd needs root: run it with sudo")
    state_dir = (state_dir or settings.state_dir).absolute()
    settings = node_config.with_storage(dataclasses.replace(settings, state_dir=state_dir), store)

    if embedded:
        settings = dataclasses.replace(
            settings,
            parent_cgroup=None,
            metrics_address=None,
            run_code=None,
            docker_socket=None,
            cluster=None,
            log_level="error",
        )
    logs.configure(settings.log_level)
    if docker_socket:
        settings = dataclasses.replace(settings, docker_socket=docker_socket.absolute())
    if shards:
        settings = dataclasses.replace(settings, shards=shards)
    if embedded or stop_sandboxes:
        settings = dataclasses.replace(settings, stop_sandboxes_on_exit=True)
    if parent_cgroup:
        settings = dataclasses.replace(settings, parent_cgroup=Path("/", parent_cgroup))
    if not settings.parent_cgroup:
        move_to_own_scope()
    os.umask(0o022)
    with contextlib.suppress(PermissionError):  # If memory runs out, sandboxes are killed first.
        OOM_SCORE.write_text("-900")
    _native.reuse_large_buffers()
    _native.use_one_heap()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        _native.enter_private_mount_namespace()
    except PermissionError:
        raise Unsupported(
            "dsecd needs CAP_SYS_ADMIN: in a container or a pod, run it privileged"
        ) from None

    if embedded:
        state = StateDirectory.first_free(state_dir / "embedded")
        state.forget_records()
        socket = state.path / "dsecd.sock"
    else:
        state = StateDirectory(state_dir)
        socket = (socket or settings.socket).absolute()
    settings = dataclasses.replace(settings, socket=socket)

    def on_ready() -> None:
        if embedded:
            print(json.dumps({"address": f"unix://{socket}"}), flush=True)
        else:
            notify_systemd()

    trio.run(daemon.serve, settings, state, owner, on_ready)


def _first_error(error: BaseException) -> BaseException:
    """Return the first error in a group, however deeply the groups are nested."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


_PATH = click.Path(path_type=Path)


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--config", "config_file", type=_PATH, help="Default: /etc/dsec/dsecd.toml.")
@click.option("--state-dir", type=_PATH, help="Default: /var/lib/dsec.")
@click.option("--socket", type=_PATH, help="Default: /run/dsec/dsecd.sock.")
@click.option("--docker-socket", type=_PATH, help="Serve Docker's Engine API there too.")
@click.option(
    "--store", metavar="URL", help="file://, 3fs:// or s3://. Default: in the state directory."
)
@click.option("--parent-cgroup", type=_PATH, help="Holds the sandboxes. Default: dsecd's own.")
@click.option(
    "--shards",
    type=click.IntRange(1, MAX_SHARDS),
    metavar="COUNT",
    help="Processes that own sandboxes. Default: one for every eight CPUs.",
)
@click.option("--stop-sandboxes-on-exit", "stop_sandboxes", is_flag=True, help="End them too.")
@click.option("--embedded", is_flag=True, hidden=True)
@click.version_option(package_name="dsec")
def main(embedded: bool, **options: Any) -> None:
    """Run a DSec node in the foreground. Options override the configuration file.

    It logs lines of JSON to standard error. SIGTERM or Ctrl-C stops it. Its sandboxes run on,
    and the next dsecd with the same state directory takes them over.

    \b
    Examples:
      sudo dsecd
      sudo dsecd --state-dir /data/dsec --socket /run/dsec/second.sock
    """
    failed = False
    try:
        _run(embedded=embedded, **options)
    except* (DSecError, OSError) as errors:
        error = _first_error(errors)
        if not isinstance(error, DSecError):
            error = Unsupported(f"the host refused: {error}. Try `dsecctl doctor`")
        if embedded:
            print(json.dumps(error_to_wire(error)), flush=True)
        else:
            click.echo(f"dsecd: {error}", err=True)
        failed = True  # If it were raised here, SystemExit would be wrapped in a group.
    sys.exit(failed)
