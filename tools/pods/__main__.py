"""The command line of the pods' programs. Each imports only its own part, since probes recur."""

import sys
from pathlib import Path

import click

from libdsec import DSecError, logs


@click.group()
def main() -> None:
    """Run one of the programs of DSec's Helm chart. docs/kubernetes.md describes the pods."""
    logs.configure("info")


@main.command()
@click.option("--drain-timeout", required=True, type=click.IntRange(0), metavar="SECONDS")
def hold_sandboxes(drain_timeout: int) -> None:
    """Lend this container's cgroup to the sandboxes, and drain the node at SIGTERM."""
    from dsec.tools.pods import sandboxes_pod

    sandboxes_pod.hold(drain_timeout)


@main.command()
@click.option("--host", required=True, help="The address at which coordinators reach this host.")
@click.argument("secret_file", type=click.Path(path_type=Path))
def run_node(host: str, secret_file: Path) -> None:
    """Enroll this host with the join secret in SECRET_FILE, and run dsecd."""
    from dsec.tools.pods import daemon_pod

    daemon_pod.run(secret_file, host)


@main.command()
def await_drain() -> None:
    """Wait for as long as the sandboxes' pod is draining the node."""
    from dsec.tools.pods import lent_cgroup

    lent_cgroup.wait_while_stopping()


@main.command()
def check_node() -> None:
    """Fail unless the daemon answers, and can make sandboxes in the sandboxes' pod."""
    from dsec.tools.pods import probes

    probes.check_node()


@main.command()
def check_coordinator() -> None:
    """Fail unless the coordinator serves clients."""
    from dsec.tools.pods import probes

    probes.check_coordinator()


@main.command()
def check_etcd() -> None:
    """Fail unless this member of etcd is part of a quorum."""
    from dsec.tools.pods import probes

    probes.check_etcd()


if __name__ == "__main__":
    try:
        main(prog_name="python -m dsec.tools.pods")
    except (DSecError, OSError) as error:
        sys.exit(f"dsec: {error}")
