"""The process that reads sandboxes' changes, so that the daemon has no tree to walk or hold.

Each line of its standard input is a job in JSON. It answers with lines of JSON: `ready` at its
start, `read` once the sandbox may run again, progress, and how the job ended.
"""

import contextlib
import errno
import functools
import json
import os
import resource
import sys
import time
from typing import Any, BinaryIO

from dsec.lazyfs.building.chunking import write_chunks
from dsec.lazyfs.building.erofs import BLOCK, Inode, Layout
from dsec.lazyfs.layer_view import LayerView, resolve
from dsec.lazyfs.snapshots import guest_changes
from dsec.lazyfs.snapshots.changes import Changes, add_missing_folders, read_link
from dsec.lazyfs.snapshots.credential_files import Homes
from dsec.lazyfs.snapshots.inodes import FOLDER, DiskQuota, Folder, Refused, Spool
from dsec.lazyfs.snapshots.links import LinkTargets
from dsec.lazyfs.snapshots.residue import Rules
from dsec.lazyfs.snapshots.selection import BadSelection, GraderFiles, Selection

_MEMORY_LIMIT = 8 << 30
_MOST_KEPT_KIB = 256 << 10
_MOST_REPORTED, _MOST_REPORTED_BYTES = 10_000, 1 << 20


def _say(**message: object) -> None:
    print(json.dumps(message), flush=True)


def _open(path: str, first_id: int, stack: contextlib.ExitStack) -> Folder:
    stack.callback(os.close, fd := os.open(f"{path}/.", FOLDER))
    return Folder(fd, first_id)


def _read_sandbox(job: dict[str, Any], spool: Spool) -> tuple[Inode, Changes]:
    view, upper, index, first_id = job["overlay"]
    with contextlib.ExitStack() as stack:
        view = _open(view, first_id, stack)
        links = functools.partial(read_link, view)
        image = LayerView(job["below"])
        rules = selection = None
        if job["rules"]:
            exclude, keep, variables = job["rules"]
            real = functools.partial(resolve, read_link=links)
            rules = Rules(exclude, keep, real, Homes(view, image, variables, real))
        if job.get("select"):
            asked = GraderFiles(**job["select"])
            tests = LayerView(job["tests"])
            targets = LinkTargets(image, tests, view, asked.hidden, asked.protected, asked.workdir)
            selection = Selection(image, links, targets, asked)
        is_wanted = selection.is_wanted if selection else lambda path: True
        changes = Changes(spool, view, job["below"], rules, job["files"], is_wanted)
        merged = [_open(layer, 0, stack) for layer in reversed(job["merged"])]
        root = changes.read([_open(upper, first_id, stack), *merged])
        changes.add_other_names(root, index)
        if selection:
            selection.narrow(root)
            changes.dropped = [(path, "link") for path in selection.dropped_links]
    return root, changes


def _read_layers(job: dict[str, Any], spool: Spool, folders: list[str]) -> Inode:
    below = [each for each in job["below"] if each not in folders]
    with contextlib.ExitStack() as stack:
        layers = [_open(layer, 0, stack) for layer in reversed(folders)]
        return Changes(spool, None, below, None, job["files"]).read(layers)


def _cut(roots: list[Inode], spool: BinaryIO, folder: str, room: DiskQuota) -> None:
    """As an import does, it leaves `chunks`, and for each layer, `N.index`."""
    next_report, written = 0.0, 0

    def report() -> None:
        nonlocal next_report, written
        room.use(chunks.tell() - written)
        written = chunks.tell()
        if time.monotonic() > next_report:
            next_report = time.monotonic() + 0.2
            _say(stage="packing", done=written)

    with open(f"{folder}/chunks", "xb") as chunks:
        for number, root in enumerate(roots):
            with open(f"{folder}/{number}.index", "xb") as index:
                index.write(write_chunks(root, spool.fileno(), chunks, report).encode())


def _summary(changes: Changes) -> dict[str, Any]:
    dropped, size = {}, 0
    for path, why in changes.dropped[:_MOST_REPORTED]:
        shown = os.fsencode(path).decode(errors="backslashreplace")
        if (size := size + len(shown.encode())) < _MOST_REPORTED_BYTES:
            dropped[shown] = why
    return {"dropped": dropped, "dropped_count": len(changes.dropped)}


def _finish_in_place(root: Inode, spool: Spool, file: BinaryIO) -> None:
    """The spool becomes a file system that can be mounted."""
    metadata = Layout(root, spool.end).metadata(os.urandom(16))
    file.write(metadata)
    file.seek(0)
    file.write(metadata[:BLOCK])


def _build_from_told(job: dict[str, Any], spool: Spool, file: BinaryIO) -> dict[str, Any]:
    try:
        with open(f"{job['folder']}/told", "rb") as told:
            os.unlink(told.name)
            _finish_in_place(guest_changes.read(told, spool, job["files"]), spool, file)
    except (Refused, MemoryError) as error:
        return {"refusal": str(error) or "the changes are too many"}
    return {}


def _do(job: dict[str, Any]) -> dict[str, Any]:
    with open(f"{job['folder']}/spool", "x+b", buffering=1 << 20) as file:
        room = DiskQuota(job["folder"], job["kept_free"])
        spool = Spool(file, job["bytes"], room)
        if job.get("is_told"):
            return _build_from_told(job, spool, file)
        try:
            root, changes = _read_sandbox(job, spool)
        except (Refused, MemoryError) as error:
            if not job.get("select"):
                raise
            _say(read=True)
            return {"refusal": ascii(str(error))[1:-1][-500:] or "the changes are too many"}
        _say(read=True)
        if job["for_store"]:
            add_missing_folders(root, _read_layers(job, spool, job["mending"]))
            roots = [_read_layers(job, spool, job["folded"]), root] if job["folded"] else [root]
            file.truncate(spool.end)
            _cut(roots, file, job["folder"], room)
        else:
            _finish_in_place(root, spool, file)
    return _summary(changes)


def main() -> None:
    """After a large job it says that it is spent, since only its end gives the memory back."""
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_LIMIT, _MEMORY_LIMIT))
    _say(ready=True)
    for line in sys.stdin:
        try:
            ending = {"finished": _do(json.loads(line))}
        except (Refused, BadSelection) as error:
            ending = {"invalid": {"cause": str(error)}}
        except MemoryError:
            ending = {"invalid": {"cause": "they are too many"}}
        except OSError as error:
            ending = {"full" if error.errno == errno.ENOSPC else "failed": {"cause": str(error)}}
        _say(**ending, is_spent=resource.getrusage(0).ru_maxrss > _MOST_KEPT_KIB)


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):  # the daemon has gone
        main()
    os._exit(0)
