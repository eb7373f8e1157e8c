"""The `dsecctl cluster` subcommands, which set up and operate a cluster.

Modules that only Linux has are imported inside the commands, so that the others work anywhere.
"""

import functools
import json
import os
import shutil
import sys
import time
from pathlib import Path

import click

from dsec.tools.dsecctl import output
from dsec.tools.dsecctl.connect import connect
from dsec.tools.dsecctl.options import seconds
from libdsec import InvalidArgument, NotFound, Unavailable, Unsupported

_INSTALLED = Path("/etc/dsec/cluster")
_NEW_DIRECTORY = click.Path(file_okay=False, path_type=Path)
_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_UNITS = {"etcd.yaml": "dsec-etcd", "coordinator.json": "dsec-coordinator", "node.json": "dsecd"}
_hosts = functools.partial(click.option, multiple=True, metavar="HOST[:PORT]")
_via = click.option("--via", metavar="HOST[:PORT]", help="Ask the coordinator at this address.")
_to = click.option("--to", default=_INSTALLED, show_default=True, type=_NEW_DIRECTORY)
_config = click.option(
    "--config", default="/etc/dsec/dsecd.toml", show_default=True, envvar="DSEC_CONFIG"
)


def _print_directories(directories: list[Path]) -> None:
    """Print each directory once, though a host with several services is listed for each."""
    for directory in dict.fromkeys(directories):
        click.echo(directory)


@click.group()
def cluster() -> None:
    """Set up and run a cluster. docs/cluster.md goes through it.

    \b
    Examples:
      sudo dsecctl cluster local --nodes 3 --state-dir /var/tmp/trial
      dsecctl cluster nodes
    """


@cluster.command()
@_hosts("--coordinator", "coordinators", required=True)
@_hosts("--node", "nodes")
@_hosts("--etcd", help="Default: on each coordinator's host.")
@click.option("--etcd-ca", type=_FILE, help="The authority of an etcd that exists already.")
@click.option("--etcd-cert", type=_FILE, help="A client's certificate for that etcd.")
@click.option("--etcd-key", type=_FILE, help="The key of that certificate.")
@click.option("--etcd-prefix", help="What DSec's keys in that etcd start with. Default: /dsec/.")
@click.option(
    "--alias", "aliases", multiple=True, metavar="HOST", help="Another name of the coordinators."
)
@click.argument("directory", type=_NEW_DIRECTORY)
def init(
    directory: Path,
    coordinators: list[str],
    nodes: list[str],
    etcd: list[str],
    etcd_ca: Path | None,
    etcd_cert: Path | None,
    etcd_key: Path | None,
    etcd_prefix: str | None,
    aliases: list[str],
) -> None:
    """Make certificates and the first token in DIRECTORY, and print a directory for each host.

    \b
    Example:
      dsecctl cluster init --coordinator a --node a --node b --node c ./cluster
    """
    from dsec.cluster import bootstrap
    from dsec.cluster.settings import DEFAULT_ETCD_PREFIX
    from libdsec.sockets import address_of, place_of

    existing_etcd = None
    if etcd and etcd_ca and etcd_cert and etcd_key:
        prefix = DEFAULT_ETCD_PREFIX if etcd_prefix is None else etcd_prefix
        existing_etcd = bootstrap.ExistingEtcd(etcd_ca, etcd_cert, etcd_key, prefix)
    elif etcd_ca or etcd_cert or etcd_key or etcd_prefix is not None:
        raise click.UsageError(
            "an etcd that exists already needs --etcd, --etcd-ca, --etcd-cert and --etcd-key"
        )
    hosts = dict.fromkeys(place_of(each, 1)[0] for each in coordinators)
    etcd = etcd or [address_of((host, bootstrap.ETCD_PORT)) for host in hosts]
    host_directories, _ = bootstrap.create_cluster(
        directory, coordinators, nodes, etcd, existing_etcd=existing_etcd, aliases=aliases
    )
    _print_directories(host_directories)
    click.echo(f"The first token is in {directory / 'client.env'}, and lasts 30 days.", err=True)


@cluster.command()
@_hosts("--coordinator", "coordinators")
@_hosts("--node", "nodes")
@click.argument("directory", type=_DIRECTORY)
def add(directory: Path, coordinators: list[str], nodes: list[str]) -> None:
    """Make directories for more hosts, in the DIRECTORY that `init` made.

    \b
    Example:
      dsecctl cluster add --node d --node e ./cluster
    """
    from dsec.cluster import bootstrap

    if not (coordinators or nodes):
        raise click.UsageError("give --coordinator or --node")
    _print_directories(bootstrap.add_hosts(directory, coordinators, nodes))


@cluster.command()
@click.option("--ttl", type=float, metavar="SECONDS", help="Default: 30 days.")
@click.option("--note", default="", help="Whom or what it is for.")
@click.option("--replace", metavar="ID", help="Revoke that token, and keep those that it made.")
@_via
@output.json_option
@click.argument("directory", type=_DIRECTORY)
def token(
    directory: Path,
    ttl: float | None,
    note: str,
    replace: str | None,
    via: str | None,
    as_json: bool,
) -> None:
    """Make an admin token with the key in the DIRECTORY that `init` made, and print it.

    It needs no other token, so it also works when the last one has been lost or revoked.

    \b
    Example:
      export DSEC_TOKEN=$(dsecctl cluster token ./cluster)
    """
    from dsec.cluster import authority

    made = authority.issue_admin_token(directory, ttl=ttl, note=note, replaces=replace, via=via)
    if as_json:
        output.print_json(made)
    else:
        click.echo(made.secret)


@cluster.command()
@click.option("--days", default=3650, show_default=True, type=click.IntRange(1, 3650))
@click.argument("directory", type=_DIRECTORY)
def secret(directory: Path, days: int) -> None:
    """Print a new join secret, with which any host can `enroll` itself as a node.

    It is made with the key in the DIRECTORY that `init` made, and admits hosts for --days.

    \b
    Example:
      (umask 077; dsecctl cluster secret ./cluster >join-secret)
    """
    from dsec.cluster import bootstrap

    made, directories = bootstrap.make_join_secret(directory, days)
    click.echo(made.as_text())
    click.echo(f"To end it: dsecctl cluster revoke {made.name} {directory}", err=True)
    for each in directories:
        click.echo(f"First install {each} with `cluster join`, and restart its services.", err=True)


@cluster.command()
@click.option("--enrolled", is_flag=True, help="HOST has enrolled itself with a join secret.")
@_via
@click.argument("host")
@click.argument("directory", type=_DIRECTORY)
def revoke(host: str, directory: Path, enrolled: bool, via: str | None) -> None:
    """Revoke the certificates of HOST with the key in the DIRECTORY that `init` made.

    It prints the directories that have new keys. Install each with `join`, and restart its
    services. HOST can also be a join secret's name, which revokes all the nodes that it admitted.

    \b
    Example:
      dsecctl cluster revoke c ./cluster
    """
    from dsec.cluster import authority, bootstrap
    from libdsec.sockets import place_of

    if enrolled:  # `enroll` and `nodes` print the address with its port.
        host, _ = place_of(host, bootstrap.NODE_PORT)
    revocation, directories = bootstrap.revoke_host(directory, host, is_enrolled=enrolled)
    _print_directories(directories)
    try:
        is_a_node = authority.publish(directory, revocation, via)
    except Unavailable as error:
        raise Unavailable(
            f"the cluster may not know of the revocation yet: {error}. Run this again, or install "
            "a coordinator from a directory that is printed above"
        ) from None
    if enrolled and not is_a_node:
        raise NotFound(
            f"the name {host} is revoked, but no node has it, so none was cut off. Give the "
            "address that `dsecctl cluster nodes` shows"
        )
    click.echo(f"{host} is revoked.", err=True)
    if directories:
        click.echo("Install the directories above with `cluster join`.", err=True)
    if enrolled:
        click.echo("If its join secret may have been stolen too, revoke that as well.", err=True)
    if not any((each / "etcd-ca.pem").exists() for each in directories):
        return
    description = bootstrap.read_description(directory)
    if bootstrap.uses_existing_etcd(description):
        click.echo("Its key still opens etcd, until etcd's operator replaces that key.", err=True)
    else:
        click.echo("Its key still opens etcd, until each member restarts with its own.", err=True)
    if description.get("join_secrets"):
        click.echo("If it was a coordinator, enrolled nodes have to enroll again.", err=True)


def _point_config_at(file: Path, directory: Path) -> None:
    """Set `cluster` in a node's configuration file, unless it names that directory already."""
    from dsec.dsecd.config import node_config

    found = node_config.load(file).cluster if file.exists() else None
    if found is None:
        # The line goes first, since whatever follows a table's heading belongs to that table.
        earlier = file.read_bytes().decode("utf-8-sig") if file.exists() else ""
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"cluster = {json.dumps(str(directory), ensure_ascii=False)}\n{earlier}")
    elif found != directory:
        raise InvalidArgument(f"{file} has another cluster, {found}; remove that line first")


@cluster.command()
@_to
@_config
@click.argument("directory", type=_DIRECTORY)
def join(directory: Path, to: Path, config: str) -> None:
    """Install this host's DIRECTORY, and say which services to start.

    \b
    Example:
      sudo dsecctl cluster join ./b
    """
    units = [unit for name, unit in _UNITS.items() if (directory / name).exists()]
    if not units:
        raise InvalidArgument(
            f"{directory} is not one of the directories in hosts/ that `init` makes"
        )
    if "dsecd" in units:
        _point_config_at(Path(config), to.absolute())
    to.mkdir(mode=0o700, parents=True, exist_ok=True)
    to.chmod(0o700)
    if not to.samefile(directory):
        for file in filter(Path.is_file, directory.iterdir()):
            shutil.copy(file, to)
    click.echo(f"Now run: systemctl enable {' '.join(units)}; systemctl restart {' '.join(units)}")


@cluster.command()
@click.option(
    "--advertise",
    metavar="HOST[:PORT]",
    help="Where coordinators reach this node. Default: the address from which it reaches them.",
)
@click.option(
    "--timeout",
    default=300.0,
    show_default=True,
    type=click.FloatRange(0),
    callback=seconds,
    help="Wait this many seconds for a coordinator.",
)
@_to
@_config
@click.argument("secret_file", type=_FILE)
def enroll(secret_file: Path, advertise: str | None, timeout: float, to: Path, config: str) -> None:
    """Make this host a node of the cluster whose join secret is in SECRET_FILE.

    \b
    Example:
      sudo dsecctl cluster enroll ./join-secret && sudo systemctl restart dsecd
    """
    from dsec.cluster import enrolment
    from dsec.cluster.join_secret import JoinSecret

    address = enrolment.enroll(JoinSecret.load(secret_file), to, advertise, timeout)
    _point_config_at(Path(config), to.absolute())
    click.echo(f"Enrolled as {address}. Now run: systemctl enable dsecd; systemctl restart dsecd")


@cluster.command()
@click.option("--listen", metavar="HOST:PORT", help="Default: as `init` was told.")
@click.option("--workers", type=click.IntRange(1, 64), help="Default: one for each core, up to 4.")
@click.option("--overflow-at", default=0.8, show_default=True, type=click.FloatRange(0, 1))
@click.option(
    "--wait-for-node",
    default=10.0,
    show_default=True,
    type=click.FloatRange(1),
    callback=seconds,
    help="Have calls wait this many seconds for a node that is down, as while its daemon restarts.",
)
@click.option(
    "--forget-after",
    default=600.0,
    show_default=True,
    type=click.FloatRange(1),
    callback=seconds,
    help="Forget a node that has enrolled itself once it has been gone for this many seconds.",
)
@click.option("--metrics", metavar="HOST:PORT", help="Serve Prometheus metrics, on loopback.")
@click.argument("directory", default=_INSTALLED, type=_DIRECTORY)
def serve(directory: Path, workers: int | None, **options: object) -> None:
    """Run a coordinator in the foreground. It logs lines of JSON to standard error.

    \b
    Example:
      sudo dsecctl cluster serve --workers 8
    """
    from dsec.cluster.serve import serve
    from dsec.dsecd.main import notify_systemd

    count = workers or min(4, len(os.sched_getaffinity(0)))
    try:
        serve(options | {"directory": str(directory.absolute())}, count, notify_systemd)
    except SystemExit:  # A signal is the usual way to stop this command.
        return


@cluster.command()
@click.option("--nodes", "count", default=3, show_default=True, type=click.IntRange(1, 32))
@click.option("--state-dir", required=True, type=_NEW_DIRECTORY)
@click.option("--store", metavar="URL", help="Default: in that directory.")
def local(count: int, state_dir: Path, store: str | None) -> None:
    """Run etcd, a coordinator and real nodes on this machine, until SIGTERM or Ctrl-C.

    Once it is ready, client.env in its directory has the variables for clients.

    \b
    Example:
      sudo dsecctl cluster local --nodes 3 --state-dir /var/tmp/trial
    """
    if sys.platform != "linux" or os.geteuid():
        raise Unsupported("nodes need root, on Linux")
    from dsec.cluster import bootstrap
    from dsec.dsecd.config import node_config
    from dsec.tools.harness import local_cluster

    settings: dict[str, object] = {}
    if store is not None:
        is_a_path = store and "://" not in store
        settings["store"] = os.path.abspath(store) if is_a_path else store
    host_config = node_config.load(None)
    for name in ("registries", "insecure_registries"):
        if getattr(host_config, name) is not None:
            settings[name] = getattr(host_config, name)
    file = state_dir / "client.env"
    file.unlink(missing_ok=True)
    try:
        with local_cluster.running(state_dir, count, workers=2, settings=settings) as running:
            bootstrap.write_variables(file, running.variables)
            click.echo(f"Ready. For a client: set -a; . {file.absolute()}; set +a", err=True)
            while True:
                running.check()
                time.sleep(0.5)
    except SystemExit:  # A signal is the usual way to stop this command.
        return
    finally:
        file.unlink(missing_ok=True)


@cluster.command()
@output.json_option
def nodes(as_json: bool) -> None:
    """List the nodes.

    \b
    Example:
      dsecctl cluster nodes
    """
    with connect() as client:
        found = client.list_nodes()
    if as_json:
        output.print_json(found)
        return
    headings = ("ID", "ADDRESS", "STATE", "SANDBOXES", "LOAD", "GPUS", "RESERVED FOR", "LABELS")
    rows = (
        (
            node.id,
            node.address,
            node.state,
            str(node.sandboxes),
            f"{node.load:.0%}",
            str(node.gpus),
            node.reserved_for or "-",
            ",".join(f"{name}={value}" for name, value in node.labels.items()),
        )
        for node in found
    )
    output.print_table(headings, rows)


@cluster.command()
@click.option("--undo", is_flag=True, help="Let the node take new sandboxes again.")
@click.argument("node")
def drain(node: str, undo: bool) -> None:
    """Place nothing more on NODE, and move its paused VMs to others. Run it again for later ones.

    \b
    Example:
      dsecctl cluster drain b
    """
    with connect() as client:
        moved = client.drain_node(node, not undo)
    click.echo("The node takes new sandboxes." if undo else f"The node drains; {moved} VMs moved.")


@cluster.command()
@click.argument("node")
@click.argument("project", required=False)
def reserve(node: str, project: str | None) -> None:
    """Keep NODE for PROJECT and those below it, or with no PROJECT, for all again.

    \b
    Example:
      dsecctl cluster reserve c team
    """
    with connect() as client:
        client.reserve_node(node, project)


@cluster.command()
@click.argument("node")
def forget(node: str) -> None:
    """Remove a NODE that is down for good. Its sandboxes are lost, and their keys are free.

    \b
    Example:
      dsecctl cluster forget c
    """
    with connect() as client:
        client.forget_node(node)
