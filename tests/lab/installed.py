"""Drives the node that is installed in the lab's guest with systemd."""

import subprocess
from pathlib import Path

from libdsec import DSecContainerRunArgs

DEBIAN = DSecContainerRunArgs("debian", memory_limit_mb=32)


def shell(script, **options):
    """Run a script as an administrator would, check that it succeeds, and return its output."""
    assert Path("/etc/systemd/system/lab.service").exists(), "these tests change the whole host"
    done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr + _journal()
    return done.stdout.strip()


def _journal():
    command = ["journalctl", "--lines=30", "--unit=dsecd", "--unit=dsec-sandboxes"]
    return subprocess.run(command, capture_output=True, text=True).stdout


def shown(unit, name):
    return shell(f"systemctl show --value --property={name} {unit}")


class Survivors:
    """A sandbox with a command in flight, and an idle one, which must both outlive some event."""

    def __init__(self, client):
        self._client = client
        self._busy, self._idle = (client.run_container(DEBIAN) for _ in range(2))
        self._waiting = self._busy.spawn(["sh", "-c", "read line; echo $line; exit 3"])
        self._idle.run_shell("echo kept >/note")

    def check(self):
        """Assert that both are whole, and that a new one can be made. Then stop them all."""
        self._waiting.write("still here\n")
        result = self._waiting.wait()
        assert (result.exit_code, result.stdout) == (3, "still here\n")
        assert self._idle.run_shell("cat /note").stdout == "kept\n"
        new = self._client.run_container(DEBIAN)
        for sandbox in (self._busy, self._idle, new):
            assert sandbox.run_shell("tail /dev/zero").outcome == "out_of_memory"
            sandbox.stop()
