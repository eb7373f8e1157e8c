"""The handlers that copy files into and out of a container, as `docker cp` does."""

import base64
import contextlib
import copy
import dataclasses
import json
import posixpath
import stat
from collections.abc import Iterator

from anyio import to_thread

from libdsec.building.trees import Entry, archive_of
from libdsec.docker_api import options, trees
from libdsec.docker_api.container import Container
from libdsec.docker_api.descriptions import timestamp
from libdsec.docker_api.exchange import Exchange
from libdsec.http_server import HttpError
from libdsec.results import FileInfo

# Docker's clients read a mode as Go writes it.
_GO_TYPES = {
    "file": 0,
    "directory": 1 << 31,
    "symlink": 1 << 27,
    "device": 1 << 26,
    "fifo": 1 << 25,
    "socket": 1 << 24,
}
_GO_FLAGS = {stat.S_ISUID: 1 << 23, stat.S_ISGID: 1 << 22, stat.S_ISVTX: 1 << 20}
_MAX_ACCOUNTS_BYTES = 16 << 20


async def _asked_path(exchange: Exchange, container: Container) -> str:
    if not exchange.text("path"):
        raise HttpError(400, "path cannot be empty")
    if container.last.is_paused and (await container.status()).is_paused:
        options.refuse("the files of a paused container")
    return posixpath.join("/", exchange.text("path"))


@contextlib.contextmanager
def _file_errors(container: Container, path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        message = f"Could not find the file {path} in container {container.name}"
        raise HttpError(404, message) from None
    except OSError as error:
        if error.filename is None:  # It is this machine's, and not the sandbox's.
            raise
        raise HttpError(400, str(error)) from None


def _name_of(path: str) -> str:
    return posixpath.basename(path.rstrip("/")) or "."


def _stat_header(path: str, found: FileInfo) -> tuple[str, str]:
    flags = sum(theirs for ours, theirs in _GO_FLAGS.items() if found.mode & ours)
    description = {
        "name": _name_of(path),
        "size": found.size,
        "mode": _GO_TYPES[found.type] | flags | found.mode & 0o777,
        "mtime": timestamp(found.mtime_ns),
        "linkTarget": found.link_target or "",
    }
    return "X-Docker-Container-Path-Stat", base64.b64encode(
        json.dumps(description).encode()
    ).decode()


async def describe(exchange: Exchange, container: Container) -> None:
    path = await _asked_path(exchange, container)
    with _file_errors(container, path):
        found = await container.sandbox.stat(path, user=0, follow_symlinks=False)
    await exchange.reply(200, headers=[_stat_header(path, found)])


async def get(exchange: Exchange, container: Container) -> None:
    path = await _asked_path(exchange, container)
    container.check_no_fault()
    async with contextlib.AsyncExitStack() as stack:
        with _file_errors(container, path):
            found = await container.sandbox.stat(path, user=0, follow_symlinks=False)
            download = trees.download(container.sandbox, path, follow=False)
            entries = await stack.enter_async_context(download)
        await exchange.begin("application/x-tar", [_stat_header(path, found)])
        await exchange.write_all(archive_of(entries, _name_of(path)))
    await exchange.end()


async def _owner_of(container: Container) -> tuple[int, int]:
    """Return the ids of the container's user, by its own /etc/passwd and /etc/group."""

    async def look_up(file: str, name: str) -> list[str] | None:
        with contextlib.suppress(OSError):
            text = await container.sandbox.read_file(file, user=0, max_bytes=_MAX_ACCOUNTS_BYTES)
            rows = (line.split(":") for line in text.decode(errors="replace").splitlines())
            return next((x for x in rows if len(x) > 3 and name in (x[0], x[2])), None)
        return None

    user, _, group = container.last.info.init_user.partition(":")
    account = await look_up("/etc/passwd", user) or ["", "", user, "0"]
    gid = (await look_up("/etc/group", group) or ["", "", group])[2] if group else account[3]
    if not (account[2].isdecimal() and gid.isdecimal()):
        raise HttpError(400, f"the container has no user {container.last.info.init_user!r}")
    return int(account[2]), int(gid)


def _owned_by(entry: Entry, owner: tuple[int, int]) -> Entry:
    info = copy.copy(entry.info)
    info.uid, info.gid = owner
    return dataclasses.replace(entry, info=info)


async def put(exchange: Exchange, container: Container) -> None:
    path = await _asked_path(exchange, container)
    async with exchange.body_in_file() as archive:
        # The directory itself keeps its own mode and owner.
        entries = [
            each for each in await to_thread.run_sync(trees.in_archive, archive) if each.path
        ]
        if exchange.flag("copyUIDGID"):
            owner = await _owner_of(container)
            entries = [_owned_by(each, owner) for each in entries]
        await container.copy_in()
        with _file_errors(container, path):
            if not (await container.sandbox.stat(path, user=0)).is_dir:
                raise HttpError(400, "extraction point is not a directory")
            await trees.upload(container.sandbox, posixpath.join(path, ""), entries)
    await container.copy_out()
    await exchange.reply(200)
