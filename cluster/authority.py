"""The requests that an operator sends to a running cluster with the key of its authority.

That key is in the directory that `dsecctl cluster init` made. The operator needs no token, and
proves itself with a certificate that it signs with the key. So these requests still work when every
admin token has expired, leaked or been revoked. `recovery` is the coordinator's end of them.
"""

import os
import ssl
import tempfile
from pathlib import Path
from typing import Any

from dsec.cluster import bootstrap, certificates, identity
from libdsec import sockets, tls, wire
from libdsec.errors import Unauthorized, Unavailable, Unsupported, error_from_wire
from libdsec.results import Token, from_wire
from libdsec.revocations import Revocation

_ANSWER_TIMEOUT_S = 60


def _operator_context(cluster_dir: Path) -> ssl.SSLContext:
    """Return a TLS context with a new certificate for an operator, which lasts a day."""
    pair = certificates.certify(cluster_dir / "ca.pem", tls.OPERATOR, tls.OPERATOR, days=1)
    with tempfile.NamedTemporaryFile(dir=cluster_dir) as file:
        file.write(b"".join(pair))
        file.flush()
        return tls.context(cluster_dir / "ca.pem", Path(file.name))


def _ask_one(address: str, tls_context: ssl.SSLContext, request: object) -> Any:
    connected, cipher = tls.dial(sockets.place_of(address), tls_context)
    with connected:
        if cipher.peer()[0] != tls.COORDINATOR:
            raise ConnectionError("its certificate is not a coordinator's")
        connected.settimeout(_ANSWER_TIMEOUT_S)
        hello = wire.encode(wire.HELLO, 0, {"versions": [wire.VERSION]})
        connected.sendall(cipher.seal([hello, wire.encode(wire.REQUEST, 1, request)]))
        reader = wire.FrameReader()
        while data := connected.recv(1 << 16):
            for kind, _, body in reader.feed(cipher.open(data)):
                if kind == wire.REPLY:
                    return body
                if kind == wire.ERROR:
                    raise error_from_wire(body)
    raise ConnectionError("it hung up")


def _ask(cluster_dir: Path, addresses: list[str], operation: str, arguments: dict[str, Any]) -> Any:
    """Ask each coordinator in turn until one answers. Both operations are safe to repeat."""
    tls_context = _operator_context(cluster_dir)
    causes = []
    for address in addresses:
        try:
            return _ask_one(address, tls_context, (operation, os.urandom(16), arguments))
        except Unauthorized:  # Such a coordinator takes this for a client that has no token.
            raise Unsupported(f"the coordinator at {address} is too old; upgrade it") from None
        except (OSError, Unavailable) as error:
            causes.append(f"{address}: {error}")
    raise Unavailable(f"no coordinator could do it: {'; '.join(causes)}")


def issue_admin_token(
    cluster_dir: Path, *, ttl: float | None = None, note: str = "", replaces: str | None = None
) -> Token:
    """Make a token that has every permission, and that does not end with any other token.

    The token with the id `replaces` is revoked, and the tokens that it made are kept.
    """
    addresses = bootstrap.read_description(cluster_dir)["coordinators"]
    secret = identity.new_secret()
    arguments = {"hash": identity.hash_of(secret), "ttl": ttl, "note": note, "replaces": replaces}
    reply = _ask(cluster_dir, addresses, "issue_admin_token", arguments)
    return from_wire(Token, reply | {"secret": secret})


def publish(cluster_dir: Path, revocation: Revocation) -> None:
    """Send a revocation to a coordinator. The revoked host is asked only if there is no other."""
    addresses = bootstrap.read_description(cluster_dir)["coordinators"]
    others = [each for each in addresses if sockets.place_of(each)[0] != revocation.host]
    _ask(cluster_dir, others or addresses, "revoke_host", {"revocation": revocation})
