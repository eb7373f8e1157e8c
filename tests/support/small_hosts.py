"""Simulates a host with little memory, which other programs can fill."""

import contextlib
import mmap
import secrets
import subprocess
import sys

from dsec.isolation.cgroup_host import Delegation, find_own_cgroups, remove_cgroups
from dsec.memory.cgroup import MemoryCgroup
from support.nodes import BIN, matching, text_or_nothing

MIB = 1 << 20
# Its memory is a file's, which the kernel does not count when it picks a process to kill.
_FILL = """import os, sys
os.posix_fallocate(os.memfd_create("filling"), 0, int(sys.argv[1]))
print("full", flush=True)
sys.stdin.read()"""


class SmallHost:
    """A cgroup with a memory limit, which stands for a small host.

    Start a daemon on it with `new_node(command=host.dsecd)`, and close that node before the host.
    """

    def __init__(self, megabytes):
        own = find_own_cgroups()
        parent = own.directory("memory")
        if own.version == 2:
            parent = Delegation(parent).directory
        self.cgroup = MemoryCgroup(parent / f"host-{secrets.token_hex(4)}", own.version)
        self.cgroup.directory.mkdir()
        self.cgroup.set_limit(megabytes * MIB)
        if own.version == 2:
            (self.cgroup.directory / "cgroup.subtree_control").write_text("+memory +pids +cpu")
            self.cgroup.bar_swap()
        else:
            with contextlib.suppress(OSError):  # the kernel may not count swap
                self.cgroup.write("memsw.limit_in_bytes", megabytes * MIB)
        for name in ("daemon", "others"):
            (self.cgroup.directory / name).mkdir()
        self.dsecd = self._inside("daemon", BIN / "dsecd")

    def _inside(self, name, *command):
        # On v2 a daemon moves itself into a child, and later ones have to start there.
        script = 'cd "$0"; [ -d dsec-host ] && cd dsec-host; echo 0 >cgroup.procs; cd /; exec "$@"'
        return ("sh", "-c", script, self.cgroup.directory / name, *command)

    def close(self):
        remove_cgroups([self.cgroup.directory])

    def processes(self, text):
        """Return the pids of the host's processes that have this text in their command line."""
        files = matching(self.cgroup.directory, "**/cgroup.procs")
        pids = {int(pid) for file in files for pid in text_or_nothing(file).split()}
        return [pid for pid in pids if text in text_or_nothing(f"/proc/{pid}/cmdline")]

    def process_sizes_mb(self, text):
        """Return the resident size of each process that has this text in its command line."""
        rows = (text_or_nothing(f"/proc/{pid}/statm").split() for pid in self.processes(text))
        return [int(row[1]) * mmap.PAGESIZE // MIB for row in rows if row]

    @contextlib.contextmanager
    def filled(self, *, overdrawn_mb):
        """Have another program take all free memory and `overdrawn_mb` more, in a `with` block.

        The kernel has to kill something to find the excess.
        """
        size = self.cgroup.limit() - self.cgroup.footprint() + overdrawn_mb * MIB
        command = self._inside("others", sys.executable, "-ISc", _FILL, str(size))
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as filler:
            assert filler.stdout.readline() == b"full\n"
            yield
