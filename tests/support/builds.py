"""Runs buildah, which builds are compared with, on its own storage and a loopback registry."""

import json
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from support import images
from support.registry import Registry
from support.trees import write_files

# With a network for its steps, buildah would leave a bridge and firewall rules on the host.
# Debian's crun refuses a v2 tree beside v1 controllers.
_WRAPPER = """#!/bin/sh
[ "$1" != build ] || {{ shift; set -- build --network=none "$@"; }}
exec unshare --mount sh -c 'umount /sys/fs/cgroup/unified 2>/dev/null; exec {buildah} "$@"' - "$@"
"""


class Builder:
    """A private buildah and its registry, for the tests of image builds.

    A program uses it if it runs with the variables in `env`. Every short image name then leads to
    this registry.
    """

    def __init__(self, top):
        if not (buildah := shutil.which("buildah")):
            assert not os.environ.get("CI"), "buildah is missing"
            pytest.skip("buildah is not installed")
        self.top, self.registry = top, Registry(top / "registry")
        self.host = f"127.0.0.1:{self.registry.port}"
        files = {
            "bin/buildah": _WRAPPER.format(top=top, buildah=buildah),
            "containers.conf": "",
            "storage.conf": f'[storage]\ndriver = "overlay"\ngraphroot = "{top}/graph"\n'
            f'runroot = "{top}/run"\n',
            "registries.conf": 'unqualified-search-registries = ["docker.io"]\n'
            f'[[registry]]\nprefix = "docker.io"\nlocation = "{self.host}"\n'
            "insecure = true\n",
        }
        write_files(top, files)
        (top / "bin/buildah").chmod(0o755)
        self.env = {
            "PATH": f"{top}/bin:{os.environ['PATH']}",
            "CONTAINERS_CONF": f"{top}/containers.conf",
            "CONTAINERS_STORAGE_CONF": f"{top}/storage.conf",
            "CONTAINERS_REGISTRIES_CONF": f"{top}/registries.conf",
        }

    def offer(self, name, *layers):
        """Push an image of these layers to the registry, so that a build can start from it."""
        source = images.oci_layout(self.top / "offers" / name, layers)
        self.registry.push(source, name)

    def build(self, directory, archive, *options):
        """Build a directory's Dockerfile, and write the image to a Docker archive."""
        for words in (
            ["build", "--quiet", "--format=docker", "-t", "built", *options, directory],
            ["push", "--quiet", "built", f"docker-archive:{archive}"],
        ):
            command = [self.top / "bin/buildah", *words]
            done = subprocess.run(command, env=os.environ | self.env, capture_output=True)
            assert done.returncode == 0, done.stderr

    def close(self):
        self.registry.close()


def busybox_root():
    """Return the archive of a small root with a shell, two users, and `/bin` as a link."""
    program = Path(shutil.which("busybox"))
    names = subprocess.check_output([program, "--list"], text=True).split()
    return images.tar(
        *map(images.directory, ("etc", "usr", "usr/bin", "run", "var")),
        images.directory("tmp", mode=0o1777),
        images.directory("home", mode=0o750, uid=7, gid=8),
        images.symlink("bin", "usr/bin"),
        images.file("usr/bin/busybox", program.read_bytes(), mode=0o755),
        *(images.symlink(f"usr/bin/{name}", "busybox") for name in names if name != "busybox"),
        images.file("etc/passwd", b"root:x:0:0::/root:/bin/sh\nann:x:1000:50::/home/ann:/bin/sh\n"),
        images.file("etc/group", b"root:x:0:\nstaff:x:50:\nwheel:x:60:ann\n"),
    )


def files_of(client, name, directory):
    """Export an image, and return each path's kind, mode, owner, content and hard link."""
    layout = directory / os.urandom(8).hex()
    client.export_image(name, f"oci:{layout}:it")

    def blob(descriptor):
        return layout / "blobs" / descriptor["digest"].replace(":", "/")

    manifest = blob(json.loads((layout / "index.json").read_text())["manifests"][0])
    with tarfile.open(blob(json.loads(manifest.read_text())["layers"][0])) as archive:
        return {
            each.name.removeprefix("."): (
                each.type,
                oct(each.mode),
                (each.uid, each.gid),
                archive.extractfile(each).read() if each.isreg() else each.linkname,
            )
            for each in archive
        }
