"""Makes the certificates that the gateway shows for the hosts in lock files' URLs.

Their authority's key is the same on every node, and is no secret. So trusting it is no more than
turning the check off, which is harmless for a connection that never leaves the node. It exists for
tools that can be given an authority, but cannot be told to skip the check.
"""

import datetime
import functools

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_KEY = ec.derive_private_key(int.from_bytes(b"not a secret"), ec.SECP256R1())
_AUTHORITY = x509.Name.from_rfc4514_string("CN=DSec package services")
_PEM = serialization.Encoding.PEM


def _sign(
    subject: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    extensions: list[tuple[x509.ExtensionType, bool]],
) -> bytes:
    """Make a certificate. Each extension comes with whether it is critical."""
    builder = x509.CertificateBuilder(
        issuer_name=_AUTHORITY,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime.datetime(2000, 1, 1),
        not_valid_after=datetime.datetime(2200, 1, 1),
    )
    own_id = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
    issuers_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(_KEY.public_key())
    for extension, is_critical in (*extensions, (own_id, False), (issuers_id, False)):
        builder = builder.add_extension(extension, is_critical)
    return builder.sign(_KEY, hashes.SHA256()).public_bytes(_PEM)


@functools.cache
def authority() -> str:
    """Return the authority's certificate, as PEM."""
    usage = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    constraints = x509.BasicConstraints(ca=True, path_length=0)
    return _sign(_AUTHORITY, _KEY, [(constraints, True), (usage, True)]).decode()


def for_host(host: str) -> bytes:
    """Return a host's certificate and its key, as PEM."""
    subject = x509.Name.from_rfc4514_string("CN=DSec package service")
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = _sign(subject, key, [(x509.SubjectAlternativeName([x509.DNSName(host)]), False)])
    key_format = serialization.PrivateFormat.PKCS8
    return certificate + key.private_bytes(_PEM, key_format, serialization.NoEncryption())
