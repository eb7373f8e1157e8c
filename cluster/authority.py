"""What the holder of the folder that `cluster init` made can ask of a running cluster.

It needs no token. It proves itself with a certificate that it signs with the folder's key, so it
still works when every admin token has expired, leaked or been revoked. `recovery` is the other end.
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


def _tls_settings(top: Path) -> ssl.SSLContext:
    pair = certificates.certify(top / "ca.pem", tls.OPERATOR, tls.OPERATOR, days=1)
    with tempfile.NamedTemporaryFile(dir=top) as file:
        file.write(b"".join(pair))
        file.flush()
        return tls.context(top / "ca.pem", Path(file.name))


def _ask_one(address: str, settings: ssl.SSLContext, request: object) -> Any:
    connected, cipher = tls.dial(sockets.place_of(address), settings)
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


def _ask(top: Path, addresses: list[str], operation: str, arguments: dict[str, Any]) -> Any:
    """Try each coordinator in turn. Both operations may safely be done more than once."""
    settings, causes = _tls_settings(top), []
    for address in addresses:
        try:
            return _ask_one(address, settings, (operation, os.urandom(16), arguments))
        except Unauthorized:  # Such a coordinator takes this for a client that has no token.
            raise Unsupported(f"the coordinator at {address} is too old; upgrade it") from None
        except (OSError, Unavailable) as error:
            causes.append(f"{address}: {error}")
    raise Unavailable(f"no coordinator could do it: {'; '.join(causes)}")


def issue_admin_token(
    top: Path, *, ttl: float | None = None, note: str = "", replaces: str | None = None
) -> Token:
    """Make a token that has every permission, and that does not end with any other token.

    The token with the id `replaces` is revoked, and the tokens that it made are kept.
    """
    addresses = bootstrap.read_description(top)["coordinators"]
    secret = identity.new_secret()
    arguments = {"hash": identity.hash_of(secret), "ttl": ttl, "note": note, "replaces": replaces}
    return from_wire(
        Token, _ask(top, addresses, "issue_admin_token", arguments) | {"secret": secret}
    )


def publish(top: Path, revocation: Revocation) -> None:
    """Tell the cluster. The revoked host is asked only if it is the only coordinator."""
    addresses = bootstrap.read_description(top)["coordinators"]
    others = [each for each in addresses if sockets.place_of(each)[0] != revocation.host]
    _ask(top, others or addresses, "revoke_host", {"revocation": revocation})
