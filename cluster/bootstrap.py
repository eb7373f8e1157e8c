"""What `cluster init` makes: two authorities, a first token, and a folder for each host.

etcd has an authority of its own, so that no node's certificate opens it.
"""

import json
import os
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
from libdsec.errors import AlreadyExists, InvalidArgument, NotFound, Unsupported
from libdsec.revocations import Revocation, Revocations

NODE_PORT, ETCD_PORT = 7441, 2379

Place = tuple[str, int]


def _write(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    draft.rename(path)


def _write_json(path: Path, **fields: object) -> None:
    _write(path, json.dumps({"format": FORMAT, **fields}, indent=2))


def read_description(top: Path) -> dict[str, Any]:
    """The content of the folder's `cluster.json`."""
    try:
        cluster: dict[str, Any] = json.loads((top / "cluster.json").read_text())
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"{top} is not what `dsecctl cluster init` makes: {error}") from None
    if cluster["format"] > FORMAT:
        raise Unsupported(f"{top} was made by a newer release; upgrade DSec")
    return cluster


def _take_serial(top: Path) -> int:
    """A number for certificates or a revocation, which is above all that came before.

    It follows the clock, so that this also holds in a folder that has come from an old backup.
    """
    cluster = read_description(top)
    serial: int = max(cluster.get("serial", 0) + 1, time.time_ns() // 1_000_000)
    _write_json(top / "cluster.json", **cluster | {"serial": serial})
    return serial


def _make_authority(top: Path, name: str) -> None:
    certificate, key = certify(None, "authority", f"DSec {name} {secrets.token_hex(4)}")
    _write(top / f"{name}.pem", certificate)
    _write(top / f"{name}.key", key)


def _places(addresses: Sequence[str], port: int) -> list[Place]:
    places = [sockets.place_of(each, port) for each in addresses]
    for host, _ in places:
        if len(host) > 64 or not host.strip("."):
            raise InvalidArgument(f"{host!r} is not a host's name of up to 64 characters")
    return places


def _bound(place: Place) -> str:
    """A name may lead elsewhere on its own host, so that is served on all addresses."""
    host = place[0]
    is_a_name = not (":" in host or host.replace(".", "").isdigit())
    host = "127.0.0.1" if host == "localhost" else "0.0.0.0" if is_a_name else host
    return sockets.address_of((host, place[1]))


def _folder_of(top: Path, place: Place, usual_port: int) -> Path:
    """Several of a kind on one host, which only loopback has, each get their own."""
    is_one_of_several = is_loopback(place[0]) and place[1] != usual_port
    return top / "hosts" / (f"{place[0]}-{place[1]}" if is_one_of_several else place[0])


def _add_etcd(top: Path, place: Place, members: list[Place]) -> Path:
    """Its peers use the next port. The paths are relative, for it to run in that folder."""

    def url(address: Place, step: int = 0, *, bound: bool = False) -> str:
        return "https://" + (_bound if bound else sockets.address_of)(
            (address[0], address[1] + step)
        )

    folder, names = (
        _folder_of(top, place, ETCD_PORT),
        {x: f"dsec-{n}" for n, x in enumerate(members)},
    )
    _write(folder / "etcd.pem", b"".join(certify(top / "etcd-ca.pem", "etcd", place[0])))
    shutil.copy(top / "etcd-ca.pem", folder)
    security = dict.fromkeys(("cert-file", "key-file"), "etcd.pem")
    security |= {"trusted-ca-file": "etcd-ca.pem", "client-cert-auth": True}  # type: ignore[dict-item]
    settings = {
        "name": names[place],
        "data-dir": "/var/lib/dsec-etcd",
        "listen-client-urls": url(place, bound=True),
        "advertise-client-urls": url(place),
        "listen-peer-urls": url(place, 1, bound=True),
        "initial-advertise-peer-urls": url(place, 1),
        "initial-cluster": ",".join(f"{name}={url(each, 1)}" for each, name in names.items()),
        "client-transport-security": security,
        "peer-transport-security": security,
        "enable-grpc-gateway": True,
        "auto-compaction-mode": "periodic",
        "auto-compaction-retention": "1h",
        "logger": "zap",
        "log-level": "warn",
    }
    if not (folder / "etcd.yaml").exists():
        _write(folder / "etcd.yaml", json.dumps(settings, indent=2))
    return folder


def add_hosts(top: Path, coordinators: Sequence[str], nodes: Sequence[str]) -> list[Path]:
    """Gives their folders. A coordinator that is new is on the lists of later nodes."""
    new, hosts, folders = _places(coordinators, COORDINATOR_PORT), _places(nodes, NODE_PORT), []
    serial = _take_serial(top)
    cluster = read_description(top)
    known = cluster["coordinators"] = [
        *dict.fromkeys([*cluster["coordinators"], *map(sockets.address_of, new)])
    ]
    for place in new:
        folders.append(folder := _folder_of(top, place, COORDINATOR_PORT))
        _write(
            folder / "coordinator.pem",
            b"".join(certify(top / "ca.pem", tls.COORDINATOR, place[0], serial=serial)),
        )
        _write(
            folder / "etcd-client.pem",
            b"".join(certify(top / "etcd-ca.pem", tls.COORDINATOR, place[0])),
        )
        shutil.copy(top / "etcd-ca.pem", folder)
        fields = {"listen": _bound(place), "etcd": cluster["etcd"], "first": cluster["first"]}
        _write_json(folder / "coordinator.json", **fields)
    for place in hosts:
        folders.append(folder := _folder_of(top, place, NODE_PORT))
        _write(
            folder / "node.pem",
            b"".join(certify(top / "ca.pem", tls.NODE, place[0], serial=serial)),
        )
        address = sockets.address_of(place)
        _write_json(folder / "node.json", address=address, listen=_bound(place), coordinators=known)
    for folder in folders:
        shutil.copy(top / "ca.pem", folder)
        if (top / revocations.FILE_NAME).exists():
            shutil.copy(top / revocations.FILE_NAME, folder)
    _write_json(top / "cluster.json", **cluster)
    return folders


def revoke_host(top: Path, host: str) -> tuple[Revocation, list[Path]]:
    """Sign a revocation of all that the host has been given, and give its folder new keys.

    etcd knows nothing of revocations. So if the host had a key to etcd, etcd gets a new authority,
    and every host that uses etcd gets new keys too. It returns all the folders that have changed.
    """
    cluster = read_description(top)
    described = (json.loads(file.read_text()) for file in sorted(top.glob("hosts/*/node.json")))
    nodes = [x["address"] for x in described if sockets.place_of(x["address"])[0] == host]
    members = _places(cluster["etcd"], ETCD_PORT)
    coordinators = _places(cluster["coordinators"], COORDINATOR_PORT)
    has_key_to_etcd = any(name == host for name, _ in members + coordinators)
    if not nodes and not has_key_to_etcd:
        raise NotFound(
            f"{top} has no host {host[:64]!r}. If a node's folder has been removed from hosts/, "
            "make it again with `dsecctl cluster add` first"
        )
    known = Revocations(top / "ca.pem")
    known.load(top / revocations.FILE_NAME)
    known.add(revocation := Revocation.signed(key_of(top / "ca.pem"), host, _take_serial(top)))
    revocations.write(top / revocations.FILE_NAME, known.by_host.values())
    if not has_key_to_etcd:
        return revocation, add_hosts(top, [], nodes)
    _make_authority(top, "etcd-ca")
    folders = [_add_etcd(top, each, members) for each in members]
    return revocation, folders + add_hosts(top, cluster["coordinators"], nodes)


def found(
    top: Path, coordinators: Sequence[str], nodes: Sequence[str], etcd: Sequence[str]
) -> tuple[list[Path], dict[str, str]]:
    """Gives the folders of etcd, coordinators and nodes in turn, and a client's variables."""
    members = _places(etcd, ETCD_PORT)
    addresses = ",".join(map(sockets.address_of, _places(coordinators, COORDINATOR_PORT)))
    _places(nodes, NODE_PORT)
    if top.exists() and any(top.iterdir()):
        raise AlreadyExists(f"{top} is not empty")
    top.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name in ("ca", "etcd-ca"):
        _make_authority(top, name)
    secret = identity.new_secret()
    fields = {"etcd": [*map(sockets.address_of, members)], "first": identity.first_records(secret)}
    _write_json(top / "cluster.json", coordinators=[], **fields)
    folders = [_add_etcd(top, each, members) for each in members] + add_hosts(
        top, coordinators, nodes
    )
    variables = {"DSEC_ADDRESS": f"tls://{addresses}", "DSEC_TOKEN": secret}
    write_variables(
        top / "client.env", variables := variables | {"DSEC_CA_FILE": f"{top.absolute()}/ca.pem"}
    )
    return folders, variables


def write_variables(path: Path, variables: dict[str, str]) -> None:
    _write(path, "".join(f"{name}={value}\n" for name, value in variables.items()))
