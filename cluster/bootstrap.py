"""Makes and changes the directory from which an operator sets a cluster up, for `dsecctl cluster`.

That directory, `cluster_dir` here, holds:

- `ca.pem` and `ca.key`: the certificate authority of the coordinators and the nodes.
- `etcd-ca.pem` and `etcd-ca.key`: etcd's own authority, so that no node's certificate opens etcd.
- `cluster.json`: the addresses, the first records for etcd, and the last serial that was given out.
- `client.env`: the variables for a client, with the first admin token.
- `hosts/NAME/`: the keys and the settings to install on each host.
"""

import json
import secrets
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dsec.cluster import identity
from dsec.cluster.certificates import certify, key_of
from dsec.cluster.settings import FORMAT, is_loopback
from libdsec import revocations, sockets, tls
from libdsec._endpoints import COORDINATOR_PORT
from libdsec.atomic_files import replace_file
from libdsec.errors import AlreadyExists, InvalidArgument, NotFound
from libdsec.revocations import Revocation, Revocations
from libdsec.versions import check_version

NODE_PORT = 7441
ETCD_PORT = 2379

HostPort = tuple[str, int]


def _write(path: Path, content: str | bytes) -> None:
    """Replace a file atomically, with one that only its owner can read."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    replace_file(path, content, durable=False, mode=0o600)


def _write_json(path: Path, fields: dict[str, Any]) -> None:
    _write(path, json.dumps({"format": FORMAT, **fields}, indent=2))


def _write_certificate(path: Path, authority: Path, role: str, host: str, serial: int = 0) -> None:
    """Write a new certificate and its key to one file."""
    certificate, key = certify(authority, role, host, serial=serial)
    _write(path, certificate + key)


def read_description(cluster_dir: Path) -> dict[str, Any]:
    """Return the content of the directory's `cluster.json`."""
    try:
        cluster: dict[str, Any] = json.loads((cluster_dir / "cluster.json").read_text())
    except (OSError, ValueError) as error:
        raise InvalidArgument(
            f"{cluster_dir} is not what `dsecctl cluster init` makes: {error}"
        ) from None
    check_version(cluster_dir, found=cluster["format"], supported=FORMAT)
    return cluster


def _next_serial(cluster_dir: Path) -> int:
    """Return a serial for certificates or a revocation, which is above all that came before.

    It follows the clock, so that this also holds in a directory that has come from an old backup.
    """
    cluster = read_description(cluster_dir)
    serial: int = max(cluster.get("serial", 0) + 1, time.time_ns() // 1_000_000)
    _write_json(cluster_dir / "cluster.json", cluster | {"serial": serial})
    return serial


def _make_authority(cluster_dir: Path, name: str) -> None:
    certificate, key = certify(None, "authority", f"DSec {name} {secrets.token_hex(4)}")
    _write(cluster_dir / f"{name}.pem", certificate)
    _write(cluster_dir / f"{name}.key", key)


def _parse_addresses(addresses: Sequence[str], default_port: int) -> list[HostPort]:
    parsed = [sockets.place_of(each, default_port) for each in addresses]
    for host, _ in parsed:
        if len(host) > 64 or not host.strip("."):
            raise InvalidArgument(f"{host!r} is not a host's name of up to 64 characters")
    return parsed


def _listen_address(host: str, port: int) -> str:
    """Return the address to listen on, for a service that others reach at this host and port.

    A name may lead elsewhere on its own host, so a named host listens on all its addresses.
    """
    is_an_ip_address = ":" in host or host.replace(".", "").isdigit()
    if host == "localhost":
        host = "127.0.0.1"
    elif not is_an_ip_address:
        host = "0.0.0.0"
    return sockets.address_of((host, port))


def _host_directory(cluster_dir: Path, host: str, port: int, default_port: int) -> Path:
    """Return a host's directory. On loopback, each service of a kind has one of its own."""
    is_one_of_several = is_loopback(host) and port != default_port
    return cluster_dir / "hosts" / (f"{host}-{port}" if is_one_of_several else host)


def _etcd_url(host: str, port: int) -> str:
    return "https://" + sockets.address_of((host, port))


def _add_etcd_member(cluster_dir: Path, member: HostPort, members: list[HostPort]) -> Path:
    """Give a member of etcd new keys, and settings if it has none. Return its directory.

    The members talk to each other on the port after their clients'. The paths in the settings are
    relative, so etcd has to run in that directory.
    """
    host, port = member
    directory = _host_directory(cluster_dir, host, port, ETCD_PORT)
    _write_certificate(directory / "etcd.pem", cluster_dir / "etcd-ca.pem", "etcd", host)
    shutil.copy(cluster_dir / "etcd-ca.pem", directory)
    names = {each: f"dsec-{number}" for number, each in enumerate(members)}
    peers = [
        f"{name}={_etcd_url(peer_host, peer_port + 1)}"
        for (peer_host, peer_port), name in names.items()
    ]
    security = {
        "cert-file": "etcd.pem",
        "key-file": "etcd.pem",
        "trusted-ca-file": "etcd-ca.pem",
        "client-cert-auth": True,
    }
    settings = {
        "name": names[member],
        "data-dir": "/var/lib/dsec-etcd",
        "listen-client-urls": "https://" + _listen_address(host, port),
        "advertise-client-urls": _etcd_url(host, port),
        "listen-peer-urls": "https://" + _listen_address(host, port + 1),
        "initial-advertise-peer-urls": _etcd_url(host, port + 1),
        "initial-cluster": ",".join(peers),
        "client-transport-security": security,
        "peer-transport-security": security,
        "enable-grpc-gateway": True,
        "auto-compaction-mode": "periodic",
        "auto-compaction-retention": "1h",
        "logger": "zap",
        "log-level": "warn",
    }
    if not (directory / "etcd.yaml").exists():
        _write(directory / "etcd.yaml", json.dumps(settings, indent=2))
    return directory


def _add_coordinator(
    cluster_dir: Path, address: HostPort, cluster: dict[str, Any], serial: int
) -> Path:
    host, port = address
    directory = _host_directory(cluster_dir, host, port, COORDINATOR_PORT)
    etcd_authority = cluster_dir / "etcd-ca.pem"
    _write_certificate(
        directory / "coordinator.pem", cluster_dir / "ca.pem", tls.COORDINATOR, host, serial
    )
    _write_certificate(directory / "etcd-client.pem", etcd_authority, tls.COORDINATOR, host)
    shutil.copy(etcd_authority, directory)
    settings = {
        "listen": _listen_address(host, port),
        "etcd": cluster["etcd"],
        "first": cluster["first"],
    }
    _write_json(directory / "coordinator.json", settings)
    return directory


def _add_node(cluster_dir: Path, address: HostPort, cluster: dict[str, Any], serial: int) -> Path:
    host, port = address
    directory = _host_directory(cluster_dir, host, port, NODE_PORT)
    _write_certificate(directory / "node.pem", cluster_dir / "ca.pem", tls.NODE, host, serial)
    settings = {
        "address": sockets.address_of(address),
        "listen": _listen_address(host, port),
        "coordinators": cluster["coordinators"],
    }
    _write_json(directory / "node.json", settings)
    return directory


def add_hosts(cluster_dir: Path, coordinators: Sequence[str], nodes: Sequence[str]) -> list[Path]:
    """Make a directory with new keys for each coordinator and each node, and return them.

    A new coordinator is listed only in the settings of nodes that are added with it or later.
    """
    new_coordinators = _parse_addresses(coordinators, COORDINATOR_PORT)
    new_nodes = _parse_addresses(nodes, NODE_PORT)
    serial = _next_serial(cluster_dir)
    cluster = read_description(cluster_dir)
    for address in map(sockets.address_of, new_coordinators):
        if address not in cluster["coordinators"]:
            cluster["coordinators"].append(address)
    directories = [
        _add_coordinator(cluster_dir, each, cluster, serial) for each in new_coordinators
    ]
    directories += [_add_node(cluster_dir, each, cluster, serial) for each in new_nodes]
    for directory in directories:
        shutil.copy(cluster_dir / "ca.pem", directory)
        if (cluster_dir / revocations.FILE_NAME).exists():
            shutil.copy(cluster_dir / revocations.FILE_NAME, directory)
    _write_json(cluster_dir / "cluster.json", cluster)
    return directories


def _nodes_on(cluster_dir: Path, host: str) -> list[str]:
    """Return the addresses of the nodes on a host, from their directories."""
    files = sorted(cluster_dir.glob("hosts/*/node.json"))
    addresses = [json.loads(file.read_text())["address"] for file in files]
    return [address for address in addresses if sockets.place_of(address)[0] == host]


def revoke_host(cluster_dir: Path, host: str) -> tuple[Revocation, list[Path]]:
    """Sign a revocation of all that the host has been given, and give its directory new keys.

    Return the revocation, and all the directories that have changed. etcd knows nothing of
    revocations. So if the host had a key to etcd, etcd gets a new authority, and every host that
    uses etcd gets new keys too.
    """
    cluster = read_description(cluster_dir)
    nodes = _nodes_on(cluster_dir, host)
    members = _parse_addresses(cluster["etcd"], ETCD_PORT)
    coordinators = _parse_addresses(cluster["coordinators"], COORDINATOR_PORT)
    has_key_to_etcd = any(name == host for name, _ in members + coordinators)
    if not nodes and not has_key_to_etcd:
        raise NotFound(
            f"{cluster_dir} has no host {host[:64]!r}. If a node's directory has been removed from "
            "hosts/, make it again with `dsecctl cluster add` first"
        )
    known = Revocations(cluster_dir / "ca.pem")
    known.load(cluster_dir / revocations.FILE_NAME)
    revocation = Revocation.signed(key_of(cluster_dir / "ca.pem"), host, _next_serial(cluster_dir))
    known.add(revocation)
    revocations.write(cluster_dir / revocations.FILE_NAME, known.by_host.values())
    if not has_key_to_etcd:
        return revocation, add_hosts(cluster_dir, [], nodes)
    _make_authority(cluster_dir, "etcd-ca")
    directories = [_add_etcd_member(cluster_dir, member, members) for member in members]
    return revocation, directories + add_hosts(cluster_dir, cluster["coordinators"], nodes)


def create_cluster(
    cluster_dir: Path, coordinators: Sequence[str], nodes: Sequence[str], etcd: Sequence[str]
) -> tuple[list[Path], dict[str, str]]:
    """Make a new cluster's files. Return the hosts' directories and a client's variables.

    The directories are those of etcd's members, the coordinators and the nodes, in that order.
    """
    members = _parse_addresses(etcd, ETCD_PORT)
    addresses = map(sockets.address_of, _parse_addresses(coordinators, COORDINATOR_PORT))
    _parse_addresses(nodes, NODE_PORT)  # A bad address is refused before anything is written.
    if cluster_dir.exists() and any(cluster_dir.iterdir()):
        raise AlreadyExists(f"{cluster_dir} is not empty")
    cluster_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    _make_authority(cluster_dir, "ca")
    _make_authority(cluster_dir, "etcd-ca")
    secret = identity.new_secret()
    description = {
        "coordinators": [],
        "etcd": [sockets.address_of(member) for member in members],
        "first": identity.first_records(secret),
    }
    _write_json(cluster_dir / "cluster.json", description)
    directories = [_add_etcd_member(cluster_dir, member, members) for member in members]
    directories += add_hosts(cluster_dir, coordinators, nodes)
    variables = {
        "DSEC_ADDRESS": "tls://" + ",".join(addresses),
        "DSEC_TOKEN": secret,
        "DSEC_CA_FILE": f"{cluster_dir.absolute()}/ca.pem",
    }
    write_variables(cluster_dir / "client.env", variables)
    return directories, variables


def write_variables(path: Path, variables: dict[str, str]) -> None:
    """Write a file of NAME=VALUE lines that only its owner can read."""
    _write(path, "".join(f"{name}={value}\n" for name, value in variables.items()))
