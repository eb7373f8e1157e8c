"""Runs buildah with storage of its own, and with one registry, which is on loopback."""

import os
import shutil

import pytest

from support import images
from support.registry import Registry
from support.trees import write_files

# With a network for its steps, buildah would leave a bridge and firewall rules on the host.
# Debian's crun refuses a v2 tree beside v1 controllers.
_WRAPPER = """#!/bin/sh
echo "$1" >>{top}/calls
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
            "calls": "",
            "containers.conf": "",
            "storage.conf": f'[storage]\ndriver = "overlay"\ngraphroot = "{top}/graph"\n'
            f'runroot = "{top}/run"\n',
            "registries.conf": f'[[registry]]\nprefix = "docker.io"\nlocation = "{self.host}"\n'
            "insecure = true\n",
        }
        write_files(top, files)
        (top / "bin/buildah").chmod(0o755)
        self.env = {
            "PATH": f"{top}/bin:{os.environ['PATH']}",
            "CONTAINERS_CONF": f"{top}/containers.conf",
            "CONTAINERS_STORAGE_CONF": f"{top}/storage.conf",
            "CONTAINERS_REGISTRIES_CONF": f"{top}/registries.conf",
            "XDG_CACHE_HOME": f"{top}/cache",
        }

    def offer(self, name, *layers):
        """Push an image of these layers to the registry, so that a build can start from it."""
        source = images.oci_layout(self.top / "offers" / name, layers)
        self.registry.push(source, name)

    def count(self):
        """Return how many times `buildah build` has run."""
        return (self.top / "calls").read_text().split().count("build")

    def close(self):
        self.registry.close()
