"""Makes the certificates of a cluster: those of its two authorities, and those that they sign."""

import datetime
import ipaddress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_USUAL_DAYS = 3650
_PEM = serialization.Encoding.PEM


def key_of(authority: Path) -> ec.EllipticCurvePrivateKey:
    """The private key that lies beside an authority's certificate."""
    key = serialization.load_pem_private_key(authority.with_suffix(".key").read_bytes(), None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return key


def name_and_serial(file: Path) -> tuple[str, int]:
    """What a revocation knows the certificate in that file by. `tls.Cipher` has a peer's."""
    subject = x509.load_pem_x509_certificate(file.read_bytes()).subject
    fields = {each.oid: str(each.value) for each in subject}
    return fields[NameOID.COMMON_NAME], int(fields.get(NameOID.SERIAL_NUMBER, 0))


def certify(
    authority: Path | None, role: str, name: str, *, serial: int = 0, days: int = _USUAL_DAYS
) -> tuple[bytes, bytes]:
    """Make a certificate and its key, both as PEM. With no authority, it is an authority's own.

    The serial is part of the subject, and tells a host's later certificates from its earlier ones.
    """
    key = ec.generate_private_key(ec.SECP256R1())
    parts = [(NameOID.ORGANIZATIONAL_UNIT_NAME, role), (NameOID.COMMON_NAME, name)]
    if serial:
        parts.append((NameOID.SERIAL_NUMBER, str(serial)))
    subject = issuer = x509.Name([x509.NameAttribute(*each) for each in parts])
    signer, now = key, datetime.datetime.now(datetime.UTC)
    signs = not authority
    uses = x509.KeyUsage(True, False, False, False, False, signs, signs, False, False)
    builder = x509.CertificateBuilder().add_extension(uses, critical=True)
    if authority:
        issuer = x509.load_pem_x509_certificate(authority.read_bytes()).subject
        signer = key_of(authority)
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
        .not_valid_after(now + datetime.timedelta(days=days))
        .add_extension(x509.BasicConstraints(not authority, None), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False
        )
        .sign(signer, hashes.SHA256())
    )
    form = (_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(_PEM), key.private_bytes(*form)
