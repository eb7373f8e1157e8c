"""The process that makes a bounded run's cgroup, logs its vitals, and cleans up after it.

`bounded_run` starts it, and reads one line from it: `ready`, or what went wrong. The run ends when
its owner exits, or sends SIGTERM.
"""

import contextlib
import itertools
import json
import os
import select
import signal
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from dsec.dsecd.host import leftovers
from dsec.isolation import cgroup_host
from dsec.isolation.cgroup_host import UNIFIED, Cgroup, Delegation, OwnCgroups
from dsec.isolation.host_records import HostRecord
from dsec.memory.cgroup import MemoryCgroup
from dsec.tools.harness import vitals
from dsec.tools.harness.bounded_run import CASE_BYTES
from libdsec import Unsupported


@dataclass(frozen=True)
class Settings:
    """What the owner passes on the command line. The descriptors are inherited."""

    record: str
    record_fd: int
    case_fd: int
    owner_pid: int
    owner_pidfd: int
    memory_bytes: int
    pids: int
    vitals_log: str


def _leave_undelegated_unit() -> None:
    """systemd allows no cgroup below a unit that is not delegated, so ask for a scope beside it."""
    own = cgroup_host.find_own_cgroups().directory(UNIFIED)
    if cgroup_host.is_delegated(own):
        return
    in_the_tree = itertools.dropwhile(lambda part: not part.endswith(".slice"), own.parts)
    slices = list(itertools.takewhile(lambda part: part.endswith(".slice"), in_the_tree))
    own_slice = slices[-1] if slices else "system.slice"
    cgroup_host.move_to_own_scope(f"--slice={own_slice}")


def _move_owner(settings: Settings, cgroups: OwnCgroups) -> None:
    """Move the run's owner into these cgroups, unless it has exited."""
    if select.select([settings.owner_pidfd], [], [], 0)[0]:
        return  # it has exited, and its pid may be another's by now
    for directory in cgroups.directories.values():
        with contextlib.suppress(ProcessLookupError):
            Cgroup(directory).set_property(b"cgroup.procs", settings.owner_pid)


def _clean_up(settings: Settings, record: HostRecord) -> None:
    """Move the owner out of the run, kill all else in it, and remove what it has left."""
    _move_owner(settings, cgroup_host.find_own_cgroups())
    leftovers.remove_cgroups_of_run(record)
    leftovers.undo_abandoned()
    leftovers.remove_directories_of_run(record)


def _make_cgroups(
    settings: Settings, record: HostRecord, stack: contextlib.ExitStack
) -> OwnCgroups:
    """Make the run's cgroups below our own. `stack` gets the steps that end the run."""
    own = cgroup_host.find_own_cgroups()
    parents = own.directories
    if own.version == 2:
        delegation = Delegation(own.directory(UNIFIED))
        stack.callback(delegation.undo)
        delegation.add("cpuset")  # which the run's daemons use on a host with several NUMA nodes
        parents = {UNIFIED: delegation.directory}
    stack.callback(_clean_up, settings, record)
    run = OwnCgroups(own.version, {key: each / record.path.name for key, each in parents.items()})
    for directory in run.directories.values():
        record.add_cgroup(directory)
        directory.mkdir(mode=0o755, exist_ok=True)  # two v1 controllers may share a tree
    memory = MemoryCgroup(run.directory("memory"), run.version)
    memory.write("limit_in_bytes" if memory.is_v1 else "max", settings.memory_bytes)
    Cgroup(run.directory("pids")).pids_max = settings.pids
    return run


def _log_vitals(settings: Settings, run: OwnCgroups) -> None:
    memory = MemoryCgroup(run.directory("memory"), run.version)
    pids = Cgroup(run.directory("pids"))
    while True:
        case = os.pread(settings.case_fd, CASE_BYTES, 0).rstrip(b"\0").decode(errors="replace")
        with contextlib.suppress(OSError):  # the disk may be full for a while, or the run over
            vitals.append(Path(settings.vitals_log), vitals.measure(case, memory, pids))
        time.sleep(1 - time.monotonic() % 1)


def _answer(text: str) -> None:
    with contextlib.suppress(BrokenPipeError):  # the owner has been killed already
        os.write(sys.stdout.fileno(), f"{text}\n".encode())


def main(settings: Settings) -> None:
    """Set the run up, tell the owner, and clean up once the owner exits or sends SIGTERM."""
    record = HostRecord(Path(settings.record), settings.record_fd)
    signalled, wakeup_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup_fd)
    signal.signal(signal.SIGTERM, lambda *_: None)
    with contextlib.ExitStack() as stack:
        try:
            _leave_undelegated_unit()
            run = _make_cgroups(settings, record, stack)
            _move_owner(settings, run)
        except (Unsupported, OSError) as error:
            _answer(str(error))
            return
        # In a thread, so that a disk that has stalled does not delay the end of the run.
        threading.Thread(target=_log_vitals, args=(settings, run), daemon=True).start()
        _answer("ready")
        select.select([settings.owner_pidfd, signalled], [], [])


if __name__ == "__main__":
    main(Settings(**json.loads(sys.argv[1])))
