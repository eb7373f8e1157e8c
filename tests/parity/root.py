"""The Debian root that both sides run on. It is built once, and kept in build/parity."""

import hashlib
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from dsec.tools.images import bootstrap

CACHE = Path(__file__).resolve().parents[2] / "build/parity"
PACKAGES = "libpython3.11-testsuite,python3-venv,stress-ng,golang-go,netbase"
_RELEASE = "bookworm"
"""The names of the packages, and the lists of tests that are left out, are for this release."""


@dataclass(frozen=True)
class Root:
    """An archive of the root, with the SHA-256 digest of its bytes."""

    tarball: Path
    digest: str

    def unpacked(self) -> Path:
        """Return a directory that holds the archive's files, and make it if it is not there yet."""
        directory = self.tarball.with_name("files")
        if not directory.exists():
            draft = Path(tempfile.mkdtemp(prefix="draft-", dir=directory.parent))
            options = ["--numeric-owner", "--xattrs", "--xattrs-include=*"]
            subprocess.run(["tar", "-xf", self.tarball, "-C", draft, *options], check=True)
            draft.rename(directory)
        return directory


def build() -> Root:
    """Build the root, unless one was built from the same recipe before."""
    recipe = Path(bootstrap.__file__).read_bytes() + f"{_RELEASE} {PACKAGES}".encode()
    directory = CACHE / f"root-{hashlib.sha256(recipe).hexdigest()[:12]}"
    tarball, digest = directory / "root.tar", directory / "digest"
    if not digest.exists():
        for stale in CACHE.glob("root-*"):
            shutil.rmtree(stale)
        directory.mkdir(mode=0o700, parents=True)  # it will hold set-uid programs
        bootstrap.build_root(tarball, lambda progress: None, suite=_RELEASE, include=[PACKAGES])
        with tarball.open("rb") as file:
            digest.write_text(hashlib.file_digest(file, "sha256").hexdigest())
    return Root(tarball, digest.read_text())
