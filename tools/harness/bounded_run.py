"""Keeps a whole test or benchmark run from harming its host, and from outliving its owner.

The owner is the process that calls `bounded_run`. It moves into one cgroup with limits on memory
and processes, and so does every daemon and sandbox that it starts. A supervisor process stays
outside that cgroup, and writes the log that `vitals` describes. When the owner finishes or is
killed, the supervisor removes all that the run has left.

`python -m dsec.tools.harness.bounded_run --vitals FILE COMMAND...` runs any command in this way.
"""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from dsec.dsecd.host.leftovers import RUNS
from dsec.isolation import cgroup_host
from dsec.isolation.host_records import HostRecord
from libdsec import Unsupported

CASE_BYTES = 256
"""The most bytes that are kept of the name of the current test or benchmark case."""


def memory_limit() -> int:
    """Return a run's limit in bytes: 3/4 of the host's memory, or our own limit if lower."""
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    own = cgroup_host.find_own_cgroups()
    file = "memory.max" if own.version == 2 else "memory.limit_in_bytes"
    return cgroup_host.lowest_limit(own.directory("memory"), file, host * 3 // 4)


def pids_limit() -> int:
    """Return a run's limit on tasks: half of the host's, or our own limit if lower."""
    directory = cgroup_host.find_own_cgroups().directory("pids")
    return cgroup_host.lowest_limit(directory, "pids.max", cgroup_host.host_pids() // 2)


def node_memory_mb() -> int:
    """Return the largest `memory_mb` that a daemon of a run may give its sandboxes.

    The rest of the run's memory is for the daemons and clients themselves.
    """
    return memory_limit() * 7 // 8 >> 20


class BoundedRun:
    """The owner's handle on a run that is under way. `bounded_run` makes it."""

    def __init__(self, record: HostRecord, case_fd: int) -> None:
        self.name = record.path.name
        """The name of the run, which is also that of its cgroup."""
        self._record = record
        self._case_fd = case_fd

    def set_case(self, case: str) -> None:
        """Say what is running now, for the vitals log."""
        padded = case.encode(errors="replace")[:CASE_BYTES].ljust(CASE_BYTES, b"\0")
        os.pwrite(self._case_fd, padded, 0)

    def make_directory(self, parent: Path, prefix: str) -> Path:
        """Make a private directory, which is removed when the run ends, however it ends."""
        directory = parent.absolute() / f"{prefix}{secrets.token_hex(4)}"
        self._record.add("directory", directory)
        directory.mkdir(mode=0o700)
        return directory

    def remove_cgroup_at_end(self, cgroup: Path) -> None:
        """Have a cgroup removed when the run ends.

        This is for one that the run will make in a v1 hierarchy that DSec itself does not use.
        """
        self._record.add_cgroup(cgroup)


@contextlib.contextmanager
def bounded_run(vitals_log: Path, case: str) -> Iterator[BoundedRun]:
    """Put this process in a new run. On leaving, every other process of the run is killed."""
    if os.geteuid() != 0:
        raise Unsupported("this starts real sandboxes, and needs root: run it with sudo")
    with contextlib.ExitStack() as stack:
        try:
            vitals_log.parent.mkdir(parents=True, exist_ok=True)
            vitals_log.open("ab").close()
        except OSError as error:
            raise Unsupported(f"cannot write the vitals log {vitals_log}: {error}") from None
        record = HostRecord.create(RUNS, cgroup_host.RUN_PREFIX + secrets.token_hex(4))
        stack.callback(record.close)
        case_fd = os.memfd_create("case")
        stack.callback(os.close, case_fd)
        owner_pidfd = os.pidfd_open(os.getpid())
        stack.callback(os.close, owner_pidfd)
        run = BoundedRun(record, case_fd)
        run.set_case(case)
        settings = {
            "record": str(record.path),
            "record_fd": record.fd,
            "case_fd": case_fd,
            "owner_pid": os.getpid(),
            "owner_pidfd": owner_pidfd,
            "memory_bytes": memory_limit(),
            "pids": pids_limit(),
            "vitals_log": str(vitals_log.absolute()),
        }
        # In a session of its own, so that a signal to the owner's process group misses it.
        supervisor = subprocess.Popen(
            [sys.executable, "-Pm", "dsec.tools.harness.run_supervisor", json.dumps(settings)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            pass_fds=(record.fd, case_fd, owner_pidfd),
            start_new_session=True,
        )
        stack.enter_context(supervisor)
        stack.callback(supervisor.terminate)
        assert supervisor.stdout is not None
        answer = supervisor.stdout.readline().decode().strip()
        if answer != "ready":
            raise Unsupported(f"cannot make a cgroup for the run: {answer or 'see above'}")
        yield run
    if supervisor.returncode:
        raise Unsupported(f"parts of {run.name} are left; `dsecctl doctor` tries to remove them")


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--vitals", required=True, type=click.Path(path_type=Path), help="The log to add to.")
@click.argument("command", nargs=-1, required=True)
def main(vitals: Path, command: tuple[str, ...]) -> None:
    """Run COMMAND with bounded memory and processes, and leave nothing of it behind."""
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C reaches COMMAND too, which may tidy up
    try:
        with bounded_run(vitals, " ".join(command)):
            code = subprocess.call(command)
    except (Unsupported, OSError) as error:
        raise click.ClickException(str(error)) from None
    sys.exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    main()
