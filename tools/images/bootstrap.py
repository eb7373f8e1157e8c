"""Builds the starter image's root with mmdebstrap, from the host's own apt mirror."""

import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from libdsec import ImageInfo, Progress, Unavailable, Unsupported
from libdsec.sync import DSecClient

PACKAGES = ("bash", "python3", "git", "procps", "adduser", "ca-certificates")
_STABLE = "bookworm"
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")


def _host_suite() -> str:
    """Return the host's release of Debian, or the stable one if the host is not Debian."""
    release = platform.freedesktop_os_release()
    return release.get("VERSION_CODENAME", _STABLE) if release["ID"] == "debian" else _STABLE


def _host_mirror(suite: str) -> str | None:
    """Return the mirror from which the host's apt gets this suite of Debian, if it has one."""
    if shutil.which("apt-get") is None:
        return None
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian"]
    query += ["Label: Debian", f"Codename: {suite}"]
    found = subprocess.run(query, capture_output=True, text=True).stdout.split()
    return found[0] if found else None


def _host_proxy_options() -> list[str]:
    """Return the options that give mmdebstrap the HTTP settings of the host's apt."""
    if shutil.which("apt-config") is None:
        return []
    settings = subprocess.run(["apt-config", "dump"], capture_output=True, text=True).stdout
    return [f"--aptopt={line}" for line in re.findall(r"(?m)^Acquire::https?::.*", settings)]


def build_root(
    tarball: Path,
    on_progress: Callable[[Progress], object],
    *,
    suite: str | None = None,
    mirror: str | None = None,
    include: Sequence[str] = (),
) -> None:
    """Write a Debian root file system to `tarball`, with `PACKAGES` and those in `include`."""
    if shutil.which("mmdebstrap") is None:
        raise Unsupported(
            "this needs mmdebstrap: install `mmdebstrap` and `debian-archive-keyring`"
        )
    suite = suite or _host_suite()
    mirror = mirror or _host_mirror(suite)
    # What the build copied from the host does not belong in an image.
    forget_host = (
        ': > "$1/etc/resolv.conf"; : > "$1/etc/hostname"; : > "$1/etc/hosts"; '
        'rm -f "$1/etc/apt/apt.conf.d/99mmdebstrap"'
    )
    command = [
        "mmdebstrap",
        "--variant=apt",
        *(f"--include={packages}" for packages in (*PACKAGES, *include)),
        *(
            f"--dpkgopt=path-exclude=/usr/share/{directory}/*"
            for directory in ("man", "locale", "info")
        ),
        # Java's packages fail to install if they cannot put links into these directories.
        "--dpkgopt=path-include=/usr/share/man/man[1-9]",
        f"--customize-hook={forget_host}",
    ]
    if _KEYRING.exists():
        command.append(f"--keyring={_KEYRING}")
    command += _host_proxy_options()
    command += ["--", suite, str(tarball)]
    if mirror:
        command.append(mirror)
    if os.geteuid() == 0:  # it mounts /proc and /dev in the tree that it builds
        command = ["unshare", "--mount", "--propagation=private", *command]
    lines: list[str] = []
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            lines.append(line)
            if line.startswith("I: ") and line.endswith("...\n"):
                on_progress(Progress(line.removeprefix("I: ").strip(". \n")))
    if process.returncode != 0:
        raise Unavailable("mmdebstrap failed:\n" + "".join(lines[-15:]).rstrip())


def bootstrap_image(
    client: DSecClient,
    name: str,
    on_progress: Callable[[Progress], object],
    *,
    suite: str | None = None,
    mirror: str | None = None,
    include: Sequence[str] = (),
) -> ImageInfo:
    """Build a root as `build_root` does, and import it as the image `name`."""
    with tempfile.TemporaryDirectory(prefix="dsec-bootstrap-") as scratch:
        tarball = Path(scratch, "debian.tar")
        build_root(tarball, on_progress, suite=suite, mirror=mirror, include=include)
        return client.import_image(tarball, name, on_progress=on_progress)
