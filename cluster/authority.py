"""The requests that an operator sends to a running cluster with the key of its authority.

That key is in the directory that `dsecctl cluster init` made. The operator needs no token, and
proves itself with a certificate that it signs with the key. So these requests still work when every
admin token has expired, leaked or been revoked. `recovery` is the coordinator's end of them.
"""

import ssl
import tempfile
from pathlib import Path
from typing import Any

from dsec.cluster import bootstrap, certificates, identity, single_request
from libdsec import sockets, tls
from libdsec._endpoints import COORDINATOR_PORT
from libdsec.errors import Unauthorized, Unavailable, Unsupported
from libdsec.results import Token, from_wire
from libdsec.revocations import Revocation


def _operator_context(cluster_dir: Path) -> ssl.SSLContext:
    """Return a TLS context with a new certificate for an operator, which lasts a day."""
    pair = certificates.certify(cluster_dir / "ca.pem", tls.OPERATOR, tls.OPERATOR, days=1)
    with tempfile.NamedTemporaryFile(dir=cluster_dir) as file:
        file.write(b"".join(pair))
        file.flush()
        return tls.context(cluster_dir / "ca.pem", Path(file.name))


def _ask(cluster_dir: Path, addresses: list[str], operation: str, arguments: dict[str, Any]) -> Any:
    """Ask each coordinator in turn until one answers. Both operations are safe to repeat."""
    tls_context = _operator_context(cluster_dir)
    causes = []
    for address in addresses:
        try:
            with single_request.connect(address, tls_context) as connection:
                return connection.ask(operation, arguments)
        except Unauthorized:  # Such a coordinator takes this for a client that has no token.
            raise Unsupported(f"the coordinator at {address} is too old; upgrade it") from None
        except (OSError, Unavailable) as error:
            causes.append(f"{address}: {error}")
    raise Unavailable(f"no coordinator could do it: {'; '.join(causes)}")


def _addresses(cluster_dir: Path, via: str | None) -> list[str]:
    on_record: list[str] = bootstrap.read_description(cluster_dir)["coordinators"]
    return [sockets.address_of(sockets.place_of(via, COORDINATOR_PORT))] if via else on_record


def issue_admin_token(
    cluster_dir: Path,
    *,
    ttl: float | None = None,
    note: str = "",
    replaces: str | None = None,
    via: str | None = None,
) -> Token:
    """Make a token that has every permission, and that does not end with any other token.

    The token with the id `replaces` is revoked, and the tokens that it made are kept. `via` is the
    address of the coordinator to ask, in place of those on record.
    """
    addresses = _addresses(cluster_dir, via)
    secret = identity.new_secret()
    arguments = {"hash": identity.hash_of(secret), "ttl": ttl, "note": note, "replaces": replaces}
    reply = _ask(cluster_dir, addresses, "issue_admin_token", arguments)
    return from_wire(Token, reply | {"secret": secret})


def publish(cluster_dir: Path, revocation: Revocation, via: str | None = None) -> bool:
    """Send a revocation to a coordinator, and return whether one of its nodes has that name.

    The revoked host is asked only if there is no other.
    """
    addresses = _addresses(cluster_dir, via)
    others = [each for each in addresses if sockets.place_of(each)[0] != revocation.host]
    names = _ask(cluster_dir, others or addresses, "revoke_host", {"revocation": revocation})
    return revocation.host in names
