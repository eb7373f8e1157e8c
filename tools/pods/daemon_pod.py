"""The daemon's pod: it waits for the sandboxes' pod, enrols the node, and becomes `dsecd`."""

import json
import logging
import os
import sys
import time
from pathlib import Path
from typing import NoReturn

from dsec.cluster import bootstrap, certificates, enrolment
from dsec.cluster.join_secret import JoinSecret
from dsec.dsecd.host.state import StateDirectory
from dsec.tools.pods import lent_cgroup, probes
from libdsec import DSecError, sockets
from libdsec.revocations import join_secret_name

log = logging.getLogger("dsec.pods")

_CLUSTER_DIR = lent_cgroup.STATE_DIR / "cluster"
_FIRST_ENROLMENT_TIMEOUT_S = 300


def _has_certificate(secret: JoinSecret, address: str) -> bool:
    """Return whether an earlier pod has enrolled this host at that address, in the same cluster."""
    try:
        enrolled_at = json.loads((_CLUSTER_DIR / "node.json").read_text())["address"]
        return (enrolled_at, (_CLUSTER_DIR / "ca.pem").read_text()) == (address, secret.ca)
    except FileNotFoundError:
        return False


def _enroll(secret: JoinSecret, host: str) -> None:
    """Get a new certificate, so that the node follows a rotated secret.

    A node that has one goes on with that if it cannot get another, since its sandboxes need their
    daemon even while the coordinators are down. If that one is from another secret, the pod's
    probes fail. So a rollout does not finish, and the kubelet has the pod try again.
    """
    address = sockets.address_of((host, bootstrap.NODE_PORT))
    has_certificate = _has_certificate(secret, address)
    timeout_s = 0 if has_certificate else _FIRST_ENROLMENT_TIMEOUT_S
    try:
        enrolment.enroll(secret, _CLUSTER_DIR, address, timeout_s)
    except (DSecError, OSError) as error:
        if not has_certificate:
            raise
        log.warning("going on with the earlier certificate", extra={"cause": str(error)})
        _, serial = certificates.name_and_serial(_CLUSTER_DIR / "node.pem")
        if join_secret_name(serial) != secret.name:
            probes.FAILED_ENROLMENT.write_text(str(error))


def _await_cgroup() -> Path:
    if not lent_cgroup.offered():
        log.info("waiting for this host's dsec-sandboxes pod")
    while not (cgroup := lent_cgroup.offered()):
        time.sleep(0.2)
    return cgroup


def run(secret_file: Path, host: str) -> NoReturn:
    """Prepare the node, and replace this process with the daemon."""
    state = StateDirectory(lent_cgroup.STATE_DIR)  # Its lock is released by the exec.
    _enroll(JoinSecret.load(secret_file), host)
    cgroup = _await_cgroup()
    if lent_cgroup.drained_by() not in (None, cgroup):  # That pod has been replaced.
        state.draining.unlink(missing_ok=True)
        lent_cgroup.forget_drain()
    os.execv(sys.executable, [sys.executable, "-Pm", "dsec.dsecd", f"--parent-cgroup={cgroup}"])
