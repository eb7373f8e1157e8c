"""A sandbox's files. aether does the work, inside, as the asking user.

Trees and listings pass through unread, as `docs/protocol.md` describes them.
"""

import errno

from dsec.dsecd._native import lib
from dsec.dsecd.api import ops
from dsec.dsecd.api.registry import Arguments, operation
from dsec.dsecd.core.call import Call
from dsec.dsecd.faults import evidence
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes import commands
from dsec.isolation import aether_frames as frames
from libdsec import checks
from libdsec.errors import FileError

DEFAULT_READ_BYTES = 1 << 30
_DEFAULT_MODE = 2**64 - 1
_WHERE = ("id", "path", "user")
_INPUT = ("input", "more_input")


def _limit(arguments: Arguments, name: str, default: int = 0) -> int:
    given = arguments.get(name)
    return default if given is None else checks.integer(name, given, 0, 1 << 62)


async def _act(
    node: Node, call: Call, arguments: Arguments, action: int, argument: int = 0
) -> None:
    with await ops.awake(node, call, arguments) as sandbox:
        home = sandbox.setup.environment.get("HOME")
        path = commands.absolute(sandbox, checks.word("path", arguments.get("path")), home)
        if not arguments["path"]:
            raise FileError(errno.ENOENT, b"")
        flags, data = ops.first_input(arguments)
        if checks.flag("follow_symlinks", arguments.get("follow_symlinks", False)):
            flags |= lib.OP_FOLLOW
        request = frames.file(
            call.request_id,
            flags=flags,
            action=action,
            argument=argument,
            max_entries=_limit(arguments, "max_entries"),
            user=ops.user(arguments),
            path=path.rstrip(b"/") or b"/" if action == lib.FILE_REMOVE else path,
            input=data,
        )
        async with await ops.start(sandbox, call, request) as op:
            done = await ops.finish(
                op, call, arguments, live_streams=0 if flags & lib.OP_INPUT else 1
            )
    await node.judge.check(sandbox, call, evidence.of_file_call(done))
    below = done.outputs[1].start
    place = arguments["path"].rstrip(b"/") + below if below else arguments["path"]
    commands.check(done, user=arguments.get("user"), path=place)
    if done.failure:
        raise FileError(done.errno, place)


@operation("read_file", *_WHERE, "max_bytes", judged=True)
async def read_file(node: Node, call: Call, arguments: Arguments) -> None:
    most = _limit(arguments, "max_bytes", DEFAULT_READ_BYTES)
    await _act(node, call, arguments, lib.FILE_READ, most)


@operation("write_file", *_WHERE, *_INPUT, "mode", judged=True)
async def write_file(node: Node, call: Call, arguments: Arguments) -> None:
    mode = arguments.get("mode")
    mode = _DEFAULT_MODE if mode is None else checks.integer("mode", mode, 0, 0o7777)
    await _act(node, call, arguments, lib.FILE_WRITE, mode)


@operation("stat", *_WHERE, "follow_symlinks", judged=True)
async def stat(node: Node, call: Call, arguments: Arguments) -> None:
    await _act(node, call, arguments, lib.FILE_STAT)


@operation("list_dir", *_WHERE, "max_entries", judged=True)
async def list_dir(node: Node, call: Call, arguments: Arguments) -> None:
    await _act(node, call, arguments, lib.FILE_LIST)


@operation("remove", *_WHERE, "recursive", judged=True)
async def remove(node: Node, call: Call, arguments: Arguments) -> None:
    recursive = checks.flag("recursive", arguments.get("recursive", False))
    await _act(node, call, arguments, lib.FILE_REMOVE, recursive)


@operation("download", *_WHERE, "follow_symlinks", "max_bytes", "max_entries", judged=True)
async def download(node: Node, call: Call, arguments: Arguments) -> None:
    await _act(node, call, arguments, lib.FILE_PACK, _limit(arguments, "max_bytes"))


@operation("upload", *_WHERE, *_INPUT, judged=True)
async def upload(node: Node, call: Call, arguments: Arguments) -> None:
    await _act(node, call, arguments, lib.FILE_UNPACK)
