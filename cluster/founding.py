"""What `cluster init` makes: two authorities, a first token, and a folder for each host.

etcd has an authority of its own, so that no node's certificate opens it.
"""

import datetime
import ipaddress
import json
import os
import secrets
import shutil
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from dsec.cluster import identity
from dsec.cluster.settings import FORMAT, is_loopback
from libdsec import sockets, tls
from libdsec._endpoints import COORDINATOR_PORT
from libdsec.errors import AlreadyExists, InvalidArgument

NODE_PORT, ETCD_PORT = 7441, 2379
_YEARS = 10
_PEM = serialization.Encoding.PEM

Place = tuple[str, int]


def _write(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)


def _write_json(path: Path, **fields: object) -> None:
    _write(path, json.dumps({"format": FORMAT, **fields}, indent=2))


def _certify(authority: Path | None, role: str, name: str) -> tuple[bytes, bytes]:
    """A certificate and its key. With no authority, it is one."""
    key = ec.generate_private_key(ec.SECP256R1())
    parts = ((NameOID.ORGANIZATIONAL_UNIT_NAME, role), (NameOID.COMMON_NAME, name))
    subject = issuer = x509.Name([x509.NameAttribute(*each) for each in parts])
    signer, now = key, datetime.datetime.now(datetime.UTC)
    signs = not authority
    uses = x509.KeyUsage(True, False, False, False, False, signs, signs, False, False)
    builder = x509.CertificateBuilder().add_extension(uses, critical=True)
    if authority:
        issuer = x509.load_pem_x509_certificate(authority.read_bytes()).subject
        loaded = serialization.load_pem_private_key(
            authority.with_suffix(".key").read_bytes(), None
        )
        assert isinstance(loaded, ec.EllipticCurvePrivateKey)
        signer = loaded
        host: x509.GeneralName
        try:
            host = x509.IPAddress(ipaddress.ip_address(name))
        except ValueError:
            host = x509.DNSName(name)
        both = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        builder = builder.add_extension(x509.SubjectAlternativeName([host]), critical=False)
        builder = builder.add_extension(x509.ExtendedKeyUsage(both), critical=False)
    certificate = (
        builder.subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=365 * _YEARS))
        .add_extension(x509.BasicConstraints(not authority, None), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False
        )
        .sign(signer, hashes.SHA256())
    )
    form = (_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(_PEM), key.private_bytes(*form)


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
    _write(folder / "etcd.pem", b"".join(_certify(top / "etcd-ca.pem", "etcd", place[0])))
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
    _write(folder / "etcd.yaml", json.dumps(settings, indent=2))
    return folder


def add_hosts(top: Path, coordinators: Sequence[str], nodes: Sequence[str]) -> list[Path]:
    """Gives their folders. A coordinator that is new is on the lists of later nodes."""
    try:
        cluster = json.loads((top / "cluster.json").read_text())
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"{top} is not what `dsecctl cluster init` makes: {error}") from None
    new, hosts, folders = _places(coordinators, COORDINATOR_PORT), _places(nodes, NODE_PORT), []
    known = cluster["coordinators"] = [
        *dict.fromkeys([*cluster["coordinators"], *map(sockets.address_of, new)])
    ]
    for place in new:
        folders.append(folder := _folder_of(top, place, COORDINATOR_PORT))
        _write(
            folder / "coordinator.pem",
            b"".join(_certify(top / "ca.pem", tls.COORDINATOR, place[0])),
        )
        _write(
            folder / "etcd-client.pem",
            b"".join(_certify(top / "etcd-ca.pem", tls.COORDINATOR, place[0])),
        )
        shutil.copy(top / "etcd-ca.pem", folder)
        fields = {"listen": _bound(place), "etcd": cluster["etcd"], "first": cluster["first"]}
        _write_json(folder / "coordinator.json", **fields)
    for place in hosts:
        folders.append(folder := _folder_of(top, place, NODE_PORT))
        _write(folder / "node.pem", b"".join(_certify(top / "ca.pem", tls.NODE, place[0])))
        address = sockets.address_of(place)
        _write_json(folder / "node.json", address=address, listen=_bound(place), coordinators=known)
    for folder in folders:
        shutil.copy(top / "ca.pem", folder)
    _write_json(top / "cluster.json", **cluster)
    return folders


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
        certificate, key = _certify(None, "authority", f"DSec {name} {secrets.token_hex(4)}")
        _write(top / f"{name}.pem", certificate)
        _write(top / f"{name}.key", key)
    secret = "dsec_" + secrets.token_hex(32)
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
    _write(draft := path.with_suffix(".draft"), "".join(f"{k}={v}\n" for k, v in variables.items()))
    draft.rename(path)
