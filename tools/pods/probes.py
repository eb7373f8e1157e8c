"""The probes of the chart's pods. Each runs inside its pod, and raises if something is wrong."""

import http.client
import ssl
from pathlib import Path

from dsec.tools.pods import lent_cgroup
from libdsec import Unavailable, tls
from libdsec._endpoints import COORDINATOR_PORT
from libdsec.sync import DSecClient

FAILED_ENROLMENT = Path("/run/dsec-failed-enrolment")
"""This says why the node still has an older secret's certificate. It goes with the container."""
_KEYS = Path("/etc/dsec/cluster")
_ETCD_PORT = 2379
_LOOPBACK = "127.0.0.1"


def _loopback_context(ca_file: Path, identity: Path | None = None) -> ssl.SSLContext:
    context = tls.context(ca_file, identity)
    context.minimum_version = ssl.TLSVersion.TLSv1_2  # Many builds of etcd have nothing later.
    context.check_hostname = False  # The certificate has the name that other pods use.
    return context


def check_node() -> None:
    """Raise Unavailable unless the daemon answers, and has its cgroups in the sandboxes' pod."""
    if FAILED_ENROLMENT.exists():
        raise Unavailable(f"cannot enroll with the new secret: {FAILED_ENROLMENT.read_text()}")
    with DSecClient() as client:
        pid = client.node_info().pid
    arguments = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
    if f"--parent-cgroup={lent_cgroup.offered()}" not in arguments:
        raise Unavailable("the dsec-sandboxes pod that this daemon was started with has gone")


def check_coordinator() -> None:
    """Raise OSError unless a worker accepts connections, which it does once it knows the cluster.

    The port alone proves nothing, since it is open before then.
    """
    connected, _ = tls.dial((_LOOPBACK, COORDINATOR_PORT), _loopback_context(_KEYS / "ca.pem"))
    connected.close()


def check_etcd() -> None:
    """Raise unless this member answers, and is part of a quorum."""
    context = _loopback_context(_KEYS / "etcd-ca.pem", _KEYS / "etcd.pem")
    connection = http.client.HTTPSConnection(
        _LOOPBACK, _ETCD_PORT, timeout=tls.TIMEOUT_S, context=context
    )
    connection.request("GET", "/health")
    answer = connection.getresponse()
    if answer.status != http.HTTPStatus.OK:
        raise Unavailable(f"etcd is not healthy: {answer.read(200).decode(errors='replace')}")
