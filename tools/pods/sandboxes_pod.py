"""The sandboxes' pod: it lends its cgroup to the sandboxes, and drains the node before it stops.

The container's runtime kills whatever is left in that cgroup once this process has ended.
"""

import contextlib
import glob
import logging
import os
import signal
import sys
import time
from pathlib import Path

from dsec.isolation.cgroup_host import (
    UNIFIED,
    directories_of,
    find_own_cgroups,
    is_populated,
    kill_and_remove,
    paths_of,
)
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
    setting = directory / "memory.oom.group"
    if setting.read_text().strip() != "0":
        setting.write_text("0")


def _clear_earlier_pod(own: Path) -> None:
    """Wait until the host's earlier sandboxes' pod has ended, and remove what is left of it.

    If that pod was killed, the daemon may have started a helper in its cgroup again. The next
    daemon would then take that cgroup over, though no pod has it.
    """
    if lent_cgroup.offered():
        log.warning("waiting for another dsec-sandboxes pod on this host to end")
    while lent_cgroup.offered():
        if signal.sigtimedwait(_STOP_SIGNALS, 0.5):
            sys.exit()
    earlier = lent_cgroup.last_offered()
    if earlier and not own.is_relative_to(earlier):
        with contextlib.suppress(FileNotFoundError):  # The runtime usually removes it.
            kill_and_remove([*directories_of({UNIFIED: str(earlier)}).values()])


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


def _drain_through_restarts(directory: Path, cgroup: Path, deadline: float) -> int:
    """Drain the node, whose daemon may be between two of its pods. Return the daemon's pid.

    While there are sandboxes, this waits for a daemon until the deadline.
    """
    last_needed_at = time.monotonic()
    while True:
        try:
            with DSecClient() as client:
                _drain(client, cgroup, deadline)
                time.sleep(_REPORT_S)
                return client.node_info().pid
        except Unavailable:
            # Path.glob would raise if a daemon removed its cgroups meanwhile.
            names = glob.glob("dsec-*/*/aethers", root_dir=directory)
            if any(is_populated(directory / name) for name in names):
                last_needed_at = min(time.monotonic(), deadline)
            if time.monotonic() > last_needed_at + _DAEMON_TIMEOUT_S:
                raise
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
    own = find_own_cgroups()
    if own.version != 2:  # On version 1, the runtime ends the sandboxes with the daemon's pod.
        raise Unsupported("a node in pods needs cgroup v2, and this host has controllers on v1")
    directory = own.directories[UNIFIED]
    cgroup = Path(paths_of(directory)[UNIFIED])
    if cgroup == Path("/"):
        raise Unsupported(
            "this container has a cgroup namespace of its own, so the daemon's pod cannot find its "
            "cgroup. Run it privileged, under containerd or CRI-O"
        )
    with contextlib.suppress(PermissionError):  # If memory runs out, sandboxes are killed first.
        OOM_SCORE.write_text("-997")
    _keep_oom_kills_apart(directory)
    _clear_earlier_pod(cgroup)
    with lent_cgroup.offer(cgroup):
        log.info("ready", extra={"cgroup": cgroup})
        # The runtime sets it again whenever the kubelet updates the container's resources.
        while not signal.sigtimedwait(_STOP_SIGNALS, _CHECK_EVERY_S):
            _keep_oom_kills_apart(directory)
        deadline = time.monotonic() + drain_timeout_s
        lent_cgroup.note_stopping()
        log.info("draining")
        pid = _drain_through_restarts(directory, cgroup, deadline)
    # The offer has ended by now, so that the next daemon waits for the next pod.
    _stop_daemon(pid)
