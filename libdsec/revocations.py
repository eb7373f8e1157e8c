"""The hosts whose certificates have been revoked, as coordinators and nodes keep track of them.

A revocation is signed with the key of the cluster's authority. So it can be taken from anyone who
passes it on, and a stolen host cannot make one up. Clients do not use this module.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import anyio
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from libdsec.atomic_files import replace_file
from libdsec.errors import InvalidArgument
from libdsec.versions import check_version

FORMAT = 1
FILE_NAME = "revocations.json"
_ALGORITHM = ec.ECDSA(hashes.SHA256())


def _signed_text(host: str, serial: int) -> bytes:
    return f"DSec revokes the certificates of {host} up to {serial}".encode()


def join_secret_name(serial: int) -> str:
    """Return the name of the join secret with that serial, which is revoked as a host's is."""
    return f"secret-{serial}"


class Revocation(NamedTuple):
    """Revokes each certificate of `host` whose serial is at most `serial`."""

    host: str
    serial: int
    signature: str

    @classmethod
    def signed(cls, key: ec.EllipticCurvePrivateKey, host: str, serial: int) -> "Revocation":
        return cls(host, serial, key.sign(_signed_text(host, serial), _ALGORITHM).hex())


class Revocations:
    """The latest revocation of each host. Nothing is ever taken out of it."""

    def __init__(self, ca_file: Path) -> None:
        key = x509.load_pem_x509_certificate(ca_file.read_bytes()).public_key()
        assert isinstance(key, ec.EllipticCurvePublicKey)
        self._key = key
        self.by_host: dict[str, Revocation] = {}
        self.changed = anyio.Event()
        """Set, and then replaced, whenever a revocation is added."""

    def covers(self, host: str | None, serial: int) -> bool:
        """Whether the certificate with that name and serial has been revoked.

        A certificate that a join secret has yielded has that secret's serial, and ends with it.
        """
        if join_secret_name(serial) in self.by_host:
            return True
        return host in self.by_host and serial <= self.by_host[host].serial

    async def wait_until_revoked(self, host: str | None, serial: int) -> None:
        while not self.covers(host, serial):
            await self.changed.wait()

    def add(self, fields: Any) -> bool:
        """Take in a revocation's fields, and say whether it is news.

        It raises InvalidArgument unless the cluster's authority has signed them.
        """
        try:
            new = Revocation(*fields)
            if self.covers(new.host, new.serial):
                return False
            text = _signed_text(new.host, new.serial)
            self._key.verify(bytes.fromhex(new.signature), text, _ALGORITHM)
            new = new._replace(serial=int(new.serial))
        except (TypeError, ValueError, InvalidSignature):
            raise InvalidArgument("the revocation is not signed by this cluster's key") from None
        self.by_host[new.host] = new
        self.changed.set()
        self.changed = anyio.Event()
        return True

    def load(self, file: Path) -> None:
        """Take in those that `write` has put in a file, if there is such a file."""
        try:
            stored = json.loads(file.read_text())
            check_version(file, found=stored["format"], supported=FORMAT)
            for fields in stored["revocations"]:
                self.add(fields)
        except FileNotFoundError:
            return
        except (OSError, ValueError, KeyError, TypeError, InvalidArgument) as error:
            raise InvalidArgument(f"cannot read the revocations in {file}: {error}") from None


def write(file: Path, revocations: Iterable[Revocation]) -> None:
    """Replace the file, so that even a crash of the host leaves either the old one or the new."""
    text = json.dumps({"format": FORMAT, "revocations": [*revocations]})
    replace_file(file, text, is_shared=True)  # Each of a node's shards writes it.
