"""Makes and changes the directory from which an operator sets a cluster up, for `dsecctl cluster`.

That directory, `cluster_dir` here, holds:

- `ca.pem` and `ca.key`: the certificate authority of the coordinators and the nodes.
- `etcd-ca.pem` and `etcd-ca.key`: etcd's own authority, so that no node's certificate opens etcd.
  With an etcd that exists already, there is no key, and `etcd-client.pem` is the coordinators' own.
- `node-ca.pem` and `node-ca.key`: the authority with which coordinators enrol nodes.
- `cluster.json`: the addresses, the first records for etcd, and the last serial that was given out.
- `client.env`: the variables for a client, with the first admin token.
- `hosts/NAME/`: the keys and the settings to install on each host.
"""

import json
import re
import secrets
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dsec.cluster import identity, node_authority
from dsec.cluster.certificates import certify, check_host_name, key_of
from dsec.cluster.join_secret import JoinSecret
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


class ExistingEtcd(NamedTuple):
    """How coordinators use an etcd that DSec has not set up."""

    ca_file: Path
    cert_file: Path
    key_file: Path
    prefix: str

    def check(self) -> None:
        """Raise InvalidArgument unless the prefix has the right form and the files can be used."""
        if not re.fullmatch(r"(/[\w.-]+)+/", self.prefix, re.ASCII):
            raise InvalidArgument(f"etcd's prefix must be like /dsec/, not {self.prefix[:100]!r}")
        try:
            # With no password given, OpenSSL would ask for one at the terminal.
            tls.context(self.ca_file).load_cert_chain(self.cert_file, self.key_file, password="")
        except OSError as error:
            raise InvalidArgument(
                f"{self.cert_file} and {self.key_file} are not a certificate and its unencrypted "
                f"key, in PEM: {error}"
            ) from None


def _write(path: Path, content: str | bytes) -> None:
    """Replace a file atomically, with one that only its owner can read."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    replace_file(path, content, durable=False, mode=0o600)


def _write_json(path: Path, fields: dict[str, Any]) -> None:
    oldest_format = 2 if "etcd_prefix" in fields else 1
    _write(path, json.dumps({"format": oldest_format, **fields}, indent=2))


def _write_certificate(
    path: Path, authority: Path, role: str, host: str, serial: int = 0, aliases: Sequence[str] = ()
) -> None:
    """Write a new certificate and its key to one file."""
    certificate, key = certify(authority, role, host, serial=serial, aliases=aliases)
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


def uses_existing_etcd(cluster: dict[str, Any]) -> bool:
    """Return whether the cluster with this description has an etcd that DSec has not set up."""
    return "etcd_prefix" in cluster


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
        check_host_name(host)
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
    key_file = directory / "coordinator.pem"
    aliases = cluster.get("aliases", ())
    _write_certificate(key_file, cluster_dir / "ca.pem", tls.COORDINATOR, host, serial, aliases)
    shutil.copy(etcd_authority, directory)
    for file in cluster_dir.glob(f"{node_authority.NAME}.*"):
        shutil.copy(file, directory)
    settings = {
        "listen": _listen_address(host, port),
        "etcd": cluster["etcd"],
        "first": cluster["first"],
    }
    if uses_existing_etcd(cluster):
        settings["etcd_prefix"] = cluster["etcd_prefix"]
        shutil.copy(cluster_dir / "etcd-client.pem", directory)
    else:
        _write_certificate(directory / "etcd-client.pem", etcd_authority, tls.COORDINATOR, host)
    _write_json(directory / "coordinator.json", settings)
    return directory


def _add_node(cluster_dir: Path, address: HostPort, cluster: dict[str, Any], serial: int) -> Path:
    host, port = address
    directory = _host_directory(cluster_dir, host, port, NODE_PORT)
    _write_certificate(directory / "node.pem", cluster_dir / "ca.pem", tls.NODE, host, serial)
    write_node_settings(directory, address, cluster["coordinators"])
    return directory


def write_node_settings(directory: Path, address: HostPort, coordinators: Sequence[str]) -> None:
    """Write the `node.json` of a node that coordinators reach at that address."""
    settings = {
        "address": sockets.address_of(address),
        "listen": _listen_address(*address),
        "coordinators": coordinators,
    }
    _write_json(directory / "node.json", settings)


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


def _known_revocations(cluster_dir: Path) -> Revocations:
    known = Revocations(cluster_dir / "ca.pem")
    known.load(cluster_dir / revocations.FILE_NAME)
    return known


def make_join_secret(cluster_dir: Path, days: int) -> tuple[JoinSecret, list[Path]]:
    """Make a join secret that admits nodes for that many days.

    Also return the coordinators' directories if they have changed. That happens once, in a cluster
    from a release that made no authority for nodes.
    """
    serial = _next_serial(cluster_dir)
    name = revocations.join_secret_name(serial)
    pair = certify(cluster_dir / "ca.pem", tls.JOIN_SECRET, name, serial=serial, days=days)
    cluster = read_description(cluster_dir)
    cluster.setdefault("join_secrets", []).append(name)
    _write_json(cluster_dir / "cluster.json", cluster)
    secret = JoinSecret(
        name=name,
        coordinators=cluster["coordinators"],
        ca=(cluster_dir / "ca.pem").read_text(),
        certificate_and_key=b"".join(pair).decode(),
        revocations=list(_known_revocations(cluster_dir).by_host.values()),
    )
    if (cluster_dir / f"{node_authority.NAME}.pem").exists():
        return secret, []
    _make_authority(cluster_dir, node_authority.NAME)
    return secret, add_hosts(cluster_dir, cluster["coordinators"], [])


def _nodes_on(cluster_dir: Path, host: str) -> list[str]:
    """Return the addresses of the nodes on a host, from their directories."""
    files = sorted(cluster_dir.glob("hosts/*/node.json"))
    addresses = [json.loads(file.read_text())["address"] for file in files]
    return [address for address in addresses if sockets.place_of(address)[0] == host]


def revoke_host(
    cluster_dir: Path, host: str, *, is_enrolled: bool = False
) -> tuple[Revocation, list[Path]]:
    """Sign a revocation of all that the host has been given, and give its directory new keys.

    `host` can also be the name of a join secret. With `is_enrolled` it need not be known here.

    Return the revocation, and all the directories that have changed. A revocation does not reach
    two other things that a host may have had. If it had a key to DSec's own etcd, etcd gets a new
    authority, and every host that uses etcd gets new keys. If it was a coordinator, the authority
    for enrolled nodes is replaced.
    """
    check_host_name(host)
    cluster = read_description(cluster_dir)
    nodes = _nodes_on(cluster_dir, host)
    members = [] if uses_existing_etcd(cluster) else _parse_addresses(cluster["etcd"], ETCD_PORT)
    coordinators = _parse_addresses(cluster["coordinators"], COORDINATOR_PORT)
    has_key_to_etcd = any(name == host for name, _ in members + coordinators)
    join_secrets = cluster.get("join_secrets", [])
    if not (nodes or has_key_to_etcd or is_enrolled or host in join_secrets):
        message = (
            f"{cluster_dir} has no host {host!r}. If a node's directory has been removed from "
            "hosts/, make it again with `dsecctl cluster add` first"
        )
        if join_secrets:
            message += ". For a node that has enrolled itself, give --enrolled. The join secrets "
            message += f"are {', '.join(join_secrets)}"
        raise NotFound(message)
    known = _known_revocations(cluster_dir)
    revocation = Revocation.signed(key_of(cluster_dir / "ca.pem"), host, _next_serial(cluster_dir))
    known.add(revocation)
    revocations.write(cluster_dir / revocations.FILE_NAME, known.by_host.values())
    if not has_key_to_etcd:
        return revocation, add_hosts(cluster_dir, [], nodes)
    if any(name == host for name, _ in coordinators):
        _make_authority(cluster_dir, node_authority.NAME)
    if members:
        _make_authority(cluster_dir, "etcd-ca")
    directories = [_add_etcd_member(cluster_dir, member, members) for member in members]
    return revocation, directories + add_hosts(cluster_dir, cluster["coordinators"], nodes)


def create_cluster(
    cluster_dir: Path,
    coordinators: Sequence[str],
    nodes: Sequence[str],
    etcd: Sequence[str],
    *,
    existing_etcd: ExistingEtcd | None = None,
    aliases: Sequence[str] = (),
) -> tuple[list[Path], dict[str, str]]:
    """Make a new cluster's files. Return the hosts' directories and a client's variables.

    The directories are those of etcd's members unless it exists already, the coordinators and the
    nodes, in that order. `aliases` are more names for every coordinator's certificate.
    """
    # Whatever is wrong is refused before anything is written.
    members = _parse_addresses(etcd, ETCD_PORT)
    addresses = map(sockets.address_of, _parse_addresses(coordinators, COORDINATOR_PORT))
    _parse_addresses(nodes, NODE_PORT)
    for alias in aliases:
        check_host_name(alias)
    if existing_etcd:
        existing_etcd.check()
    if cluster_dir.exists() and any(cluster_dir.iterdir()):
        raise AlreadyExists(f"{cluster_dir} is not empty")
    cluster_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    _make_authority(cluster_dir, "ca")
    _make_authority(cluster_dir, node_authority.NAME)
    secret = identity.new_secret()
    description: dict[str, Any] = {
        "coordinators": [],
        "aliases": list(aliases),
        "etcd": [sockets.address_of(member) for member in members],
        "first": identity.first_records(secret),
    }
    if existing_etcd:
        description["etcd_prefix"] = existing_etcd.prefix
        pair = (existing_etcd.cert_file.read_bytes(), existing_etcd.key_file.read_bytes())
        _write(cluster_dir / "etcd-ca.pem", existing_etcd.ca_file.read_bytes())
        _write(cluster_dir / "etcd-client.pem", b"\n".join(pair))
        directories = []
    else:
        _make_authority(cluster_dir, "etcd-ca")
        directories = [_add_etcd_member(cluster_dir, member, members) for member in members]
    _write_json(cluster_dir / "cluster.json", description)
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
