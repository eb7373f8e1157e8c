"""The programs that DSec is timed against.

They get the easier job: a root that is ready, no user namespace and no system call filter.
"""

import functools
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from dsec.tools.harness import cgroup_views
from libdsec import Unavailable

COMMAND = ["/bin/sh", "-c", "true"]
# The limits that both the peers' containers and DSec's get.
MEMORY_MB = 512
CPU_CORES = 1
PIDS = 256
_ENVIRONMENT = {"PATH": os.defpath}


def spawn(argv: list[str]) -> None:
    """Run a program with `posix_spawn`, wait for it, and raise if it fails.

    Its input is /dev/null. `COMMAND` itself is the bare baseline, and is spared even that `open`.
    """
    no_input = (
        [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)] if argv is not COMMAND else None
    )
    pid = os.posix_spawn(argv[0], argv, _ENVIRONMENT, file_actions=no_input)
    if status := os.waitpid(pid, 0)[1]:
        raise Unavailable(f"{argv} ended with wait status {status}")


@functools.cache
def _usual_spec(program: str) -> str:
    """Return the default `config.json` that a runtime writes."""
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run([program, "spec"], cwd=directory, check=True)
        return Path(directory, "config.json").read_text()


class Runtime:
    """An OCI runtime, crun or runc, with one bundle. It can run one container at a time."""

    def __init__(
        self, program: str, root: Path, bundle: Path, argv: list[str], memory_mb: int
    ) -> None:
        bundle.mkdir()
        self._name = f"bench-{os.getpid()}-{bundle.name}"
        self._prefix = [program, "--root", str(bundle / "state")]
        self._bundle = ["--bundle", str(bundle)]
        spec = json.loads(_usual_spec(program))
        spec["root"] = {"path": str(root), "readonly": False}
        spec["process"] |= {"terminal": False, "args": argv}
        spec["linux"]["cgroupsPath"] = str(cgroup_views.path_of_run() / self._name)
        spec["linux"]["resources"] |= {
            "memory": {"limit": memory_mb << 20},
            "cpu": {"quota": CPU_CORES * 100_000, "period": 100_000},
            "pids": {"limit": PIDS},
        }
        (bundle / "config.json").write_text(json.dumps(spec))

    def run(self) -> None:
        """Run the container to its end."""
        spawn([*self._prefix, "run", *self._bundle, self._name])

    def start(self) -> None:
        """Start the container, and leave it running."""
        spawn([*self._prefix, "run", "--detach", *self._bundle, self._name])

    def exec_argv(self, argv: list[str]) -> list[str]:
        return [*self._prefix, "exec", self._name, *argv]

    def exec(self) -> None:
        spawn(self.exec_argv(COMMAND))

    def delete(self) -> None:
        spawn([*self._prefix, "delete", "--force", self._name])


def bubblewrap(root: Path) -> list[str] | None:
    """Return the command line that runs `COMMAND` under bubblewrap, if that is installed."""
    program = shutil.which("bwrap")
    options = ["--unshare-all", "--bind", str(root), "/", "--proc", "/proc", "--dev", "/dev"]
    return [program, *options, *COMMAND] if program else None
