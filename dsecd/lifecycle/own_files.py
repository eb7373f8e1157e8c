"""Reads and writes a sandbox's files for the node's own purposes, and not for a client."""

import os
import stat
from collections.abc import Mapping

from dsec.dsecd._native import lib
from dsec.dsecd.core.call import Call
from dsec.dsecd.faults import evidence
from dsec.dsecd.faults.judge import Judge
from dsec.dsecd.sandboxes import commands
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation import aether_frames as frames
from libdsec import tree_entries, wire

_MAX_BYTES = 256 << 10
_MAX_ENTRIES = 256


def _entry(mode: int, name: str = "", target: str = "") -> bytes:
    """Return the start of an entry of a tree, in the form in which aether takes one."""
    header = tree_entries.HEADER.pack(mode, 0, 0, len(name), len(target), 0, 0)
    return header + (name + target).encode()


class OwnFiles:
    """Acts on a running sandbox's files as its root. A file that cannot be used is passed over."""

    def __init__(self, sandbox: Sandbox, judge: Judge, call: Call | None) -> None:
        self._sandbox = sandbox
        self._judge = judge
        self._call = call

    async def _act(
        self, action: int, path: str, *, flags: int = 0, argument: int = 0, input: bytes = b""
    ) -> bytes:
        op_id = os.urandom(16)
        request = frames.file(
            op_id,
            flags=flags | (lib.OP_INPUT if input else 0),
            action=action,
            argument=argument,
            max_entries=_MAX_ENTRIES,
            user=b"0",
            path=path.encode(),
            input=input,
        )
        content = bytearray()
        with self._sandbox:
            async with await self._sandbox.aether.start(op_id, request) as op:
                while data := (await op.read(0, len(content), wire.CHUNK_BYTES)).content:
                    content += data
                done = await op.result()
        await self._judge.check(self._sandbox, self._call, evidence.of_file_call(done))
        if done.failure not in (lib.FAILURE_FILE, lib.FAILURE_SPECIAL_FILE):
            commands.check(done)
        return bytes(content)

    async def read_tree(self, path: str) -> bytes:
        """Read a file, or all in a directory, as one piece."""
        return await self._act(lib.FILE_PACK, path, flags=lib.OP_FOLLOW, argument=_MAX_BYTES)

    async def remove(self, path: str) -> None:
        await self._act(lib.FILE_REMOVE, path, argument=True)

    async def write_directory(self, path: str, files: Mapping[str, str]) -> None:
        """Write files, none of which is empty, into a directory that need not exist."""
        tree = _entry(stat.S_IFDIR | 0o755)
        for name, text in files.items():
            data = text.encode()
            tree += _entry(stat.S_IFREG | 0o644, name)
            tree += tree_entries.PIECE.pack(len(data)) + data + tree_entries.PIECE.pack(0)
        await self._act(lib.FILE_UNPACK, path, input=tree + tree_entries.END_OF_DIRECTORY)

    async def link_if_free(self, path: str, target: str) -> None:
        if not await self._act(lib.FILE_STAT, path):
            await self._act(lib.FILE_UNPACK, path, input=_entry(stat.S_IFLNK | 0o777, "", target))
