"""Builds `packaging/Containerfile` with buildah, and keeps the image's root in build/.

No image registry is used: the base is a minimal Debian from the host's apt mirror.
"""

import fcntl
import hashlib
import json
import os
import shutil
import ssl
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from dsec.tools.images import bootstrap

CHECKOUT = Path(__file__).resolve().parents[2]
_CACHE = CHECKOUT / "build/pod-image"
_SOURCES = ("cluster", "cpusched", "dsecd", "isolation", "lazyfs", "libdsec", "memory", "tools")
_RECIPES = ("packaging/Containerfile", ".dockerignore", "meson.build", "pyproject.toml")
_BASE = "localhost/dsec-base"
_IMAGE = "localhost/dsec"


class Image(NamedTuple):
    """A built image: its root, and its environment as NAME=VALUE."""

    root: Path
    """An EROFS file system. In the lab, one file is far quicker to read than a tree of them."""
    env: list[str]


def _digest_of_sources():
    """Return a digest of the sources' names, sizes and times. Reading them is slow in the lab."""
    files = [CHECKOUT / name for name in _RECIPES]
    for name in _SOURCES:
        for directory, subdirectories, names in os.walk(CHECKOUT / name):
            subdirectories[:] = [each for each in subdirectories if each != "__pycache__"]
            files += [Path(directory, each) for each in names]
    files.remove(CHECKOUT / "tools/dev")
    statuses = ((file, file.stat()) for file in sorted(files))
    facts = [(str(file), status.st_size, int(status.st_mtime)) for file, status in statuses]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:12]


def _buildah(*words):
    storage = ["--root", _CACHE / "storage", "--runroot", _CACHE / "run"]
    return subprocess.check_output(["buildah", *storage, *words], text=True).strip()


def _make_base():
    """Store a base image that has only apt, and the host's way to its package mirrors."""
    tarball = _CACHE / "base.tar"
    suite = bootstrap._host_suite()
    mirror = bootstrap._host_mirror(suite)
    command = ["mmdebstrap", "--quiet", "--variant=apt", *bootstrap._host_proxy_options()]
    subprocess.run([*command, suite, tarball, *([mirror] if mirror else [])], check=True)
    container = _buildah("from", "scratch")
    _buildah("add", container, tarball, "/")
    settings = ["[global]", "cert = /etc/host-ca.pem"]
    if index := os.environ.get("PIP_INDEX_URL"):
        settings.append(f"index-url = {index}")
    (_CACHE / "pip.conf").write_text("\n".join([*settings, ""]))
    _buildah("copy", container, _CACHE / "pip.conf", "/etc/pip.conf")
    host_certificates = os.path.realpath(ssl.get_default_verify_paths().cafile)
    _buildah("copy", container, host_certificates, "/etc/host-ca.pem")
    _buildah("commit", "--quiet", "--rm", container, _BASE)
    tarball.unlink()


def _build(directory):
    """Build the image, and write it to the directory. This mounts, so it has a process."""
    if _BASE not in _buildah("images", "--format={{.Name}}").split():
        _make_base()
    options = ["--layers", "--pull-never", "--isolation=chroot", f"--build-arg=BASE={_BASE}"]
    _buildah("build", *options, "-t", _IMAGE, "-f", CHECKOUT / _RECIPES[0], CHECKOUT)
    container = _buildah("from", "--pull-never", _IMAGE)
    directory.mkdir()
    root = _buildah("mount", container)
    subprocess.run(["mkfs.erofs", "--quiet", directory / "root.erofs", root], check=True)
    _buildah("rm", container)
    description = json.loads(_buildah("inspect", "--type=image", _IMAGE))
    (directory / "env.json").write_text(json.dumps(description["OCIv1"]["config"]["Env"]))


def image():
    """Return the image of the checkout's source, and build it if need be."""
    directory = _CACHE / f"image-{_digest_of_sources()}"
    if not (directory / "env.json").exists():
        assert os.access(CHECKOUT, os.W_OK), f"first run this on the host: python {__file__}"
        _CACHE.mkdir(parents=True, exist_ok=True)
        with (_CACHE / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (directory / "env.json").exists():
                for stale in _CACHE.glob("image-*"):
                    shutil.rmtree(stale)
                private = ["unshare", "--mount", "--propagation=private"]
                subprocess.run([*private, sys.executable, "-P", __file__, directory], check=True)
    return Image(directory / "root.erofs", json.loads((directory / "env.json").read_text()))


if __name__ == "__main__":
    if sys.argv[1:]:
        _build(Path(sys.argv[1]))
    else:
        print(image().root)
