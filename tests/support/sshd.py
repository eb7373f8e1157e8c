"""A real sshd on loopback, and an `ssh` on the PATH that trusts it and has its own key."""

import os
import pwd
import shlex
import shutil
import subprocess

import pytest

from dsec.tools.harness.ports import reserve_ports
from support.nodes import children, wait_until

TRAINER_ID = 61234
"""The user and the group `trainer`, which only this sshd knows."""

# sshd gets its own accounts and /run/sshd, in a mount namespace of its own.
_START = """
mount --bind "$0/passwd" /etc/passwd && mount --bind "$0/shadow" /etc/shadow &&
    mount -t tmpfs -o mode=755 none "$1" && mkdir -p /run/sshd && shift && exec "$@"
"""
_SERVER = """
ListenAddress 127.0.0.1:{port}
HostKey {directory}/host-key
AuthorizedKeysFile {directory}/key.pub
PidFile none
StrictModes no
UsePAM no
PasswordAuthentication no
KbdInteractiveAuthentication no
PermitRootLogin yes
"""
_CLIENT = """
Host node
    HostName 127.0.0.1
    Port {port}
    User root
Host *
    IdentityFile {directory}/key
    IdentitiesOnly yes
    IdentityAgent none
    UserKnownHostsFile {directory}/known-hosts
    BatchMode yes
    # Users have settings like these, which a client has to override.
    ClearAllForwardings yes
    ControlMaster auto
    ControlPath {directory}/control-%r
    ControlPersist 5
    RemoteCommand false
"""


class Sshd:
    """Lets `root` and `trainer` log in. With `path` as the PATH, `ssh://node` is root on it."""

    def __init__(self, directory):
        server = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
        if not (server and shutil.which("ssh")):
            assert not os.environ.get("CI"), "OpenSSH is missing"
            pytest.skip("OpenSSH is not installed")
        self.directory = directory
        self.port = reserve_ports()
        self._write_files()
        self.path = f"{directory}/bin:{os.environ['PATH']}"
        hidden = "/run/sshd" if os.path.isdir("/run/sshd") else "/run"
        self._command = ["unshare", "--mount", "sh", "-c", _START, directory, hidden]
        self._command += [server, "-D", "-E", directory / "log", "-f", directory / "sshd_config"]
        self.start()

    def _write_files(self):
        directory = self.directory
        for name in ("key", "host-key"):
            command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / name]
            subprocess.run(command, check=True)
        host_key = (directory / "host-key.pub").read_text()
        (directory / "known-hosts").write_text(f"[127.0.0.1]:{self.port} {host_key}")
        (directory / "sshd_config").write_text(_SERVER.format(port=self.port, directory=directory))
        (directory / "ssh_config").write_text(_CLIENT.format(port=self.port, directory=directory))
        users = {"root": 0, "trainer": TRAINER_ID, "sshd": pwd.getpwnam("nobody").pw_uid}
        rows = [f"{name}:x:{uid}:{uid}::{directory}:/bin/sh\n" for name, uid in users.items()]
        (directory / "passwd").write_text("".join(rows))
        (directory / "shadow").write_text("".join(f"{name}:*:::::::\n" for name in users))
        (directory / "bin").mkdir()
        ssh = shlex.join([shutil.which("ssh"), "-F", f"{directory}/ssh_config"])
        (directory / "bin/ssh").write_text(
            f'#!/bin/sh\necho >>{directory}/attempts\nexec {ssh} "$@"\n'
        )
        (directory / "bin/ssh").chmod(0o755)

    def start(self):
        """Start the server, and wait until it listens."""
        (self.directory / "log").write_text("")
        self._process = subprocess.Popen(self._command)
        wait_until(lambda: "Server listening" in (self.directory / "log").read_text())

    def attempts(self):
        """Return how often `ssh` has been started."""
        return (self.directory / "attempts").stat().st_size

    def sessions(self):
        """Return the pids of all processes that serve a login."""
        found = children(self._process.pid)
        for pid in found:
            found += children(pid)
        return found

    def close(self):
        self._process.terminate()
        self._process.wait()
