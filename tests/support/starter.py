"""The starter image's root, with a few programs more. It is built once, and kept in build/."""

import hashlib
import shutil
from pathlib import Path

from dsec.tools import bootstrap

CACHE = Path(__file__).resolve().parents[2] / "build/test-cache"
MORE = "tmux,nano,curl"


def tarball():
    recipe = hashlib.sha256(Path(bootstrap.__file__).read_bytes() + MORE.encode()).hexdigest()[:12]
    path = CACHE / f"debian-{recipe}.tar"
    if not path.exists():
        shutil.rmtree(CACHE, ignore_errors=True)
        CACHE.mkdir(parents=True)
        bootstrap.build_root(CACHE / "draft.tar", lambda progress: None, include=[MORE])
        (CACHE / "draft.tar").rename(path)
    return path


if __name__ == "__main__":
    tarball()
