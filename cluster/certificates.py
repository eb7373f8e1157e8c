"""Makes the certificates of a cluster: those of its two authorities, and those that they sign."""

import datetime
import ipaddress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_DEFAULT_DAYS = 3650
_PEM = serialization.Encoding.PEM


def key_of(authority: Path) -> ec.EllipticCurvePrivateKey:
    """Return the private key that lies beside an authority's certificate."""
    key = serialization.load_pem_private_key(authority.with_suffix(".key").read_bytes(), None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return key


def name_and_serial(file: Path) -> tuple[str, int]:
    """Return what a revocation knows the certificate in a file by. `tls.Cipher` gives a peer's."""
    subject = x509.load_pem_x509_certificate(file.read_bytes()).subject
    fields = {each.oid: str(each.value) for each in subject}
    return fields[NameOID.COMMON_NAME], int(fields.get(NameOID.SERIAL_NUMBER, 0))


def _subject(role: str, name: str, serial: int) -> x509.Name:
    attributes = [
        x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, role),
        x509.NameAttribute(NameOID.COMMON_NAME, name),
    ]
    if serial:
        attributes.append(x509.NameAttribute(NameOID.SERIAL_NUMBER, str(serial)))
    return x509.Name(attributes)


def _key_usage(*, is_authority: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        encipher_only=False,
        decipher_only=False,
    )


def _alternative_name(host: str) -> x509.SubjectAlternativeName:
    try:
        return x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(host))])
    except ValueError:
        return x509.SubjectAlternativeName([x509.DNSName(host)])


def certify(
    authority: Path | None, role: str, name: str, *, serial: int = 0, days: int = _DEFAULT_DAYS
) -> tuple[bytes, bytes]:
    """Make a certificate and its key, both as PEM. With no authority, it is an authority's own.

    The serial is part of the subject, and tells a host's later certificates from its earlier ones.
    """
    key = ec.generate_private_key(ec.SECP256R1())
    subject = _subject(role, name, serial)
    is_authority = authority is None
    builder = x509.CertificateBuilder()
    builder = builder.add_extension(_key_usage(is_authority=is_authority), critical=True)
    if authority:
        issuer = x509.load_pem_x509_certificate(authority.read_bytes()).subject
        signer = key_of(authority)
        purposes = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        builder = builder.add_extension(_alternative_name(name), critical=False)
        builder = builder.add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
    else:
        issuer = subject
        signer = key
    now = datetime.datetime.now(datetime.UTC)
    key_id = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
    signer_key_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    certificate = (
        builder.subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=days))
        .add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
        .add_extension(key_id, critical=False)
        .add_extension(signer_key_id, critical=False)
        .sign(signer, hashes.SHA256())
    )
    key_pem = key.private_bytes(
        _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return certificate.public_bytes(_PEM), key_pem
