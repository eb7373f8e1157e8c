"""Builds the roots of the tests' images: the starter image, with some more packages.

Each root is built once, and kept in build/.
"""

import fcntl
import hashlib
import sys
from pathlib import Path

from dsec.tools.images import bootstrap

CACHE = Path(__file__).resolve().parents[2] / "build/test-cache"
MORE = {"debian": "tmux,nano,curl"}
MORE["languages"] = "g++,python3-numpy,nodejs,default-jdk-headless,golang-go,rustc"
MORE["system"] = f"{MORE['debian']},systemd-sysv,udev,systemd-boot-efi,linux-image-cloud-amd64"
MORE["scientific"] = "python3-numpy,python3-scipy"
MORE["docker"] = "docker.io,busybox-static"


def tarball(name="debian"):
    """Return the path of the archive of a root that `MORE` names, and build it if need be."""
    recipe = Path(bootstrap.__file__).read_bytes() + MORE[name].encode()
    path = CACHE / f"{name}-{hashlib.sha256(recipe).hexdigest()[:12]}.tar"
    if path.exists():  # In the lab, the cache is read-only.
        return path
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:  # Another group of tests may be building it.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            for stale in CACHE.glob(f"{name}-*"):
                stale.unlink()
            draft = CACHE / f"{name}-draft.tar"
            bootstrap.build_root(draft, lambda progress: None, include=[MORE[name]])
            draft.rename(path)
    return path


if __name__ == "__main__":
    for each in sys.argv[1:]:
        tarball(each)
