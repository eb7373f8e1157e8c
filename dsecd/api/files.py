"""The handlers for a sandbox's files. aether does the work, inside, as the asking user.

Trees and listings pass through unread, as `docs/protocol.md` describes them.
"""

import errno

from dsec.dsecd._native import lib
from dsec.dsecd.api import ops
from dsec.dsecd.faults import evidence
from dsec.dsecd.handling.context import Context
from dsec.dsecd.handling.registry import handles
from dsec.dsecd.sandboxes import commands
from dsec.isolation import aether_frames as frames
from libdsec.errors import FileError
from libdsec.protocol import operations, requests

_DEFAULT_MODE = 2**64 - 1
_NO_INPUT = requests.StreamedInput()


async def _act(
    context: Context,
    request: requests.OnFile,
    action: int,
    argument: int = 0,
    *,
    content: requests.StreamedInput = _NO_INPUT,
    follow_symlinks: bool = False,
    max_entries: int = 0,
) -> None:
    """Have aether do one of its file actions. What `argument` means depends on the action."""
    call = context.call
    with await context.awake(request.id) as sandbox:
        path = commands.absolute(sandbox, request.path, sandbox.setup.environment.get("HOME"))
        if not request.path:
            raise FileError(errno.ENOENT, b"")
        if action == lib.FILE_REMOVE:
            path = path.rstrip(b"/") or b"/"
        flags = ops.input_flags(content)
        if follow_symlinks:
            flags |= lib.OP_FOLLOW
        frame = frames.file(
            call.request_id,
            flags=flags,
            action=action,
            argument=argument,
            max_entries=max_entries,
            user=ops.user(request.user),
            path=path,
            input=content.input or b"",
        )
        live_streams = 1 if content.input is None else 0
        async with await ops.start(sandbox, call, frame) as op:
            done = await ops.finish(op, call, content, live_streams)
    await context.node.judge.check(sandbox, call, evidence.of_file_call(done))
    below = done.outputs[1].start  # This says where in a tree the action failed.
    failed_path = request.path.rstrip(b"/") + below if below else request.path
    commands.check(done, user=request.user, path=failed_path)
    if done.failure:
        raise FileError(done.errno, failed_path)


@handles(operations.READ_FILE)
async def read_file(context: Context, request: requests.ReadFile) -> None:
    await _act(context, request, lib.FILE_READ, request.max_bytes)


@handles(operations.WRITE_FILE)
async def write_file(context: Context, request: requests.WriteFile) -> None:
    mode = _DEFAULT_MODE if request.mode is None else request.mode
    await _act(context, request, lib.FILE_WRITE, mode, content=request)


@handles(operations.STAT)
async def stat(context: Context, request: requests.Stat) -> None:
    await _act(context, request, lib.FILE_STAT, follow_symlinks=request.follow_symlinks)


@handles(operations.LIST_DIR)
async def list_dir(context: Context, request: requests.ListDir) -> None:
    await _act(context, request, lib.FILE_LIST, max_entries=request.max_entries)


@handles(operations.REMOVE)
async def remove(context: Context, request: requests.Remove) -> None:
    await _act(context, request, lib.FILE_REMOVE, request.recursive)


@handles(operations.DOWNLOAD)
async def download(context: Context, request: requests.Download) -> None:
    await _act(
        context,
        request,
        lib.FILE_PACK,
        request.max_bytes,
        follow_symlinks=request.follow_symlinks,
        max_entries=request.max_entries,
    )


@handles(operations.UPLOAD)
async def upload(context: Context, request: requests.Upload) -> None:
    await _act(context, request, lib.FILE_UNPACK, request.with_owners, content=request)
