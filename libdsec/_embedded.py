"""Starts and stops a private daemon, which lives as long as its client."""

import json
import os
import subprocess
import sys

from libdsec._inputs import local_path
from libdsec.errors import Unsupported, error_from_wire

StrPath = str | os.PathLike[str]


class EmbeddedDaemon:
    """A `dsecd` child process. The options are those of its command line."""

    def __init__(self, **options: StrPath | None) -> None:
        if sys.platform != "linux" or os.geteuid() != 0:
            raise Unsupported(
                "an embedded daemon needs root on Linux: run this with sudo, or start `dsecd` "
                "as root with your group in its configuration and use DSecClient()"
            )
        # -P keeps a directory called `dsec` in the working directory from being imported instead.
        self._command = [sys.executable, "-P", "-m", "dsec.dsecd", "--embedded"]
        for name, value in options.items():
            if value is not None:
                self._command.append(f"--{name.replace('_', '-')}={local_path(name, value)}")
        self._process: subprocess.Popen[bytes] | None = None
        self._owner = os.getpid()

    def start(self) -> str:
        """Start the daemon, and return its address once it is ready."""
        self._owner = os.getpid()
        # In a session of its own, so that Ctrl-C reaches only the owner, which then tidies up.
        self._process = process = subprocess.Popen(
            self._command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, start_new_session=True
        )
        assert process.stdout is not None
        with process.stdout:
            line = process.stdout.readline()
        report = json.loads(line or "{}")
        if "address" in report:
            return str(report["address"])
        code = process.wait()
        if report:
            raise error_from_wire(report)
        raise Unsupported(f"the embedded daemon exited with {code}; try `dsecctl doctor`")

    def stop(self) -> None:
        if self._process is not None and os.getpid() == self._owner:
            self._process.terminate()
            self._process.wait()
        self._process = None
