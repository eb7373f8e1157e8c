"""The daemon's pod: it waits for the sandboxes' pod, enrols the node, and becomes `dsecd`."""

import json
import logging
import os
import sys
import time
from pathlib import Path
from typing import NoReturn

from dsec.cluster import bootstrap, enrolment
from dsec.cluster.join_secret import JoinSecret
from dsec.dsecd.host.state import StateDirectory
from dsec.tools.pods import lent_cgroup
from libdsec import DSecError, sockets

log = logging.getLogger("dsec.pods")

_CLUSTER_DIR = lent_cgroup.STATE_DIR / "cluster"
_FIRST_ENROLMENT_TIMEOUT_S = 300


def _enrolled_address() -> str | None:
    try:
        return str(json.loads((_CLUSTER_DIR / "node.json").read_text())["address"])
    except (OSError, ValueError, KeyError):
        return None


def _enroll(secret_file: Path, host: str) -> None:
    """Get a new certificate, so that the node follows a rotated secret.

    A node that has one for this address goes on with that if it cannot get another. Its sandboxes
    need their daemon even while the coordinators are down.
    """
    address = sockets.address_of((host, bootstrap.NODE_PORT))
    has_certificate = _enrolled_address() == address
    timeout_s = 0 if has_certificate else _FIRST_ENROLMENT_TIMEOUT_S
    try:
        enrolment.enroll(JoinSecret.load(secret_file), _CLUSTER_DIR, address, timeout_s)
    except (DSecError, OSError) as error:
        if not has_certificate:
            raise
        log.warning("going on with the earlier certificate", extra={"cause": str(error)})


def _await_cgroup() -> Path:
    if not lent_cgroup.offered():
        log.info("waiting for this host's dsec-sandboxes pod")
    while not (cgroup := lent_cgroup.offered()):
        time.sleep(0.2)
    return cgroup


def run(secret_file: Path, host: str) -> NoReturn:
    """Prepare the node, and replace this process with the daemon."""
    state = StateDirectory(lent_cgroup.STATE_DIR)  # Its lock is released by the exec.
    _enroll(secret_file, host)
    cgroup = _await_cgroup()
    if lent_cgroup.drained_by() not in (None, cgroup):  # That pod has been replaced.
        state.draining.unlink(missing_ok=True)
        lent_cgroup.forget_drain()
    os.execv(sys.executable, [sys.executable, "-Pm", "dsec.dsecd", f"--parent-cgroup={cgroup}"])
