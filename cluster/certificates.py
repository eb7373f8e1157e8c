"""Makes the certificates of a cluster: those of its authorities, and those that they sign."""

import datetime
import ipaddress
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from libdsec.errors import InvalidArgument

DEFAULT_DAYS = 3650
_PEM = serialization.Encoding.PEM


def key_of(authority: Path) -> ec.EllipticCurvePrivateKey:
    """Return the private key that lies beside an authority's certificate."""
    key = serialization.load_pem_private_key(authority.with_suffix(".key").read_bytes(), None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return key


class Issuer(NamedTuple):
    """What it takes to sign as a certificate authority."""

    name: x509.Name
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def load(cls, authority: Path) -> Self:
        return cls(
            x509.load_pem_x509_certificate(authority.read_bytes()).subject, key_of(authority)
        )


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


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def check_host_name(host: str) -> None:
    """Raise InvalidArgument unless a certificate can be made for that name or IP address."""
    if not re.fullmatch(r"[\w.:-]{1,64}", host, re.ASCII) or not host.strip("."):
        raise InvalidArgument(f"{host[:300]!r} is not a host's name of up to 64 characters")


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def key_as_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _begin(
    subject: x509.Name, public_key: ec.EllipticCurvePublicKey, days: int, *, is_authority: bool
) -> x509.CertificateBuilder:
    """Return a certificate that lacks only what depends on its issuer."""
    now = datetime.datetime.now(datetime.UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(public_key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=days))
        .add_extension(_key_usage(is_authority=is_authority), critical=True)
        .add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), critical=False)
    )


def _finish(builder: x509.CertificateBuilder, issuer: Issuer) -> bytes:
    issuer_key_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer.key.public_key())
    builder = builder.issuer_name(issuer.name).add_extension(issuer_key_id, critical=False)
    return builder.sign(issuer.key, hashes.SHA256()).public_bytes(_PEM)


def certify_key(
    issuer: Issuer,
    public_key: ec.EllipticCurvePublicKey,
    role: str,
    name: str,
    *,
    serial: int = 0,
    days: int = DEFAULT_DAYS,
    aliases: Sequence[str] = (),
) -> bytes:
    """Make a certificate for a key, as PEM. `aliases` are more names that its holder is reached by.

    The serial is part of the subject, and tells a host's later certificates from its earlier ones.
    """
    names = x509.SubjectAlternativeName([_alternative_name(each) for each in (name, *aliases)])
    purposes = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    builder = _begin(_subject(role, name, serial), public_key, days, is_authority=False)
    builder = builder.add_extension(names, critical=False)
    builder = builder.add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
    return _finish(builder, issuer)


def certify(
    authority: Path | None,
    role: str,
    name: str,
    *,
    serial: int = 0,
    days: int = DEFAULT_DAYS,
    aliases: Sequence[str] = (),
) -> tuple[bytes, bytes]:
    """Make a certificate and its key, both as PEM. With no authority, it is an authority's own."""
    key = new_key()
    if authority:
        issuer = Issuer.load(authority)
        certificate = certify_key(
            issuer, key.public_key(), role, name, serial=serial, days=days, aliases=aliases
        )
    else:
        subject = _subject(role, name, serial)
        builder = _begin(subject, key.public_key(), days, is_authority=True)
        certificate = _finish(builder, Issuer(subject, key))
    return certificate, key_as_pem(key)
