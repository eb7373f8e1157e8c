"""The files by which a node's two pods agree on the sandboxes' cgroup, and on who has drained.

An upgrade replaces only the daemon's pod, so the two may come from different releases.
"""

import contextlib
import fcntl
import json
import time
from collections.abc import Iterator
from pathlib import Path

from libdsec.atomic_files import replace_file
from libdsec.versions import check_version

FORMAT = 1
STATE_DIR = Path("/var/lib/dsec")
_OFFER = Path("/run/dsec/sandboxes-pod.json")
"""This names the cgroup. The sandboxes' pod keeps it locked for as long as it runs."""
_STOPPING = Path("/run/dsec/sandboxes-pod.stopping")
"""This exists from the moment when that pod is told to stop, until the next one starts."""
_DELETION_SKEW_S = 15
"""How much later than the daemon's pod the other one may be deleted, and still drain the node."""
_DRAIN_NOTE = STATE_DIR / "drained-by-pod.json"
"""This names the cgroup of the pod that has turned draining on. It lasts as that setting does."""


def _encode(cgroup: Path) -> str:
    return json.dumps({"format": FORMAT, "cgroup": str(cgroup)})


def _decode(file: Path, text: str) -> Path:
    stored = json.loads(text)
    check_version(file, found=stored["format"], supported=FORMAT)
    return Path(stored["cgroup"])


@contextlib.contextmanager
def offer(cgroup: Path) -> Iterator[None]:
    """Tell the daemon's pod of a cgroup, until the block or the process ends."""
    _STOPPING.unlink(missing_ok=True)
    replace_file(_OFFER, _encode(cgroup), durable=False)
    with _OFFER.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def offered() -> Path | None:
    """Return the path of the cgroup of the sandboxes' pod, or None if no such pod is running."""
    with contextlib.suppress(FileNotFoundError), _OFFER.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return _decode(_OFFER, file.read())
    return None


def last_offered() -> Path | None:
    """Return the cgroup of the latest sandboxes' pod since the boot, whether or not it runs."""
    try:
        return _decode(_OFFER, _OFFER.read_text())
    except FileNotFoundError:
        return None


def note_stopping() -> None:
    """Record that the sandboxes' pod has been told to stop."""
    _STOPPING.touch()


def wait_while_stopping() -> None:
    """Wait until the sandboxes' pod has drained the node, if it is stopping.

    A drain needs the daemon. So when both pods are deleted at once, the daemon's has to wait.
    """
    time.sleep(_DELETION_SKEW_S)
    while _STOPPING.exists() and offered():
        time.sleep(0.2)


def note_drain(cgroup: Path) -> None:
    """Record that the node drains only because the pod with that cgroup is stopping."""
    replace_file(_DRAIN_NOTE, _encode(cgroup))


def drained_by() -> Path | None:
    """Return the cgroup that `note_drain` was given, if that note is still there."""
    try:
        return _decode(_DRAIN_NOTE, _DRAIN_NOTE.read_text())
    except FileNotFoundError:
        return None


def forget_drain() -> None:
    _DRAIN_NOTE.unlink(missing_ok=True)
