"""The certificate authority with which coordinators enrol nodes.

It is separate from the cluster's own authority, whose key stays with the operator. Clients, nodes
and etcd do not trust it at all, and coordinators trust it only for nodes. So neither a join secret
nor this authority's key can yield a coordinator's or an operator's certificate.
"""

import ssl
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from dsec.cluster import certificates
from libdsec import tls
from libdsec.errors import InvalidArgument, Unsupported

NAME = "node-ca"
"""The name of its certificate's file, before `.pem`, and of its key's, before `.key`."""


class Holder(NamedTuple):
    """Who the other end of a connection is, by its certificate. A client has no role."""

    role: str | None = None
    name: str = ""
    serial: int = 0
    is_enrolled: bool = False
    """Whether the certificate is from the authority for nodes, and so from a join secret."""


class NodeAuthority:
    """Signs nodes' certificates, and tells them from those of the cluster's own authority.

    A coordinator's directory from the first release has no such authority, and enrols nobody.
    """

    def __init__(self, directory: Path) -> None:
        self._root = x509.load_pem_x509_certificate((directory / "ca.pem").read_bytes())
        self._file = directory / f"{NAME}.pem"
        self._issuer = certificates.Issuer.load(self._file) if self._file.exists() else None

    def add_to(self, tls_context: ssl.SSLContext) -> None:
        """Have a TLS context accept this authority's certificates. The caller checks their role."""
        if self._issuer:
            tls_context.load_verify_locations(self._file)

    def _is_from_the_root(self, certificate: bytes) -> bool:
        try:
            x509.load_der_x509_certificate(certificate).verify_directly_issued_by(self._root)
        except (ValueError, TypeError, InvalidSignature):
            return False
        return True

    def holder_of(self, cipher: tls.Cipher) -> Holder:
        """Return who the peer is. A role that its certificate's issuer cannot give is dropped."""
        certificate = cipher.peer_certificate()
        if certificate is None:
            return Holder()
        role, _ = cipher.peer()
        name, serial = cipher.peer_name_and_serial()
        is_enrolled = not self._is_from_the_root(certificate)
        if not name or (is_enrolled and role != tls.NODE):
            return Holder()
        return Holder(role, name, serial, is_enrolled)

    def certify_node(self, host: str, public_key: str, serial: int) -> str:
        """Return a node's certificate for a key. Both are PEM."""
        if not self._issuer:
            raise Unsupported(
                "this coordinator cannot enroll nodes; install the directory that "
                "`dsecctl cluster secret` has made for it, and restart it"
            )
        certificates.check_host_name(host)
        try:
            key = serialization.load_pem_public_key(public_key.encode())
        except (ValueError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, ec.EllipticCurvePublicKey):
            raise InvalidArgument("public_key must be an elliptic curve's public key, in PEM")
        return certificates.certify_key(self._issuer, key, tls.NODE, host, serial=serial).decode()
