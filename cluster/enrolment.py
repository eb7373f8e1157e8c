"""A host's end of enrolment: it shows a join secret, and gets a node's directory of its own.

The node's key is made here, and never leaves the host. `membership.enroll` is the other end.
"""

import contextlib
import datetime
import tempfile
import time
from pathlib import Path

from cryptography.hazmat.primitives import serialization

from dsec.cluster import bootstrap, certificates, single_request
from dsec.cluster.join_secret import JoinSecret
from libdsec import revocations, sockets, tls
from libdsec.atomic_files import replace_file
from libdsec.errors import InvalidArgument, Unauthorized, Unavailable, Unsupported
from libdsec.revocations import Revocations

_RETRY_AFTER_S = 1
_NO_TOKEN = "DSEC_TOKEN"
"""This is in the error of a coordinator that takes the secret's holder for a client."""


class _Applicant:
    """Asks coordinators to certify one new key."""

    def __init__(self, secret: JoinSecret, place: bootstrap.HostPort | None) -> None:
        self._place = place
        self._key = certificates.new_key()
        with tempfile.TemporaryDirectory() as scratch:  # OpenSSL reads keys only from files.
            ca_file = Path(scratch, "ca.pem")
            ca_file.write_text(secret.ca)
            key_file = Path(scratch, "join-secret.pem")
            key_file.write_text(secret.certificate_and_key)
            self._tls_context = tls.context(ca_file, key_file)
            self.revoked = Revocations(ca_file)
        for fields in secret.revocations:
            self.revoked.add(fields)

    def ask(self, coordinator: str) -> tuple[bootstrap.HostPort, bytes]:
        """Return the node's address, and the content of its `node.pem`."""
        public_key = self._key.public_key().public_bytes(
            serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
        )
        with single_request.connect(coordinator, self._tls_context) as connection:
            if self.revoked.covers(*connection.cipher.peer_name_and_serial()):
                raise ConnectionError("its certificate has been revoked")
            place = self._place or (connection.connected.getsockname()[0], bootstrap.NODE_PORT)
            arguments = {"host": place[0], "public_key": public_key.decode()}
            try:
                certificate: str = connection.ask("enroll", arguments)
            except Unauthorized as error:
                if _NO_TOKEN in str(error):
                    raise Unsupported("it is too old to enroll nodes; upgrade it") from None
                raise
        return place, certificate.encode() + certificates.key_as_pem(self._key)


def _ask_until_answered(
    applicant: _Applicant, coordinators: list[str], timeout_s: float
) -> tuple[bootstrap.HostPort, bytes]:
    deadline = time.monotonic() + timeout_s
    while True:
        causes = []
        for coordinator in coordinators:
            try:
                return applicant.ask(coordinator)
            except (OSError, Unavailable, Unsupported) as error:
                causes.append(f"{coordinator}: {error}")
        if time.monotonic() >= deadline:
            raise Unavailable(f"no coordinator could enroll this host: {'; '.join(causes)}")
        time.sleep(_RETRY_AFTER_S)


def enroll(secret: JoinSecret, directory: Path, address: str | None, timeout_s: float) -> str:
    """Write a node's files to the directory, and return the address that they are for.

    With no `address`, the node has the IP address from which it reaches a coordinator. Coordinators
    are tried for up to `timeout_s`. If this fails, the directory is left as it was.
    """
    place = sockets.place_of(address, bootstrap.NODE_PORT) if address is not None else None
    if secret.expires_at < datetime.datetime.now(datetime.UTC):
        raise Unauthorized(f"the join secret {secret.name} expired on {secret.expires_at:%Y-%m-%d}")
    applicant = _Applicant(secret, place)
    with contextlib.suppress(InvalidArgument):  # The directory may be from another cluster.
        applicant.revoked.load(directory / revocations.FILE_NAME)
    place, certificate_and_key = _ask_until_answered(applicant, secret.coordinators, timeout_s)
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    replace_file(directory / "ca.pem", secret.ca)
    revocations.write(directory / revocations.FILE_NAME, applicant.revoked.by_host.values())
    replace_file(directory / "node.pem", certificate_and_key, mode=0o600)
    bootstrap.write_node_settings(directory, place, secret.coordinators)
    return sockets.address_of(place)
