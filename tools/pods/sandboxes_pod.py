"""The sandboxes' pod: it lends its cgroup to the sandboxes, and drains the node before it stops.

The container's runtime kills whatever is left in that cgroup once this process has ended.
"""

import contextlib
import logging
import os
import signal
import time
from pathlib import Path

from dsec.isolation.cgroup_host import UNIFIED, find_own_cgroups, paths_of
from dsec.isolation.plan_parts import OOM_SCORE
from dsec.tools.pods import lent_cgroup
from libdsec import Unavailable, Unsupported
from libdsec.sync import DSecClient

log = logging.getLogger("dsec.pods")

_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}
_CHECK_EVERY_S = 5
_DAEMON_TIMEOUT_S = 60
_REPORT_S = 3
"""In this time every coordinator hears that the node is empty, and so forgets it once it stops."""


def _keep_oom_kills_apart(directory: Path) -> None:
    """Undo the kubelet's `memory.oom.group`, by which one kill for memory ends every sandbox."""
    with contextlib.suppress(FileNotFoundError):  # Version 1 of cgroups has no such setting.
        if (directory / "memory.oom.group").read_text().strip() != "0":
            (directory / "memory.oom.group").write_text("0")


def _connect() -> DSecClient:
    """Return an open client of the daemon, which may be between two of its pods just now."""
    deadline = time.monotonic() + _DAEMON_TIMEOUT_S
    while True:
        try:
            return DSecClient().open()
        except Unavailable:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)


def _drain(client: DSecClient, cgroup: Path, deadline: float) -> None:
    """Wait until the node is empty, and at the deadline stop the sandboxes that are left."""
    if not client.node_info().draining:  # An operator's own drain is to outlast this pod.
        with contextlib.suppress(OSError):  # The disk may be full.
            lent_cgroup.note_drain(cgroup)
    client.drain(True)
    while left := client.node_info().sandboxes:
        if time.monotonic() >= deadline:
            log.warning("stopping the sandboxes that are left", extra={"sandboxes": left})
            client.drain(stop=True)
        time.sleep(0.5)


def _stop_daemon(pid: int) -> None:
    """Stop the daemon, whose cgroups are about to go. The kubelet starts it again."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGTERM)
        deadline = time.monotonic() + _DAEMON_TIMEOUT_S / 2
        while time.monotonic() < deadline:
            os.kill(pid, 0)
            time.sleep(0.1)


def hold(drain_timeout_s: float) -> None:
    """Lend this container's cgroup until SIGTERM comes, and then drain the node."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    directory = find_own_cgroups().directories[UNIFIED]
    cgroup = Path(paths_of(directory)[UNIFIED])
    if cgroup == Path("/"):
        raise Unsupported(
            "this container has a cgroup namespace of its own, so the daemon's pod cannot find its "
            "cgroup. Run it privileged, under containerd or CRI-O"
        )
    with contextlib.suppress(PermissionError):  # If memory runs out, sandboxes are killed first.
        OOM_SCORE.write_text("-997")
    _keep_oom_kills_apart(directory)
    with lent_cgroup.offer(cgroup):
        log.info("ready", extra={"cgroup": cgroup})
        # The runtime sets it again whenever the kubelet updates the container's resources.
        while not signal.sigtimedwait(_STOP_SIGNALS, _CHECK_EVERY_S):
            _keep_oom_kills_apart(directory)
        deadline = time.monotonic() + drain_timeout_s
        lent_cgroup.note_stopping()
        log.info("draining")
        with _connect() as client:
            _drain(client, cgroup, deadline)
            time.sleep(_REPORT_S)
            pid = client.node_info().pid
    # The offer has ended by now, so that the next daemon waits for the next pod.
    _stop_daemon(pid)
